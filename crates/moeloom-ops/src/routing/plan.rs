//! Routing plans: each token's experts and their weights.

use moeloom_core::{Carver, DType, Device, Error, Result, Tensor};
use moeloom_kernels::{
    packing::{Packing, PackingBuffers, pack},
    routing as kernels,
};

use super::{
    GroupedRoutingOptions, RouterWeightOptions, Routing, RoutingOptions, selected_router_weights,
};
use crate::{
    check,
    layout::{contiguous, dense_rows},
};

/// Each token's experts and their weights. Cheap to clone.
#[derive(Clone, Debug)]
pub struct RoutingPlan {
    ids: Tensor,
    pub(super) weights: Tensor,
    experts: usize,
}

/// Chooses each token's `top_k` experts from `logits [T,E]`, weighted by the softmax over all E.
///
/// Choices are in order of descending logit, and ties go to the lower id. A row with a NaN, a +∞
/// or only −∞ gets the ids `0..k` and NaN weights.
///
/// ```
/// use moeloom_ops::{Device, RoutingOptions, Tensor, route};
///
/// let logits = Tensor::from_slice(&[0f32, 3., 1., 3.], &[1, 4], &Device::auto())?;
/// let plan = route(&logits, RoutingOptions { top_k: 2, renormalize: true })?;
/// assert_eq!(plan.expert_indices().to_vec::<u32>()?, [1, 3]);
/// assert_eq!(plan.weights().to_vec::<f32>()?, [0.5, 0.5]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn route(logits: &Tensor, options: RoutingOptions) -> Result<RoutingPlan> {
    RoutingPlan::choose(logits, &options.into())
}

/// Chooses experts by `sigmoid(logits) + bias`, inside each token's best groups only.
///
/// Weights are `scale · sigmoid(logit)`, without the bias; renormalised ones stay finite when
/// every sigmoid underflows. A row with a NaN score gets the ids `0..k` and NaN weights.
pub fn route_grouped(logits: &Tensor, options: &GroupedRoutingOptions) -> Result<RoutingPlan> {
    RoutingPlan::choose(logits, &options.clone().into())
}

/// Routes into the caller's contiguous `ids` (u32 `[T,k]`) and `weights` (f32 `[T,k]`).
///
/// The plan that it returns shares them.
pub fn route_into(
    logits: &Tensor,
    routing: impl Into<Routing>,
    ids: &Tensor,
    weights: &Tensor,
) -> Result<RoutingPlan> {
    let (routing, device) = (routing.into(), logits.device());
    let (slots, experts) = check_routing(logits, &routing)?;
    check::exactly("ids", ids, device, DType::U32, &slots)?;
    check::exactly("weights", weights, device, DType::F32, &slots)?;
    let plan = RoutingPlan { ids: ids.clone(), weights: weights.clone(), experts };
    plan.fill(logits, &routing).map(|()| plan)
}

/// Returns `[T,k]` and E.
fn check_routing(logits: &Tensor, routing: &Routing) -> Result<([usize; 2], usize)> {
    let [tokens, experts] = check::float("logits", logits)?;
    routing.check(experts, logits.device())?;
    check_slot_count([tokens, routing.top_k()]).map(|slots| (slots, experts))
}

fn check_slot_count(slots @ [tokens, top_k]: [usize; 2]) -> Result<[usize; 2]> {
    Error::check_limit("tokens × top_k", tokens as u128 * top_k as u128, u32::MAX as usize)?;
    Ok(slots)
}

/// Checks a caller's `ids` for a choice among `experts` experts. Returns `[T,k]`.
pub(super) fn check_ids(ids: &Tensor, experts: usize) -> Result<[usize; 2]> {
    let slots = ids.dims("ids")?;
    if slots[1] == 0 {
        return Err(Error::shape("ids", "at least one id for each token", ids.shape()));
    }
    kernels::check_limits(experts, slots[1])?;
    check_slot_count(slots)
}

impl RoutingPlan {
    /// A plan from the caller's `ids` (i32, u32 or i64 `[T,k]`) and floating-point `weights`.
    ///
    /// A repeated id counts each time. The ids −1 (`u32::MAX` in u32) and `experts` mean "no
    /// expert": that slot adds nothing. Any other id out of range makes its token's output NaN.
    pub fn from_weights(ids: &Tensor, weights: &Tensor, experts: usize) -> Result<Self> {
        let slots = check_ids(ids, experts)?;
        check::float::<2>("weights", weights)?;
        check::exactly("weights", weights, ids.device(), weights.dtype(), &slots)?;
        let plan = Self::empty(slots, experts, ids.device())?;
        kernels::adopt(
            &contiguous(ids)?,
            &contiguous(weights)?,
            experts,
            &plan.ids,
            &plan.weights,
        )?;
        Ok(plan)
    }

    /// A plan that replays recorded `ids`, weighted by [`selected_router_weights`] of `logits`.
    pub fn from_logits(
        ids: &Tensor,
        logits: &Tensor,
        options: RouterWeightOptions,
    ) -> Result<Self> {
        let weights = selected_router_weights(logits, ids, options)?;
        let plan = Self::from_weights(ids, &weights, logits.shape()[1])?;
        Ok(Self { weights, ..plan })
    }

    /// u32 `[T,k]`: each token's experts, with `u32::MAX` for none.
    pub fn expert_indices(&self) -> &Tensor {
        &self.ids
    }

    /// f32 `[T,k]`.
    pub fn weights(&self) -> &Tensor {
        &self.weights
    }

    /// T.
    pub fn tokens(&self) -> usize {
        self.ids.shape()[0]
    }

    /// k.
    pub fn top_k(&self) -> usize {
        self.ids.shape()[1]
    }

    /// E.
    pub fn experts(&self) -> usize {
        self.experts
    }

    /// The device that holds the plan.
    pub fn device(&self) -> &Device {
        self.ids.device()
    }

    pub(crate) fn choose(logits: &Tensor, routing: &Routing) -> Result<Self> {
        let (slots, experts) = check_routing(logits, routing)?;
        let plan = Self::empty(slots, experts, logits.device())?;
        plan.fill(logits, routing).map(|()| plan)
    }

    fn empty(slots: [usize; 2], experts: usize, device: &Device) -> Result<Self> {
        let ids = Tensor::empty(&slots, DType::U32, device)?;
        Ok(Self { ids, weights: Tensor::empty(&slots, DType::F32, device)?, experts })
    }

    /// A plan in a workspace, to be filled.
    pub(crate) fn carve(
        carver: &mut Carver<'_>,
        slots: [usize; 2],
        experts: usize,
    ) -> Result<Self> {
        let ids = carver.take(&slots, DType::U32)?;
        Ok(Self { ids, weights: carver.take(&slots, DType::F32)?, experts })
    }

    pub(crate) fn fill(&self, logits: &Tensor, routing: &Routing) -> Result<()> {
        let logits = dense_rows(logits)?;
        match routing {
            Routing::Softmax(options) => {
                kernels::route(&logits, options.renormalize, &self.ids, &self.weights)
            }
            Routing::Grouped(options) => {
                let bias = options.bias.as_ref().map(contiguous).transpose()?;
                kernels::route_grouped(
                    &logits,
                    options.rule(bias.as_ref()),
                    &self.ids,
                    &self.weights,
                )
            }
        }
    }

    /// Sorts the slots by expert, into read-only memory of the packing's own.
    pub(crate) fn pack(&self) -> Result<Packing> {
        let (tokens, top_k) = (self.tokens(), self.top_k());
        pack(&self.ids, PackingBuffers::allocate(self.device(), tokens, top_k, self.experts)?)
    }
}
