//! Quantised weights as floating-point values.

use moeloom_core::{DType, QuantizedTensor, Result, Tensor};
use moeloom_kernels::dequantize as kernel;

use crate::{check, row_maps::read_parameters};

/// The values that `weights` stand for, computed in f32 and rounded once to `dtype`.
///
/// Products decode their weights themselves, so this is for inspection and for small tensors.
///
/// ```
/// use moeloom_ops::{DType, Device, QuantizedTensor, Tensor, dequantize};
///
/// let values = Tensor::from_slice(&[0x38u8, 0xC0], &[1, 2], &Device::cpu())?;
/// let scales = Tensor::from_slice(&[3f32], &[1, 1], &Device::cpu())?;
/// let weights = QuantizedTensor::from_fp8(values, scales)?;
/// assert_eq!(dequantize(&weights, DType::F32)?.to_vec::<f32>()?, [3., -6.]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn dequantize(weights: &QuantizedTensor, dtype: DType) -> Result<Tensor> {
    let output = Tensor::empty(weights.shape(), check::float_dtype(dtype)?, weights.device())?;
    kernel::dequantize(weights, &output).map(|()| output)
}

/// Like [`take_rows`](crate::take_rows) from a quantised `table [S,W]`, giving `[T,W]` of `dtype`.
pub fn dequantize_rows(table: &QuantizedTensor, indices: &Tensor, dtype: DType) -> Result<Tensor> {
    let ([_, _], [count]) = (table.data().dims("table")?, indices.dims("indices")?);
    let shape = [count, table.shape()[1]];
    let output = Tensor::empty(&shape, check::float_dtype(dtype)?, table.device())?;
    let indices = read_parameters("indices", indices, table.data())?;
    kernel::dequantize_rows(table, &indices, &output).map(|()| output)
}
