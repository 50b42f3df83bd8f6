//! A matrix times a vector.

use moeloom_core::{Result, Tensor, WeightsRef};

use crate::{
    check,
    layout::{contiguous, dense_rows, empty_like, relay_plain},
};

/// `weights [R,W]` times `x [W]`, giving `[R]`, with the same bits on every device.
///
/// Lane j of 256 takes elements j, j + 256, … by fused multiply-add in f32, from 0. Then lane j adds
/// lane j + s, for s = 128, 64, … 1.
///
/// ```
/// use moeloom_ops::{Device, Tensor, matvec};
///
/// let device = Device::auto();
/// let weights = Tensor::from_slice(&[1f32, 2., 3., 4.], &[2, 2], &device)?;
/// let x = Tensor::from_slice(&[10f32, 1.], &[2], &device)?;
/// assert_eq!(matvec(&weights, &x)?.to_vec::<f32>()?, [12., 34.]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn matvec(weights: &Tensor, x: &Tensor) -> Result<Tensor> {
    let [rows, _] = check::float("weights", weights)?;
    let output = empty_like(weights, &[rows])?;
    matvec_into(weights, x, &output).map(|()| output)
}

/// Like [`matvec`], into `output`, which has the weights' dtype or f32.
pub fn matvec_into(weights: &Tensor, x: &Tensor, output: &Tensor) -> Result<()> {
    run(weights.into(), x, output, false)
}

pub(crate) fn run(
    weights: WeightsRef<'_>,
    x: &Tensor,
    output: &Tensor,
    accumulate: bool,
) -> Result<()> {
    check::on_device("output", output, weights.device())?;
    check::on_device("x", x, weights.device())?;
    let weights = relay_plain(weights, dense_rows)?;
    moeloom_kernels::matvec::matvec(weights.as_ref(), &contiguous(x)?, output, accumulate)
}
