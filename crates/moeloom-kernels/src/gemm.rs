//! Grouped and dense matrix products, with sums in f32.
//!
//! Packed rows are multiplied by their expert's weights. Padding rows are neither read nor written.
//! Plain weights are `[G,N,K]` views that are dense along either N or K, and quantised ones are
//! dense along their last dimension. In the forward products, a row's bits depend on that row and
//! the weights alone.

use moeloom_core::{Carver, DType, Error, Result, Tensor, WeightsRef};

use crate::{expect, packing::Packing, rows::check_per_slot};

/// One side of a product: a matrix with dense rows.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    /// The matrix.
    pub values: &'a Tensor,
    /// Whether it has a row for each token, to be gathered, and not one for each packed row.
    pub by_token: bool,
}

impl<'a> Operand<'a> {
    /// A matrix whose rows are used in order.
    pub fn in_order(values: &'a Tensor) -> Self {
        Self { values, by_token: false }
    }

    /// A `[T,W]` matrix from which each packed row takes its token's row.
    pub fn by_token(values: &'a Tensor) -> Self {
        Self { values, by_token: true }
    }

    /// Returns the rows of the product and this operand's width.
    pub(crate) fn check(&self, packing: Option<&Packing>) -> Result<[usize; 2]> {
        let [height, width] = expect::float_rows("input", self.values)?;
        let (expected, rows) = match (packing, self.by_token) {
            (Some(packing), true) => (packing.tokens(), packing.rows()),
            (Some(packing), false) => (packing.rows(), packing.rows()),
            (None, false) => (height, height),
            (None, true) => return Err(Error::invalid("packing", "one to gather by", "missing")),
        };
        expect::shaped("input", self.values, self.values.dtype(), &[expected, width])?;
        Ok([rows, width])
    }
}

/// Checks weights `[G,N,K]`, or `[G,K,N]` if `transposed`. Returns N and K.
fn check_weights(
    weights: WeightsRef<'_>,
    transposed: bool,
    packing: Option<&Packing>,
    dtype: DType,
) -> Result<[usize; 2]> {
    let [_, rows, columns] = weights.dims("weights")?;
    let groups = packing.map_or(1, Packing::experts);
    expect::weights("weights", weights, dtype, &[groups, rows, columns])?;
    if let Some(plain) = weights.plain() {
        let dense = plain.is_dense_along(1) || plain.is_dense_along(2);
        expect::layout("weights", plain, dense, "dense rows or dense columns")?;
    }
    Ok(if transposed { [columns, rows] } else { [rows, columns] })
}

/// Whether neighbours along `axis` of `[G,·,·]` weights are neighbours in memory.
pub fn is_dense_along(weights: WeightsRef<'_>, axis: usize) -> bool {
    weights.plain().map_or(axis == 2, |plain| plain.is_dense_along(axis))
}

/// Two weight tensors of one product must be dense along the same dimension.
fn check_same_major(first: WeightsRef<'_>, second: WeightsRef<'_>) -> Result<()> {
    if (1..3).any(|axis| is_dense_along(first, axis) && is_dense_along(second, axis)) {
        return Ok(());
    }
    Err(Error::invalid("weights", "the same dense dimension as its partner", format!("{second:?}")))
}

/// The `[N,K]` that [`check_weights`] found must be the product's.
fn check_extents(weights: WeightsRef<'_>, found: [usize; 2], [n, k]: [usize; 2]) -> Result<()> {
    if found == [n, k] {
        return Ok(());
    }
    Err(Error::shape("weights", format!("{n} features of depth {k}"), weights.shape()))
}

/// The dtype of a product's output is its operands', or f32.
fn output_dtype(output: &Tensor, operands: DType) -> DType {
    if output.dtype() == DType::F32 { DType::F32 } else { operands }
}

/// `output = input · weightsᵀ`.
#[derive(Clone, Copy, Debug)]
pub struct Projection<'a> {
    /// The groups of rows. `None` is a dense product, with G = 1.
    pub packing: Option<&'a Packing>,
    /// `[·,K]`.
    pub input: Operand<'a>,
    /// `[G,N,K]`.
    pub weights: WeightsRef<'a>,
    /// `[G,N,K₂]`, which continues `weights` along K. The input is then `[·,K+K₂]`.
    pub more_weights: Option<WeightsRef<'a>>,
    /// Takes both weights as `[G,K,N]`. Quantised weights have no transposed view.
    pub transposed: bool,
    /// Rows `[M,N]`, of the input's dtype or f32.
    pub output: &'a Tensor,
    /// Writes each row at its slot, and not at its packed place.
    pub output_by_slot: bool,
}

