//! Weights and gradients for a given selection of experts.

use moeloom_core::{DType, Result, Tensor};
use moeloom_kernels::routing as kernels;

use super::{RouterWeightOptions, RoutingPlan, plan::check_ids};
use crate::{
    check,
    layout::{cast, contiguous, dense_rows, empty_like},
};

/// Returns `[T,k]`.
pub(super) fn check_selection(logits: &Tensor, ids: &Tensor) -> Result<[usize; 2]> {
    let [tokens, experts] = check::float("logits", logits)?;
    let [_, top_k] = check_ids(ids, experts)?;
    check::exactly("ids", ids, logits.device(), ids.dtype(), &[tokens, top_k])?;
    Ok([tokens, top_k])
}

/// The f32 weights `[T,k]` that `logits [T,E]` give the experts `ids` (i32, u32 or i64 `[T,k]`).
///
/// An id outside `0..E` makes its whole row NaN.
///
/// ```
/// use moeloom_ops::{Device, RouterScoring, RouterWeightOptions, Tensor, selected_router_weights};
///
/// let device = Device::auto();
/// let logits = Tensor::from_slice(&[0f32; 3], &[1, 3], &device)?;
/// let ids = Tensor::from_slice(&[2i64, 0], &[1, 2], &device)?;
/// let options =
///     RouterWeightOptions { scoring: RouterScoring::Sigmoid, renormalize: false, scale: 2.0 };
/// assert_eq!(selected_router_weights(&logits, &ids, options)?.to_vec::<f32>()?, [1., 1.]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn selected_router_weights(
    logits: &Tensor,
    ids: &Tensor,
    options: RouterWeightOptions,
) -> Result<Tensor> {
    let (rule, slots) = (options.rule()?, check_selection(logits, ids)?);
    let weights = Tensor::empty(&slots, DType::F32, logits.device())?;
    kernels::selected_weights(&dense_rows(logits)?, &contiguous(ids)?, rule, &weights)?;
    Ok(weights)
}

/// The gradient of `logits`, in their dtype, given `grad [T,k]` of [`selected_router_weights`].
///
/// Repeated ids add up. An id outside `0..E` makes its whole row NaN.
pub fn selected_router_backward(
    logits: &Tensor,
    ids: &Tensor,
    grad: &Tensor,
    options: RouterWeightOptions,
) -> Result<Tensor> {
    backward_into(logits, ids, grad, options, || empty_like(logits, logits.shape()))
}

/// Calls `output` for the gradient's tensor once the arguments have passed their checks.
fn backward_into(
    logits: &Tensor,
    ids: &Tensor,
    grad: &Tensor,
    options: RouterWeightOptions,
    output: impl FnOnce() -> Result<Tensor>,
) -> Result<Tensor> {
    let (rule, slots) = (options.rule()?, check_selection(logits, ids)?);
    check::float::<2>("grad", grad)?;
    check::exactly("grad", grad, logits.device(), grad.dtype(), &slots)?;
    let (grad, output) = (cast(grad, DType::F32)?, output()?);
    kernels::selected_backward(&dense_rows(logits)?, &contiguous(ids)?, rule, &grad, &output)?;
    Ok(output)
}

/// A plan together with the logits that its weights can be differentiated by.
#[derive(Clone, Debug)]
pub struct RoutingTape {
    pub(crate) plan: RoutingPlan,
    pub(crate) logits: Tensor,
    pub(crate) options: RouterWeightOptions,
}

impl RoutingPlan {
    /// Keeps this plan's selection, and recomputes its weights from `logits` for a backward pass.
    ///
    /// The tape shares `logits`, which must not change before that pass.
    pub fn into_training(
        mut self,
        logits: &Tensor,
        options: impl Into<RouterWeightOptions>,
    ) -> Result<RoutingTape> {
        let (options, shape) = (options.into(), [self.tokens(), self.experts()]);
        check::exactly("logits", logits, self.device(), logits.dtype(), &shape)?;
        self.weights = selected_router_weights(logits, self.expert_indices(), options)?;
        Ok(RoutingTape { plan: self, logits: logits.clone(), options })
    }
}

impl RoutingTape {
    /// The selection and its weights.
    pub fn routing(&self) -> &RoutingPlan {
        &self.plan
    }

    /// The gradient of the logits, given `grad_weights [T,k]`.
    pub fn backward(&self, grad_weights: &Tensor) -> Result<Tensor> {
        self.backward_into(grad_weights, || empty_like(&self.logits, self.logits.shape()))
    }

    pub(crate) fn backward_into(
        &self,
        grad_weights: &Tensor,
        output: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        backward_into(&self.logits, self.plan.expert_indices(), grad_weights, self.options, output)
    }
}
