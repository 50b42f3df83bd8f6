//! A matrix times a vector, in the defined order of the exact reductions.
//!
//! Lane j of [`LANES`] takes elements j, j + 256, … by fused multiply-add, from 0. Then lane j adds
//! lane j + s, for s = 128, 64, … 1.

use moeloom_core::{DType, Error, Result, Tensor, WeightsRef};

use crate::expect;

/// The partial sums of an exact reduction.
pub const LANES: usize = 256;

/// Rows `weights [R,W]` times a contiguous `x [W]`, into `output [R]` of their dtype or f32.
///
/// With `accumulate`, the output is added to the sum before that is rounded. Quantised weights take
/// the dtype of `x`, and their sums have no defined order.
pub fn matvec(
    weights: WeightsRef<'_>,
    x: &Tensor,
    output: &Tensor,
    accumulate: bool,
) -> Result<()> {
    let ([rows, width], dtype) = match weights.plain() {
        Some(plain) => (expect::float_rows("weights", plain)?, plain.dtype()),
        None if x.dtype().is_float() => (weights.dims("weights")?, x.dtype()),
        None => return Err(Error::dtype("x", "f32, f16 or bf16", x.dtype())),
    };
    expect::contiguous("x", x, dtype, &[width])?;
    expect::shaped(
        "output",
        output,
        if output.dtype() == DType::F32 { DType::F32 } else { dtype },
        &[rows],
    )?;
    on_backend!(weights.device(), matvec::matvec(weights, x, output, accumulate))
}
