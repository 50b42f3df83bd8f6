//! The Qwen operators, against the values inside transformers' Qwen3.5 model.
//!
//! `scripts/record_qwen.py` writes the fixture, in f32.

use std::{collections::HashMap, sync::LazyLock};

use moeloom_reference::*;

const EPS: f64 = 0.01;

fn recorded(name: &str) -> &'static [f64] {
    static VALUES: LazyLock<HashMap<String, Vec<f64>>> =
        LazyLock::new(|| serde_json::from_str(include_str!("qwen_in_transformers.json")).unwrap());
    &VALUES[name]
}

/// All of Qwen3.5's norms but the gated one multiply by 1 + w.
fn one_plus(name: &str) -> Vec<f64> {
    recorded(name).iter().map(|weight| 1.0 + weight).collect()
}

#[track_caller]
fn assert_is(actual: &[f64], name: &str) {
    let error = relative_error(actual, recorded(name));
    assert!(error < 1e-6, "{name} is off by {error}");
}

#[test]
fn the_delta_layer_agrees() {
    assert_is(&rms_norm(recorded("norm_input"), &one_plus("norm_weight"), EPS), "norm_output");

    let (x, weight, channels) = (recorded("conv_input"), recorded("conv_weight"), 20);
    let mut state = vec![0.0; channels * 3];
    let (prompt, step) = x.split_at(4 * channels);
    assert_is(
        &[prompt, step].map(|x| causal_conv1d_silu(x, weight, 4, &mut state)).concat(),
        "conv_output",
    );

    let ssm_a: Vec<f64> = recorded("a_log").iter().map(|a_log| -a_log.exp()).collect();
    let (log_decay, beta) =
        gated_delta_controls(recorded("a"), recorded("b"), &ssm_a, recorded("dt_bias"));
    assert_is(&log_decay, "log_decay");
    assert_is(&beta, "beta");

    let [q, k, v] = ["delta_q", "delta_k", "delta_v"].map(recorded);
    let (log_decay, beta, sizes) = (&log_decay, &beta, [2, 4, 2, 3]);
    let rule = DeltaRule { q, k, v, log_decay, beta, sizes, tiled_heads: false };
    assert_is(&gated_delta_rule(rule, &mut [0.0; 4 * 3 * 2]), "gated_norm_input");

    let [x, gate, weight] =
        ["gated_norm_input", "gated_norm_gate", "gated_norm_weight"].map(recorded);
    assert_is(&rms_norm_gated(x, gate, weight, EPS), "gated_norm_output");
}

#[test]
fn gated_attention_agrees() {
    let (q, gate) = split_q_gate(recorded("q_projection"), 8);
    let mut q = head_rms_norm(&q, &one_plus("q_norm_weight"), EPS);
    assert_is(&q, "q_normed");
    let positions: Vec<u32> =
        recorded("positions").iter().map(|&position| position as u32).collect();
    text_rope(&mut q, &positions, 8, 4, 100.0);
    assert_is(&q, "q_turned");
    assert_is(
        &causal_gqa(&q, recorded("k_turned"), recorded("v_projection"), [4, 2, 8]),
        "attended",
    );
    assert_is(&sigmoid_gate_elements(recorded("attended"), &gate), "attended_gated");
}

#[test]
fn the_router_and_the_shared_gate_agree() {
    let (ids, weights) = softmax_topk(recorded("router_logits"), 5, 2);
    assert_eq!(ids.iter().map(|&id| id as f64).collect::<Vec<_>>(), recorded("expert_ids"));
    assert_is(&weights, "expert_weights");
    assert_is(&sigmoid_gate(recorded("shared_output"), recorded("shared_logits")), "shared_gated");
}
