//! The layer in plain candle, built as candle's own models build it: a loop over the experts.

use candle_core::{D, DType, Result, Tensor};

/// Each token's renormalised top k of `scores [T,E]`: ids and weights, both `[T,k]`.
pub fn choose(scores: &Tensor, top_k: usize) -> Result<(Tensor, Tensor)> {
    let ids = scores.arg_sort_last_dim(false)?.narrow(1, 0, top_k)?.contiguous()?;
    let weights = scores.gather(&ids, 1)?;
    Ok((ids, weights.broadcast_div(&weights.sum_keepdim(1)?)?))
}

/// The ids and weights of a renormalised softmax.
pub fn route(tokens: &Tensor, router: &Tensor, top_k: usize) -> Result<(Tensor, Tensor)> {
    let logits = tokens.matmul(&router.t()?)?.to_dtype(DType::F32)?;
    let shifted = logits.broadcast_sub(&logits.max_keepdim(D::Minus1)?.detach())?;
    let (ids, weights) = choose(&shifted.exp()?, top_k)?;
    Ok((ids, weights.to_dtype(tokens.dtype())?))
}

/// Each token's weighted sum of `expert(id, rows)`, which is called once for each chosen id.
pub fn combine(
    tokens: &Tensor,
    (ids, weights): (Tensor, Tensor),
    expert: impl Fn(usize, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let (top_k, weights) = (ids.dim(1)? as u32, weights.flatten_all()?);
    let mut slots_of = std::collections::BTreeMap::<u32, Vec<u32>>::new();
    for (slot, id) in (0..).zip(ids.flatten_all()?.to_vec1::<u32>()?) {
        slots_of.entry(id).or_default().push(slot);
    }
    slots_of.into_iter().try_fold(tokens.zeros_like()?, |sum, (id, slots)| {
        let rows = Tensor::from_iter(slots.iter().map(|slot| slot / top_k), tokens.device())?;
        let weights = weights.index_select(&Tensor::new(slots, tokens.device())?, 0)?;
        let outputs = expert(id as usize, &tokens.index_select(&rows, 0)?)?;
        sum.index_add(&rows, &outputs.broadcast_mul(&weights.unsqueeze(1)?)?, 0)
    })
}
