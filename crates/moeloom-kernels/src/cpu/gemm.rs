#![allow(unused)]
use moeloom_core::{Result, Tensor};
pub(crate) fn project(
    tuning: moeloom_core::Tuning,
    job: crate::gemm::Projection<'_>,
) -> Result<()> {
    todo!()
}
pub(crate) fn swiglu(tuning: moeloom_core::Tuning, job: crate::gemm::SwiGlu<'_>) -> Result<()> {
    todo!()
}
pub(crate) fn swiglu_backward(
    tuning: moeloom_core::Tuning,
    job: crate::gemm::SwiGluBackward<'_>,
) -> Result<()> {
    todo!()
}
pub(crate) fn weight_gradient(
    tuning: moeloom_core::Tuning,
    job: crate::gemm::WeightGradient<'_>,
) -> Result<()> {
    todo!()
}
pub(crate) fn swiglu_backward_scratch(
    tuning: moeloom_core::Tuning,
    rows: usize,
    width: usize,
) -> [usize; 2] {
    [0, 0]
}
pub(crate) fn dense_partials(
    tuning: moeloom_core::Tuning,
    rows: usize,
    shape: [usize; 2],
) -> usize {
    0
}
