//! One stream of one GPU, and the queue that threads take turns on.

use std::{
    collections::BTreeMap,
    fmt, ptr,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
};

use cudarc::driver::sys;

use super::{
    Handle, Properties, check,
    context::{Context, Entered},
    graph::Capture,
    timing::Event,
};
use crate::{Backend, Device, Error, Result};

/// The number of 32-bit words at [`CudaDevice::sync_words`].
pub const SYNC_WORDS: usize = 1 << 16;

/// The status word has a line to itself, before the sync words.
const STATUS_BYTES: usize = 256;
const CONTROL_BYTES: usize = STATUS_BYTES + 4 * SYNC_WORDS;

/// A CUDA stream, with the small fixed state that its kernels share.
pub struct CudaDevice {
    pub(super) context: &'static Context,
    pub(super) stream: Handle<sys::CUstream>,
    origin: Origin,
    control: u64,
    state: Mutex<State>,
    pub(super) capture_ended: Condvar,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Shared,
    Owned,
    Foreign,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) capture: Option<Capture>,
    /// While profiling: each kernel's name, with the event recorded after it.
    pub(super) profile: Option<Vec<(String, Event)>>,
}

/// The right to put work on the stream, with its context current.
pub(super) struct Queue<'a> {
    pub(super) state: MutexGuard<'a, State>,
    _entered: Entered,
}

impl CudaDevice {
    pub(crate) fn shared(ordinal: usize) -> Result<Arc<Self>> {
        static OPEN: Mutex<BTreeMap<usize, Arc<CudaDevice>>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = open.get(&ordinal) {
            return Ok(device.clone());
        }
        let context = Box::leak(Box::new(Context::open(ordinal)?));
        let device = Self::on_stream(context, create_stream(context)?, Origin::Shared)?;
        open.insert(ordinal, device.clone());
        Ok(device)
    }

    pub(crate) fn with_new_stream(&self) -> Result<Arc<Self>> {
        Self::on_stream(self.context, create_stream(self.context)?, Origin::Owned)
    }

    /// A device that queues its work on another library's stream.
    ///
    /// # Safety
    ///
    /// `stream` must be a `CUstream` of GPU `ordinal`'s primary context that outlives the device
    /// and its tensors. A graph captured from it must not run beside this device's other work,
    /// because they share the [`sync_words`](Self::sync_words).
    pub unsafe fn from_foreign_stream(ordinal: usize, stream: usize) -> Result<Device> {
        let context = Self::shared(ordinal)?.context;
        let cuda = Self::on_stream(context, stream as sys::CUstream, Origin::Foreign)?;
        Ok(Device::new(Backend::Cuda(cuda)))
    }

    fn on_stream(
        context: &'static Context,
        stream: sys::CUstream,
        origin: Origin,
    ) -> Result<Arc<Self>> {
        let _entered = context.enter()?;
        let (state, capture_ended) = Default::default();
        let mut device =
            Self { context, stream: Handle(stream), origin, control: 0, state, capture_ended };
        device.control = device.allocate_aside(CONTROL_BYTES, true)?;
        Ok(Arc::new(device))
    }

    /// The card's properties.
    pub fn properties(&self) -> &Properties {
        &self.context.properties
    }

    /// The address of the word in which a kernel reports a fault: 1 for a missed deadline, and 2
    /// to 4 for those of `records/stage.cuh`.
    pub fn status_word(&self) -> u64 {
        self.control
    }

    /// The address of [`SYNC_WORDS`] counters that never move and are 0 between kernels.
    ///
    /// A kernel may use them once its predecessor has finished, and must leave them 0. That spares
    /// every launch a memset.
    pub fn sync_words(&self) -> u64 {
        self.control + STATUS_BYTES as u64
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits out any other thread's capture, which would otherwise record this thread's work.
    pub(super) fn queue(&self) -> Result<Queue<'_>> {
        let taken = |state: &mut State| {
            state.capture.as_ref().is_some_and(|capture| capture.thread != thread::current().id())
        };
        let state = self.capture_ended.wait_while(self.state(), taken);
        let state = state.unwrap_or_else(PoisonError::into_inner);
        Ok(Queue { state, _entered: self.context.enter()? })
    }

    /// Like `queue`, for work that involves the host and so cannot be captured.
    pub(super) fn eager_queue(&self, action: &str) -> Result<Queue<'_>> {
        let queue = self.queue()?;
        if queue.state.capture.is_some() {
            let reason = "a graph is being captured".into();
            return Err(Error::Cuda { action: action.into(), reason });
        }
        Ok(queue)
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.finish(&self.eager_queue("synchronise")?)
    }

    /// Drains the stream, then reports and clears any fault.
    pub(super) fn finish(&self, _queue: &Queue<'_>) -> Result<()> {
        let (stream, mut status) = (self.stream.0, 0u32);
        // SAFETY: the control block is live, and the stream drains before `status` is read.
        unsafe {
            let target = (&raw mut status).cast();
            check(sys::cuMemcpyDtoHAsync_v2(target, self.control, 4, stream), "run queued work")?;
            check(sys::cuStreamSynchronize(stream), "run queued work")?;
        }
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the range is the control block, whose counters the fault may have left dirty.
        let cleared = unsafe { sys::cuMemsetD8Async(self.control, 0, CONTROL_BYTES, stream) };
        check(cleared, "clear a fault")?;
        let reason = match status {
            2 => "found that the ranks disagree on the layout of their records",
            3 => "found that more records were sent to a rank than its receive buffer holds",
            4 => "found a map entry or an offset out of range",
            _ => "missed its deadline waiting for other work",
        };
        Err(Error::Fault { device: self.to_string(), reason })
    }
}

pub(super) fn create_stream(context: &Context) -> Result<sys::CUstream> {
    let _entered = context.enter()?;
    let mut stream = ptr::null_mut();
    let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
    // SAFETY: the pointer is to a live local.
    check(unsafe { sys::cuStreamCreate(&mut stream, flags) }, "create a stream")?;
    Ok(stream)
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        let Ok(_entered) = self.context.enter() else { return };
        // SAFETY: nothing else refers to either, and the driver defers both past queued work.
        unsafe {
            if self.control != 0 {
                sys::cuMemFreeAsync(self.control, self.stream.0);
            }
            if self.origin != Origin::Foreign {
                sys::cuStreamDestroy_v2(self.stream.0);
            }
        }
    }
}

impl fmt::Display for CudaDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{}", self.context.ordinal)?;
        match self.origin {
            Origin::Shared => Ok(()),
            Origin::Owned | Origin::Foreign => write!(f, " (stream {:p})", self.stream.0),
        }
    }
}
