//! The router's auxiliary losses.

use crate::{Scoring, math::sigmoid};

/// The result of [`router_losses`].
#[derive(Clone, Debug, PartialEq)]
pub struct RouterLosses {
    /// The load-balancing loss, then the z-loss.
    pub values: [f64; 2],
    /// Each one's gradient `[T, E]` of the logits.
    pub gradients: [Vec<f64>; 2],
    /// The slots of real tokens that chose each expert.
    pub tokens_per_expert: Vec<u32>,
}

/// The losses of `logits [T, E]` and `ids [T, k]`, over the N tokens that are `real`.
///
/// The first is `E · Σₑ (slots of e / N) · (mean probability of e)`, and the second the mean of
/// `logsumexp(logits)²`.
pub fn router_losses(
    logits: &[f64],
    experts: usize,
    ids: &[i64],
    scoring: Scoring,
    real: &[bool],
) -> RouterLosses {
    let (tokens, top_k): (Vec<usize>, _) =
        ((0..real.len()).filter(|&token| real[token]).collect(), ids.len() / real.len().max(1));
    let mut result = RouterLosses {
        values: [0.0; 2],
        gradients: [(); 2].map(|()| vec![0.0; logits.len()]),
        tokens_per_expert: vec![0; experts],
    };
    for id in tokens.iter().flat_map(|token| &ids[token * top_k..][..top_k]) {
        if (0..experts as i64).contains(id) {
            result.tokens_per_expert[*id as usize] += 1;
        }
    }
    let count = tokens.len() as f64;
    let loads: Vec<f64> = result
        .tokens_per_expert
        .iter()
        .map(|&slots| f64::from(slots) * experts as f64 / count)
        .collect();
    for token in tokens {
        let logits = &logits[token * experts..][..experts];
        let score =
            |&logit: &f64| if scoring == Scoring::Softmax { logit.exp() } else { sigmoid(logit) };
        let total: f64 = logits.iter().map(score).sum();
        let balance: f64 =
            logits.iter().zip(&loads).map(|(logit, load)| score(logit) / total * load).sum();
        let log_sum = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
        result.values[0] += balance / count;
        result.values[1] += log_sum * log_sum / count;
        for (expert, logit) in logits.iter().enumerate() {
            let slope = if scoring == Scoring::Softmax { 1.0 } else { sigmoid(-logit) };
            let place = token * experts + expert;
            result.gradients[0][place] =
                score(logit) / total * slope * (loads[expert] - balance) / count;
            result.gradients[1][place] = 2.0 * log_sum * (logit - log_sum).exp() / count;
        }
    }
    result
}
