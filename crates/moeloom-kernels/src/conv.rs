//! The causal depthwise convolution and its SiLU.

use moeloom_core::{DType, Error, Result, Tensor};

use crate::{expect, sequences::Sequences};

/// The most taps. One thread computes that many of a channel's outputs in turn.
pub const MAX_TAPS: usize = 256;

/// `output = silu(Σ weight · (state, input))` for each channel. The states then take the input.
#[derive(Clone, Copy, Debug)]
pub struct Conv<'a> {
    /// Rows `[T,C]`.
    pub input: &'a Tensor,
    /// Contiguous `[C,W]`, of the input's dtype or f32.
    pub weight: &'a Tensor,
    /// Contiguous f32 `[N,C,W−1]`, oldest first.
    pub states: &'a Tensor,
    /// The bounds of the N sequences, as [`Sequences::new`] takes them.
    pub cu_seqlens: Option<&'a Tensor>,
    /// Rows `[T,C]`.
    pub output: &'a Tensor,
}

/// Runs a [`Conv`].
pub fn conv(job: Conv<'_>) -> Result<()> {
    let ([tokens, channels], dtype) = (expect::float_rows("x", job.input)?, job.input.dtype());
    let ([_, taps], [count, ..]) = (job.weight.dims("weight")?, job.states.dims::<3>("state")?);
    if !(1..=MAX_TAPS).contains(&taps) {
        return Err(Error::shape(
            "weight",
            format!("1 to {MAX_TAPS} taps for each channel"),
            job.weight.shape(),
        ));
    }
    expect::parameters("weight", job.weight, dtype, &[channels, taps])?;
    expect::contiguous("state", job.states, DType::F32, &[count, channels, taps - 1])?;
    expect::rows("output", job.output, dtype, &[tokens, channels])?;
    let sequences = Sequences::new(tokens, count, job.cu_seqlens)?;
    on_backend!(job.input.device(), conv::conv(job, sequences))
}
