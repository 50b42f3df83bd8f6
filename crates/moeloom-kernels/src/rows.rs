//! Moving rows between token order `[T,W]` and packed order `[T·k,W]`.

use moeloom_core::{DType, Result, Tensor};

use crate::{expect, packing::Packing};

/// Checks that `packed` and `by_token` are rows of one dtype and width that fit `packing`.
fn check_pair(packing: &Packing, packed: &Tensor, by_token: &Tensor) -> Result<()> {
    let [_, width] = expect::float_rows("rows", packed)?;
    expect::rows("rows", packed, packed.dtype(), &[packing.rows(), width])?;
    expect::rows("tokens", by_token, packed.dtype(), &[packing.tokens(), width])
}

pub(crate) fn check_per_slot(name: &'static str, packing: &Packing, values: &Tensor) -> Result<()> {
    expect::contiguous(name, values, DType::F32, &[packing.tokens(), packing.top_k()])
}

/// Copies each token to its slots' rows, and zeroes the padding rows.
pub fn gather(packing: &Packing, tokens: &Tensor, packed: &Tensor) -> Result<()> {
    check_pair(packing, packed, tokens)?;
    on_backend!(tokens.device(), rows::gather(packing, tokens, packed))
}

/// Each token's sum over its slots' rows, by fused multiply-add from 0 in slot order, rounded once.
///
/// `weights` (f32 `[T,k]`) default to 1. A slot with no row adds its weight times 0, which carries
/// the NaN of a bad id. `addend` (`[T,W]`) is added last. Padding rows are never read.
pub fn sum_slots(
    packing: &Packing,
    packed: &Tensor,
    weights: Option<&Tensor>,
    addend: Option<&Tensor>,
    output: &Tensor,
) -> Result<()> {
    check_pair(packing, packed, output)?;
    weights.map(|weights| check_per_slot("weights", packing, weights)).transpose()?;
    addend.map(|addend| check_pair(packing, packed, addend)).transpose()?;
    on_backend!(packed.device(), rows::sum_slots(packing, packed, weights, addend, output))
}

/// The backward pass of the weighted [`sum_slots`].
#[derive(Clone, Copy, Debug)]
pub struct CombineBackward<'a> {
    /// The layout of the rows.
    pub packing: &'a Packing,
    /// The rows that were summed.
    pub packed: &'a Tensor,
    /// f32 `[T,k]`.
    pub weights: &'a Tensor,
    /// `[T,W]`: the gradient of the sum.
    pub grad: &'a Tensor,
    /// Sums each dot product from left to right, and not across a warp or vector.
    pub serial: bool,
    /// Output: weight·grad for each row, and zeros for padding.
    pub grad_packed: &'a Tensor,
    /// Output, f32 `[T,k]`: ⟨row, grad⟩, and 0 for a slot with no row.
    pub grad_weights: &'a Tensor,
}

/// Runs a [`CombineBackward`].
pub fn combine_backward(job: CombineBackward<'_>) -> Result<()> {
    check_pair(job.packing, job.packed, job.grad)?;
    check_pair(job.packing, job.grad_packed, job.grad)?;
    check_per_slot("weights", job.packing, job.weights)?;
    check_per_slot("grad_weights", job.packing, job.grad_weights)?;
    on_backend!(job.packed.device(), rows::combine_backward(job))
}

/// Zeroes the rows of `values` (`[T·k,W]`) that a projection leaves alone: the padding rows, or
/// with `by_slot` the rows of the slots that have no expert.
pub fn zero_padding(packing: &Packing, by_slot: bool, values: &Tensor) -> Result<()> {
    let [_, width] = expect::float_rows("values", values)?;
    expect::shaped("values", values, values.dtype(), &[packing.rows(), width])?;
    on_backend!(values.device(), rows::zero_padding(packing, by_slot, values))
}
