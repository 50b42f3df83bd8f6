//! An NCCL communicator whose every wait has a deadline.

use std::{ptr, sync::Arc, thread, time::Duration};

use moeloom_autograd::{
    Result, Tensor,
    cuda::{Access, CudaDevice},
};

use super::library::{self, Config, Functions, IN_PROGRESS, UINT8, UniqueId};
use crate::{
    Placement,
    transport::{Deadline, failure},
};

/// This rank's end of NCCL.
pub struct Communicator {
    functions: &'static Functions,
    /// Null once it has been aborted.
    handle: library::Communicator,
    cuda: Arc<CudaDevice>,
    deadline: Duration,
}

// SAFETY: any thread may use a communicator, one at a time, which `&mut self` ensures.
unsafe impl Send for Communicator {}

impl Communicator {
    pub(super) fn connect(
        placement: &Placement,
        cuda: &Arc<CudaDevice>,
        deadline: Duration,
    ) -> Result<Self> {
        let (functions, mut id) = (Functions::get()?, UniqueId([0; 128]));
        if placement.rank == 0 {
            // SAFETY: the pointer is to a live local.
            let status = cuda.with_stream(|_| Ok(unsafe { (functions.unique_id)(&mut id) }))?;
            functions.check(status, "make an id")?;
        }
        placement.share(&mut id.0, deadline)?;
        let mut own = Self { functions, handle: ptr::null_mut(), cuda: cuda.clone(), deadline };
        let (ranks, rank, config) =
            (placement.ranks as i32, placement.rank as i32, &mut Config::non_blocking());
        let started = cuda.with_stream(|_| {
            // SAFETY: the pointers are to live values, and the GPU's context is current.
            let status = unsafe { (functions.init)(&mut own.handle, ranks, id, rank, config) };
            functions.check(status, "start")?;
            own.wait("the other ranks to connect", || Ok(true))
        });
        started.inspect_err(|_| own.abort()).map(|()| own)
    }

    /// Sends the bytes of `outgoing[r]` to each rank r and fills `incoming[r]` from it, then waits
    /// for both. All are contiguous. An error ends the communicator.
    pub(super) fn transfer(&mut self, outgoing: &[Tensor], incoming: &[Tensor]) -> Result<()> {
        if self.handle.is_null() {
            return Err(failure("an earlier exchange ended the NCCL communicator"));
        }
        let (cuda, functions) = (self.cuda.clone(), self.functions);
        let (mut access, mut transfers) = (Access::new(&cuda), Vec::new());
        for (peer, (outgoing, incoming)) in (0..).zip(outgoing.iter().zip(incoming)) {
            transfers.push((functions.send, access.read(outgoing)?, outgoing.bytes(), peer));
            transfers.push((functions.receive, access.write(incoming)?, incoming.bytes(), peer));
        }
        transfers.retain(|&(_, _, bytes, _)| bytes > 0);
        let queued = cuda.with_stream(|stream| {
            let mut statuses = Vec::new();
            // SAFETY: the communicator is live. The leases keep the buffers until the stream has
            // drained or the communicator has been aborted.
            unsafe {
                statuses.push((functions.group_start)());
                for &(transfer, address, bytes, peer) in &transfers {
                    statuses.push(transfer(address, bytes, UINT8, peer, self.handle, stream));
                }
                statuses.push((functions.group_end)());
            }
            statuses
                .into_iter()
                .try_for_each(|status| functions.check(status, "queue a transfer"))?;
            self.wait("the other ranks", || Ok(true))
        });
        queued
            .and_then(|()| self.wait("the other ranks", || cuda.is_idle()))
            .inspect_err(|_| self.abort())
    }

    /// Waits until NCCL has no call in progress and `is_done` holds.
    fn wait(&self, awaited: &str, is_done: impl Fn() -> Result<bool>) -> Result<()> {
        let deadline = Deadline::after(self.deadline);
        loop {
            let mut state = 0;
            // SAFETY: the communicator is live, and the pointer is to a live local.
            let status = unsafe { (self.functions.state)(self.handle, &mut state) };
            self.functions.check(status, "report its state")?;
            self.functions.check(state, "reach the other ranks")?;
            if state != IN_PROGRESS && is_done()? {
                return Ok(());
            }
            deadline.left(awaited)?;
            thread::yield_now();
        }
    }

    /// Stops any kernel that still waits for a peer, and frees the communicator.
    fn abort(&mut self) {
        let handle = std::mem::replace(&mut self.handle, ptr::null_mut());
        if !handle.is_null() {
            // SAFETY: the communicator is live, and is not used again.
            unsafe { (self.functions.abort)(handle) };
        }
    }
}

impl Drop for Communicator {
    /// The last sends may still be on their way, so they get until the deadline to leave.
    fn drop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: the communicator is live, and takes no more transfers.
            let status = unsafe { (self.functions.finalize)(self.handle) };
            if self.functions.check(status, "finish").is_ok() {
                drop(self.wait("the last transfers", || Ok(true)));
            }
        }
        self.abort();
    }
}
