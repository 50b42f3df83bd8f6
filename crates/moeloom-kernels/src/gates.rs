//! Sigmoid gates, and the controls of the delta rule.

use moeloom_core::{DType, Result, Tensor};

use crate::expect;

/// The logits of a gate.
#[derive(Clone, Copy, Debug)]
pub enum Gate<'a> {
    /// Contiguous `[T]`, of the input's dtype or f32.
    ByToken(&'a Tensor),
    /// Rows like the input.
    ByElement(&'a Tensor),
}

/// `output = input · sigmoid(gate)`, on rows `[T,heads,W]`. The output may be the input itself.
pub fn sigmoid_gate(input: &Tensor, gate: Gate<'_>, output: &Tensor) -> Result<()> {
    let (shape, dtype) = (expect::float_heads("x", input)?, input.dtype());
    match gate {
        Gate::ByToken(logits) => expect::parameters("logits", logits, dtype, &shape[..1])?,
        Gate::ByElement(gate) => expect::rows("gate", gate, dtype, &shape)?,
    }
    expect::rows("output", output, dtype, &shape)?;
    on_backend!(input.device(), gates::sigmoid_gate(input, gate, output))
}

/// `log_decay = ssm_a · softplus(a + dt_bias)` and `beta = sigmoid(b)`.
#[derive(Clone, Copy, Debug)]
pub struct DeltaControls<'a> {
    /// Rows `[T,heads]`.
    pub a: &'a Tensor,
    /// Rows like `a`.
    pub b: &'a Tensor,
    /// Contiguous `[heads]`, of `a`'s dtype or f32.
    pub ssm_a: &'a Tensor,
    /// Contiguous `[heads]`, of `a`'s dtype or f32.
    pub dt_bias: &'a Tensor,
    /// Output, f32 rows `[T,heads]`.
    pub log_decay: &'a Tensor,
    /// Output, f32 rows `[T,heads]`.
    pub beta: &'a Tensor,
}

/// Runs a [`DeltaControls`].
pub fn delta_controls(job: DeltaControls<'_>) -> Result<()> {
    let (shape, dtype) = (expect::float_rows("a", job.a)?, job.a.dtype());
    expect::rows("b", job.b, dtype, &shape)?;
    expect::parameters("ssm_a", job.ssm_a, dtype, &shape[1..])?;
    expect::parameters("dt_bias", job.dt_bias, dtype, &shape[1..])?;
    expect::rows("log_decay", job.log_decay, DType::F32, &shape)?;
    expect::rows("beta", job.beta, DType::F32, &shape)?;
    on_backend!(job.a.device(), gates::delta_controls(job))
}
