//! The whole layer: inference, and forward plus backward.

use anyhow::Result;
use moeloom_autograd::{
    Activation, GradientRequest, MoeLayer, QuantizedTensor, RoutingOptions, SharedExpert,
    SwiGluExperts, Tensor, Weights, Workspace, copy,
};
use moeloom_models::SeededBlocks;

use super::{
    Operator,
    harness::{Bench, Step},
    skew,
};
use crate::shape::LayerShape;

pub(super) const OPERATORS: &[Operator] = &[("moe-infer", infer), ("moe-train", train)];

pub(super) fn shapes(bench: &Bench) -> Result<Vec<LayerShape>> {
    bench.shapes(&[if bench.device.is_cpu() { "granite-1b" } else { "qwen3.5-35b" }])
}

/// `gate_up` and `down`.
fn expert_weights(bench: &mut Bench, shape: LayerShape) -> Result<[Weights; 2]> {
    let Some(format) = bench.quantization() else {
        let [_, gate_up, down] = bench.random.layer_weights(shape, bench.dtype)?;
        return Ok([gate_up.into(), down.into()]);
    };
    let LayerShape { hidden, intermediate, experts, .. } = shape;
    let mut blocks = SeededBlocks::new(format);
    let mut make = |rows, depth: usize| {
        blocks.make(&[experts, rows, depth], (depth as f32).sqrt().recip(), &bench.device)
    };
    Ok([make(intermediate.saturating_mul(2), hidden)?, make(hidden, intermediate)?])
}

fn duplicate(weights: &Weights) -> Result<Weights> {
    let twin = |tensor: &Tensor| {
        let twin = Tensor::empty(tensor.shape(), tensor.dtype(), tensor.device())?;
        copy(tensor, &twin).map(|()| twin)
    };
    Ok(match weights {
        Weights::Plain(tensor) => twin(tensor)?.into(),
        Weights::Quantized(stored) => match stored.scales() {
            Some(scales) => QuantizedTensor::from_fp8(twin(stored.data())?, twin(scales)?)?.into(),
            None => QuantizedTensor::from_blocks(stored.format(), twin(stored.data())?)?.into(),
        },
    })
}

/// The random values serve as well in the transposed layout.
fn gpt_oss_experts(bench: &mut Bench, gate_up: &Tensor, down: &Tensor) -> Result<SwiGluExperts> {
    let mut with_bias = |weights: &Tensor| {
        let [experts, rows, columns] = weights.dims("weights")?;
        let bias = bench.random.normal(&[experts, rows], bench.dtype, 0.1)?;
        anyhow::Ok((weights.reshape(&[experts, columns, rows])?.transpose(1, 2)?, Some(bias)))
    };
    let (gate_up, down) = (with_bias(gate_up)?, with_bias(down)?);
    let clamped = Activation::ClampedSwiGlu { alpha: 1.702, limit: 7.0 };
    Ok(SwiGluExperts::from_interleaved(gate_up.0, down.0)?
        .with_activation(clamped)?
        .with_biases(gate_up.1, down.1)?)
}

fn shared_shape(bench: &Bench, shape: LayerShape) -> Option<LayerShape> {
    bench.shared_width().map(|intermediate| LayerShape {
        intermediate,
        experts: 1,
        top_k: 1,
        ..shape
    })
}

fn forward_flops(bench: &Bench, shape: LayerShape, tokens: usize) -> f64 {
    [shape]
        .into_iter()
        .chain(shared_shape(bench, shape))
        .map(|shape| shape.forward_flops(tokens))
        .sum()
}

