//! The dense parts of a decoder: projections, and the arithmetic between them.

use moeloom_core::{Result, Tensor, WeightsRef};
use moeloom_kernels::elementwise::{Formula, elementwise};

use crate::{
    check,
    layout::{dense_rows, empty_like, write_rows},
    matvec,
    router::project,
};

/// `x [T,K]` times the transpose of `weight [N,K]`, giving `[T,N]`.
///
/// A single token on a GPU takes [`matvec`](crate::matvec), whose sums have another order.
///
/// The weight is a [`Tensor`] of the dtype of `x`, a [`QuantizedTensor`](crate::QuantizedTensor) or
/// [`Weights`](crate::Weights). On the CPU, an integer format rounds a 16-bit `x` to 8 bits.
///
/// ```
/// use moeloom_ops::{Device, Tensor, linear};
///
/// let matrix = |values: [f32; 4]| Tensor::from_slice(&values, &[2, 2], &Device::auto());
/// let product = linear(&matrix([1., 2., 3., 4.])?, &matrix([1., 1., 0., -1.])?)?;
/// assert_eq!(product.to_vec::<f32>()?, [3., -2., 7., -4.]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn linear<'a>(x: &Tensor, weight: impl Into<WeightsRef<'a>>) -> Result<Tensor> {
    let weight = weight.into();
    let ([tokens, _], [features, _]) = (check::float("x", x)?, weight.dims("weight")?);
    let output = empty_like(x, &[tokens, features])?;
    linear_into(x, weight, &output).map(|()| output)
}

/// Like [`linear`], into `output`, which has the dtype of `x` or f32.
pub fn linear_into<'a>(
    x: &Tensor,
    weight: impl Into<WeightsRef<'a>>,
    output: &Tensor,
) -> Result<()> {
    let weight = weight.into();
    if takes_matvec(x, weight, output)? {
        return matvec::run(weight, &x.select(0, 0)?, &output.select(0, 0)?, false);
    }
    write_rows(output, |output| project(&dense_rows(x)?, weight, output))
}

/// Adds the product of [`linear`] to `output`, in one kernel for a single token on a GPU.
pub fn linear_add_into<'a>(
    x: &Tensor,
    weight: impl Into<WeightsRef<'a>>,
    output: &Tensor,
) -> Result<()> {
    let weight = weight.into();
    if takes_matvec(x, weight, output)? {
        return matvec::run(weight, &x.select(0, 0)?, &output.select(0, 0)?, true);
    }
    let product = empty_like(output, output.shape())?;
    linear_into(x, weight, &product)?;
    scale_add_into(&product, 1.0, Some(output), output)
}

/// Checks the tensors of a product, and tells whether it is one token on a GPU.
fn takes_matvec(x: &Tensor, weight: WeightsRef<'_>, output: &Tensor) -> Result<bool> {
    let ([tokens, depth], [features, _]) = (check::float("x", x)?, weight.dims("weight")?);
    check::weights("weight", weight, x.device(), x.dtype(), &[features, depth])?;
    check::exactly("output", output, x.device(), output.dtype(), &[tokens, features])?;
    let has_dense_rows = weight.plain().is_none_or(|weight| weight.is_dense_along(1));
    Ok(tokens == 1 && !x.device().is_cpu() && has_dense_rows)
}

/// `output = x · scale + addend`, on matrices of one shape. `output` may be either of the two.
///
/// ```
/// use moeloom_ops::{Device, Tensor, scale_add_into};
///
/// let row = |values: [f32; 2]| Tensor::from_slice(&values, &[1, 2], &Device::auto());
/// let residual = row([10., 20.])?;
/// scale_add_into(&row([2., 4.])?, 0.5, Some(&residual), &residual)?;
/// assert_eq!(residual.to_vec::<f32>()?, [11., 22.]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn scale_add_into(
    x: &Tensor,
    scale: f32,
    addend: Option<&Tensor>,
    output: &Tensor,
) -> Result<()> {
    let addend = addend.map(|addend| partner("addend", addend, x)).transpose()?;
    run(x, Formula::ScaledSum { scale, addend: addend.as_ref() }, output)
}

/// `output = silu(gate) · up`, on matrices of one shape. The inputs have the output's dtype or f32.
///
/// With `logits [T,1]`, each token is also multiplied by the sigmoid of its own: a shared expert's gate.
///
/// ```
/// use moeloom_ops::{Device, Tensor, swiglu_into};
///
/// let one = |value: f32| Tensor::from_slice(&[value], &[1, 1], &Device::auto());
/// let output = one(0.)?;
/// swiglu_into(&one(50.)?, &one(3.)?, Some(&one(0.)?), &output)?;
/// assert_eq!(output.to_vec::<f32>()?, [75.]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn swiglu_into(
    gate: &Tensor,
    up: &Tensor,
    logits: Option<&Tensor>,
    output: &Tensor,
) -> Result<()> {
    logits.map(|logits| check::on_device("logits", logits, gate.device())).transpose()?;
    run(gate, Formula::SwiGlu { up: &partner("up", up, gate)?, logits }, output)
}

fn partner(name: &'static str, tensor: &Tensor, first: &Tensor) -> Result<Tensor> {
    check::like(name, tensor, first, first.shape())?;
    dense_rows(tensor)
}

fn run(first: &Tensor, formula: Formula<'_>, output: &Tensor) -> Result<()> {
    check::exactly("output", output, first.device(), output.dtype(), first.shape())?;
    write_rows(output, |output| elementwise(&dense_rows(first)?, formula, output))
}
