//! Quantised weights as floating-point values.

use moeloom_core::{Error, QuantizedTensor, Result, Tensor, WeightsRef};

use super::Gpu;

pub(crate) fn dequantize(
    _: Gpu<'_>,
    weights: &QuantizedTensor,
    _indices: Option<&Tensor>,
    _output: &Tensor,
) -> Result<()> {
    Err(unsupported(weights))
}

/// The tensor of plain weights, which are all that the GPU kernels read.
pub(super) fn plain(weights: WeightsRef<'_>) -> Result<&Tensor> {
    match weights {
        WeightsRef::Plain(tensor) => Ok(tensor),
        WeightsRef::Quantized(tensor) => Err(unsupported(tensor)),
    }
}

fn unsupported(weights: &QuantizedTensor) -> Error {
    Error::invalid("weights", "plain ones: CUDA does not support quantised ones", weights.format())
}