/// Layers with routers of their own. Their experts are copies, which are quicker to make.
fn layers(
    bench: &mut Bench,
    shape: LayerShape,
    [gate_up, down]: [Weights; 2],
    count: usize,
) -> Result<Vec<MoeLayer>> {
    let mut join = |gate_up: Weights, down: Weights| match gate_up.plain().zip(down.plain()) {
        Some((gate_up, down)) if bench.is_gpt_oss() => gpt_oss_experts(bench, gate_up, down),
        _ => Ok(SwiGluExperts::from_fused_weights(gate_up, down, bench.dtype)?),
    };
    let mut experts = vec![join(gate_up.clone(), down.clone())?];
    for _ in 1..count {
        experts.push(join(duplicate(&gate_up)?, duplicate(&down)?)?);
    }
    let bias = bench.is_skewed().then(|| skew::logit_bias(shape)).transpose()?;
    let layer = |experts| {
        let deviation = (shape.hidden as f32).sqrt().recip();
        let router = bench.random.normal(&[shape.experts, shape.hidden], bench.dtype, deviation)?;
        bias.as_ref().map(|bias| skew::set_first_column(&router, bias)).transpose()?;
        let layer = MoeLayer::new(
            router,
            experts,
            RoutingOptions { top_k: shape.top_k, renormalize: true },
        )?;
        let Some(shared) = shared_shape(bench, shape) else { return Ok(layer) };
        let [gate, gate_up, down] = bench.random.layer_weights(shared, bench.dtype)?;
        Ok(layer.with_shared_expert(SharedExpert::new(
            SwiGluExperts::from_fused(gate_up, down)?,
            Some(gate),
        )?)?)
    };
    experts.into_iter().map(layer).collect()
}

fn tokens(bench: &mut Bench, shape: LayerShape, count: usize) -> Result<Tensor> {
    let tokens = bench.random.normal(&[count, shape.hidden], bench.dtype, 1.0)?;
    if bench.is_skewed() {
        skew::set_first_column(&tokens, &vec![1.0; count])?;
    }
    Ok(tokens)
}

fn infer(bench: &mut Bench) -> Result<()> {
    for shape in shapes(bench)? {
        let row_bytes = shape.hidden * bench.dtype.size();
        let weights = expert_weights(bench, shape)?;
        let expert_bytes = weights.iter().map(Weights::bytes).sum::<usize>() / shape.experts;
        // Smaller weights take more copies to outgrow the caches.
        let most = if bench.quantization().is_some() { 24 } else { 8 };
        let copies = bench.copies(expert_bytes.saturating_mul(shape.top_k)).min(most);
        let layers = layers(bench, shape, weights, copies)?;
        for count in bench.tokens(&[1, 64, 2048]) {
            let inputs: Vec<_> =
                layers.iter().map(|_| tokens(bench, shape, count)).collect::<Result<_>>()?;
            let mut touched = 0;
            for (layer, input) in layers.iter().zip(&inputs) {
                let mut ids = layer.forward(input)?.1.routing().expert_indices().to_vec::<u32>()?;
                ids.sort_unstable();
                ids.dedup();
                touched += ids.len();
            }
            let output = Tensor::empty(&[count, shape.hidden], bench.dtype, &bench.device)?;
            let mut workspace = Workspace::new(layers[0].workspace_bytes(count)?, &bench.device)?;
            let step = Step {
                shape: shape.to_string(),
                tokens: count,
                bytes: touched * expert_bytes / layers.len()
                    + (shape.experts + 3 * bench.shared_width().unwrap_or(0)) * row_bytes,
                flops: forward_flops(bench, shape, count),
                ..Step::default()
            };
            bench.time(step, layers.len(), |i| {
                layers[i].infer_into(&inputs[i], &output, &mut workspace)
            })?;
        }
    }
    Ok(())
}

fn train(bench: &mut Bench) -> Result<()> {
    for shape in shapes(bench)? {
        let weights = expert_weights(bench, shape)?;
        let layer = layers(bench, shape, weights, 1)?.remove(0);
        let (request, passes) = match bench.quantization() {
            Some(_) => (GradientRequest::frozen_experts(), 2.0),
            None => (GradientRequest::default(), 3.0),
        };
        for count in bench.tokens(&[if bench.device.is_cpu() { 2048 } else { 16384 }]) {
            let input = tokens(bench, shape, count)?;
            let grad = bench.random.normal(&[count, shape.hidden], bench.dtype, 1.0)?;
            let step = Step {
                shape: shape.to_string(),
                tokens: count,
                flops: passes * forward_flops(bench, shape, count),
                sustained: true,
                saved_bytes: Some(layer.forward(&input)?.1.saved_bytes()),
                ..Step::default()
            };
            bench.time(step, 1, |_| {
                layer.forward(&input)?.1.backward_with(&grad, request).map(drop)
            })?;
        }
    }
    Ok(())
}
