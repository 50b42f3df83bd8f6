//! Stream-ordered allocation, and copies to and from the host.

use std::sync::Arc;

use cudarc::driver::sys;

use super::{Access, CudaDevice, check, context::RelaxedCapture, stream::create_stream};
use crate::{Error, Result, Tensor};

/// GPU memory, freed in stream order so that queued kernels can still use it.
pub(crate) struct DeviceMemory {
    address: u64,
    device: Arc<CudaDevice>,
}

impl DeviceMemory {
    pub(crate) fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if self.address == 0 {
            return;
        }
        match &mut self.device.state().capture {
            Some(capture) => capture.freed.push(self.address),
            None => self.device.free(self.address),
        }
    }
}

impl CudaDevice {
    pub(crate) fn allocate(self: &Arc<Self>, bytes: usize) -> Result<DeviceMemory> {
        let queue = self.queue()?;
        let address = match (bytes, &queue.state.capture) {
            (0, _) => 0,
            // The graph keeps plain memory alive; allocation nodes would slow every replay.
            (_, Some(_)) => self.allocate_aside(bytes, false)?,
            (_, None) => self.allocate_on(self.stream.0, bytes)?,
        };
        Ok(DeviceMemory { address, device: self.clone() })
    }

    fn allocate_on(&self, stream: sys::CUstream, bytes: usize) -> Result<u64> {
        let (mut address, pool) = (0, self.context.pool.0);
        let exhausted = sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
        // SAFETY: the pool and the stream are live, and the pointer is to a live local.
        unsafe {
            let mut status = sys::cuMemAllocFromPoolAsync(&mut address, bytes, pool, stream);
            if status == exhausted {
                // Pending frees and cached blocks may add up to enough.
                sys::cuStreamSynchronize(stream);
                sys::cuMemPoolTrimTo(pool, 0);
                status = sys::cuMemAllocFromPoolAsync(&mut address, bytes, pool, stream);
            }
            if status == exhausted {
                sys::cuMemPoolTrimTo(pool, 0);
                return Err(Error::OutOfMemory { device: self.to_string(), bytes });
            }
            check(status, format_args!("allocate {bytes} bytes"))?;
        }
        Ok(address)
    }

    /// Allocates without touching this device's stream, which may be under capture.
    pub(super) fn allocate_aside(&self, bytes: usize, zeroed: bool) -> Result<u64> {
        let _relaxed = RelaxedCapture::begin();
        let stream = create_stream(self.context)?;
        let ready = self.allocate_on(stream, bytes).and_then(|address| {
            // SAFETY: the range was just allocated on this stream.
            unsafe {
                if zeroed {
                    check(sys::cuMemsetD8Async(address, 0, bytes, stream), "clear memory")?;
                }
                check(sys::cuStreamSynchronize(stream), "allocate").map(|()| address)
            }
        });
        // SAFETY: nothing else knows the stream.
        unsafe { sys::cuStreamDestroy_v2(stream) };
        ready
    }

    /// The caller holds the state's lock, with no capture in progress.
    pub(super) fn free(&self, address: u64) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: the allocation's last owner is gone, and only this stream has used it.
            unsafe { sys::cuMemFreeAsync(address, self.stream.0) };
        }
    }

    pub(crate) fn upload(&self, bytes: &[u8], target: &Tensor) -> Result<()> {
        let mut access = Access::new(self);
        let address = access.write(target)?;
        let _queue = self.eager_queue("copy from the host")?;
        let (length, stream) = (bytes.len().min(target.span_bytes()), self.stream.0);
        if length == 0 {
            return Ok(());
        }
        // SAFETY: both ranges hold `length` bytes. Pinned memory is read after the call returns,
        // so the stream drains before the borrow ends.
        unsafe {
            let status = sys::cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), length, stream);
            check(status, "copy from the host")?;
            check(sys::cuStreamSynchronize(stream), "run queued work")
        }
    }

    pub(crate) fn download(&self, source: &Tensor, bytes: &mut [u8]) -> Result<()> {
        let mut access = Access::new(self);
        let address = access.read(source)?;
        let queue = self.eager_queue("copy to the host")?;
        let (target, length) = (bytes.as_mut_ptr().cast(), bytes.len().min(source.span_bytes()));
        if length > 0 {
            // SAFETY: both ranges hold `length` bytes, and `finish` waits for the copy.
            let status =
                unsafe { sys::cuMemcpyDtoHAsync_v2(target, address, length, self.stream.0) };
            check(status, "run queued work")?;
        }
        self.finish(&queue)
    }

    pub(crate) fn fill(&self, target: &Tensor, byte: u8) -> Result<()> {
        let mut access = Access::new(self);
        let (address, length) = (access.write(target)?, target.span_bytes());
        let _queue = self.queue()?;
        if length == 0 {
            return Ok(());
        }
        // SAFETY: the range is the tensor's.
        check(unsafe { sys::cuMemsetD8Async(address, byte, length, self.stream.0) }, "fill memory")
    }

    /// Free and total bytes of the card. Memory that the pool has cached counts as used.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let _entered = self.context.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to live locals.
        check(unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) }, "query memory")?;
        Ok((free, total))
    }
}
