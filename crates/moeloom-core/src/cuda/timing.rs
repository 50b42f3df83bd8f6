//! Measuring GPU time with events.

use std::{ptr, time::Duration};

use cudarc::driver::{result, sys};

use super::{CudaDevice, Handle, check, describe};
use crate::{Error, Result};

/// A point in a stream.
pub(super) struct Event(Handle<sys::CUevent>);

impl Event {
    /// The caller holds the device's queue.
    pub(super) fn record(device: &CudaDevice) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        check(unsafe { sys::cuEventCreate(&mut handle, 0) }, "create an event")?;
        let event = Self(Handle(handle));
        // SAFETY: the event and the stream are live.
        check(unsafe { sys::cuEventRecord(handle, device.stream.0) }, "record an event")?;
        Ok(event)
    }

    fn since(&self, earlier: &Self) -> Result<Duration> {
        // SAFETY: both events are live.
        let elapsed = unsafe { result::event::elapsed(earlier.0.0, self.0.0) };
        let failed = |error| Error::Cuda { action: "read a timer".into(), reason: describe(error) };
        Ok(Duration::from_secs_f32(elapsed.map_err(failed)?.max(0.0) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the event's only owner.
        unsafe { sys::cuEventDestroy_v2(self.0.0) };
    }
}

impl CudaDevice {
    fn mark(&self) -> Result<Event> {
        let _queue = self.eager_queue("record an event")?;
        Event::record(self)
    }

    /// The GPU time of each of `repeats` calls of `step`, queued back to back.
    pub fn time_each(
        &self,
        repeats: usize,
        mut step: impl FnMut() -> Result<()>,
    ) -> Result<Vec<Duration>> {
        let _entered = self.context.enter()?;
        let mut marks = vec![self.mark()?];
        for _ in 0..repeats {
            step()?;
            marks.push(self.mark()?);
        }
        self.synchronize()?;
        marks.windows(2).map(|pair| pair[1].since(&pair[0])).collect()
    }

    /// The name and GPU time of each kernel that `work` launches, with no overlap between them.
    ///
    /// A time includes any wait for the host, so queue other work first.
    pub fn profile(&self, work: impl FnOnce() -> Result<()>) -> Result<Vec<(String, Duration)>> {
        let _entered = self.context.enter()?;
        let mut previous = self.mark()?;
        self.state().profile = Some(Vec::new());
        let outcome = work();
        let launches = self.state().profile.take().unwrap_or_default();
        outcome?;
        self.synchronize()?;
        let timed = launches.into_iter().map(|(name, event)| {
            let time = event.since(&previous)?;
            previous = event;
            Ok((name, time))
        });
        timed.collect()
    }
}
