//! The router's auxiliary losses, and the load of each expert.

use moeloom_core::{DType, Result, Tensor};
use moeloom_kernels::losses::{self as kernels, Losses};

use super::{RouterScoring, selected::check_selection};
use crate::{
    check,
    layout::{cast, contiguous, dense_rows},
};

/// The result of [`router_losses`], which is also the tape of its backward pass.
///
/// It shares the logits and the mask, which must not change before that pass.
#[derive(Clone, Debug)]
pub struct RouterLosses {
    logits: Tensor,
    scoring: RouterScoring,
    mask: Option<Tensor>,
    counts: Tensor,
    values: Tensor,
}

/// The load-balancing loss and the z-loss of `logits [T,E]`, whose tokens chose `ids [T,k]`.
///
/// Over the N real tokens, the first is `E · Σₑ (slots of e / N) · (mean probability of e)`, which
/// is k when the load is even, and the second is the mean of `logsumexp(logits)²`. With sigmoid
/// `scoring`, a token's probabilities are its sigmoids divided by their sum.
///
/// `mask` is u8 `[T]`, with 0 for padding, which counts for nothing even if it holds NaN. With no
/// real tokens both losses are 0. An id outside `0..E` counts for no expert.
///
/// ```
/// use moeloom_ops::{Device, RouterScoring, Tensor, router_losses};
///
/// let device = Device::auto();
/// let logits = Tensor::from_slice(&[0f32; 6], &[3, 2], &device)?;
/// let ids = Tensor::from_slice(&[0u32, 1, 1], &[3, 1], &device)?;
/// let mask = Tensor::from_slice(&[1u8, 1, 0], &[3], &device)?;
/// let losses = router_losses(&logits, &ids, RouterScoring::Softmax, Some(&mask))?;
/// assert_eq!(losses.tokens_per_expert()?.to_vec::<u32>()?, [1, 1]);
/// assert_eq!(losses.values().to_vec::<f32>()?[0], 1.0);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn router_losses(
    logits: &Tensor,
    ids: &Tensor,
    scoring: RouterScoring,
    mask: Option<&Tensor>,
) -> Result<RouterLosses> {
    let ([tokens, _], device) = (check_selection(logits, ids)?, logits.device());
    mask.map(|mask| check::exactly("mask", mask, device, DType::U8, &[tokens])).transpose()?;
    let experts = logits.shape()[1];
    let losses = RouterLosses {
        logits: dense_rows(logits)?,
        scoring,
        mask: mask.map(contiguous).transpose()?,
        counts: Tensor::empty(&[experts + 1], DType::U32, device)?,
        values: Tensor::empty(&[2], DType::F32, device)?,
    };
    let scratch = kernels::scratch([tokens, experts], device)?;
    kernels::forward(losses.job(), &contiguous(ids)?, &scratch, &losses.values).map(|()| losses)
}

impl RouterLosses {
    /// f32 `[2]`: the load-balancing loss, then the z-loss.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// u32 `[E]`: the slots of real tokens that chose each expert.
    pub fn tokens_per_expert(&self) -> Result<Tensor> {
        self.counts.narrow(0, 0, self.logits.shape()[1])
    }

    /// The f32 gradient `[T,E]` of the logits, given `grad [2]` of the values: the two coefficients.
    pub fn backward(&self, grad: &Tensor) -> Result<Tensor> {
        check::float::<1>("grad", grad)?;
        check::exactly("grad", grad, self.logits.device(), grad.dtype(), &[2])?;
        let output = Tensor::empty(self.logits.shape(), DType::F32, self.logits.device())?;
        kernels::backward(self.job(), &cast(grad, DType::F32)?, &output).map(|()| output)
    }

    fn job(&self) -> Losses<'_> {
        Losses {
            logits: &self.logits,
            scoring: self.scoring,
            mask: self.mask.as_ref(),
            counts: &self.counts,
        }
    }
}
