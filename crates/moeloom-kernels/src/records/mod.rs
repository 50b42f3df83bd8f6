//! Token records: a token's slots, scales and payload fields, packed to travel as one.

mod layout;
mod rows;

pub use layout::{FieldLayout, MAX_FIELDS, MAX_RECORD_BYTES, RecordLayout};
use moeloom_core::{DType, Error, Result, Tensor};
pub use rows::RecordRows;

pub use crate::cpu::records::{RecordReader, RecordWriter};
#[cfg(feature = "cuda")]
pub use crate::cuda::fifo::FifoGeometry;
use crate::expect;

/// The most ranks that FIFO channels can join.
pub const MAX_FIFO_RANKS: usize = 32;

/// How many warps of a GPU copy records. The CPU ignores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workers {
    /// 1 to 65,536 blocks. In an exchange, this many send to each peer, and as many receive.
    pub blocks: usize,
    /// 1 to 8 warps in a block.
    pub warps: usize,
}

impl Workers {
    /// Refuses counts out of range.
    pub fn validate(&self) -> Result<()> {
        if (1..=1 << 16).contains(&self.blocks) && (1..=8).contains(&self.warps) {
            return Ok(());
        }
        Err(Error::invalid("workers", "1 to 65536 blocks of 1 to 8 warps", format!("{self:?}")))
    }
}

/// Packs each entry of `rows` into its row of `records`, u8 `[entries, packed_bytes]`.
///
/// Without `workers`, enough are used to fill the device.
pub fn pack(rows: &RecordRows, records: &Tensor, workers: Option<Workers>) -> Result<()> {
    copy(rows, &rows.staged(records)?, workers)
}

/// The inverse of [`pack`]. No byte outside the entries' rows is written.
pub fn unpack(records: &Tensor, rows: &RecordRows, workers: Option<Workers>) -> Result<()> {
    copy(&rows.staged(records)?, rows, workers)
}

/// Packs each entry of `send`, and unpacks it to the same entry of `receive`.
pub fn loopback(send: &RecordRows, receive: &RecordRows, workers: Option<Workers>) -> Result<()> {
    send.check_partner(receive)?;
    if receive.entries() < send.entries() {
        let expected = format!("room for {} records", send.entries());
        return Err(Error::invalid("receive", expected, format!("{} entries", receive.entries())));
    }
    copy(send, receive, workers)
}

fn copy(source: &RecordRows, target: &RecordRows, workers: Option<Workers>) -> Result<()> {
    workers.as_ref().map(Workers::validate).transpose()?;
    on_backend!(source.device(), records::copy(source, target, workers))
}

/// One rank's part in an exchange, in which every rank sends records to every rank.
#[derive(Clone, Copy, Debug)]
pub struct Exchange<'a> {
    /// What is sent.
    pub send: &'a RecordRows,
    /// u32 `[ranks + 1]`: rank r gets entries `send_offsets[r]..send_offsets[r + 1]` of `send`.
    pub send_offsets: &'a Tensor,
    /// Its entries take the records that arrive, in order of their sender's rank.
    pub receive: &'a RecordRows,
    /// Output, u32 `[ranks + 1]`: where each sender's records start in `receive`, then their count.
    pub receive_offsets: &'a Tensor,
    /// Any value that all ranks must agree on, as they must on the layout.
    pub tag: u64,
}

impl Exchange<'_> {
    /// Checks the two sides against each other, and the offsets' shapes against `ranks`.
    pub fn check(&self, ranks: usize) -> Result<()> {
        self.send.check_partner(self.receive)?;
        let offsets =
            [("send_offsets", self.send_offsets), ("receive_offsets", self.receive_offsets)];
        offsets.into_iter().try_for_each(|(name, offsets)| {
            self.send.check_device(name, offsets)?;
            expect::contiguous(name, offsets, DType::U32, &[ranks + 1])
        })
    }

    /// What the ranks compare.
    pub fn fingerprint(&self) -> u64 {
        self.send.layout().fingerprint(self.tag)
    }
}
