//! RMS norms over the last dimension.

use moeloom_core::{Result, Tensor};
use moeloom_kernels::norm::{Norm, NormKind, norm};

use crate::{
    check,
    row_maps::{map_rows, read_like, read_parameters, update_rows, written_like},
};

/// `(x · scale) · weight` for each row of `x [T,W]`, where `scale = 1/√(Σx²/W + eps)`.
///
/// The sum has the order of [`matvec`](crate::matvec), so devices differ only by the GPU's
/// approximate square root. In all the norms, `x` may have 1 to 3 dimensions, `weight [W]` has its
/// dtype or f32 and is used as given, and `eps` is finite and not negative.
///
/// ```
/// use moeloom_ops::{Device, Tensor, rms_norm};
///
/// let device = Device::auto();
/// let x = Tensor::from_slice(&[2f32, -2.], &[1, 2], &device)?;
/// let weight = Tensor::from_slice(&[1f32, 3.], &[2], &device)?;
/// assert_eq!(rms_norm(&x, &weight, 0.)?.to_vec::<f32>()?, [1., -3.]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn rms_norm(x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
    written_like(x, |output| rms_norm_into(x, weight, eps, output))
}

/// Like [`rms_norm`], into `output`, which may be `x` itself.
pub fn rms_norm_into(x: &Tensor, weight: &Tensor, eps: f32, output: &Tensor) -> Result<()> {
    run(NormKind::Exact { residual: None }, x, weight, eps, output)
}

/// Adds `x` to `residual` in place, and returns the [`rms_norm`] of the new `residual`, in one pass.
///
/// ```
/// use moeloom_ops::{Device, Tensor, add_rms_norm};
///
/// let vector = |values: [f32; 2]| Tensor::from_slice(&values, &[2], &Device::auto());
/// let residual = vector([3., 1.])?;
/// let normed = add_rms_norm(&vector([1., -5.])?, &residual, &vector([1., 1.])?, 0.)?;
/// assert_eq!(residual.to_vec::<f32>()?, [4., -4.]);
/// assert_eq!(normed.to_vec::<f32>()?, [1., -1.]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn add_rms_norm(x: &Tensor, residual: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
    written_like(x, |output| add_rms_norm_into(x, residual, weight, eps, output))
}

/// Like [`add_rms_norm`], into `output`, which may be `x` itself.
pub fn add_rms_norm_into(
    x: &Tensor,
    residual: &Tensor,
    weight: &Tensor,
    eps: f32,
    output: &Tensor,
) -> Result<()> {
    check::like("residual", residual, x, x.shape())?;
    update_rows("residual", residual, |residual| {
        run(NormKind::Exact { residual: Some(residual) }, x, weight, eps, output)
    })
}

/// The RMS norm of each head of `x [T,heads,d]`. It is faster than [`rms_norm`] on short rows, and
/// sums in another order.
///
/// ```
/// use moeloom_ops::{Device, Tensor, head_rms_norm};
///
/// let device = Device::auto();
/// let x = Tensor::from_slice(&[2f32, 2., 8., -8.], &[1, 2, 2], &device)?;
/// let weight = Tensor::from_slice(&[1f32, 0.5], &[2], &device)?;
/// assert_eq!(head_rms_norm(&x, &weight, 0.)?.to_vec::<f32>()?, [1., 0.5, 1., -0.5]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn head_rms_norm(x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
    written_like(x, |output| head_rms_norm_into(x, weight, eps, output))
}

/// Like [`head_rms_norm`], into `output`, which may be `x` itself.
pub fn head_rms_norm_into(x: &Tensor, weight: &Tensor, eps: f32, output: &Tensor) -> Result<()> {
    run(NormKind::Head { gate: None }, x, weight, eps, output)
}

/// [`head_rms_norm`] times `silu(gate)`, rounded once. `gate` is like `x`.
///
/// ```
/// use moeloom_ops::{Device, Tensor, rms_norm_gated};
///
/// let vector = |values: [f32; 2]| Tensor::from_slice(&values, &[2], &Device::auto());
/// let gated = rms_norm_gated(&vector([4., 4.])?, &vector([0., 50.])?, &vector([1., 2.])?, 0.)?;
/// assert_eq!(gated.to_vec::<f32>()?, [0., 100.]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn rms_norm_gated(x: &Tensor, gate: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
    written_like(x, |output| rms_norm_gated_into(x, gate, weight, eps, output))
}

/// Like [`rms_norm_gated`], into `output`, which may be `x` itself.
pub fn rms_norm_gated_into(
    x: &Tensor,
    gate: &Tensor,
    weight: &Tensor,
    eps: f32,
    output: &Tensor,
) -> Result<()> {
    run(NormKind::Head { gate: Some(&read_like("gate", gate, x)?) }, x, weight, eps, output)
}

fn run(kind: NormKind<'_>, x: &Tensor, weight: &Tensor, eps: f32, output: &Tensor) -> Result<()> {
    let weight = &read_parameters("weight", weight, x)?;
    map_rows(x, output, |input, output| norm(Norm { kind, input, weight, eps, output }))
}
