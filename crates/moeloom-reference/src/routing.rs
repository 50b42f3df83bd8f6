//! Choosing experts, weighing them, and the gradient of those weights.

use crate::math::{dot, sigmoid, softplus};

/// How logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    /// The softmax over all experts.
    Softmax,
    /// Each expert's own sigmoid.
    Sigmoid,
}

/// How the selected experts' scores become weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WeightOptions {
    /// How logits become scores.
    pub scoring: Scoring,
    /// Whether scores are divided by their sum over the selection.
    pub renormalize: bool,
    /// A final factor on every weight.
    pub scale: f64,
}

impl WeightOptions {
    /// Softmax scores with a scale of 1.
    pub fn softmax(renormalize: bool) -> Self {
        Self { scoring: Scoring::Softmax, renormalize, scale: 1.0 }
    }
}

/// How a group of experts is scored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupScore {
    /// By its best expert.
    Best,
    /// By the sum of its best two.
    BestTwo,
}

/// The groups that [`route_grouped`] selects from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grouping {
    /// The number of equal groups.
    pub groups: usize,
    /// How many of them a token may use.
    pub top_groups: usize,
    /// How they are ranked.
    pub score: GroupScore,
}

/// Softmax top-k routing of `logits [T, experts]`: ids and weights, each `[T, top_k]`.
///
/// Ties go to the lower id. A row with no softmax (a NaN, a +∞, or only −∞) gives ids `0..top_k`
/// and NaN weights.
pub fn route(
    logits: &[f64],
    experts: usize,
    top_k: usize,
    renormalize: bool,
) -> (Vec<i64>, Vec<f64>) {
    let mut ids = Vec::new();
    for row in logits.chunks(experts) {
        let order =
            if has_softmax(row) { best(row, 0..experts, top_k) } else { (0..top_k).collect() };
        ids.extend(order.iter().map(|&id| id as i64));
    }
    let options = WeightOptions::softmax(renormalize);
    let weights = selected_router_weights(logits, experts, &ids, top_k, options);
    (ids, weights)
}

/// Grouped sigmoid routing of `logits [T, E]` with a selection `bias [E]`.
///
/// Experts are ranked by `sigmoid(logit) + bias` inside the best groups, ties going to the lower
/// id. A row with a NaN among those scores gives ids `0..top_k` and NaN weights.
pub fn route_grouped(
    logits: &[f64],
    bias: &[f64],
    top_k: usize,
    grouping: Grouping,
    renormalize: bool,
    scale: f64,
) -> (Vec<i64>, Vec<f64>) {
    let experts = bias.len();
    let group_size = experts / grouping.groups;
    let counted = if grouping.score == GroupScore::Best { 1 } else { 2 };
    let options = WeightOptions { scoring: Scoring::Sigmoid, renormalize, scale };
    let (mut ids, mut weights) = (Vec::new(), Vec::new());
    for row in logits.chunks(experts) {
        let scores: Vec<f64> = row.iter().zip(bias).map(|(&x, bias)| sigmoid(x) + bias).collect();
        if scores.iter().any(|score| score.is_nan()) {
            ids.extend(0..top_k as i64);
            weights.extend(vec![f64::NAN; top_k]);
            continue;
        }
        let group_scores: Vec<f64> = scores
            .chunks(group_size)
            .map(|group| best(group, 0..group_size, counted).iter().map(|&i| group[i]).sum())
            .collect();
        let groups = best(&group_scores, 0..grouping.groups, grouping.top_groups);
        let allowed = (0..experts).filter(|id| groups.contains(&(id / group_size)));
        let chosen: Vec<i64> = best(&scores, allowed, top_k).iter().map(|&id| id as i64).collect();
        weights.extend(row_weights(row, &chosen, options));
        ids.extend(chosen);
    }
    (ids, weights)
}

