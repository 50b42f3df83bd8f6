//! Every GEMM kernel and epilogue once, small enough for compute-sanitizer's racecheck.

use crate::support::*;

on_cuda![each_gemm_agrees_with_the_portable_one, a_few_tokens_agree_with_their_batch];

fn each_gemm_agrees_with_the_portable_one(device: &Device) -> Result<()> {
    let case = LayerCase::new([150, 264, 72, 2, 1], BF16, device)?;
    let on_path = |gemm_path| {
        let tuning = Tuning { gemm_path, sm_budget: Some(2), ..device.tuning() };
        case.map(|tensor| Ok(tensor.with_tuning(tuning)))
    };
    let expected = on_path(GemmPath::Portable)?.step()?;
    for (features, rows) in [(128, 48), (256, 24)] {
        let case = on_path(GemmPath::Hopper { features, rows })?;
        let (output, tape) = case.layer()?.forward(&case.tokens)?;
        assert_same_bits("the output", &output, &expected[0]);
        let sum = Tensor::zeros(case.down.shape(), F32, device)?;
        let request =
            GradientRequest { down: WeightGradient::Accumulate(&sum), ..Default::default() };
        let gradients = tape.backward_with(&case.grad, request)?;
        let actual = [gradients.tokens, gradients.router, gradients.gate_up].map(Option::unwrap);
        for (actual, expected) in actual.iter().chain([&cast(&sum, BF16)?]).zip(&expected[1..]) {
            assert_close("a gradient", actual, &f64s(expected));
        }
    }
    Ok(())
}

/// Routers of 72 and 264 experts take each thin tile, and both passes of the few-token selection.
fn a_few_tokens_agree_with_their_batch(device: &Device) -> Result<()> {
    for (experts, batch) in [(72, 20), (264, 70)] {
        let case = LayerCase::new([batch, 136, 8, experts, 2], BF16, device)?;
        let layer = case.layer()?;
        let logits = layer.router().logits(&case.tokens)?;
        let plan = route(&logits, RoutingOptions { top_k: 2, renormalize: true })?;
        for count in [1, 5] {
            let tokens = case.tokens.narrow(0, 0, count)?;
            assert_same_bits(
                "the logits",
                &layer.router().logits(&tokens)?,
                &logits.narrow(0, 0, count)?,
            );
            let [ids, weights] =
                [plan.expert_indices(), plan.weights()].map(|slots| slots.narrow(0, 0, count));
            let given = RoutingPlan::from_weights(&ids?, &weights?, experts)?;
            let (expected, _) = layer.experts().forward_training(&tokens, &given)?;
            assert_same_bits("routing by the router", &layer.infer(&tokens)?, &expected);
            assert_same_bits(
                "given routing",
                &layer.experts().forward_routed(&tokens, &given)?,
                &expected,
            );
        }
    }
    Ok(())
}
