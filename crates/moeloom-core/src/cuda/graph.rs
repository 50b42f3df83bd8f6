//! Capturing work once and replaying it.

use std::{
    ptr,
    sync::Arc,
    thread::{self, ThreadId},
};

use cudarc::driver::sys;

use super::{CudaDevice, Handle, check};
use crate::{DType, Device, Result, Tensor, storage::Storage};

/// What a capture in progress has to remember.
pub(super) struct Capture {
    pub(super) thread: ThreadId,
    /// The memory that the recorded work uses.
    pub(super) used: Vec<Arc<Storage>>,
    /// Allocations dropped meanwhile, whose frees must not be recorded.
    pub(super) freed: Vec<u64>,
    /// The largest of [`CudaDevice::scratch`] so far.
    scratch: Option<Tensor>,
}

/// Recorded work. It keeps alive every tensor that the work uses.
pub struct Graph {
    executable: Handle<sys::CUgraphExec>,
    device: Arc<CudaDevice>,
    _used: Vec<Arc<Storage>>,
}

/// Ends the capture even if the recorded closure panics.
struct Recording<'a>(Option<&'a Arc<CudaDevice>>);

impl CudaDevice {
    /// Records the operators that `work` calls on this thread, without running them.
    ///
    /// Tensors that `work` returns get their values at each [`Graph::replay`]. Other threads that
    /// use this device wait until the capture ends, so `work` must not wait for them.
    pub fn capture<T>(self: &Arc<Self>, work: impl FnOnce() -> Result<T>) -> Result<(Graph, T)> {
        let mut queue = self.eager_queue("start a capture")?;
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is live.
        unsafe {
            // Earlier frees must be complete before the capture's allocations can reuse them.
            check(sys::cuStreamSynchronize(self.stream.0), "run queued work")?;
            check(sys::cuStreamBeginCapture_v2(self.stream.0, mode), "start a capture")?;
        }
        let thread = thread::current().id();
        queue.state.capture =
            Some(Capture { thread, used: Vec::new(), freed: Vec::new(), scratch: None });
        drop(queue);

        let mut recording = Recording(Some(self));
        let outcome = work();
        recording.0 = None;
        let graph = self.end_capture();
        let value = outcome?;
        Ok((graph?, value))
    }

    /// At least `bytes` bytes on `device`, which is this stream, for work that is queued at once.
    ///
    /// A graph keeps all of its memory, so during a capture a later call may get the same bytes.
    pub fn scratch(&self, bytes: usize, device: &Device) -> Result<Tensor> {
        // One dimension could not reach past 4 GiB.
        const LINE: usize = 256;
        let kept = self.queue()?.state.capture.as_ref().and_then(|capture| capture.scratch.clone());
        if let Some(kept) = kept.as_ref().filter(|kept| kept.bytes() >= bytes) {
            return Ok(kept.clone());
        }
        let scratch = Tensor::empty(&[bytes.div_ceil(LINE), LINE], DType::U8, device)?;
        if let Some(capture) = &mut self.queue()?.state.capture {
            // `kept` outlives the lock, which freeing it would take.
            capture.scratch = Some(scratch.clone());
        }
        Ok(scratch)
    }

    fn end_capture(self: &Arc<Self>) -> Result<Graph> {
        let entered = self.context.enter();
        let mut state = self.state();
        let capture = state.capture.take().expect("only the thread that began a capture ends it");
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the stream is live, and the pointer is to a live local.
        let status = unsafe { sys::cuStreamEndCapture(self.stream.0, &mut graph) };
        capture.freed.iter().for_each(|&address| self.free(address));
        // Dropping `capture` can free memory, which takes this lock.
        drop(state);
        self.capture_ended.notify_all();
        let _entered = entered?;
        check(status, "capture a graph")?;
        // SAFETY: `graph` is this function's own, and the executable does not depend on it.
        let status = unsafe {
            let status = sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0);
            sys::cuGraphDestroy(graph);
            status
        };
        check(status, "build a graph")?;
        Ok(Graph { executable: Handle(executable), device: self.clone(), _used: capture.used })
    }
}

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        if let Some(device) = self.0 {
            drop(device.end_capture());
        }
    }
}

impl Graph {
    /// Queues the recorded work, on the tensors' current contents.
    pub fn replay(&self) -> Result<()> {
        let _queue = self.device.eager_queue("replay a graph")?;
        // SAFETY: the graph and all of its memory are live, and the queue serialises its users.
        check(
            unsafe { sys::cuGraphLaunch(self.executable.0, self.device.stream.0) },
            "replay a graph",
        )
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if let Ok(_entered) = self.device.context.enter() {
            // SAFETY: the driver defers this past replays in flight.
            unsafe { sys::cuGraphExecDestroy(self.executable.0) };
        }
    }
}
