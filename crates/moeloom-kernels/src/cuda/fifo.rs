//! Launches `records/fifo.cu`.

use std::time::Duration;

use moeloom_core::{
    Error, Result, Tensor,
    cuda::{Access, Image, Properties},
};

use super::{
    Gpu,
    records::{DeviceRows, Pieces},
};
use crate::records::{Exchange, MAX_FIFO_RANKS, Workers};

static IMAGE: Image = image!("records/fifo");

const SLOT_BYTES: usize = 8192;
const CHANNEL_BYTES: usize = 16_512;
const MAILBOX_BYTES: usize = 640;

#[repr(C)]
struct Params {
    send: DeviceRows,
    receive: DeviceRows,
    pieces: Pieces,
    mailboxes: [u64; MAX_FIFO_RANKS],
    send_offsets: u64,
    receive_offsets: u64,
    status: u64,
    deadline_ns: u64,
    rank: u32,
    ranks: u32,
    channels: u32,
    fingerprint: u32,
}

/// What all ranks of a group of FIFO channels on GPUs have in common.
#[derive(Clone, Copy, Debug)]
pub struct FifoGeometry {
    ranks: usize,
    workers: Workers,
}

impl FifoGeometry {
    /// Checks that the blocks of `sharers` ranks can all be resident on `card` at once, since they
    /// wait for each other. Without `workers`, they fill much of it.
    pub fn new(
        ranks: usize,
        workers: Option<Workers>,
        card: &Properties,
        sharers: usize,
    ) -> Result<Self> {
        Error::check_limit("the number of ranks on FIFO channels", ranks as u128, MAX_FIFO_RANKS)?;
        workers.as_ref().map(Workers::validate).transpose()?;
        let warps = workers.map_or(4, |workers| workers.warps);
        // Every supported card holds 16 of these warps. A block takes 1 KB more shared memory.
        let resident = (card.shared_memory / (warps * (SLOT_BYTES + 128) + 1024)).min(16 / warps);
        let most = resident * card.multiprocessors / (2 * ranks * sharers).max(1);
        let blocks = workers.map_or((most / sharers.clamp(1, 2)).max(1), |workers| workers.blocks);
        Error::check_limit(
            "the blocks for each peer that fit on the GPU at once",
            blocks as u128,
            most,
        )?;
        Ok(Self { ranks, workers: Workers { blocks, warps } })
    }

    /// The size of each rank's workspace.
    pub fn workspace_bytes(&self) -> usize {
        MAILBOX_BYTES + self.ranks * self.workers.blocks * self.workers.warps * CHANNEL_BYTES
    }

    /// Queues `rank`'s part in an exchange, on the device of its own `workspace`.
    ///
    /// # Safety
    ///
    /// `addresses` must be those of all ranks' workspaces, `workspace` among them. Each must have
    /// [`workspace_bytes`](Self::workspace_bytes) bytes on a 128-byte boundary, start as zeros, be
    /// accessible from this device, and stay valid while `workspace` lives and until this has run.
    pub unsafe fn exchange(
        &self,
        (rank, workspace): (usize, &Tensor),
        addresses: &[u64],
        exchange: Exchange<'_>,
        deadline: Duration,
    ) -> Result<()> {
        exchange.check(self.ranks)?;
        let device = exchange.send.device();
        let cuda =
            device.as_cuda().ok_or_else(|| Error::device("send", workspace.device(), device))?;
        let (gpu, mut access) = (Gpu { cuda, tuning: device.tuning() }, Access::new(cuda));
        access.write(workspace)?;
        let (Workers { blocks, warps }, pieces) =
            (self.workers, Pieces::new(gpu, exchange.send, SLOT_BYTES));
        let params = Params {
            send: DeviceRows::new(&mut access, Access::read, exchange.send)?,
            receive: DeviceRows::new(&mut access, Access::write, exchange.receive)?,
            pieces,
            mailboxes: std::array::from_fn(|peer| addresses.get(peer).copied().unwrap_or(0)),
            send_offsets: access.read(exchange.send_offsets)?,
            receive_offsets: access.write(exchange.receive_offsets)?,
            status: gpu.status_word(),
            deadline_ns: deadline.as_nanos().try_into().unwrap_or(u64::MAX),
            rank: rank as u32,
            ranks: self.ranks as u32,
            channels: (blocks * warps) as u32,
            fingerprint: (exchange.fingerprint() % ((1 << 24) - 3)) as u32,
        };
        // SAFETY: `Params` mirrors `FifoParams`, the caller vouches for the workspaces, and the
        // kernel checks every offset, count and row before it indexes with it.
        unsafe {
            gpu.launch(
                &IMAGE,
                "exchange_records",
                pieces.launch(2 * self.ranks * blocks, warps),
                &params,
            )
        }
    }
}
