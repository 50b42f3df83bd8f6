//! The first maximum of each row.

use moeloom_core::{DType, Error, Result, Tensor};

use crate::expect;

/// The widest row whose indices an f32 holds exactly.
pub const MAX_PAIR_WIDTH: usize = 1 << 24;

/// For rows `logits [M,N]`, writes each row's index to an i32 or i64 `output [M,1]`, or its
/// maximum and index to the f32 rows `output [M,2]`.
///
/// Ties go to the lowest index and NaN never wins. A row with nothing above −∞ gives (−∞, 0).
pub fn argmax(logits: &Tensor, output: &Tensor) -> Result<()> {
    let [rows, width] = expect::float_rows("logits", logits)?;
    if width == 0 {
        return Err(Error::shape("logits", "rows of at least one value", logits.shape()));
    }
    let (columns, limit, what) = match output.dtype() {
        DType::I64 => (1, width, ""),
        DType::I32 => (1, 1 << 31, "the width of logits with i32 indices"),
        DType::F32 => (2, MAX_PAIR_WIDTH, "the width of logits with f32 indices"),
        other => return Err(Error::dtype("output", "i32, i64 or f32", other)),
    };
    Error::check_limit(what, width as u128, limit)?;
    expect::rows("output", output, output.dtype(), &[rows, columns])?;
    on_backend!(logits.device(), argmax::argmax(logits, output))
}
