//! One token's routing: the best experts, their weights, and the gradient of those weights.

use super::math::{exp, maximum, reduce, sigmoid};
use crate::routing::{MAX_TOP_K, Scoring, WeightRule};

/// The rank of a candidate that is excluded or already taken, below that of any score.
pub(super) const EXCLUDED: i32 = i32::MIN;

/// An integer with the order of `score`, in which −0 ties with 0.
#[inline(always)]
pub(super) fn rank(score: f32) -> i32 {
    let bits = (score + 0.0).to_bits().cast_signed();
    bits ^ ((bits >> 31) & i32::MAX)
}

/// Returns the first index with the highest rank, and excludes it.
#[inline(always)]
pub(super) fn take_best(ranks: &mut [i32]) -> u32 {
    let best = ranks.iter().fold(EXCLUDED, |best, &rank| best.max(rank));
    // A minimum over every index vectorises, where a search that stops early does not.
    let mut first = u32::MAX;
    for (index, &rank) in ranks.iter().enumerate() {
        first = first.min(if rank == best { index as u32 } else { u32::MAX });
    }
    ranks[first as usize] = EXCLUDED;
    first
}

/// False for a NaN, a +∞, or nothing but −∞.
#[inline(always)]
pub(super) fn has_softmax(logits: &[f32]) -> bool {
    logits.iter().fold(true, |all, &logit| all & (logit < f32::INFINITY))
        && maximum(logits).is_finite()
}

/// The largest value, and the sum of `exp(value − largest)`.
#[inline(always)]
fn softmax_terms(values: &[f32]) -> (f32, f32) {
    let largest = maximum(values);
    (
        largest,
        reduce(
            values,
            values,
            0.0,
            #[inline(always)]
            |value, _| exp(value - largest),
            |a, b| a + b,
        ),
    )
}

/// Writes the weights of `ids`, which are in range, before the rule's scale.
#[inline(always)]
fn unscaled_weights(logits: &[f32], ids: &[u32], rule: WeightRule, weights: &mut [f32]) {
    for (weight, &id) in weights.iter_mut().zip(ids) {
        *weight = logits[id as usize];
    }
    let largest = maximum(weights);
    let mut divisor = 1.0;
    match (rule.scoring, rule.renormalize) {
        (Scoring::Sigmoid, false) => {
            weights.iter_mut().for_each(|weight| *weight = sigmoid(*weight))
        }
        (Scoring::Sigmoid, true) => {
            // sigmoid(x) = e^min(x, 0) · sigmoid(|x|), and a common factor keeps the first from 0.
            for weight in weights.iter_mut() {
                *weight = exp(weight.min(0.0) - largest.min(0.0)) * sigmoid(weight.abs());
            }
        }
        (Scoring::Softmax, true) => {
            weights.iter_mut().for_each(|weight| *weight = exp(*weight - largest))
        }
        (Scoring::Softmax, false) => {
            let (largest, sum) = softmax_terms(logits);
            weights.iter_mut().for_each(|weight| *weight = exp(*weight - largest));
            divisor = sum;
        }
    }
    if rule.renormalize {
        divisor = weights.iter().sum();
    }
    weights.iter_mut().for_each(|weight| *weight /= divisor);
}

#[inline(always)]
fn is_valid(logits: &[f32], ids: &[u32], rule: WeightRule) -> bool {
    let in_range = ids.iter().all(|&id| (id as usize) < logits.len());
    in_range && (rule.scoring == Scoring::Sigmoid || has_softmax(logits))
}

#[inline(always)]
pub(super) fn weigh(logits: &[f32], ids: &[u32], rule: WeightRule, weights: &mut [f32]) {
    if !is_valid(logits, ids, rule) {
        return weights.fill(f32::NAN);
    }
    unscaled_weights(logits, ids, rule, weights);
    weights.iter_mut().for_each(|weight| *weight *= rule.scale);
}

#[inline(always)]
pub(super) fn weigh_backward(
    logits: &[f32],
    ids: &[u32],
    rule: WeightRule,
    grad: &[f32],
    result: &mut [f32],
) {
    if !is_valid(logits, ids, rule) {
        return result.fill(f32::NAN);
    }
    let weights = &mut [0.0; MAX_TOP_K][..ids.len()];
    unscaled_weights(logits, ids, rule, weights);
    let mean: f32 = weights.iter().zip(grad).map(|(weight, grad)| weight * grad).sum();
    result.fill(0.0);
    if rule.scoring == Scoring::Softmax && !rule.renormalize {
        let (largest, sum) = softmax_terms(logits);
        for (result, logit) in result.iter_mut().zip(logits) {
            *result -= exp(logit - largest) / sum * mean * rule.scale;
        }
    }
    for ((&id, weight), &own) in ids.iter().zip(&*weights).zip(grad) {
        // Summing differences avoids the cancellation of `own - mean` when one weight is near 1.
        let centred =
            || weights.iter().zip(grad).map(|(weight, other)| weight * (own - other)).sum();
        let grad = if rule.renormalize { centred() } else { own };
        let slope =
            if rule.scoring == Scoring::Sigmoid { sigmoid(-logits[id as usize]) } else { 1.0 };
        result[id as usize] += weight * grad * slope * rule.scale;
    }
}
