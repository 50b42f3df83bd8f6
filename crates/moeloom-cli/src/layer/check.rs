//! Compares a sample of a step's results with the `f64` reference.

use moeloom_autograd::{
    DType, GradientRequest, MoeLayer, Real, Result, Tensor, cast, copy, dequantize, with_real,
};
use moeloom_models::ExpertWeights;
use moeloom_reference::{Experts, Layer, WeightOptions, relative_error};
use rayon::prelude::*;

use super::{Batch, Results, Weights};
use crate::shape::LayerShape;

/// The sampled tokens' forward passes take about this many operations of scalar code.
const SAMPLE_FLOPS: f64 = 5e8;
const MOST_TOKENS: usize = 32;
const SAMPLED_EXPERTS: usize = 4;
const UNITS_PER_EXPERT: usize = 8;
/// With fewer independent roundings than this, one cancellation can pass the bound by chance.
const CONCLUSIVE_TERMS: usize = 32;

/// ‖actual − reference‖ / ‖reference‖ over a sample of one result.
pub(super) struct SampleError {
    pub name: &'static str,
    pub value: f64,
    /// What was sampled.
    pub sample: String,
    terms: usize,
}

impl SampleError {
    pub(super) fn fails(&self, bound: f64) -> bool {
        !self.value.is_finite() || (self.value > bound && self.terms >= CONCLUSIVE_TERMS)
    }
}

/// The error of each result, given the run's own `ids`.
pub(super) fn against_reference(
    weights: &Weights,
    layer: &MoeLayer,
    batch: &Batch,
    results: &Results,
    ids: &[u32],
) -> Result<Vec<SampleError>> {
    if batch.tokens() == 0 {
        return Ok(Vec::new());
    }
    let LayerShape { hidden, intermediate, top_k, .. } = weights.shape;
    let ids: Vec<i64> = ids.iter().map(|&id| id.into()).collect();
    let tensors = reference_weights(weights)?;
    with_real!("weights", tensors[0].dtype(), T => {
        let [router, gate_up, down] = tensors.each_ref().map(Tensor::host::<T>);
        let (router, gate_up, down) = (router?, gate_up?, down?);
        let experts = Experts { hidden, intermediate, gate_up: &gate_up, down: &down, variant: Default::default() };
        let reference = Layer { router: &router, experts, top_k, options: WeightOptions::softmax(weights.renormalize) };
        let check = Check { reference, weights, layer, batch, results, ids: &ids };
        let mut errors = check.by_token()?;
        let of_experts = results.gradients.as_ref().and_then(|gradients| gradients.experts.as_ref());
        if let Some((grad, gradients)) = batch.grad_output.as_ref().zip(of_experts) {
            errors.extend(check.by_unit(grad, gradients)?);
        }
        Ok(errors)
    })
}

/// `router`, `gate_up` and `down` in one dtype that holds them exactly.
fn reference_weights(weights: &Weights) -> Result<[Tensor; 3]> {
    let dtype = if weights.is_quantized() { DType::F32 } else { weights.router.dtype() };
    let values = |stored: &moeloom_ops::Weights| match stored {
        moeloom_ops::Weights::Plain(tensor) => cast(tensor, dtype),
        moeloom_ops::Weights::Quantized(tensor) => dequantize(tensor, dtype),
    };
    let (gate_up, down) = match &weights.experts {
        ExpertWeights::Fused { gate_up, down } => (values(gate_up)?, down),
        ExpertWeights::Separate { gate, up, down } => {
            let LayerShape { hidden, intermediate, experts, .. } = weights.shape;
            let both = Tensor::empty(&[experts, 2 * intermediate, hidden], dtype, gate.device())?;
            for (start, half) in [(0, gate), (intermediate, up)] {
                copy(&values(half)?, &both.narrow(1, start, intermediate)?)?;
            }
            (both, down)
        }
    };
    Ok([cast(&weights.router, dtype)?, gate_up, values(down)?])
}

struct Check<'a, T> {
    reference: Layer<'a, T>,
    weights: &'a Weights,
    layer: &'a MoeLayer,
    batch: &'a Batch,
    results: &'a Results,
    ids: &'a [i64],
}