/// Runs a [`Projection`].
pub fn project(job: Projection<'_>) -> Result<()> {
    let (dtype, [rows, depth]) = (job.input.values.dtype(), job.input.check(job.packing)?);
    let check = |weights| check_weights(weights, job.transposed, job.packing, dtype);
    let [features, mut covered] = check(job.weights)?;
    if let Some(more) = job.more_weights {
        let extents = check(more)?;
        check_extents(more, extents, [features, extents[1]])?;
        check_same_major(job.weights, more)?;
        covered += extents[1];
    }
    check_extents(job.weights, [features, covered], [features, depth])?;
    if job.output_by_slot && job.packing.is_none() {
        return Err(Error::invalid("packing", "one to scatter by", "missing"));
    }
    expect::rows("output", job.output, output_dtype(job.output, dtype), &[rows, features])?;
    on_backend!(job.input.values.device(), gemm::project(job))
}

/// `activations = silu(g) ⊙ u`, where g and u are the two products rounded to the dtype.
#[derive(Clone, Copy, Debug)]
pub struct SwiGlu<'a> {
    /// The groups of rows.
    pub packing: &'a Packing,
    /// `[·,H]`.
    pub input: Operand<'a>,
    /// `[E,I,H]`.
    pub gate: WeightsRef<'a>,
    /// `[E,I,H]`.
    pub up: WeightsRef<'a>,
    /// Output, contiguous `[M,I]`.
    pub activations: &'a Tensor,
    /// Output, contiguous `[M,2I]`: g, then u.
    pub pre_activations: Option<&'a Tensor>,
}

/// Runs a [`SwiGlu`].
pub fn swiglu(job: SwiGlu<'_>) -> Result<()> {
    let (dtype, [rows, hidden]) = (job.input.values.dtype(), job.input.check(Some(job.packing))?);
    let extents @ [width, _] = check_weights(job.gate, false, Some(job.packing), dtype)?;
    check_extents(job.gate, extents, [width, hidden])?;
    expect::weights("up", job.up, dtype, job.gate.shape())?;
    check_same_major(job.gate, job.up)?;
    expect::contiguous("activations", job.activations, dtype, &[rows, width])?;
    if let Some(saved) = job.pre_activations {
        expect::contiguous("pre_activations", saved, dtype, &[rows, 2 * width])?;
    }
    on_backend!(job.input.values.device(), gemm::swiglu(job))
}

/// From the gradient of the experts' output, through `down` and SwiGLU.
///
/// With `G = grad · down`, `A` the activations rebuilt from `pre_activations` and `w` the row's
/// routing weight, it writes the three outputs below.
#[derive(Clone, Copy, Debug)]
pub struct SwiGluBackward<'a> {
    /// The groups of rows.
    pub packing: &'a Packing,
    /// `[·,H]`.
    pub grad: Operand<'a>,
    /// `[E,H,I]`.
    pub down: WeightsRef<'a>,
    /// Contiguous `[M,2I]`, from [`SwiGlu`].
    pub pre_activations: &'a Tensor,
    /// f32 `[T,k]`.
    pub weights: &'a Tensor,
    /// Output, contiguous `[M,2I]`: the gradient of the pre-activations, from `w·G`.
    pub grad_pre_activations: &'a Tensor,
    /// Output, contiguous `[M,I]`: `w·A`, which gives the gradient of `down`.
    pub weighted_activations: Option<&'a Tensor>,
    /// Output, f32 `[T,k]`: ⟨G, A⟩, and 0 for a slot with no row.
    pub grad_weights: Option<&'a Tensor>,
    /// From [`SwiGluBackward::scratch`].
    pub scratch: &'a Tensor,
}

