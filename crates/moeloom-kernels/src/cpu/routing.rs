//! Choosing experts and weighing a choice, a token at a time.

use moeloom_core::{DType, HostSlice, Result, Tensor, Tuning};

use super::{
    Isa,
    lines::{Input, Output},
    math::sigmoid,
    parallel::for_each_row,
    selection::{EXCLUDED, has_softmax, rank, take_best, weigh, weigh_backward},
    vectorized,
};
use crate::{
    packing::NONE,
    routing::{GroupedRule, MAX_TOP_K, Scoring, WeightRule},
};

/// A token's work, in streamed elements.
fn token_cost(experts: usize, top_k: usize) -> usize {
    (experts + 64) * (top_k + 4)
}

pub(crate) fn route(
    tuning: Tuning,
    logits: &Tensor,
    renormalize: bool,
    ids: &Tensor,
    weights: &Tensor,
) -> Result<()> {
    let isa = Isa::new(tuning);
    let rule = WeightRule { scoring: Scoring::Softmax, renormalize, scale: 1.0 };
    choose(isa, logits, rule, [ids, weights], &|logits, ranks, _| {
        vectorized!(isa, {
            for (rank_of_logit, &logit) in ranks.iter_mut().zip(logits) {
                *rank_of_logit = rank(logit);
            }
            has_softmax(logits)
        })
    })
}

pub(crate) fn route_grouped(
    tuning: Tuning,
    logits: &Tensor,
    grouped: GroupedRule<'_>,
    ids: &Tensor,
    weights: &Tensor,
) -> Result<()> {
    let (isa, experts) = (Isa::new(tuning), logits.shape()[1]);
    let GroupedRule { groups, top_groups, sum_best_two, renormalize, scale, .. } = grouped;
    let bias = grouped.bias.map_or(Ok(vec![0.0; experts]), Tensor::to_vec::<f32>)?;
    let rule = WeightRule { scoring: Scoring::Sigmoid, renormalize, scale };
    let size = experts / groups;
    choose(isa, logits, rule, [ids, weights], &|logits, ranks, scratch| {
        let (scores, group_ranks) = scratch.split_at_mut(experts);
        let group_ranks: &mut [i32] = bytemuck::cast_slice_mut(&mut group_ranks[..groups]);
        vectorized!(isa, {
            for ((score, &logit), bias) in scores.iter_mut().zip(logits).zip(&bias) {
                *score = sigmoid(logit) + bias;
            }
            for (group_rank, group) in group_ranks.iter_mut().zip(scores.chunks(size)) {
                let [best, second] = best_two(group);
                *group_rank = rank(if sum_best_two { best + second } else { best });
            }
            ranks.fill(EXCLUDED);
            for _ in 0..top_groups {
                let first = take_best(group_ranks) as usize * size;
                for (rank_of_score, &score) in
                    ranks[first..][..size].iter_mut().zip(&scores[first..])
                {
                    *rank_of_score = rank(score);
                }
            }
            scores.iter().fold(true, |all, score| all & !score.is_nan())
        })
    })
}

#[inline(always)]
fn best_two(scores: &[f32]) -> [f32; 2] {
    let keep =
        |[best, second]: [f32; 2], &score: &f32| [best.max(score), second.max(best.min(score))];
    scores.iter().fold([f32::NEG_INFINITY; 2], keep)
}

/// Given a token's logits and `2·E` floats of scratch, fills in each expert's rank. Returns
/// whether the token can be routed.
type Ranker<'a> = dyn Fn(&[f32], &mut [i32], &mut [f32]) -> bool + Sync + 'a;

fn choose(
    isa: Isa,
    logits: &Tensor,
    rule: WeightRule,
    [ids, weights]: [&Tensor; 2],
    ranker: &Ranker<'_>,
) -> Result<()> {
    let (experts, input) = (logits.shape()[1], Input::new(logits)?);
    let (outputs, cost) =
        ([Output::new(ids)?, Output::new(weights)?], token_cost(experts, ids.shape()[1]));
    for_each_row(outputs, cost, 4 * experts, |token, [mut ids, mut weights], scratch| {
        let (ids, weights) = (ids.as_slice::<u32>(), weights.as_slice::<f32>());
        let (values, scratch) = scratch.split_at_mut(experts);
        let (ranks, scratch) = scratch.split_at_mut(experts);
        let (logits, ranks) =
            (input.row(token).widened(isa, values), bytemuck::cast_slice_mut(ranks));
        if !ranker(logits, ranks, scratch) {
            ids.iter_mut().zip(0..).for_each(|(id, choice)| *id = choice);
            return weights.fill(f32::NAN);
        }
        vectorized!(isa, {
            for id in ids.iter_mut() {
                *id = take_best(ranks);
            }
            weigh(logits, ids, rule, weights);
        })
    });
    Ok(())
}

