//! Channels between threads: a bounded ring of bytes from each rank to each rank.

use std::{
    collections::VecDeque,
    io::Read,
    sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError},
    thread,
    time::Duration,
};

use moeloom_autograd::{Error, Result};
use moeloom_kernels::records::{RecordReader, RecordWriter};

use super::Channels;
use crate::{
    Exchange,
    transport::{Deadline, check_fingerprint, check_send_offsets, receive_offsets},
};

const RING_BYTES: usize = 256 << 10;

struct Ring {
    bytes: Mutex<VecDeque<u8>>,
    changed: Condvar,
}

impl Ring {
    fn lock(&self) -> MutexGuard<'_, VecDeque<u8>> {
        self.bytes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Group {
    ranks: usize,
    deadline: Duration,
    /// By sender, then by receiver.
    rings: Vec<Ring>,
    failure: OnceLock<Error>,
}

struct Member {
    rank: usize,
    group: Arc<Group>,
}

pub(super) fn connect(ranks: usize, deadline: Duration) -> Vec<Box<dyn Channels>> {
    let ring = |_| Ring {
        bytes: Mutex::new(VecDeque::with_capacity(RING_BYTES)),
        changed: Condvar::new(),
    };
    let rings = (0..ranks * ranks).map(ring).collect();
    let group = Arc::new(Group { ranks, deadline, rings, failure: OnceLock::new() });
    (0..ranks).map(|rank| Box::new(Member { rank, group: group.clone() }) as _).collect()
}

impl Group {
    /// Keeps the group's first error, wakes every rank, and returns that error.
    fn fail(&self, error: Error) -> Error {
        let first = self.failure.get_or_init(|| error).clone();
        for ring in &self.rings {
            let _locked = ring.lock();
            ring.changed.notify_all();
        }
        first
    }

    /// Calls `step` on a ring until it has moved `total` bytes, waiting whenever it moves none.
    fn transfer(
        &self,
        [sender, receiver]: [usize; 2],
        peer: usize,
        total: usize,
        mut step: impl FnMut(&mut VecDeque<u8>, usize) -> usize,
    ) -> Result<()> {
        let ring = &self.rings[sender * self.ranks + receiver];
        let (mut bytes, mut done, mut deadline) = (ring.lock(), 0, Deadline::after(self.deadline));
        while done < total {
            self.failure.get().cloned().map_or(Ok(()), Err)?;
            let moved = step(&mut bytes, done);
            if moved > 0 {
                (done, deadline) = (done + moved, Deadline::after(self.deadline));
                ring.changed.notify_all();
            } else {
                let left = deadline.left(format_args!("rank {peer}"))?;
                bytes = ring
                    .changed
                    .wait_timeout(bytes, left)
                    .unwrap_or_else(PoisonError::into_inner)
                    .0;
            }
        }
        Ok(())
    }
}

impl Member {
    fn write(&self, peer: usize, message: &[u8]) -> Result<()> {
        self.group.transfer([self.rank, peer], peer, message.len(), |ring, done| {
            let count = (message.len() - done).min(RING_BYTES - ring.len());
            ring.extend(&message[done..][..count]);
            count
        })
    }

    fn read(&self, peer: usize, message: &mut [u8]) -> Result<()> {
        self.group.transfer([peer, self.rank], peer, message.len(), |ring, done| {
            ring.read(&mut message[done..]).unwrap_or(0)
        })
    }

    /// A header to every rank, then the records. At step s each rank sends to the rank s after it
    /// and receives from the rank s before it, so no two wait for each other.
    fn send(&self, exchange: Exchange<'_>) -> Result<()> {
        let (offsets, ranks) = (exchange.send_offsets.to_vec::<u32>()?, self.group.ranks);
        check_send_offsets(self.rank, &offsets, exchange.send.entries())?;
        let mut reader = RecordReader::new(exchange.send)?;
        for (peer, pair) in offsets.windows(2).enumerate() {
            let header = u128::from(exchange.fingerprint()) << 64 | u128::from(pair[1] - pair[0]);
            self.write(peer, &header.to_le_bytes())?;
        }
        for peer in (0..ranks).map(|step| (self.rank + step) % ranks) {
            for entry in offsets[peer]..offsets[peer + 1] {
                self.write(peer, reader.read(entry as usize)?)?;
            }
        }
        Ok(())
    }

    fn receive(&self, exchange: Exchange<'_>) -> Result<()> {
        let (ranks, mut counts) = (self.group.ranks, Vec::new());
        for peer in 0..ranks {
            let mut header = [0; 16];
            self.read(peer, &mut header)?;
            let header = u128::from_le_bytes(header);
            check_fingerprint(self.rank, exchange.fingerprint(), peer, (header >> 64) as u64)?;
            counts.push(header as u32);
        }
        let offsets = receive_offsets(self.rank, &counts, exchange.receive.entries())?;
        exchange.receive_offsets.write_slice(&offsets)?;
        let mut writer = RecordWriter::new(exchange.receive)?;
        let mut record = vec![0; exchange.receive.layout().packed_bytes()];
        for peer in (0..ranks).map(|step| (self.rank + ranks - step) % ranks) {
            for entry in offsets[peer]..offsets[peer + 1] {
                self.read(peer, &mut record)?;
                writer.write(entry as usize, &record)?;
            }
        }
        Ok(())
    }
}

impl Channels for Member {
    fn workspace_bytes(&self) -> usize {
        self.group.ranks * RING_BYTES
    }

    fn exchange(&mut self, exchange: Exchange<'_>) -> Result<()> {
        let fail = |error| self.group.fail(error);
        thread::scope(|scope| {
            let sender = scope.spawn(|| self.send(exchange).map_err(fail));
            let received = self.receive(exchange).map_err(fail);
            sender.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(received)
        })
    }
}
