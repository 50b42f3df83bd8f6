//! What the layer needs from a way of moving records.

use std::time::{Duration, Instant};

use moeloom_autograd::{Device, Error, Result};

use crate::Exchange;

/// One rank's connection to all ranks, itself included.
pub trait Transport: Send {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn ranks(&self) -> usize;

    /// The device that this rank's records are on.
    fn device(&self) -> &Device;

    /// Runs this rank's part in an exchange. Every rank must make the same calls in the same order.
    ///
    /// A rank that does not arrive within the deadline, a layout or tag that differs, and a receive
    /// buffer that is too small are errors. FIFO channels on a GPU report them at the device's next
    /// synchronisation.
    fn exchange(&mut self, exchange: Exchange<'_>) -> Result<()>;
}

/// The checks that every transport makes before it involves another rank.
pub(crate) fn check_exchange(transport: &dyn Transport, exchange: &Exchange<'_>) -> Result<()> {
    if exchange.send.device() != transport.device() {
        return Err(Error::device("send", transport.device(), exchange.send.device()));
    }
    exchange.check(transport.ranks())
}

pub(crate) fn failure(reason: impl Into<String>) -> Error {
    Error::Communication { reason: reason.into() }
}

pub(crate) fn check_send_offsets(rank: usize, offsets: &[u32], entries: usize) -> Result<()> {
    if offsets.is_sorted() && offsets.last().is_none_or(|&end| end as usize <= entries) {
        return Ok(());
    }
    Err(failure(format!(
        "rank {rank} has {entries} entries to send, so its offsets {offsets:?} are out of range"
    )))
}

pub(crate) fn check_fingerprint(rank: usize, own: u64, peer: usize, theirs: u64) -> Result<()> {
    if own == theirs {
        return Ok(());
    }
    Err(failure(format!("ranks {rank} and {peer} disagree on the layout of their records")))
}

/// Where each sender's records start at `rank`, then their total, which must fit in `capacity`.
pub(crate) fn receive_offsets(rank: usize, counts: &[u32], capacity: usize) -> Result<Vec<u32>> {
    let total: u64 = counts.iter().map(|&count| u64::from(count)).sum();
    if total > capacity as u64 {
        return Err(failure(format!(
            "{total} records were sent to rank {rank}, whose receive buffer holds {capacity}"
        )));
    }
    Ok((0..=counts.len()).map(|peer| counts[..peer].iter().sum()).collect())
}

/// A limit on how long one wait may take.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    start: Instant,
    allowed: Duration,
}

impl Deadline {
    pub(crate) fn after(allowed: Duration) -> Self {
        Self { start: Instant::now(), allowed }
    }

    /// The time left, or once there is none an error that says what was awaited.
    pub(crate) fn left(&self, awaited: impl std::fmt::Display) -> Result<Duration> {
        let left = self.allowed.checked_sub(self.start.elapsed()).filter(|left| !left.is_zero());
        left.ok_or_else(|| {
            failure(format!("missed the deadline of {:?} waiting for {awaited}", self.allowed))
        })
    }
}
