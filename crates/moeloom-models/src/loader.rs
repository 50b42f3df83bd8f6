//! Bringing named tensors onto a device, or only surveying them.

use moeloom_ops::{DType, Device, Tensor, cast, copy};

use crate::{Checkpoint, Result};

/// Named floating-point tensors, on any device and with any strides.
pub(crate) trait Source {
    fn contains(&mut self, name: &str) -> Result<bool>;
    /// The tensor `name`, which must have this shape.
    fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Tensor>;
}

impl Source for Checkpoint {
    fn contains(&mut self, name: &str) -> Result<bool> {
        Checkpoint::contains(self, name)
    }

    fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        Checkpoint::tensor(self, name, shape)
    }
}

const PAGE: usize = 4096;

/// What stands before `layers`: in a text model, in a multimodal one, and in one with no head.
pub(crate) const PREFIXES: [&str; 4] = ["model.", "model.language_model.", "language_model.", ""];

/// Makes a model's tensors from a [`Source`].
pub(crate) struct Loader<'a> {
    pub source: &'a mut dyn Source,
    pub dtype: DType,
    /// `None` makes a survey, which checks names and shapes but gives placeholders.
    pub device: Option<&'a Device>,
    /// Told the bytes of each tensor that is made.
    pub made: &'a mut dyn FnMut(usize),
}

/// A CPU tensor of any shape that takes no memory.
pub(crate) fn placeholder(shape: &[usize], dtype: DType) -> Result<Tensor> {
    Ok(Tensor::zeros(&[1], dtype, &Device::cpu())?.as_strided(shape, &vec![0; shape.len()], 0)?)
}

impl Loader<'_> {
    /// The tensor `name`. On the CPU, one that is stored in the loader's dtype is not copied.
    pub(crate) fn whole(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let stored = self.source.tensor(name, shape)?;
        self.joined(&[stored], shape)
    }

    /// The elements of `parts`, one part after another, as a tensor of `shape`.
    pub(crate) fn joined(&mut self, parts: &[Tensor], shape: &[usize]) -> Result<Tensor> {
        let tensor = match (self.device, parts) {
            (None, _) => placeholder(shape, self.dtype)?,
            (Some(device), [only]) => cast(only, self.dtype)?.to_device(device)?.reshape(shape)?,
            (Some(device), _) => {
                let (whole, mut offset) = (Tensor::empty(shape, self.dtype, device)?, 0);
                for part in parts {
                    let target = whole.reinterpret(offset, part.shape(), self.dtype)?;
                    copy(&part.to_device(device)?, &target)?;
                    offset += target.bytes();
                }
                whole
            }
        };
        if self.device.is_some_and(Device::is_cpu) {
            // Mapped pages are brought in now, or the first tokens would wait for each expert.
            std::hint::black_box(
                tensor.host_bytes()?.iter().step_by(PAGE).fold(0, |any, byte| any | byte),
            );
        }
        (self.made)(tensor.bytes());
        Ok(tensor)
    }

    /// The small tensor `name` in f32, with `change` applied to each value.
    pub(crate) fn parameters(
        &mut self,
        name: &str,
        shape: &[usize],
        change: fn(f32) -> f32,
    ) -> Result<Tensor> {
        let stored = self.source.tensor(name, shape)?;
        (self.made)(stored.elements() * DType::F32.size());
        let Some(device) = self.device else { return placeholder(shape, DType::F32) };
        let values: Vec<f32> = stored.to_f32()?.into_iter().map(change).collect();
        Ok(Tensor::from_slice(&values, shape, device)?)
    }
}
