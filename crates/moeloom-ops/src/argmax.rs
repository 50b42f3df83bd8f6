//! The first maximum of each row.

use moeloom_core::{DType, Error, Result, Tensor};
use moeloom_kernels::argmax as kernel;

use crate::{
    check,
    layout::{dense_rows, write_rows},
};

/// The index of each row's maximum: i64 `[M]` for `logits [M,N]`, and a scalar for `[N]`.
///
/// Ties go to the lowest index. NaN never wins, and a row with nothing above −∞ gives 0.
///
/// ```
/// use moeloom_ops::{Device, Tensor, argmax};
///
/// let logits = Tensor::from_slice(&[1., 7., 7., f32::NAN, -2., -3.], &[2, 3], &Device::auto())?;
/// assert_eq!(argmax(&logits)?.to_vec::<i64>()?, [1, 1]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn argmax(logits: &Tensor) -> Result<Tensor> {
    let output = Tensor::empty(leading(logits)?, DType::I64, logits.device())?;
    argmax_into(logits, &output).map(|()| output)
}

/// Like [`argmax`], into an i32 or i64 `output` with any stride.
pub fn argmax_into(logits: &Tensor, output: &Tensor) -> Result<()> {
    if !matches!(output.dtype(), DType::I32 | DType::I64) {
        return Err(Error::dtype("output", "i32 or i64", output.dtype()));
    }
    let shape = leading(logits)?;
    check::exactly("output", output, logits.device(), output.dtype(), shape)?;
    run(logits, &output.unsqueeze(shape.len())?)
}

/// Each row's maximum and its index, as f32 `[M,2]`, or `[2]` for `logits [N]`. N is at most 2^24.
///
/// ```
/// use moeloom_ops::{Device, Tensor, argmax_pair};
///
/// let logits = Tensor::from_slice(&[0.5f32, 1., 4.5], &[1, 3], &Device::auto())?;
/// assert_eq!(argmax_pair(&logits)?.to_vec::<f32>()?, [4.5, 2.]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn argmax_pair(logits: &Tensor) -> Result<Tensor> {
    let output = Tensor::empty(&[leading(logits)?, &[2]].concat(), DType::F32, logits.device())?;
    argmax_pair_into(logits, &output).map(|()| output)
}

/// Like [`argmax_pair`], into `output`.
pub fn argmax_pair_into(logits: &Tensor, output: &Tensor) -> Result<()> {
    let pairs = [leading(logits)?.first().copied().unwrap_or(1), 2];
    check::exactly(
        "output",
        output,
        logits.device(),
        DType::F32,
        &pairs[2 - logits.shape().len()..],
    )?;
    run(logits, output)
}

/// `[M]`, or nothing for one row.
fn leading(logits: &Tensor) -> Result<&[usize]> {
    match logits.shape().len() {
        rank @ (1 | 2) => Ok(&logits.shape()[..rank - 1]),
        _ => Err(Error::shape("logits", "[M,N] or [N]", logits.shape())),
    }
}

fn run(logits: &Tensor, output: &Tensor) -> Result<()> {
    let matrix = |tensor: &Tensor| {
        if tensor.shape().len() == 1 { tensor.unsqueeze(0) } else { Ok(tensor.clone()) }
    };
    write_rows(&matrix(output)?, |output| kernel::argmax(&dense_rows(&matrix(logits)?)?, output))
}
