//! Rows of a table, read or written by indices that stay on the device.

use moeloom_core::{DType, Error, Result, Tensor};

use crate::expect;

/// Which way rows move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// `rows[i] = table[indices[i]]`, or NaN for an index out of range.
    Take,
    /// `table[indices[i]] = rows[i]`. An index out of range writes nothing. Indices must not repeat,
    /// or the row's contents are unspecified.
    Put,
}

pub(crate) fn check_words(name: &'static str, words: &Tensor, shape: &[usize]) -> Result<()> {
    if !matches!(words.dtype(), DType::I32 | DType::U32) {
        return Err(Error::dtype(name, "i32 or u32", words.dtype()));
    }
    expect::contiguous(name, words, words.dtype(), shape)
}

/// Moves `rows [T,W]` from or to `table [S,W]`. `indices` is contiguous i32 or u32 `[T]`.
pub fn move_rows(
    direction: Direction,
    table: &Tensor,
    indices: &Tensor,
    rows: &Tensor,
) -> Result<()> {
    let ([_, width], [count]) = (expect::float_rows("table", table)?, indices.dims("indices")?);
    check_words("indices", indices, &[count])?;
    expect::rows("rows", rows, table.dtype(), &[count, width])?;
    on_backend!(table.device(), indexed::move_rows(direction, table, indices, rows))
}

/// Adds 1 to each of the contiguous i32 or u32 `counters`, wrapping.
pub fn increment(counters: &Tensor) -> Result<()> {
    check_words("counters", counters, counters.shape())?;
    on_backend!(counters.device(), indexed::increment(counters))
}
