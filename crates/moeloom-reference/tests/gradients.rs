//! The reference's gradients, against central finite differences of its own forward passes.

use moeloom_reference::{
    Activation, Experts, Layer, Scoring, Variant, WeightOptions, relative_error, router_losses,
};

const HIDDEN: usize = 5;
const WIDTH: usize = 3;
const EXPERTS: usize = 4;
/// Expert 3 gets no token, and the last token picks expert 1 twice.
const IDS: [i64; 8] = [0, 2, 2, 1, 1, 0, 1, 1];

/// Tokens, router, gate_up and down.
type Parameters = [Vec<f64>; 4];

fn wave(count: usize, phase: f64) -> Vec<f64> {
    (0..count).map(|i| ((i * i) as f64 * 0.37 + phase).sin()).collect()
}

fn parameters() -> Parameters {
    let expert_size = EXPERTS * WIDTH * HIDDEN;
    [
        wave(4 * HIDDEN, 0.3),
        wave(EXPERTS * HIDDEN, 1.0),
        wave(2 * expert_size, 2.0),
        wave(expert_size, 3.0),
    ]
}

fn layer([_, router, gate_up, down]: &Parameters, options: WeightOptions) -> Layer<'_> {
    let experts =
        Experts { hidden: HIDDEN, intermediate: WIDTH, gate_up, down, variant: Variant::default() };
    Layer { router, experts, top_k: 2, options }
}

#[test]
fn every_layer_gradient_matches_finite_differences() {
    let grad = wave(4 * HIDDEN, 4.0);
    for scoring in [Scoring::Softmax, Scoring::Sigmoid] {
        for renormalize in [false, true] {
            let options = WeightOptions { scoring, renormalize, scale: 2.5 };
            let loss_after_step = |tensor: usize, index: usize, step: f64| -> f64 {
                let mut moved = parameters();
                moved[tensor][index] += step;
                let output = layer(&moved, options).forward(&moved[0], &IDS);
                output.iter().zip(&grad).map(|(y, g)| y * g).sum()
            };
            let parameters = parameters();
            let all = layer(&parameters, options).backward(&parameters[0], &IDS, &grad);
            for (tensor, analytic) in
                [all.tokens, all.router, all.gate_up, all.down].iter().enumerate()
            {
                let numeric: Vec<f64> = (0..analytic.len())
                    .map(|i| {
                        (loss_after_step(tensor, i, 1e-5) - loss_after_step(tensor, i, -1e-5))
                            / 2e-5
                    })
                    .collect();
                assert!(numeric.iter().any(|x| x.abs() > 0.01), "tensor {tensor} has no gradient");
                let error = relative_error(analytic, &numeric);
                assert!(error < 1e-8, "tensor {tensor} with {options:?} is off by {error}");
            }
        }
    }
}

#[test]
fn a_units_gradients_are_slices_of_the_whole() {
    let (parameters, grad) = (parameters(), wave(4 * HIDDEN, 4.0));
    let layer = layer(&parameters, WeightOptions::softmax(true));
    let all = layer.backward(&parameters[0], &IDS, &grad);
    let unit = &layer.unit_gradients(&parameters[0], &IDS, &grad, 1, &[2])[0];
    let gate_up_row = |row: usize| &all.gate_up[(2 * WIDTH + row) * HIDDEN..][..HIDDEN];
    let down_column: Vec<f64> = (0..HIDDEN).map(|h| all.down[(HIDDEN + h) * WIDTH + 2]).collect();
    assert_eq!(unit.gate, gate_up_row(2));
    assert_eq!(unit.up, gate_up_row(WIDTH + 2));
    assert_eq!(unit.down, down_column);
}

#[test]
fn every_variants_gradients_match_finite_differences() {
    use Activation::*;
    let (grad, owners) = (wave(4 * HIDDEN, 4.0), [0, 1, 1, 2]);
    for activation in
        [SwiGlu, ClampedSwiGlu { alpha: 1.702, limit: 0.9 }, GeGlu, GeGluTanh, ReluSquared]
    {
        let units = EXPERTS * WIDTH * if activation == ReluSquared { 1 } else { 2 };
        let sizes = [4 * HIDDEN, units * HIDDEN, EXPERTS * WIDTH * HIDDEN, units, EXPERTS * HIDDEN];
        // The loss and the gradients, after a step in one parameter.
        let after_step = |tensor: usize, index: usize, step: f64| {
            let mut all = sizes.map(|size| wave(size, size as f64));
            all[tensor][index] += step;
            let [rows, gate_up, down, gate_up_bias, down_bias] = &all;
            let variant = Variant {
                activation,
                gate_up_bias: Some(gate_up_bias),
                down_bias: Some(down_bias),
            };
            let experts = Experts { hidden: HIDDEN, intermediate: WIDTH, gate_up, down, variant };
            let loss: f64 =
                experts.forward(rows, &owners).iter().zip(&grad).map(|(y, g)| y * g).sum();
            (loss, experts.backward(rows, &owners, &grad))
        };
        let (_, all) = after_step(0, 0, 0.0);
        for (tensor, analytic) in
            [all.rows, all.gate_up, all.down, all.gate_up_bias, all.down_bias].iter().enumerate()
        {
            let slope = |i| (after_step(tensor, i, 1e-6).0 - after_step(tensor, i, -1e-6).0) / 2e-6;
            let error =
                relative_error(analytic, &(0..sizes[tensor]).map(slope).collect::<Vec<_>>());
            assert!(error < 1e-8, "tensor {tensor} with {activation:?} is off by {error}");
        }
    }
    assert!((GeGlu.at(1.0, 1.0)[0] - 0.841_344_746_068_543).abs() < 1e-14);
}

#[test]
fn the_losses_gradients_match_finite_differences() {
    for scoring in [Scoring::Softmax, Scoring::Sigmoid] {
        let after_step = |index: usize, step: f64| {
            let mut logits = wave(4 * EXPERTS, 0.5);
            logits[index] += step;
            router_losses(&logits, EXPERTS, &IDS, scoring, &[true, false, true, true])
        };
        for (loss, analytic) in after_step(0, 0.0).gradients.iter().enumerate() {
            let slope =
                |i| (after_step(i, 1e-5).values[loss] - after_step(i, -1e-5).values[loss]) / 2e-5;
            let error =
                relative_error(analytic, &(0..analytic.len()).map(slope).collect::<Vec<_>>());
            assert!(error < 1e-8, "loss {loss} with {scoring:?} is off by {error}");
        }
    }
}
