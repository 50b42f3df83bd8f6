#![allow(unused)]
use moeloom_core::{Result, Tensor};
pub(crate) fn gather(
    tuning: moeloom_core::Tuning,
    packing: &crate::packing::Packing,
    tokens: &Tensor,
    packed: &Tensor,
) -> Result<()> {
    todo!()
}
pub(crate) fn sum_slots(
    tuning: moeloom_core::Tuning,
    packing: &crate::packing::Packing,
    packed: &Tensor,
    weights: Option<&Tensor>,
    addend: Option<&Tensor>,
    output: &Tensor,
) -> Result<()> {
    todo!()
}
pub(crate) fn combine_backward(
    tuning: moeloom_core::Tuning,
    job: crate::rows::CombineBackward<'_>,
) -> Result<()> {
    todo!()
}
pub(crate) fn zero_padding(
    tuning: moeloom_core::Tuning,
    packing: &crate::packing::Packing,
    by_slot: bool,
    values: &Tensor,
) -> Result<()> {
    todo!()
}
