#![allow(unused)]
use moeloom_core::{Result, Tensor};
pub(crate) fn scratch_words(gpu: super::Gpu<'_>, slots: usize, experts: usize) -> usize {
    0
}
pub(crate) fn sort(
    gpu: super::Gpu<'_>,
    ids: &Tensor,
    buffers: &crate::packing::PackingBuffers,
) -> Result<()> {
    todo!()
}
