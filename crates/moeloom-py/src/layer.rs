//! Routing, the experts and the whole layer. A backward pass returns the gradients that are `wanted`.

#![allow(clippy::too_many_arguments, reason = "an operator's schema is a flat list")]

use moeloom_autograd::{
    Error, ExpertsRequest, GradientRequest, MoeLayer, Result, RouterScoring, RouterWeightOptions,
    RoutingOptions, RoutingPlan, SavedForward, SwiGluExperts, Tensor, WeightGradient, cast,
    selected_router_backward,
};
use pyo3::prelude::*;

use crate::call::{Object, Tensors, borrow};

fn options(top_k: i64, renormalize: bool) -> Result<RoutingOptions> {
    let top_k = top_k.try_into().map_err(|_| Error::invalid("top_k", "at least 1", top_k))?;
    Ok(RoutingOptions { top_k, renormalize })
}

fn weight_gradient(wanted: bool) -> WeightGradient<'static> {
    if wanted { WeightGradient::New } else { WeightGradient::Frozen }
}

/// Gives an error the Python name of the argument at fault.
fn renamed(mut error: Error) -> Error {
    if let Error::Shape { argument, .. }
    | Error::DType { argument, .. }
    | Error::Invalid { argument, .. } = &mut error
    {
        *argument = match *argument {
            "tokens" => "hidden",
            "ids" => "expert_ids",
            "weights" => "expert_weights",
            "gate" => "gate_up",
            same => same,
        };
    }
    error
}

/// Runs `work` on the experts and the caller's routing.
fn with_plan<R>(
    [ids, weights, gate_up, down]: [&Tensor; 4],
    work: impl FnOnce(SwiGluExperts, RoutingPlan) -> Result<R>,
) -> Result<R> {
    let experts = SwiGluExperts::from_fused(gate_up.clone(), down.clone());
    let planned = experts.and_then(|experts| {
        Ok((RoutingPlan::from_weights(ids, weights, experts.count())?, experts))
    });
    planned.and_then(|(plan, experts)| work(experts, plan)).map_err(renamed)
}

/// Runs `work` on the layer.
fn with_layer<R>(
    [router, gate_up, down]: [Tensor; 3],
    (top_k, renormalize): (i64, bool),
    work: impl FnOnce(MoeLayer) -> Result<R>,
) -> Result<R> {
    let experts = SwiGluExperts::from_fused(gate_up, down);
    experts
        .and_then(|experts| MoeLayer::new(router, experts, options(top_k, renormalize)?))
        .and_then(work)
        .map_err(renamed)
}

#[pyfunction]
pub(crate) fn route<'py>(logits: &Object<'py>, top_k: i64, renormalize: bool) -> Tensors {
    borrow!(call: logits);
    call.run(|| {
        let plan = moeloom_autograd::route(&logits, options(top_k, renormalize)?)?;
        Ok([plan.weights().clone(), plan.expert_indices().clone()])
    })
}

#[pyfunction]
pub(crate) fn route_backward<'py>(
    grad: &Object<'py>,
    logits: &Object<'py>,
    ids: &Object<'py>,
    renormalize: bool,
) -> Tensors {
    borrow!(call: logits, grad, ids);
    let options = RouterWeightOptions { scoring: RouterScoring::Softmax, renormalize, scale: 1.0 };
    call.run(|| Ok([selected_router_backward(&logits, &ids, &grad, options)?]))
}

#[pyfunction]
pub(crate) fn experts<'py>(
    hidden: &Object<'py>,
    expert_ids: &Object<'py>,
    expert_weights: &Object<'py>,
    gate_up: &Object<'py>,
    down: &Object<'py>,
) -> Tensors {
    borrow!(call: hidden, expert_ids, expert_weights, gate_up, down);
    call.run(|| {
        with_plan([&expert_ids, &expert_weights, &gate_up, &down], |experts, plan| {
            Ok([experts.forward_routed(&hidden, &plan)?])
        })
    })
}

