#![allow(unused)]
use moeloom_core::{Result, Tensor};
pub(crate) fn copy(tuning: moeloom_core::Tuning, source: &Tensor, target: &Tensor) -> Result<()> {
    todo!()
}
