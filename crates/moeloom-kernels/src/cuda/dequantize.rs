//! Quantised weights as floating-point values.

use moeloom_core::{Error, QuantizedTensor, Result, Tensor};

use super::Gpu;

pub(crate) fn dequantize(
    _: Gpu<'_>,
    weights: &QuantizedTensor,
    _indices: Option<&Tensor>,
    _output: &Tensor,
) -> Result<()> {
    Err(unsupported(weights))
}

pub(crate) fn unsupported(weights: &QuantizedTensor) -> Error {
    Error::invalid("weights", "plain ones: CUDA does not support quantised ones", weights.format())
}
