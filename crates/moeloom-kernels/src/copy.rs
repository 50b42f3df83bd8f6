//! Copies between layouts and floating-point types.

use moeloom_core::{Result, Tensor};

use crate::expect;

/// Copies `source` to `target`, which have one shape and any strides.
///
/// The dtypes must be equal, or both floating-point.
pub fn copy(source: &Tensor, target: &Tensor) -> Result<()> {
    let converts = source.dtype().is_float() && target.dtype().is_float();
    let dtype = if converts { target.dtype() } else { source.dtype() };
    expect::shaped("target", target, dtype, source.shape())?;
    on_backend!(source.device(), copy::copy(source, target))
}

/// Copies the two halves of each row of `source [T,heads,2W]` to two targets `[T,heads,W]`.
pub fn split(source: &Tensor, halves: [&Tensor; 2]) -> Result<()> {
    let [tokens, heads, both] = source.dims("source")?;
    for half in halves {
        expect::shaped("target", half, source.dtype(), &[tokens, heads, both / 2])?;
    }
    on_backend!(source.device(), copy::split(source, halves))
}