pub(crate) fn selected_weights(
    tuning: Tuning,
    logits: &Tensor,
    ids: &Tensor,
    rule: WeightRule,
    weights: &Tensor,
) -> Result<()> {
    let (isa, experts, input, ids) =
        (Isa::new(tuning), logits.shape()[1], Input::new(logits)?, Ids::new(ids)?);
    for_each_row(
        [Output::new(weights)?],
        token_cost(experts, 1),
        experts,
        |token, [mut weights], values| {
            let (logits, weights) = (input.row(token).widened(isa, values), weights.as_slice());
            let chosen = ids.of_token(token);
            vectorized!(isa, weigh(logits, &chosen[..ids.top_k], rule, weights))
        },
    );
    Ok(())
}

pub(crate) fn selected_backward(
    tuning: Tuning,
    logits: &Tensor,
    ids: &Tensor,
    rule: WeightRule,
    grad_weights: &Tensor,
    grad_logits: &Tensor,
) -> Result<()> {
    let (isa, experts, input, ids) =
        (Isa::new(tuning), logits.shape()[1], Input::new(logits)?, Ids::new(ids)?);
    let (grad, top_k) = (grad_weights.host::<f32>()?, ids.top_k);
    let cost = token_cost(experts, top_k);
    for_each_row([Output::new(grad_logits)?], cost, 2 * experts, |token, [mut line], scratch| {
        let (values, result) = scratch.split_at_mut(experts);
        let (logits, chosen) = (input.row(token).widened(isa, values), ids.of_token(token));
        let grad = &grad[token * top_k..][..top_k];
        vectorized!(isa, weigh_backward(logits, &chosen[..top_k], rule, grad, result));
        line.store(isa, result);
    });
    Ok(())
}

pub(crate) fn adopt(
    tuning: Tuning,
    ids: &Tensor,
    weights: &Tensor,
    experts: usize,
    clean_ids: &Tensor,
    clean_weights: &Tensor,
) -> Result<()> {
    let (isa, ids, weights) = (Isa::new(tuning), Ids::new(ids)?, Input::new(weights)?);
    let outputs = [Output::new(clean_ids)?, Output::new(clean_weights)?];
    for_each_row(outputs, token_cost(0, 1), 0, |token, [mut clean_ids, mut clean_weights], _| {
        let (clean_ids, clean_weights) = (clean_ids.as_slice::<u32>(), clean_weights.as_slice());
        weights.row(token).load(isa, clean_weights);
        for (choice, (id, weight)) in clean_ids.iter_mut().zip(clean_weights).enumerate() {
            (*id, *weight) = match ids.get(token, choice) {
                given if (0..experts as i64).contains(&given) => (given as u32, *weight),
                given if given == -1 || given == experts as i64 => (NONE, 0.0),
                _ => (NONE, f32::NAN),
            };
        }
    });
    Ok(())
}

/// A caller's contiguous ids `[T,k]`.
pub(super) struct Ids<'a> {
    bytes: HostSlice<'a, u8>,
    wide: bool,
    top_k: usize,
}

impl<'a> Ids<'a> {
    pub(super) fn new(ids: &'a Tensor) -> Result<Self> {
        Ok(Self {
            bytes: ids.host_bytes()?,
            wide: ids.dtype() == DType::I64,
            top_k: ids.shape()[1],
        })
    }

    /// Reads `u32` as signed, which makes `u32::MAX` −1 and leaves other large ids out of range.
    pub(super) fn get(&self, token: usize, choice: usize) -> i64 {
        let slot = token * self.top_k + choice;
        if self.wide {
            i64::from_ne_bytes(self.bytes.as_chunks().0[slot])
        } else {
            i32::from_ne_bytes(self.bytes.as_chunks().0[slot]).into()
        }
    }

    /// A token's ids, with [`NONE`] for those that `u32` cannot hold.
    fn of_token(&self, token: usize) -> [u32; MAX_TOP_K] {
        let mut ids = [NONE; MAX_TOP_K];
        for (choice, id) in ids[..self.top_k].iter_mut().enumerate() {
            *id = self.get(token, choice).try_into().unwrap_or(NONE);
        }
        ids
    }
}
