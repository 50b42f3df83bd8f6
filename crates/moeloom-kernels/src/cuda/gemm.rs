#![allow(unused)]
use moeloom_core::{Result, Tensor};
pub(crate) fn project(gpu: super::Gpu<'_>, job: crate::gemm::Projection<'_>) -> Result<()> {
    todo!()
}
pub(crate) fn swiglu(gpu: super::Gpu<'_>, job: crate::gemm::SwiGlu<'_>) -> Result<()> {
    todo!()
}
pub(crate) fn swiglu_backward(
    gpu: super::Gpu<'_>,
    job: crate::gemm::SwiGluBackward<'_>,
) -> Result<()> {
    todo!()
}
pub(crate) fn weight_gradient(
    gpu: super::Gpu<'_>,
    job: crate::gemm::WeightGradient<'_>,
) -> Result<()> {
    todo!()
}
pub(crate) fn swiglu_backward_scratch(
    gpu: super::Gpu<'_>,
    rows: usize,
    width: usize,
) -> [usize; 2] {
    [0, 0]
}
pub(crate) fn dense_partials(gpu: super::Gpu<'_>, rows: usize, shape: [usize; 2]) -> usize {
    0
}
