//! The whole layer: inference, and forward plus backward.

use anyhow::Result;
use moeloom_autograd::{
    GradientRequest, MoeLayer, QuantizedTensor, RoutingOptions, SwiGluExperts, Tensor, Weights,
    Workspace, copy,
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

/// Layers with routers of their own. Their experts are copies, which are quicker to make.
fn layers(
    bench: &mut Bench,
    shape: LayerShape,
    [gate_up, down]: [Weights; 2],
    count: usize,
) -> Result<Vec<MoeLayer>> {
    let join = |gate_up, down| SwiGluExperts::from_fused_weights(gate_up, down, bench.dtype);
    let mut experts = vec![join(gate_up.clone(), down.clone())?];
    for _ in 1..count {
        experts.push(join(duplicate(&gate_up)?, duplicate(&down)?)?);
    }
    let bias = bench.is_skewed().then(|| skew::logit_bias(shape)).transpose()?;
    let layer = |experts| {
        let deviation = (shape.hidden as f32).sqrt().recip();
        let router = bench.random.normal(&[shape.experts, shape.hidden], bench.dtype, deviation)?;
        bias.as_ref().map(|bias| skew::set_first_column(&router, bias)).transpose()?;
        Ok(MoeLayer::new(
            router,
            experts,
            RoutingOptions { top_k: shape.top_k, renormalize: true },
        )?)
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
                bytes: touched * expert_bytes / layers.len() + shape.experts * row_bytes,
                flops: shape.forward_flops(count),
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
                flops: passes * shape.forward_flops(count),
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