/// The weights `[T, top_k]` of a given selection. A row with an id out of range is NaN.
pub fn selected_router_weights(
    logits: &[f64],
    experts: usize,
    ids: &[i64],
    top_k: usize,
    options: WeightOptions,
) -> Vec<f64> {
    let rows = logits.chunks(experts).zip(ids.chunks(top_k));
    rows.flat_map(|(logits, ids)| row_weights(logits, ids, options)).collect()
}

/// The gradient of the logits, given the gradient `[T, top_k]` of [`selected_router_weights`].
pub fn selected_router_backward(
    logits: &[f64],
    experts: usize,
    ids: &[i64],
    grad: &[f64],
    top_k: usize,
    options: WeightOptions,
) -> Vec<f64> {
    let rows = logits.chunks(experts).zip(ids.chunks(top_k)).zip(grad.chunks(top_k));
    rows.flat_map(|((logits, ids), grad)| row_backward(logits, ids, grad, options)).collect()
}

fn row_weights(logits: &[f64], ids: &[i64], options: WeightOptions) -> Vec<f64> {
    if !is_valid(logits, ids, options) {
        return vec![f64::NAN; ids.len()];
    }
    // Logarithms keep the ratios finite when every score underflows.
    let log_score = |&id: &i64| match options.scoring {
        Scoring::Softmax => logits[id as usize],
        Scoring::Sigmoid => -softplus(-logits[id as usize]),
    };
    let selected: Vec<f64> = ids.iter().map(log_score).collect();
    let scores = match (options.renormalize, options.scoring) {
        (true, _) => softmax(&selected),
        (false, Scoring::Softmax) => {
            let all = softmax(logits);
            ids.iter().map(|&id| all[id as usize]).collect()
        }
        (false, Scoring::Sigmoid) => ids.iter().map(|&id| sigmoid(logits[id as usize])).collect(),
    };
    scores.iter().map(|score| options.scale * score).collect()
}

fn row_backward(logits: &[f64], ids: &[i64], grad: &[f64], options: WeightOptions) -> Vec<f64> {
    if !is_valid(logits, ids, options) {
        return vec![f64::NAN; logits.len()];
    }
    let weights = row_weights(logits, ids, options);
    // Renormalising takes the weighted mean gradient away from every slot's.
    let unit_weights = row_weights(logits, ids, WeightOptions { scale: 1.0, ..options });
    let mean = if options.renormalize { dot(&unit_weights, grad) } else { 0.0 };
    let mut result = vec![0.0; logits.len()];
    for ((&id, weight), grad) in ids.iter().zip(&weights).zip(grad) {
        let log_score_slope = match options.scoring {
            Scoring::Softmax => 1.0,
            Scoring::Sigmoid => sigmoid(-logits[id as usize]),
        };
        result[id as usize] += weight * (grad - mean) * log_score_slope;
    }
    if options.scoring == Scoring::Softmax && !options.renormalize {
        let total = dot(&weights, grad);
        for (result, probability) in result.iter_mut().zip(softmax(logits)) {
            *result -= probability * total;
        }
    }
    result
}

fn is_valid(logits: &[f64], ids: &[i64], options: WeightOptions) -> bool {
    let in_range = ids.iter().all(|id| (0..logits.len() as i64).contains(id));
    in_range && (options.scoring == Scoring::Sigmoid || has_softmax(logits))
}

fn has_softmax(logits: &[f64]) -> bool {
    logits.iter().all(|&x| x < f64::INFINITY) && logits.iter().any(|x| x.is_finite())
}

pub(crate) fn softmax(values: &[f64]) -> Vec<f64> {
    let largest = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let sum: f64 = values.iter().map(|x| (x - largest).exp()).sum();
    values.iter().map(|x| (x - largest).exp() / sum).collect()
}

/// The `count` candidates with the highest scores. The stable sort leaves ties in index order.
fn best(scores: &[f64], candidates: impl Iterator<Item = usize>, count: usize) -> Vec<usize> {
    let mut order: Vec<usize> = candidates.collect();
    // Adding 0 turns −0 into 0, so that the two tie.
    order.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
    order.truncate(count);
    order
}
