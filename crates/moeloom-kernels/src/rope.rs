//! Rotary position embedding.

use moeloom_core::{DType, Error, Result, Tensor};

use crate::expect;

/// Turns rows `values [T,heads,d]` in place: for i below `n_rot / 2`, channels i and `i + n_rot / 2`
/// by `position / theta^(2i / n_rot)`. `positions` is contiguous u32 `[T]`.
pub fn rope(values: &Tensor, positions: &Tensor, n_rot: usize, theta: f64) -> Result<()> {
    let [tokens, _, width] = expect::float_heads("x", values)?;
    expect::contiguous("positions", positions, DType::U32, &[tokens])?;
    if !n_rot.is_multiple_of(2) || n_rot > width {
        return Err(Error::invalid(
            "n_rot",
            format!("an even number up to the head size, {width}"),
            n_rot,
        ));
    }
    if !(theta.is_finite() && theta >= 1.0) {
        return Err(Error::invalid("theta", "a finite value of at least 1", theta));
    }
    let (pairs, ratio) = (n_rot / 2, theta.powf(-2.0 / n_rot as f64));
    on_backend!(values.device(), rope::rope(values, positions, pairs, ratio))
}
