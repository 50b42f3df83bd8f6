//! The operators that have no backward pass.

use moeloom_autograd::{self as ops, DeltaRuleInputs, HeadOrder};
use pyo3::prelude::*;

use crate::call::{Object, Tensors, borrow, require_apart};

#[pyfunction]
pub(crate) fn argmax(logits: &Object<'_>) -> Tensors {
    borrow!(call: logits);
    call.run(|| Ok([ops::argmax(&logits)?]))
}

#[pyfunction]
pub(crate) fn argmax_into<'py>(logits: &Object<'py>, out: &Object<'py>) -> Tensors {
    borrow!(call: logits, out);
    require_apart("out", &out, [&logits])?;
    call.run(|| ops::argmax_into(&logits, &out).map(|()| []))
}

#[pyfunction]
pub(crate) fn argmax_pair(logits: &Object<'_>) -> Tensors {
    borrow!(call: logits);
    call.run(|| Ok([ops::argmax_pair(&logits)?]))
}

#[pyfunction]
pub(crate) fn rms_norm<'py>(x: &Object<'py>, weight: &Object<'py>, eps: f32) -> Tensors {
    borrow!(call: x, weight);
    call.run(|| Ok([ops::rms_norm(&x, &weight, eps)?]))
}

#[pyfunction]
#[allow(clippy::too_many_arguments, reason = "an operator's schema is a flat list")]
pub(crate) fn gated_delta_rule<'py>(
    q: &Object<'py>,
    k: &Object<'py>,
    v: &Object<'py>,
    log_decay: &Object<'py>,
    beta: &Object<'py>,
    state: &Object<'py>,
    cu_seqlens: Option<&Object<'py>>,
    tiled_heads: bool,
) -> Tensors {
    borrow!(call: q, k, v, log_decay, beta, state);
    let bounds = cu_seqlens.map(|bounds| call.borrow("cu_seqlens", bounds)).transpose()?;
    require_apart("state", &state, [&q, &k, &v, &log_decay, &beta].into_iter().chain(&bounds))?;
    let head_order = if tiled_heads { HeadOrder::Tiled } else { HeadOrder::Grouped };
    let inputs = DeltaRuleInputs {
        q: &q,
        k: &k,
        v: &v,
        log_decay: &log_decay,
        beta: &beta,
        head_order,
        cu_seqlens: bounds.as_ref(),
    };
    call.run(|| Ok([ops::gated_delta_rule(inputs, &state)?]))
}