#[pyfunction]
pub(crate) fn experts_training<'py>(
    hidden: &Object<'py>,
    expert_ids: &Object<'py>,
    expert_weights: &Object<'py>,
    gate_up: &Object<'py>,
    down: &Object<'py>,
) -> Tensors {
    borrow!(call: hidden, expert_ids, expert_weights, gate_up, down);
    call.run(|| {
        with_plan([&expert_ids, &expert_weights, &gate_up, &down], |experts, plan| {
            let (output, tape) = experts.forward_training(&hidden, &plan)?;
            Ok([output, tape.pre_activations().clone()])
        })
    })
}

#[pyfunction]
pub(crate) fn experts_backward<'py>(
    grad: &Object<'py>,
    hidden: &Object<'py>,
    expert_ids: &Object<'py>,
    expert_weights: &Object<'py>,
    gate_up: &Object<'py>,
    down: &Object<'py>,
    pre_activations: &Object<'py>,
    wanted: [bool; 4],
) -> Tensors {
    borrow!(call: hidden, grad, expert_ids, expert_weights, gate_up, down, pre_activations);
    let request = ExpertsRequest {
        tokens: wanted[0],
        routing_weights: wanted[1],
        gate_up: weight_gradient(wanted[2]),
        down: weight_gradient(wanted[3]),
        ..Default::default()
    };
    call.run(|| {
        with_plan([&expert_ids, &expert_weights, &gate_up, &down], |experts, plan| {
            let all =
                experts.restore_tape(&hidden, &plan, &pre_activations)?.backward(&grad, request)?;
            let tokens = all.tokens.map(|slots| slots.sum(None)).transpose()?;
            let weights =
                all.routing_weights.map(|grad| cast(&grad, expert_weights.dtype())).transpose()?;
            Ok([tokens, weights, all.gate_up, all.down].into_iter().flatten())
        })
    })
}

#[pyfunction]
pub(crate) fn moe<'py>(
    hidden: &Object<'py>,
    router: &Object<'py>,
    gate_up: &Object<'py>,
    down: &Object<'py>,
    top_k: i64,
    renormalize: bool,
) -> Tensors {
    borrow!(call: hidden, router, gate_up, down);
    call.run(|| {
        with_layer([router, gate_up, down], (top_k, renormalize), |layer| {
            Ok([layer.infer(&hidden)?])
        })
    })
}

#[pyfunction]
pub(crate) fn moe_training<'py>(
    hidden: &Object<'py>,
    router: &Object<'py>,
    gate_up: &Object<'py>,
    down: &Object<'py>,
    top_k: i64,
    renormalize: bool,
) -> Tensors {
    borrow!(call: hidden, router, gate_up, down);
    call.run(|| {
        with_layer([router, gate_up, down], (top_k, renormalize), |layer| {
            let (output, tape) = layer.forward(&hidden)?;
            let SavedForward { logits, ids, pre_activations, .. } = tape.saved();
            Ok([output, logits, ids, pre_activations])
        })
    })
}

#[pyfunction]
pub(crate) fn moe_backward<'py>(
    grad: &Object<'py>,
    hidden: &Object<'py>,
    router: &Object<'py>,
    gate_up: &Object<'py>,
    down: &Object<'py>,
    logits: &Object<'py>,
    ids: &Object<'py>,
    pre_activations: &Object<'py>,
    top_k: i64,
    renormalize: bool,
    wanted: [bool; 4],
) -> Tensors {
    borrow!(call: hidden, grad, router, gate_up, down, logits, ids, pre_activations);
    let request = GradientRequest {
        tokens: wanted[0],
        router: weight_gradient(wanted[1]),
        gate_up: weight_gradient(wanted[2]),
        down: weight_gradient(wanted[3]),
        ..Default::default()
    };
    call.run(|| {
        with_layer([router, gate_up, down], (top_k, renormalize), |layer| {
            let tape = layer.restore_tape(
                &hidden,
                &SavedForward { logits, ids, pre_activations, shared: None },
            )?;
            let all = tape.backward_with(&grad, request)?;
            Ok([all.tokens, all.router, all.gate_up, all.down].into_iter().flatten())
        })
    })
}
