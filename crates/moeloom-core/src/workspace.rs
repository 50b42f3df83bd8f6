//! Scratch memory that the caller owns.

use std::sync::{Arc, LazyLock};

use crate::{DType, Device, Error, Result, Shape, Tensor, storage::Storage};

/// Enough for TMA and for whole cache lines.
const ALIGNMENT: usize = 256;

/// Scratch memory for operators that allocate nothing. It holds no state between calls.
#[derive(Debug)]
pub struct Workspace {
    /// `[lines, ALIGNMENT]` bytes, since one dimension could not reach past 4 GiB.
    buffer: Tensor,
}

impl Workspace {
    /// Allocates at least `bytes` bytes.
    pub fn new(bytes: usize, device: &Device) -> Result<Self> {
        let buffer = Tensor::empty(&[bytes.div_ceil(ALIGNMENT), ALIGNMENT], DType::U8, device)?;
        Ok(Self { buffer })
    }

    /// Takes over a contiguous tensor that has no other views and starts on a 16-byte boundary.
    pub fn from_tensor(buffer: Tensor) -> Result<Self> {
        if Arc::strong_count(&buffer.storage) > 1 {
            return Err(Error::InUse);
        }
        if !buffer.is_contiguous() || !buffer.address().is_multiple_of(16) {
            let expected = "a contiguous tensor on a 16-byte boundary";
            return Err(Error::invalid("workspace", expected, format!("{buffer:?}")));
        }
        Ok(Self { buffer })
    }

    /// The capacity.
    pub fn bytes(&self) -> usize {
        self.buffer.bytes()
    }

    /// The device that holds the memory.
    pub fn device(&self) -> &Device {
        self.buffer.device()
    }

    /// The bytes that `layout` takes from its carver. The tensors it gets have no memory.
    pub fn measure<T>(
        device: &Device,
        layout: impl FnOnce(&mut Carver<'_>) -> Result<T>,
    ) -> Result<usize> {
        let mut carver = Carver { buffer: None, device, used: 0 };
        layout(&mut carver)?;
        Ok(carver.used)
    }

    /// Starts handing out this memory to a call that runs on `device`.
    pub fn carver<'a>(&'a mut self, device: &'a Device) -> Result<Carver<'a>> {
        if self.device() != device {
            return Err(Error::device("workspace", device, self.device()));
        }
        if device.tuning().poison {
            self.buffer.fill_bytes(0xFF)?;
        }
        Ok(Carver { buffer: Some(&self.buffer), device, used: 0 })
    }
}

/// Cuts a [`Workspace`] into tensors, so that one function both sizes and lays out its scratch.
#[derive(Debug)]
pub struct Carver<'a> {
    buffer: Option<&'a Tensor>,
    device: &'a Device,
    used: usize,
}

impl Carver<'_> {
    /// The device of the call.
    pub fn device(&self) -> &Device {
        self.device
    }

    /// The next contiguous tensor, with unspecified contents. It must not outlive the call.
    pub fn take(&mut self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let checked = Shape::new(shape)?;
        let start = self.used;
        let end = start as u128 + (checked.elements() * dtype.size()) as u128;
        Error::check_limit("the workspace's size in bytes", end, isize::MAX as usize)?;
        self.used = (end as usize).next_multiple_of(ALIGNMENT);
        let Some(buffer) = self.buffer else {
            static NOTHING: LazyLock<Arc<Storage>> =
                LazyLock::new(|| Storage::new(0, 0, Box::new(())));
            return Ok(Tensor::over(NOTHING.clone(), checked, dtype, self.device));
        };
        if end > buffer.bytes() as u128 {
            let expected = format!("at least {end}: see the operator's `workspace_bytes`");
            return Err(Error::invalid("workspace", expected, format!("{} bytes", buffer.bytes())));
        }
        let tensor = buffer.reinterpret(start, shape, dtype)?;
        let tuning = self.device.tuning();
        Ok(if tensor.device().tuning() == tuning { tensor } else { tensor.with_tuning(tuning) })
    }
}
