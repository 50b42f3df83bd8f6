//! The gated delta rule.

use crate::math::{add_scaled, dot, row};

/// One sequence of T tokens for [`gated_delta_rule`].
#[derive(Clone, Copy, Debug)]
pub struct DeltaRule<'a> {
    /// `[T, key_heads, key_width]`.
    pub q: &'a [f64],
    /// `[T, key_heads, key_width]`.
    pub k: &'a [f64],
    /// `[T, value_heads, value_width]`.
    pub v: &'a [f64],
    /// `[T, value_heads]`.
    pub log_decay: &'a [f64],
    /// `[T, value_heads]`.
    pub beta: &'a [f64],
    /// `[key_heads, value_heads, key_width, value_width]`.
    pub sizes: [usize; 4],
    /// Whether value head h reads key head `h mod key_heads`, and not `h div (Hv/Hk)`.
    pub tiled_heads: bool,
}

/// Advances `state [value_heads, value_width, key_width]` over the tokens, and gives their outputs.
///
/// With k̂ and q̂ of unit length, and q̂ then divided by √key_width, each token does
/// `S ← e^log_decay·S; S ← S + beta·(v − S·k̂)·k̂ᵀ; out = S·q̂`.
pub fn gated_delta_rule(rule: DeltaRule<'_>, state: &mut [f64]) -> Vec<f64> {
    let [key_heads, value_heads, key_width, value_width] = rule.sizes;
    let mut output = Vec::new();
    for (index, (log_decay, beta)) in rule.log_decay.iter().zip(rule.beta).enumerate() {
        let (token, head) = (index / value_heads, index % value_heads);
        let key_head =
            if rule.tiled_heads { head % key_heads } else { head / (value_heads / key_heads) };
        let [q, k] =
            [rule.q, rule.k].map(|all| unit(row(all, token * key_heads + key_head, key_width)));
        let rows = state[head * value_width * key_width..].chunks_mut(key_width);
        for (state, value) in rows.zip(row(rule.v, index, value_width)) {
            let decay = log_decay.exp();
            state.iter_mut().for_each(|entry| *entry *= decay);
            add_scaled(state, beta * (value - dot(state, &k)), &k);
            output.push(dot(state, &q) / (key_width as f64).sqrt());
        }
    }
    output
}

fn unit(vector: &[f64]) -> Vec<f64> {
    let length = (dot(vector, vector) + 1e-6).sqrt();
    vector.iter().map(|value| value / length).collect()
}
