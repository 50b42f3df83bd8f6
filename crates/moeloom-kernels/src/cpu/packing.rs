#![allow(unused)]
use moeloom_core::{Result, Tensor};
pub(crate) fn scratch_words(tuning: moeloom_core::Tuning, slots: usize, experts: usize) -> usize {
    0
}
pub(crate) fn sort(
    tuning: moeloom_core::Tuning,
    ids: &Tensor,
    buffers: &crate::packing::PackingBuffers,
) -> Result<()> {
    todo!()
}
