//! What transports need: other GPUs' access to this one's memory, and the raw stream.

use cudarc::driver::sys;

use super::{CudaDevice, check};
use crate::Result;

impl CudaDevice {
    /// The GPU's number.
    pub fn ordinal(&self) -> usize {
        self.context.ordinal
    }

    /// Lets kernels on `peer`'s GPU read and write this GPU's tensors.
    pub fn share_memory_with(&self, peer: &CudaDevice) -> Result<()> {
        if peer.ordinal() == self.ordinal() {
            return Ok(());
        }
        // A `CUmemAccessDesc`, whose field names vary between CUDA versions: a device, its number,
        // and the right to read and write.
        let access = [1, peer.ordinal() as i32, 3];
        let _entered = self.context.enter()?;
        // SAFETY: the pool is live, and `access` has the layout of one descriptor.
        let status =
            unsafe { sys::cuMemPoolSetAccess(self.context.pool.0, access.as_ptr().cast(), 1) };
        check(status, format_args!("give {peer} access to the memory of {self}"))
    }

    /// Whether a graph is being captured from this stream.
    pub fn is_capturing(&self) -> bool {
        self.state().capture.is_some()
    }

    /// Whether all queued work has run. It never waits for that work.
    pub fn is_idle(&self) -> Result<bool> {
        let _queue = self.eager_queue("query the stream")?;
        // SAFETY: the stream is live.
        match unsafe { sys::cuStreamQuery(self.stream.0) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check(status, "run queued work").map(|()| true),
        }
    }

    /// Calls `work` with the `CUstream` and its context current, for another library to queue on.
    ///
    /// It is an error during a capture. `work` must not use this device or drop its tensors.
    pub fn with_stream<T>(&self, work: impl FnOnce(usize) -> Result<T>) -> Result<T> {
        let _queue = self.eager_queue("lend the stream")?;
        work(self.stream.0 as usize)
    }
}
