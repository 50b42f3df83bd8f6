#![allow(unused)]
use moeloom_core::{Result, Tensor};
pub(crate) fn copy(gpu: super::Gpu<'_>, source: &Tensor, target: &Tensor) -> Result<()> {
    todo!()
}
