//! RMS norms over the last dimension of `[T,heads,W]`.

use moeloom_core::{Error, Result, Tensor};

use crate::expect;

/// Which norm, with the tensor that it takes beside the input.
#[derive(Clone, Copy, Debug)]
pub enum NormKind<'a> {
    /// Sums in the order of [`matvec`](crate::matvec).
    Exact {
        /// The input is first added to this, in place, and the rounded sum is what is normalised.
        residual: Option<&'a Tensor>,
    },
    /// Sums in an order that suits short rows.
    Head {
        /// The result is multiplied by the SiLU of this.
        gate: Option<&'a Tensor>,
    },
}

/// `output = (input · scale) · weight`, where `scale = 1/√(mean(input²) + eps)`.
#[derive(Clone, Copy, Debug)]
pub struct Norm<'a> {
    /// Which norm.
    pub kind: NormKind<'a>,
    /// Rows `[T,heads,W]`, as are the output and the kind's tensor.
    pub input: &'a Tensor,
    /// Contiguous `[W]`, of the input's dtype or f32.
    pub weight: &'a Tensor,
    /// Finite and not negative.
    pub eps: f32,
    /// May be the input itself.
    pub output: &'a Tensor,
}

/// Runs a [`Norm`].
pub fn norm(job: Norm<'_>) -> Result<()> {
    let (shape, dtype) = (expect::float_heads("x", job.input)?, job.input.dtype());
    expect::parameters("weight", job.weight, dtype, &shape[2..])?;
    if !(job.eps.is_finite() && job.eps >= 0.0) {
        return Err(Error::invalid("eps", "a finite value that is not negative", job.eps));
    }
    match job.kind {
        NormKind::Exact { residual: Some(residual) } => {
            expect::rows("residual", residual, dtype, &shape)?
        }
        NormKind::Head { gate: Some(gate) } => expect::rows("gate", gate, dtype, &shape)?,
        _ => {}
    }
    expect::rows("output", job.output, dtype, &shape)?;
    on_backend!(job.input.device(), norm::norm(job))
}
