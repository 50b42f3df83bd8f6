//! Quantised weights as floating-point values.

use moeloom_core::{DType, Error, QuantizedTensor, Result, Tensor};

use crate::{expect, indexed::check_words};

/// Decodes `weights` into `output`, which has their shape, dense rows and any floating-point dtype.
///
/// Each weight is computed in f32 and rounded once to that dtype.
pub fn dequantize(weights: &QuantizedTensor, output: &Tensor) -> Result<()> {
    expect::rows("output", output, float(output)?, weights.shape())?;
    on_backend!(weights.device(), dequantize::dequantize(weights, None, output))
}

/// Decodes the rows of `table [S,W]` at the contiguous i32 or u32 `indices [T]` into rows
/// `output [T,W]`. An index out of range gives NaN.
pub fn dequantize_rows(table: &QuantizedTensor, indices: &Tensor, output: &Tensor) -> Result<()> {
    let ([_, _], [count]) = (table.data().dims("table")?, indices.dims("indices")?);
    check_words("indices", indices, &[count])?;
    expect::rows("output", output, float(output)?, &[count, table.shape()[1]])?;
    on_backend!(table.device(), dequantize::dequantize(table, Some(indices), output))
}

fn float(output: &Tensor) -> Result<DType> {
    let wrong = || Error::dtype("output", "f32, f16 or bf16", output.dtype());
    Some(output.dtype()).filter(|dtype| dtype.is_float()).ok_or_else(wrong)
}
