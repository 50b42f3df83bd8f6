//! A matrix times a vector, in the defined order of the exact reductions.
//!
//! Lane j of [`LANES`] takes elements j, j + 256, … by fused multiply-add, from 0. Then lane j adds
//! lane j + s, for s = 128, 64, … 1.

use moeloom_core::{DType, Result, Tensor};

use crate::expect;

/// The partial sums of an exact reduction.
pub const LANES: usize = 256;

/// Rows `weights [R,W]` times a contiguous `x [W]`, into `output [R]` of their dtype or f32.
///
/// With `accumulate`, the output is added to the sum before that is rounded.
pub fn matvec(weights: &Tensor, x: &Tensor, output: &Tensor, accumulate: bool) -> Result<()> {
    let ([rows, width], dtype) = (expect::float_rows("weights", weights)?, weights.dtype());
    expect::contiguous("x", x, dtype, &[width])?;
    expect::shaped(
        "output",
        output,
        if output.dtype() == DType::F32 { DType::F32 } else { dtype },
        &[rows],
    )?;
    on_backend!(weights.device(), matvec::matvec(weights, x, output, accumulate))
}