impl<T: Real + Into<f64>> Check<'_, T> {
    /// The results that have a row for each token, and the router's gradient.
    fn by_token(&self) -> Result<Vec<SampleError>> {
        let (shape, reference) = (self.weights.shape, &self.reference);
        let affordable = (SAMPLE_FLOPS / shape.forward_flops(1)) as usize;
        let tokens = spread(affordable.clamp(2, MOST_TOKENS), self.batch.tokens());
        let sampled = |tensor: &Tensor| -> Result<Vec<f64>> {
            Ok(tokens
                .iter()
                .map(|&token| widen(&tensor.select(0, token)?))
                .collect::<Result<Vec<_>>>()?
                .concat())
        };
        let error = |name, actual: &[f64], expected: &[f64], terms| {
            let sample = format!("{} of {} tokens", tokens.len(), self.batch.tokens());
            SampleError { name, value: relative_error(actual, expected), sample, terms }
        };
        let hidden = sampled(&self.batch.hidden)?;
        let ids: Vec<i64> = tokens
            .iter()
            .flat_map(|token| &self.ids[token * shape.top_k..][..shape.top_k])
            .copied()
            .collect();
        let each_token = || hidden.par_chunks(shape.hidden).zip(ids.par_chunks(shape.top_k));
        let (slots, terms) = (ids.len(), tokens.len() * shape.hidden.min(shape.intermediate));

        // The reference's own choice has the same weights, in order, unless the run chose badly.
        let (_, best_weights) = moeloom_reference::route(
            &reference.logits(&hidden),
            shape.experts,
            shape.top_k,
            self.weights.renormalize,
        );
        let output: Vec<f64> =
            each_token().flat_map_iter(|(x, ids)| reference.forward(x, ids)).collect();
        let mut errors = vec![
            error("expert_ids", &reference.weights(&hidden, &ids), &best_weights, slots),
            error(
                "expert_weights",
                &sampled(&self.results.weights)?,
                &reference.weights(&hidden, &ids),
                slots,
            ),
            error("output", &sampled(&self.results.output)?, &output, terms),
        ];
        let Some((grad, gradients)) =
            self.batch.grad_output.as_ref().zip(self.results.gradients.as_ref())
        else {
            return Ok(errors);
        };

        let grad = sampled(grad)?;
        let parts = each_token().zip(grad.par_chunks(shape.hidden));
        let parts: Vec<_> =
            parts.map(|((x, ids), grad)| reference.router_backward(x, ids, grad)).collect();
        let grad_hidden: Vec<f64> =
            parts.iter().flat_map(|part| part.tokens.iter().copied()).collect();
        let grad_router: Vec<f64> = (0..reference.router.len())
            .map(|i| parts.iter().map(|part| part.router[i]).sum())
            .collect();
        errors.push(error("grad_hidden", &sampled(&gradients.tokens)?, &grad_hidden, terms));
        // The router's gradient sums over every token, so the sample is run again as a batch of its own.
        let alone = router_gradient(self.layer, &hidden, &grad)?;
        errors.push(error("grad_router", &alone, &grad_router, slots - tokens.len()));
        Ok(errors)
    }

    /// The experts' gradients over the whole batch, for some hidden units of some experts that have tokens.
    fn by_unit(&self, grad: &Tensor, gradients: &(Tensor, Tensor)) -> Result<[SampleError; 2]> {
        let width = self.weights.shape.intermediate;
        let mut used = self.ids.to_vec();
        used.sort_unstable();
        used.dedup();
        let experts: Vec<usize> =
            spread(SAMPLED_EXPERTS, used.len()).iter().map(|&index| used[index] as usize).collect();
        let (units, hidden, grad) =
            (spread(UNITS_PER_EXPERT, width), widen(&self.batch.hidden)?, widen(grad)?);
        let expected: Vec<_> = experts
            .par_iter()
            .map(|&expert| self.reference.unit_gradients(&hidden, self.ids, &grad, expert, &units))
            .collect();

        let [mut gate_up, mut down] = [(); 2].map(|()| (Vec::new(), Vec::new()));
        for (&expert, expected) in experts.iter().zip(expected) {
            let (rows, columns) = (gradients.0.select(0, expert)?, gradients.1.select(0, expert)?);
            for (&unit, expected) in units.iter().zip(expected) {
                gate_up.0.extend(
                    [widen(&rows.select(0, unit)?)?, widen(&rows.select(0, width + unit)?)?]
                        .concat(),
                );
                gate_up.1.extend([expected.gate, expected.up].concat());
                down.0.extend(widen(&columns.select(1, unit)?)?);
                down.1.extend(expected.down);
            }
        }
        Ok([("grad_gate_up", gate_up), ("grad_down", down)].map(|(name, (actual, expected))| {
            SampleError {
                name,
                value: relative_error(&actual, &expected),
                sample: format!("{} units in each of {} experts", units.len(), experts.len()),
                terms: units.len() * experts.len(),
            }
        }))
    }
}

fn router_gradient(layer: &MoeLayer, hidden: &[f64], grad: &[f64]) -> Result<Vec<f64>> {
    let experts = layer.experts();
    let tensor = |values: &[f64]| {
        let values: Vec<f32> = values.iter().map(|&value| value as f32).collect();
        Tensor::from_f32(
            &values,
            &[values.len() / experts.hidden(), experts.hidden()],
            experts.dtype(),
            experts.device(),
        )
    };
    let (_, tape) = layer.forward(&tensor(hidden)?)?;
    let request = GradientRequest { tokens: false, ..GradientRequest::frozen_experts() };
    tape.backward_with(&tensor(grad)?, request)?.router.as_ref().map_or(Ok(Vec::new()), widen)
}

/// At most `count` distinct, evenly spaced indices below `length`, the first and the last among them.
fn spread(count: usize, length: usize) -> Vec<usize> {
    let count = count.min(length);
    (0..count).map(|index| index * (length - 1) / (count - 1).max(1)).collect()
}

fn widen(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(tensor.to_f32()?.into_iter().map(f64::from).collect())
}
