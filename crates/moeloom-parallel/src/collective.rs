//! Records between processes and machines, through NCCL.

mod communicator;
mod library;

use std::time::Duration;

use moeloom_autograd::{DType, Device, Error, Result, Tensor};

use self::communicator::Communicator;
use crate::{
    Exchange, Placement, Transport, records,
    transport::{check_exchange, check_fingerprint, check_send_offsets, receive_offsets},
};

/// A rank that reaches the others through `libnccl.so.2`, which is loaded at run time.
///
/// NCCL needs counts on the host, so an exchange waits for the GPU and cannot be captured. Every
/// rank sees a differing layout or too small a buffer, and the transport stays usable after them.
pub struct Nccl {
    rank: usize,
    ranks: usize,
    device: Device,
    communicator: Communicator,
}

/// What each rank tells every other before an exchange.
struct Announcement<'a> {
    fingerprint: u64,
    entries: usize,
    capacity: usize,
    send_offsets: &'a [u32],
}

impl<'a> Announcement<'a> {
    const FIXED_WORDS: usize = 4;

    fn parse(words: &'a [u32]) -> Self {
        Self {
            fingerprint: u64::from(words[0]) | u64::from(words[1]) << 32,
            entries: words[2] as usize,
            capacity: words[3] as usize,
            send_offsets: &words[Self::FIXED_WORDS..],
        }
    }

    fn words(&self) -> Vec<u32> {
        let fixed = [
            self.fingerprint as u32,
            (self.fingerprint >> 32) as u32,
            self.entries as u32,
            self.capacity as u32,
        ];
        [&fixed, self.send_offsets].concat()
    }
}

impl Nccl {
    /// Joins the other ranks, on the GPU `device`. No wait, here or later, passes `deadline`.
    pub fn connect(placement: &Placement, device: &Device, deadline: Duration) -> Result<Self> {
        let cuda = device.as_cuda().ok_or_else(|| Error::device("device", "a GPU", device))?;
        let communicator = Communicator::connect(placement, cuda, deadline)?;
        Ok(Self {
            rank: placement.rank,
            ranks: placement.ranks,
            device: device.clone(),
            communicator,
        })
    }

    /// Checks every rank's part, so that all fail together. Returns this rank's receive offsets.
    fn agree(&mut self, own: &Announcement<'_>) -> Result<Vec<u32>> {
        let words = own.words();
        let outgoing = vec![Tensor::from_slice(&words, &[words.len()], &self.device)?; self.ranks];
        let table = Tensor::empty(&[self.ranks, words.len()], DType::U32, &self.device)?;
        let incoming: Vec<_> =
            (0..self.ranks).map(|peer| table.select(0, peer)).collect::<Result<_>>()?;
        self.communicator.all_to_all(&outgoing, &incoming)?;

        let table = table.to_vec::<u32>()?;
        let all: Vec<_> = table.chunks(words.len()).map(Announcement::parse).collect();
        for (peer, theirs) in all.iter().enumerate() {
            check_fingerprint(self.rank, own.fingerprint, peer, theirs.fingerprint)?;
            check_send_offsets(peer, theirs.send_offsets, theirs.entries)?;
        }
        let offsets_at = |rank: usize| {
            let count = |sender: &Announcement<'_>| {
                sender.send_offsets[rank + 1] - sender.send_offsets[rank]
            };
            receive_offsets(rank, &all.iter().map(count).collect::<Vec<_>>(), all[rank].capacity)
        };
        (0..self.ranks).try_for_each(|rank| offsets_at(rank).map(drop))?;
        offsets_at(self.rank)
    }

    /// Room for the records up to the last offset, and each rank's share of it.
    fn staging(&self, offsets: &[u32], record_bytes: usize) -> Result<(Tensor, Vec<Tensor>)> {
        let all =
            Tensor::empty(&[offsets[self.ranks] as usize, record_bytes], DType::U8, &self.device)?;
        let share = |pair: &[u32]| all.narrow(0, pair[0] as usize, (pair[1] - pair[0]) as usize);
        let shares = offsets.windows(2).map(share).collect::<Result<_>>()?;
        Ok((all, shares))
    }
}

impl Transport for Nccl {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn exchange(&mut self, exchange: Exchange<'_>) -> Result<()> {
        check_exchange(self, &exchange)?;
        let Exchange { send, receive, .. } = exchange;
        let send_offsets = &exchange.send_offsets.to_vec::<u32>()?;
        let (entries, capacity) = (send.entries(), receive.entries());
        let offsets = self.agree(&Announcement {
            fingerprint: exchange.fingerprint(),
            entries,
            capacity,
            send_offsets,
        })?;
        exchange.receive_offsets.write_slice(&offsets)?;

        let record_bytes = send.layout().packed_bytes();
        let (sent, outgoing) = self.staging(send_offsets, record_bytes)?;
        let (received, incoming) = self.staging(&offsets, record_bytes)?;
        records::pack(&send.first(sent.shape()[0])?, &sent, None)?;
        self.communicator.all_to_all(&outgoing, &incoming)?;
        records::unpack(&received, &receive.first(received.shape()[0])?, None)
    }
}
