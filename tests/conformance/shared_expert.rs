//! The layer with a shared expert.

use crate::support::*;

on_each_kernel_path![
    it_matches_the_reference,
    a_tokens_bits_do_not_depend_on_its_batch,
    gradients_freeze_and_accumulate,
    misfits_are_refused
];

/// A layer, and the case of its shared expert: a layer of one expert whose router is the gate.
fn layer(case: &LayerCase, width: usize, gated: bool) -> Result<(MoeLayer, LayerCase)> {
    let [tokens, hidden, ..] = case.sizes;
    let own =
        LayerCase::new([tokens, hidden, width, 1, 1], case.tokens.dtype(), case.tokens.device())?;
    let shared = SharedExpert::new(own.experts()?, gated.then(|| own.router.clone()))?;
    Ok((case.layer()?.with_shared_expert(shared)?, own))
}

fn it_matches_the_reference(device: &Device) -> Result<()> {
    for (sizes, width, dtype) in [
        ([40, 64, 24, 4, 2], 72, BF16),
        ([17, 35, 19, 3, 3], 21, F32),
        ([33, 72, 40, 5, 3], 40, F16),
        ([0, 16, 8, 2, 1], 8, BF16),
    ] {
        for gated in [false, true] {
            let case = LayerCase::new(sizes, dtype, device)?;
            let ((layer, own), what) =
                (layer(&case, width, gated)?, format!("gated: {gated}, {}", case.describe()));
            let (output, tape) = layer.forward(&case.tokens)?;
            let (tokens, grad, ids) = (f64s(&case.tokens), f64s(&case.grad), vec![0; sizes[0]]);
            let (shared_output, shared) = own.with_reference(|layer| {
                let options = reference::WeightOptions {
                    scoring: reference::Scoring::Sigmoid,
                    renormalize: !gated,
                    scale: 1.0,
                };
                let layer = reference::Layer { options, ..layer };
                (layer.forward(&tokens, &ids), layer.backward(&tokens, &ids, &grad))
            });
            let (routed_output, routed) = &*case.expected(&ids_of(tape.routing().expert_indices()));
            let sum =
                |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a + b).collect::<Vec<_>>();
            assert_close(&what, &output, &sum(routed_output, &shared_output));

            let all = tape.backward(&case.grad)?;
            assert_close(&what, &all.tokens, &sum(&routed.tokens, &shared.tokens));
            assert_close(&what, &all.router, &routed.router);
            assert_close(&what, &all.shared.gate_up.unwrap(), &shared.gate_up);
            assert_close(&what, &all.shared.down.unwrap(), &shared.down);
            assert_eq!(all.shared.gate.is_some(), gated);
            all.shared.gate.inspect(|gate| assert_close(&what, gate, &shared.router));
            let restored = layer.restore_tape(&case.tokens, &tape.saved())?;
            assert_same_bits(&what, &restored.backward(&case.grad)?.tokens, &all.tokens);
        }
    }
    Ok(())
}

fn a_tokens_bits_do_not_depend_on_its_batch(device: &Device) -> Result<()> {
    for gated in [false, true] {
        let case = LayerCase::new([200, 128, 40, 8, 2], BF16, device)?;
        let (layer, _) = layer(&case, 64, gated)?;
        let (all, _) = layer.forward(&case.tokens)?;
        let mut workspace = Workspace::new(layer.workspace_bytes(200)?, device)?;
        for (start, count) in [(199, 1), (3, 3), (9, 16), (0, 200)] {
            let (tokens, expected) =
                (case.tokens.narrow(0, start, count)?, all.narrow(0, start, count)?);
            assert_same_bits("infer", &layer.infer(&tokens)?, &expected);
            let output = Guarded::new(&[count, 128], BF16, Layout::Transposed, device)?;
            layer.infer_into(&tokens, &output.view, &mut workspace)?;
            assert_same_bits("infer_into", &output.view, &expected);
            output.assert_intact("infer_into");
        }
    }
    Ok(())
}

fn gradients_freeze_and_accumulate(device: &Device) -> Result<()> {
    let case = LayerCase::new([20, 40, 24, 3, 2], F32, device)?;
    let (_, tape) = layer(&case, 16, true)?.0.forward(&case.tokens)?;
    let (all, sum) = (tape.backward(&case.grad)?, Tensor::zeros(&[1, 40], F32, device)?);
    let shared =
        SharedRequest { gate: WeightGradient::Accumulate(&sum), ..SharedRequest::frozen() };
    let some = tape.backward_with(
        &case.grad,
        GradientRequest { tokens: false, shared, ..Default::default() },
    )?;
    assert!(
        [some.tokens, some.shared.gate, some.shared.gate_up, some.shared.down]
            .iter()
            .all(Option::is_none)
    );
    assert_close("the gate's gradient", &sum, &f64s(&all.shared.gate.unwrap()));
    let frozen = tape.backward_with(&case.grad, GradientRequest::frozen_experts())?;
    assert!(frozen.shared.gate_up.is_none());
    assert_same_bits("the tokens' gradient", &frozen.tokens.unwrap(), &all.tokens);
    Ok(())
}

fn misfits_are_refused(device: &Device) -> Result<()> {
    let case = LayerCase::new([2, 16, 8, 3, 2], BF16, device)?;
    assert_refused(SharedExpert::new(case.experts()?, None), "a stack of one");
    let wide = LayerCase::new([2, 24, 8, 1, 1], BF16, device)?;
    assert_refused(
        SharedExpert::new(wide.experts()?, Some(case.router.clone())),
        "`gate` has shape [3, 16]",
    );
    assert_refused(
        case.layer()?.with_shared_expert(SharedExpert::new(wide.experts()?, None)?),
        "`shared`",
    );

    let (sum, wrong) =
        (Tensor::zeros(&[3, 16, 8], F32, device)?, Tensor::zeros(&[1, 16], F32, device)?);
    let shared = SharedRequest { gate: WeightGradient::Accumulate(&wrong), ..Default::default() };
    let request =
        GradientRequest { down: WeightGradient::Accumulate(&sum), shared, ..Default::default() };
    let (with_shared, _) = layer(&case, 8, false)?;
    assert_refused(
        with_shared.forward(&case.tokens)?.1.backward_with(&case.grad, request),
        "has no gate",
    );
    let (_, plain) = case.layer()?.forward(&case.tokens)?;
    assert_refused(plain.backward_with(&case.grad, request), "no shared expert");
    assert_zeros("a buffer of a refused call", &sum);
    assert_refused(with_shared.restore_tape(&case.tokens, &plain.saved()), "`saved`");
    Ok(())
}
