#![allow(unused)]
use moeloom_core::{Result, Tensor};
pub(crate) fn route(
    gpu: super::Gpu<'_>,
    logits: &Tensor,
    renormalize: bool,
    ids: &Tensor,
    weights: &Tensor,
) -> Result<()> {
    todo!()
}
pub(crate) fn route_grouped(
    gpu: super::Gpu<'_>,
    logits: &Tensor,
    rule: crate::routing::GroupedRule<'_>,
    ids: &Tensor,
    weights: &Tensor,
) -> Result<()> {
    todo!()
}
pub(crate) fn selected_weights(
    gpu: super::Gpu<'_>,
    logits: &Tensor,
    ids: &Tensor,
    rule: crate::routing::WeightRule,
    weights: &Tensor,
) -> Result<()> {
    todo!()
}
pub(crate) fn selected_backward(
    gpu: super::Gpu<'_>,
    logits: &Tensor,
    ids: &Tensor,
    rule: crate::routing::WeightRule,
    grad_weights: &Tensor,
    grad_logits: &Tensor,
) -> Result<()> {
    todo!()
}
pub(crate) fn adopt(
    gpu: super::Gpu<'_>,
    ids: &Tensor,
    weights: &Tensor,
    experts: usize,
    clean_ids: &Tensor,
    clean_weights: &Tensor,
) -> Result<()> {
    todo!()
}
