//! The router's load-balancing loss and z-loss.
//!
//! A first pass sums parts of the batch, and a second sums those parts in order. All sums are f32.

use moeloom_core::{DType, Device, Result, Tensor};

use crate::{
    expect,
    routing::{Scoring, check_ids, check_limits},
};

/// The most parts that a batch is cut into, and the fewest tokens that are worth one.
const PARTS: [usize; 2] = [256, 32];

/// What both passes read, and what the forward pass leaves for the backward.
#[derive(Clone, Copy, Debug)]
pub struct Losses<'a> {
    /// Rows `[T,E]`.
    pub logits: &'a Tensor,
    /// How logits become the probabilities that are balanced.
    pub scoring: Scoring,
    /// Contiguous u8 `[T]`, with 0 for padding.
    pub mask: Option<&'a Tensor>,
    /// Contiguous u32 `[E+1]`: each expert's slots, then the number of real tokens.
    pub counts: &'a Tensor,
}

impl Losses<'_> {
    /// Returns T and E.
    fn check(&self) -> Result<[usize; 2]> {
        let [tokens, experts] = expect::float_rows("logits", self.logits)?;
        check_limits(experts, 1)?;
        self.mask.map(|mask| expect::contiguous("mask", mask, DType::U8, &[tokens])).transpose()?;
        expect::contiguous("counts", self.counts, DType::U32, &[experts + 1])
            .map(|()| [tokens, experts])
    }
}

fn scratch_shape([tokens, experts]: [usize; 2]) -> [usize; 3] {
    [tokens.div_ceil(PARTS[1]).min(PARTS[0]), 2, experts + 1]
}

/// For each part, E probabilities and the z-loss in f32, then the counts in u32.
pub fn scratch(shape: [usize; 2], device: &Device) -> Result<Tensor> {
    Tensor::empty(&scratch_shape(shape), DType::U32, device)
}

/// Writes the counts of the contiguous `ids [T,k]`, and the two losses as contiguous f32 `values [2]`.
pub fn forward(job: Losses<'_>, ids: &Tensor, scratch: &Tensor, values: &Tensor) -> Result<()> {
    let (shape, [_, top_k]) = (job.check()?, ids.dims("ids")?);
    check_ids(ids, [shape[0], top_k])?;
    expect::contiguous("scratch", scratch, DType::U32, &scratch_shape(shape))?;
    expect::contiguous("values", values, DType::F32, &[2])?;
    on_backend!(job.logits.device(), losses::forward(job, ids, scratch, values))
}

/// Writes contiguous f32 `grad_logits [T,E]`, given contiguous f32 `grad [2]` of the two losses.
pub fn backward(job: Losses<'_>, grad: &Tensor, grad_logits: &Tensor) -> Result<()> {
    expect::contiguous("grad_logits", grad_logits, DType::F32, &job.check()?)?;
    expect::contiguous("grad", grad, DType::F32, &[2])?;
    on_backend!(job.logits.device(), losses::backward(job, grad, grad_logits))
}