impl SwiGluBackward<'_> {
    /// Scratch for M = `rows` and I = `width`.
    pub fn scratch(carver: &mut Carver<'_>, rows: usize, width: usize) -> Result<Tensor> {
        carver.take(&swiglu_backward_scratch(carver.device(), rows, width), DType::F32)
    }
}

fn swiglu_backward_scratch(device: &moeloom_core::Device, rows: usize, width: usize) -> [usize; 2] {
    on_backend!(device, gemm::swiglu_backward_scratch(rows, width))
}

/// Runs a [`SwiGluBackward`].
pub fn swiglu_backward(job: SwiGluBackward<'_>) -> Result<()> {
    let (device, dtype) = (job.grad.values.device(), job.grad.values.dtype());
    let [rows, hidden] = job.grad.check(Some(job.packing))?;
    let extents @ [width, _] = check_weights(job.down, true, Some(job.packing), dtype)?;
    check_extents(job.down, extents, [width, hidden])?;
    expect::contiguous("pre_activations", job.pre_activations, dtype, &[rows, 2 * width])?;
    check_per_slot("weights", job.packing, job.weights)?;
    expect::contiguous(
        "grad_pre_activations",
        job.grad_pre_activations,
        dtype,
        &[rows, 2 * width],
    )?;
    if let Some(weighted) = job.weighted_activations {
        expect::contiguous("weighted_activations", weighted, dtype, &[rows, width])?;
    }
    job.grad_weights.map(|grad| check_per_slot("grad_weights", job.packing, grad)).transpose()?;
    let scratch = swiglu_backward_scratch(device, rows, width);
    expect::contiguous("scratch", job.scratch, DType::F32, &scratch)?;
    on_backend!(device, gemm::swiglu_backward(job))
}

/// `output[g] = leftᵀ · right` over the rows of group g. A group with no rows gives exactly 0.
///
/// At most one operand is by token.
#[derive(Clone, Copy, Debug)]
pub struct WeightGradient<'a> {
    /// The groups of rows. `None` is a dense product, with G = 1.
    pub packing: Option<&'a Packing>,
    /// `[·,N]`.
    pub left: Operand<'a>,
    /// `[·,K]`.
    pub right: Operand<'a>,
    /// `[G,N,K]`, dense along K, of the operands' dtype or f32.
    pub output: &'a Tensor,
    /// Adds to `output`, which must then be f32.
    pub accumulate: bool,
    /// From [`WeightGradient::dense_scratch`]. A dense product needs it.
    pub scratch: Option<&'a Tensor>,
}

impl WeightGradient<'_> {
    /// Scratch for a dense product of `rows` rows into `[1,N,K]`, which is split to fill the device.
    pub fn dense_scratch(
        carver: &mut Carver<'_>,
        rows: usize,
        [n, k]: [usize; 2],
    ) -> Result<Tensor> {
        carver.take(&[dense_partials(carver.device(), rows, [n, k]), n, k], DType::F32)
    }
}

fn dense_partials(device: &moeloom_core::Device, rows: usize, shape: [usize; 2]) -> usize {
    on_backend!(device, gemm::dense_partials(rows, shape))
}

/// Runs a [`WeightGradient`].
pub fn weight_gradient(job: WeightGradient<'_>) -> Result<()> {
    let (device, dtype) = (job.left.values.device(), job.left.values.dtype());
    let ([rows, n], [_, k]) = (job.left.check(job.packing)?, job.right.check(job.packing)?);
    let height = job.packing.map_or(rows, |_| job.right.values.shape()[0]);
    expect::shaped("right", job.right.values, dtype, &[height, k])?;
    if job.left.by_token && job.right.by_token {
        return Err(Error::invalid("right", "packed rows, as `left` is by token", "by token"));
    }
    let stored = if job.accumulate { DType::F32 } else { output_dtype(job.output, dtype) };
    expect::rows("output", job.output, stored, &[job.packing.map_or(1, Packing::experts), n, k])?;
    if job.packing.is_none() {
        let missing = || Error::invalid("scratch", "one for a dense product", "missing");
        let shape = [dense_partials(device, rows, [n, k]), n, k];
        expect::contiguous("scratch", job.scratch.ok_or_else(missing)?, DType::F32, &shape)?;
    }
    on_backend!(device, gemm::weight_gradient(job))
}
