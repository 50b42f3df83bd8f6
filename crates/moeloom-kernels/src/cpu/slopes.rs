//! The experts' activations with their derivatives, as branch-free scalar functions.

use super::math::{normal_distribution, sigmoid};

/// An activation and its derivatives by the two pre-activations.
#[derive(Clone, Copy)]
pub(super) struct Slopes {
    pub value: f32,
    pub by_gate: f32,
    pub by_up: f32,
}

/// `gate · sigmoid(inner) · up`, where `inner` grows with `gate` at the rate `slope`.
#[inline(always)]
fn gated_by_sigmoid(gate: f32, up: f32, inner: f32, slope: f32) -> Slopes {
    let opening = sigmoid(inner);
    let opened = gate * opening;
    let by_gate = up * (opening + opened * (1.0 - opening) * slope);
    Slopes { value: opened * up, by_gate, by_up: opened }
}

#[inline(always)]
pub(super) fn swiglu(gate: f32, up: f32) -> Slopes {
    gated_by_sigmoid(gate, up, gate, 1.0)
}

#[inline(always)]
pub(super) fn clamped_swiglu(gate: f32, up: f32, alpha: f32, limit: f32) -> Slopes {
    // Comparisons, unlike `min`, let NaN through.
    let (gate_is_cut, up_is_cut) = (gate > limit, up.abs() > limit);
    let gate = if gate_is_cut { limit } else { gate };
    let up = if up_is_cut { limit.copysign(up) } else { up };
    let Slopes { value, by_gate, by_up } = gated_by_sigmoid(gate, up + 1.0, alpha * gate, alpha);
    let unless = |is_cut, slope| if is_cut { 0.0 } else { slope };
    Slopes { value, by_gate: unless(gate_is_cut, by_gate), by_up: unless(up_is_cut, by_up) }
}

#[inline(always)]
pub(super) fn geglu(gate: f32, up: f32) -> Slopes {
    let (integral, density) = normal_distribution(gate);
    let gelu = gate * integral;
    Slopes { value: gelu * up, by_gate: up * gate.mul_add(density, integral), by_up: gelu }
}

#[inline(always)]
pub(super) fn geglu_tanh(gate: f32, up: f32) -> Slopes {
    // (1 + tanh x) / 2 is sigmoid(2x), so this is twice √(2/π).
    const SCALE: f32 = 1.595_769;
    let bend = 0.044715 * gate * gate;
    gated_by_sigmoid(gate, up, SCALE * gate * (1.0 + bend), SCALE * (1.0 + 3.0 * bend))
}

#[inline(always)]
pub(super) fn relu_squared(up: f32) -> Slopes {
    let relu = if up < 0.0 { 0.0 } else { up };
    Slopes { value: relu * relu, by_gate: 0.0, by_up: 2.0 * relu }
}

/// Evaluates `$body` with `$function` as the closure from g and u to an activation's [`Slopes`].
macro_rules! with_slopes {
    ($activation:expr, $function:ident => $body:expr) => {{
        use $crate::activation::Activation::*;
use $crate::cpu::slopes::{clamped_swiglu, geglu, geglu_tanh, relu_squared, swiglu};
        with_slopes!(@arms $activation, $function, $body;
            SwiGlu => swiglu,
            ClampedSwiGlu { alpha, limit } => move |gate, up| clamped_swiglu(gate, up, alpha, limit),
            GeGlu => geglu,
            GeGluTanh => geglu_tanh,
            ReluSquared => |_, up| relu_squared(up))
    }};
    (@arms $activation:expr, $function:ident, $body:expr; $($kind:pat => $slopes:expr),*) => {
        match $activation {
            $($kind => {
                let $function = $slopes;
                $body
            })*
        }
    };
}
pub(super) use with_slopes;

/// Replaces `gates` and `ups` by their gradients, from `weight · grad`, and writes the activations.
#[inline(always)]
pub(super) fn differentiate(
    function: impl Fn(f32, f32) -> Slopes,
    (weight, grad): (f32, &[f32]),
    [gates, ups, activations]: [&mut [f32]; 3],
) {
    for (((gate, up), activation), grad) in gates.iter_mut().zip(ups).zip(activations).zip(grad) {
        let (slopes, grad) = (function(*gate, *up), weight * grad);
        (*gate, *up, *activation) = (grad * slopes.by_gate, grad * slopes.by_up, slopes.value);
    }
}
