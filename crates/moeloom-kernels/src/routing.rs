//! Choosing experts, and the weights of a choice. Logits are rows `[T,E]`; the rest is contiguous.

use moeloom_core::{DType, Error, Result, Tensor};

use crate::expect;

/// The most experts in a layer.
pub const MAX_EXPERTS: usize = 4096;
/// The most experts that one token can choose.
pub const MAX_TOP_K: usize = 64;

/// How logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    /// A softmax over all experts.
    Softmax,
    /// Each logit's sigmoid.
    Sigmoid,
}

/// How the chosen experts' scores become weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WeightRule {
    /// How logits become scores.
    pub scoring: Scoring,
    /// Divides by the sum of the chosen scores.
    pub renormalize: bool,
    /// Multiplies last.
    pub scale: f32,
}

/// Sigmoid routing within the best groups of experts.
#[derive(Clone, Copy, Debug)]
pub struct GroupedRule<'a> {
    /// f32 `[E]`, added to the scores for selection only.
    pub bias: Option<&'a Tensor>,
    /// The number of equal groups.
    pub groups: usize,
    /// How many of them a token may use.
    pub top_groups: usize,
    /// Scores a group by the sum of its best two experts, and not by its best.
    pub sum_best_two: bool,
    /// Divides by the sum of the chosen scores.
    pub renormalize: bool,
    /// Multiplies last.
    pub scale: f32,
}

impl GroupedRule<'_> {
    /// Checks that the groups divide `experts`, and that the kept ones hold `top_k`.
    pub fn check(&self, experts: usize, top_k: usize) -> Result<()> {
        let GroupedRule { groups, top_groups, .. } = *self;
        if groups == 0 || !experts.is_multiple_of(groups) {
            return Err(Error::invalid(
                "groups",
                format!("a divisor of the {experts} experts"),
                groups,
            ));
        }
        if !(1..=groups).contains(&top_groups) {
            return Err(Error::invalid("top_groups", format!("1 to {groups}"), top_groups));
        }
        check_choosable(top_k, experts / groups * top_groups)?;
        if self.sum_best_two && experts / groups < 2 {
            return Err(Error::invalid("groups", "groups of two experts or more", groups));
        }
        Ok(())
    }
}

/// Checks the counts of experts and of choices against the limits.
pub fn check_limits(experts: usize, top_k: usize) -> Result<()> {
    Error::check_limit("the number of experts", experts as u128, MAX_EXPERTS)?;
    Error::check_limit("top_k", top_k as u128, MAX_TOP_K)?;
    if experts == 0 {
        return Err(Error::invalid("experts", "at least 1", 0));
    }
    if top_k == 0 { Err(Error::invalid("top_k", "at least 1", 0)) } else { Ok(()) }
}

/// Checks `logits` and the f32 `[T,k]` tensor beside them. Returns `[T, E, k]`.
fn check_slots(logits: &Tensor, per_slot: &Tensor) -> Result<[usize; 3]> {
    let [tokens, experts] = expect::float_rows("logits", logits)?;
    let [_, top_k] = per_slot.dims("weights")?;
    check_limits(experts, top_k)?;
    expect::contiguous("weights", per_slot, DType::F32, &[tokens, top_k])?;
    Ok([tokens, experts, top_k])
}

/// Checks that there are `top_k` candidates to choose.
pub fn check_choosable(top_k: usize, candidates: usize) -> Result<()> {
    if top_k <= candidates {
        return Ok(());
    }
    Err(Error::invalid("top_k", format!("at most the {candidates} experts to choose from"), top_k))
}

pub(crate) fn check_ids(ids: &Tensor, shape: [usize; 2]) -> Result<()> {
    if !matches!(ids.dtype(), DType::I32 | DType::U32 | DType::I64) {
        return Err(Error::dtype("ids", "i32, u32 or i64", ids.dtype()));
    }
    expect::contiguous("ids", ids, ids.dtype(), &shape)
}

/// Softmax top-k routing into `ids` (u32 `[T,k]`) and `weights` (f32 `[T,k]`).
pub fn route(logits: &Tensor, renormalize: bool, ids: &Tensor, weights: &Tensor) -> Result<()> {
    let [tokens, experts, top_k] = check_slots(logits, weights)?;
    check_choosable(top_k, experts)?;
    expect::contiguous("ids", ids, DType::U32, &[tokens, top_k])?;
    on_backend!(logits.device(), routing::route(logits, renormalize, ids, weights))
}

/// Grouped sigmoid routing, with the outputs of [`route`].
pub fn route_grouped(
    logits: &Tensor,
    rule: GroupedRule<'_>,
    ids: &Tensor,
    weights: &Tensor,
) -> Result<()> {
    let [tokens, experts, top_k] = check_slots(logits, weights)?;
    rule.check(experts, top_k)?;
    if let Some(bias) = rule.bias {
        expect::contiguous("bias", bias, DType::F32, &[experts])?;
    }
    expect::contiguous("ids", ids, DType::U32, &[tokens, top_k])?;
    on_backend!(logits.device(), routing::route_grouped(logits, rule, ids, weights))
}

/// The f32 `weights` of the given `ids` (i32, u32 or i64 `[T,k]`). A bad id makes its row NaN.
pub fn selected_weights(
    logits: &Tensor,
    ids: &Tensor,
    rule: WeightRule,
    weights: &Tensor,
) -> Result<()> {
    let [tokens, _, top_k] = check_slots(logits, weights)?;
    check_ids(ids, [tokens, top_k])?;
    on_backend!(logits.device(), routing::selected_weights(logits, ids, rule, weights))
}

/// The backward pass of [`selected_weights`], into `grad_logits`: rows `[T,E]` of any float dtype.
pub fn selected_backward(
    logits: &Tensor,
    ids: &Tensor,
    rule: WeightRule,
    grad_weights: &Tensor,
    grad_logits: &Tensor,
) -> Result<()> {
    let [tokens, experts, top_k] = check_slots(logits, grad_weights)?;
    check_ids(ids, [tokens, top_k])?;
    expect::float_rows("grad_logits", grad_logits)?;
    expect::shaped("grad_logits", grad_logits, grad_logits.dtype(), &[tokens, experts])?;
    on_backend!(
        logits.device(),
        routing::selected_backward(logits, ids, rule, grad_weights, grad_logits)
    )
}

/// Makes a caller's routing safe to run, writing u32 `clean_ids` and f32 `clean_weights`.
///
/// A slot with an id in `0..experts` is copied. Any other gets the id `u32::MAX`, with weight 0 if
/// its id is −1 (`u32::MAX` in u32) or `experts`, and with weight NaN if not.
pub fn adopt(
    ids: &Tensor,
    weights: &Tensor,
    experts: usize,
    clean_ids: &Tensor,
    clean_weights: &Tensor,
) -> Result<()> {
    let shape = expect::float_rows("weights", weights)?;
    check_limits(experts, shape[1])?;
    expect::contiguous("weights", weights, weights.dtype(), &shape)?;
    check_ids(ids, shape)?;
    expect::contiguous("clean_ids", clean_ids, DType::U32, &shape)?;
    expect::contiguous("clean_weights", clean_weights, DType::F32, &shape)?;
    on_backend!(ids.device(), routing::adopt(ids, weights, experts, clean_ids, clean_weights))
}
