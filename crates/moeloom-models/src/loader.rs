//! Bringing named tensors onto a device, or only surveying them.

use moeloom_ops::{
    DType, Device, FP8_SCALE_BLOCK, Quantization, QuantizedTensor, Tensor, Weights, cast, copy,
    dequantize,
};

use crate::Result;

/// Named weights, on any device and with any strides.
pub(crate) trait Source {
    fn contains(&mut self, name: &str) -> Result<bool>;
    /// The weights `name` in their stored form, which must have this shape.
    fn weights(&mut self, name: &str, shape: &[usize]) -> Result<Weights>;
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

/// Quantised CPU weights of any shape that take the memory of one row.
pub(crate) fn quantized_placeholder(shape: &[usize], format: Quantization) -> Result<Weights> {
    quantized(format, shape, |shape, dtype| {
        let last = shape.len() - 1;
        let strides: Vec<_> = (0..=last).map(|axis| usize::from(axis == last)).collect();
        Ok(Tensor::zeros(&shape[last..], dtype, &Device::cpu())?.as_strided(shape, &strides, 0)?)
    })
}

/// Quantised weights of `shape`. `make` gives their u8 data, and any f32 scales.
pub(crate) fn quantized(
    format: Quantization,
    shape: &[usize],
    mut make: impl FnMut(&[usize], DType) -> Result<Tensor>,
) -> Result<Weights> {
    let (&width, outer) = shape.split_last().unwrap_or((&0, &[]));
    let data = make(&[outer, &[format.row_bytes(width)?]].concat(), DType::U8)?;
    Ok(Weights::from(match format {
        Quantization::Fp8 => {
            QuantizedTensor::from_fp8(data, make(&scale_shape(shape), DType::F32)?)?
        }
        _ => QuantizedTensor::from_blocks(format, data)?,
    }))
}

/// The shape of the scales of FP8 weights.
pub(crate) fn scale_shape(shape: &[usize]) -> Vec<usize> {
    let mut blocks = shape.to_vec();
    blocks.iter_mut().rev().take(2).for_each(|extent| *extent = extent.div_ceil(FP8_SCALE_BLOCK));
    blocks
}

/// Whether `weights` can be cut, or be followed by more rows, after a multiple of `rows`.
pub(crate) fn divides_at(weights: &Weights, rows: usize) -> bool {
    weights.format() != Some(Quantization::Fp8) || rows.is_multiple_of(FP8_SCALE_BLOCK)
}

impl Loader<'_> {
    /// The weights `name`. On the CPU they are not copied, unless they are plain in another dtype.
    pub(crate) fn whole(&mut self, name: &str, shape: &[usize]) -> Result<Weights> {
        let stored = self.source.weights(name, shape)?;
        self.joined(&[stored], shape)
    }

    /// The small tensor `name` in the loader's dtype, however it is stored.
    pub(crate) fn plain(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let stored = self.source.weights(name, shape)?;
        self.concatenate(&[self.decoded(&stored)?], shape, self.dtype)
    }

    /// The rows of `parts`, one part after another, as weights of `shape`.
    ///
    /// Quantised parts stay so if all have one format. Within a matrix, FP8 ones must meet where
    /// [`divides_at`] allows.
    pub(crate) fn joined(&mut self, parts: &[Weights], shape: &[usize]) -> Result<Weights> {
        let agreed = |&format: &_| parts.iter().all(|part| part.format() == Some(format));
        let Some(format) = parts[0].format().filter(agreed) else {
            let parts = parts.iter().map(|part| self.decoded(part)).collect::<Result<Vec<_>>>()?;
            return Ok(self.concatenate(&parts, shape, self.dtype)?.into());
        };
        if self.device.is_none() {
            let weights = quantized_placeholder(shape, format)?;
            (self.made)(weights.bytes());
            return Ok(weights);
        }
        quantized(format, shape, |shape, dtype| {
            let stored = parts.iter().filter_map(|part| match part {
                Weights::Quantized(part) if dtype == DType::U8 => Some(part.data().clone()),
                Weights::Quantized(part) => part.scales().cloned(),
                Weights::Plain(_) => None,
            });
            self.concatenate(&stored.collect::<Vec<_>>(), shape, dtype)
        })
    }

    /// Floating-point values for weights that cannot be used in their stored form.
    pub(crate) fn decoded(&self, weights: &Weights) -> Result<Tensor> {
        match weights {
            Weights::Plain(tensor) => Ok(tensor.clone()),
            _ if self.device.is_none() => placeholder(weights.shape(), DType::F32),
            Weights::Quantized(weights) => Ok(dequantize(weights, DType::F32)?),
        }
    }

    fn concatenate(&mut self, parts: &[Tensor], shape: &[usize], dtype: DType) -> Result<Tensor> {
        let tensor = match (self.device, parts) {
            (None, _) => placeholder(shape, dtype)?,
            (Some(device), [only]) => cast(only, dtype)?.to_device(device)?.reshape(shape)?,
            (Some(device), _) => {
                let (whole, mut offset) = (Tensor::empty(shape, dtype, device)?, 0);
                for part in parts {
                    let target = whole.reinterpret(offset, part.shape(), dtype)?;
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
        let stored = self.source.weights(name, shape)?;
        let stored = self.decoded(&stored)?;
        (self.made)(stored.elements() * DType::F32.size());
        let Some(device) = self.device else { return placeholder(shape, DType::F32) };
        let values: Vec<f32> = stored.to_f32()?.into_iter().map(change).collect();
        Ok(Tensor::from_slice(&values, shape, device)?)
    }
}
