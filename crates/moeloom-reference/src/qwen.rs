//! The small operators of Qwen's hybrid layers.

use crate::{
    math::{dot, row, row_mut, sigmoid, silu, softplus},
    rms_norm, route,
};

/// The causal depthwise convolution of one sequence `x [T, C]` by `weight [C, taps]`, then SiLU.
///
/// `state [C, taps − 1]` holds the inputs before `x`, oldest first, and is moved on past `x`.
pub fn causal_conv1d_silu(x: &[f64], weight: &[f64], taps: usize, state: &mut [f64]) -> Vec<f64> {
    let channels = weight.len() / taps;
    let mut output = vec![0.0; x.len()];
    for channel in 0..channels {
        let state = row_mut(state, channel, taps - 1);
        let history: Vec<f64> =
            state.iter().chain(x.iter().skip(channel).step_by(channels)).copied().collect();
        for (token, window) in history.windows(taps).enumerate() {
            output[token * channels + channel] = silu(dot(row(weight, channel, taps), window));
        }
        state.copy_from_slice(&history[history.len() - (taps - 1)..]);
    }
    output
}

/// `log_decay = ssm_a · softplus(a + dt_bias)` and `beta = sigmoid(b)`, for `a` and `b` of `[T, heads]`.
pub fn gated_delta_controls(
    a: &[f64],
    b: &[f64],
    ssm_a: &[f64],
    dt_bias: &[f64],
) -> (Vec<f64>, Vec<f64>) {
    let by_head = ssm_a.iter().zip(dt_bias).cycle();
    let log_decay =
        a.iter().zip(by_head).map(|(a, (ssm_a, dt_bias))| ssm_a * softplus(a + dt_bias));
    (log_decay.collect(), b.iter().map(|&b| sigmoid(b)).collect())
}

/// The RMS norm of each head of `x [T, heads, weight.len()]`.
pub fn head_rms_norm(x: &[f64], weight: &[f64], eps: f64) -> Vec<f64> {
    rms_norm(x, weight, eps)
}

/// [`head_rms_norm`] times the SiLU of `gate`, which has the shape of `x`.
pub fn rms_norm_gated(x: &[f64], gate: &[f64], weight: &[f64], eps: f64) -> Vec<f64> {
    rms_norm(x, weight, eps).iter().zip(gate).map(|(normed, &gate)| normed * silu(gate)).collect()
}

/// [`route`] with renormalisation.
pub fn softmax_topk(logits: &[f64], experts: usize, top_k: usize) -> (Vec<i64>, Vec<f64>) {
    route(logits, experts, top_k, true)
}

/// Each row of `x [T, H]` times the sigmoid of its one logit.
pub fn sigmoid_gate(x: &[f64], logits: &[f64]) -> Vec<f64> {
    x.iter()
        .enumerate()
        .map(|(index, value)| value * sigmoid(logits[index / (x.len() / logits.len())]))
        .collect()
}

/// `x · sigmoid(gate)`, element by element.
pub fn sigmoid_gate_elements(x: &[f64], gate: &[f64]) -> Vec<f64> {
    x.iter().zip(gate).map(|(x, &gate)| x * sigmoid(gate)).collect()
}

/// The queries and the gates of `projection [T, heads, 2 · width]`, each `[T, heads, width]`.
pub fn split_q_gate(projection: &[f64], width: usize) -> (Vec<f64>, Vec<f64>) {
    let half =
        |first: usize| projection.chunks(width).skip(first).step_by(2).flatten().copied().collect();
    (half(0), half(1))
}

/// Turns channels i and `i + n_rot/2` of each head of `x [T, heads, width]` by
/// `position / theta^(2i/n_rot)`, for i below `n_rot/2`.
pub fn text_rope(x: &mut [f64], positions: &[u32], width: usize, n_rot: usize, theta: f64) {
    let heads = x.len() / width / positions.len().max(1);
    for (index, head) in x.chunks_mut(width).enumerate() {
        for i in 0..n_rot / 2 {
            let angle =
                f64::from(positions[index / heads]) / theta.powf(2.0 * i as f64 / n_rot as f64);
            let (low, high) = (head[i], head[i + n_rot / 2]);
            head[i] = low * angle.cos() - high * angle.sin();
            head[i + n_rot / 2] = high * angle.cos() + low * angle.sin();
        }
    }
}
