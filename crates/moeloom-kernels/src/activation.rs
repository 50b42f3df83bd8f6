//! The passes between the plain products of experts that have biases or another activation.
//!
//! Packed matrices are contiguous, and their padding rows are neither read nor written. P is the
//! width of the pre-activations: 2I, or I without a gate.

use moeloom_core::{DType, Result, Tensor};

use crate::{expect, gemm::Operand, packing::Packing, rows::check_per_slot};

/// What an expert computes from the products g, with `gate`, and u, with `up`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `silu(g) · u`.
    #[default]
    SwiGlu,
    /// gpt-oss's `g · sigmoid(alpha · g) · (u + 1)`, with g at most `limit` and u within ±`limit`.
    ClampedSwiGlu {
        /// The slope inside the sigmoid.
        alpha: f32,
        /// The bound.
        limit: f32,
    },
    /// `gelu(g) · u`, with the normal distribution's integral.
    GeGlu,
    /// `gelu(g) · u`, with GELU's tanh approximation.
    GeGluTanh,
    /// `max(u, 0)²`, for experts with no gate.
    ReluSquared,
}

impl Activation {
    /// Whether it reads g as well as u.
    pub fn is_gated(self) -> bool {
        self != Self::ReluSquared
    }
}

/// Pre-activations, and how they become activations.
#[derive(Clone, Copy, Debug)]
pub struct Units<'a> {
    /// The groups of rows.
    pub packing: &'a Packing,
    /// The function.
    pub activation: Activation,
    /// Whether a row is g₀, u₀, g₁, u₁, … and not all of g, then all of u.
    pub interleaved: bool,
    /// `[M,P]`.
    pub pre_activations: &'a Tensor,
}

impl Units<'_> {
    /// Checks the pre-activations against `activations [M,I]`.
    fn check(&self, activations: &Tensor) -> Result<()> {
        let ([_, width], rows) =
            (expect::float_rows("activations", activations)?, self.packing.rows());
        let both = width * (1 + usize::from(self.activation.is_gated()));
        expect::contiguous("activations", activations, activations.dtype(), &[rows, width])?;
        expect::contiguous(
            "pre_activations",
            self.pre_activations,
            activations.dtype(),
            &[rows, both],
        )
    }
}

/// `bias` is contiguous, with a row like those of `rows` for each expert.
fn check_bias(packing: &Packing, bias: &Tensor, rows: &Tensor) -> Result<()> {
    expect::contiguous("bias", bias, rows.dtype(), &[packing.experts(), rows.shape()[1]])
}

/// Writes `activations [M,I]`. A `bias [E,P]` is first added to the pre-activations, in place.
pub fn activate(units: Units<'_>, bias: Option<&Tensor>, activations: &Tensor) -> Result<()> {
    units.check(activations)?;
    bias.map(|bias| check_bias(units.packing, bias, units.pre_activations)).transpose()?;
    on_backend!(activations.device(), activation::activate(units, bias, activations))
}

/// The backward pass of [`activate`], for activations A and a row's routing weight w.
#[derive(Clone, Copy, Debug)]
pub struct ActivateBackward<'a> {
    /// As the forward pass left them.
    pub units: Units<'a>,
    /// `[M,I]`: holds `G = grad · down`, which `w·A` replaces.
    pub activations: &'a Tensor,
    /// f32 `[T,k]`.
    pub weights: &'a Tensor,
    /// The rows `grad [T,H]`, and the bias `[E,H]` that follows `down`.
    pub output_bias: Option<[&'a Tensor; 2]>,
    /// Output, `[M,P]`: the gradient of the pre-activations, from `w·G`.
    pub grad_pre_activations: &'a Tensor,
    /// Output, f32 `[T,k]`: ⟨G, A⟩ + ⟨grad, bias⟩, and 0 for a slot with no row.
    pub grad_weights: &'a Tensor,
}

/// Runs an [`ActivateBackward`].
pub fn activate_backward(job: ActivateBackward<'_>) -> Result<()> {
    let packing = job.units.packing;
    job.units.check(job.activations)?;
    Units { pre_activations: job.grad_pre_activations, ..job.units }.check(job.activations)?;
    check_per_slot("weights", packing, job.weights)?;
    check_per_slot("grad_weights", packing, job.grad_weights)?;
    if let Some([grad, bias]) = job.output_bias {
        let [_, hidden] = grad.dims("grad")?;
        expect::rows("grad", grad, job.activations.dtype(), &[packing.tokens(), hidden])?;
        check_bias(packing, bias, grad)?;
    }
    on_backend!(job.activations.device(), activation::activate_backward(job))
}

/// Adds its expert's row of `bias [E,W]` to each of the `rows [M,W]`, which may have any stride.
pub fn add_bias(packing: &Packing, bias: &Tensor, rows: &Tensor) -> Result<()> {
    Operand::in_order(rows).check(Some(packing))?;
    check_bias(packing, bias, rows)?;
    on_backend!(rows.device(), activation::add_bias(packing, bias, rows))
}

/// The sum of each expert's rows. An expert with no rows gives exactly 0.
#[derive(Clone, Copy, Debug)]
pub struct BiasGradient<'a> {
    /// The groups of rows.
    pub packing: &'a Packing,
    /// `[·,W]`.
    pub rows: Operand<'a>,
    /// f32 `[T,k]`: a factor for each row.
    pub weights: Option<&'a Tensor>,
    /// Rows `[E,W]`, of the operand's dtype.
    pub output: &'a Tensor,
    /// Adds to `output`, which is then f32.
    pub accumulate: bool,
}

/// Runs a [`BiasGradient`].
pub fn bias_gradient(job: BiasGradient<'_>) -> Result<()> {
    let [_, width] = job.rows.check(Some(job.packing))?;
    job.weights.map(|weights| check_per_slot("weights", job.packing, weights)).transpose()?;
    let dtype = if job.accumulate { DType::F32 } else { job.rows.values.dtype() };
    expect::rows("output", job.output, dtype, &[job.packing.experts(), width])?;
    on_backend!(job.output.device(), activation::bias_gradient(job))
}
