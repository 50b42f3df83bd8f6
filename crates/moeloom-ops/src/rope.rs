//! Rotary position embedding.

use moeloom_core::{Result, Tensor};
use moeloom_kernels::rope::rope;

use crate::{
    check,
    row_maps::{read_parameters, update_rows},
};

/// Which channels [`text_rope`] turns, and how fast.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RopeOptions {
    /// The leading channels of each head that turn: even, and at most the head size.
    pub n_rot: usize,
    /// The base of the frequencies, at least 1.
    pub theta: f64,
}

/// Turns `x [T,heads,d]` in place by the u32 `positions [T]`.
///
/// For i below `n_rot/2`, channels i and `i + n_rot/2` turn by `position / theta^(2i/n_rot)`. Angles
/// are reduced in f64, so far positions are as accurate as near ones.
///
/// ```
/// use moeloom_ops::{Device, RopeOptions, Tensor, text_rope};
///
/// let device = Device::auto();
/// let x = Tensor::from_slice(&[1f32, 0., 7.], &[1, 1, 3], &device)?;
/// let positions = Tensor::from_slice(&[2u32], &[1], &device)?;
/// text_rope(&x, &positions, RopeOptions { n_rot: 2, theta: 1e7 })?;
/// let expected = [2f32.cos(), 2f32.sin(), 7.];
/// assert!(x.to_vec::<f32>()?.iter().zip(expected).all(|(x, e)| (x - e).abs() < 1e-6));
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn text_rope(x: &Tensor, positions: &Tensor, options: RopeOptions) -> Result<()> {
    check::float::<3>("x", x)?;
    let positions = read_parameters("positions", positions, x)?;
    update_rows("x", x, |x| rope(x, &positions, options.n_rot, options.theta))
}
