#![allow(unused)]
use moeloom_core::{Result, Tensor};
pub(crate) fn route(
    tuning: moeloom_core::Tuning,
    logits: &Tensor,
    renormalize: bool,
    ids: &Tensor,
    weights: &Tensor,
) -> Result<()> {
    todo!()
}
pub(crate) fn route_grouped(
    tuning: moeloom_core::Tuning,
    logits: &Tensor,
    rule: crate::routing::GroupedRule<'_>,
    ids: &Tensor,
    weights: &Tensor,
) -> Result<()> {
    todo!()
}
pub(crate) fn selected_weights(
    tuning: moeloom_core::Tuning,
    logits: &Tensor,
    ids: &Tensor,
    rule: crate::routing::WeightRule,
    weights: &Tensor,
) -> Result<()> {
    todo!()
}
pub(crate) fn selected_backward(
    tuning: moeloom_core::Tuning,
    logits: &Tensor,
    ids: &Tensor,
    rule: crate::routing::WeightRule,
    grad_weights: &Tensor,
    grad_logits: &Tensor,
) -> Result<()> {
    todo!()
}
pub(crate) fn adopt(
    tuning: moeloom_core::Tuning,
    ids: &Tensor,
    weights: &Tensor,
    experts: usize,
    clean_ids: &Tensor,
    clean_weights: &Tensor,
) -> Result<()> {
    todo!()
}
