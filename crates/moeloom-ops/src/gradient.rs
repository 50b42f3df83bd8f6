//! Where a backward pass puts the gradient of a weight.

use moeloom_core::{DType, Device, Result, Tensor};
use moeloom_kernels::expect;

use crate::{check, layout::empty_like};

/// What to do about the gradient of one weight tensor.
#[derive(Clone, Copy, Debug, Default)]
pub enum WeightGradient<'a> {
    /// Return it in a new tensor of the weight's dtype.
    #[default]
    New,
    /// Add it to this f32 tensor, which has the weight's shape and dense rows.
    Accumulate(&'a Tensor),
    /// Skip its work: the weight is frozen.
    Frozen,
}

impl WeightGradient<'_> {
    /// Whether the gradient is computed.
    pub fn is_wanted(self) -> bool {
        !matches!(self, Self::Frozen)
    }

    /// Checks the buffer, if there is one, against a weight's `device` and `shape`.
    pub fn check(self, name: &'static str, device: &Device, shape: &[usize]) -> Result<()> {
        let Self::Accumulate(buffer) = self else { return Ok(()) };
        check::exactly(name, buffer, device, DType::F32, shape)?;
        expect::rows(name, buffer, DType::F32, shape)
    }

    /// Calls `compute(output, accumulate)` unless frozen. Returns the output if it is new.
    pub(crate) fn produce(
        self,
        model: &Tensor,
        shape: &[usize],
        compute: impl FnOnce(&Tensor, bool) -> Result<()>,
    ) -> Result<Option<Tensor>> {
        match self {
            Self::New => {
                let output = empty_like(model, shape)?;
                compute(&output, false).map(|()| Some(output))
            }
            Self::Accumulate(buffer) => compute(buffer, true).map(|()| None),
            Self::Frozen => Ok(None),
        }
    }
}
