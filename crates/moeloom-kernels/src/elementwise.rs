//! The arithmetic between a decoder's products, on rows `[T,W]`.

use moeloom_core::{DType, Result, Tensor};

use crate::expect;

/// What is computed from `first` and its partners, which have its dtype.
#[derive(Clone, Copy, Debug)]
pub enum Formula<'a> {
    /// `first · scale + addend`, by a fused multiply-add.
    ScaledSum {
        /// The factor.
        scale: f32,
        /// Rows like `first`.
        addend: Option<&'a Tensor>,
    },
    /// `silu(first) · up · sigmoid(logit)`.
    SwiGlu {
        /// Rows like `first`.
        up: &'a Tensor,
        /// `[T,1]`, with any stride.
        logits: Option<&'a Tensor>,
    },
}

impl<'a> Formula<'a> {
    /// The other matrix, and the logits.
    pub(crate) fn partners(&self) -> [Option<&'a Tensor>; 2] {
        match *self {
            Self::ScaledSum { addend, .. } => [addend, None],
            Self::SwiGlu { up, logits } => [Some(up), logits],
        }
    }
}

/// Writes a [`Formula`] to `output`, which may be either matrix. The inputs have its dtype or f32.
pub fn elementwise(first: &Tensor, formula: Formula<'_>, output: &Tensor) -> Result<()> {
    let (shape, [second, logits]) = (expect::float_rows("output", output)?, formula.partners());
    let dtype = if first.dtype() == DType::F32 { DType::F32 } else { output.dtype() };
    expect::rows("x", first, dtype, &shape)?;
    second.map(|second| expect::rows("addend or up", second, dtype, &shape)).transpose()?;
    logits.map(|logits| expect::shaped("logits", logits, dtype, &[shape[0], 1])).transpose()?;
    on_backend!(first.device(), elementwise::elementwise(first, formula, output))
}
