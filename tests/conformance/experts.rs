//! SwiGLU experts on packed rows, fused, and with a caller's routing.

use crate::{
    dispatch::{ids_with_gaps, plan_for},
    support::*,
};

on_each_kernel_path![
    the_fused_path_has_the_bits_of_the_separate_steps,
    a_callers_routing_matches_the_reference,
    separate_gate_and_up_match_in_any_layout,
    a_nan_token_spoils_only_itself,
    updates_in_place_take_effect,
];

fn the_fused_path_has_the_bits_of_the_separate_steps(device: &Device) -> Result<()> {
    for (dtype, layout) in
        DType::FLOATS.into_iter().zip([Layout::Transposed, Layout::Misaligned, Layout::Sliced])
    {
        let case = LayerCase::new([45, 72, 40, 6, 3], dtype, device)?;
        let (experts, logits) = (case.experts()?, Rng(1).tensor(&[45, 6], 1.0, F16, device)?);
        let options = RoutingOptions { top_k: 3, renormalize: false };
        let plan = route(&logits, options)?;
        let dispatched = plan.dispatch(&case.tokens)?;
        let expected = dispatched.combine(&experts.forward_dispatched(&dispatched)?)?;
        assert_same_bits("forward", &experts.forward(&case.tokens, &logits, options)?, &expected);
        assert_same_bits(
            "forward_routed",
            &experts.forward_routed(&case.tokens, &plan)?,
            &expected,
        );

        let output = Guarded::new(&[45, 72], dtype, layout, device)?;
        let mut workspace = Workspace::new(experts.workspace_bytes(5000, 3)?, device)?;
        for _ in 0..2 {
            experts.forward_into(&case.tokens, &logits, options, &output.view, &mut workspace)?;
            assert_same_bits("forward_into", &output.view, &expected);
        }
        output.assert_intact("forward_into");
    }
    Ok(())
}

/// Checks `experts`, which hold the case's weights, on ids with repeats and gaps.
fn check_experts(case: &LayerCase, experts: &SwiGluExperts) -> Result<()> {
    let ([tokens, hidden, _, count, top_k], device) = (case.sizes, case.tokens.device());
    let ids = ids_with_gaps(&mut Rng(2), tokens * top_k, count, 5);
    let (plan, dispatch) =
        (plan_for(&ids, top_k, count, device)?, reference::Dispatch::new(&ids, count, top_k));
    let (rows, weights) = (dispatch.gather(&f64s(&case.tokens), hidden), f64s(plan.weights()));
    let outputs = case.with_reference(|layer| layer.experts.forward(&rows, &dispatch.row_experts));
    let (grad_outputs, grad_weights) =
        dispatch.combine_backward(&outputs, &weights, &f64s(&case.grad), hidden);
    let expected = case.with_reference(|layer| {
        layer.experts.backward(&rows, &dispatch.row_experts, &grad_outputs)
    });
    let check = |name: &str, actual: Option<Tensor>, expected: &[f64]| {
        let what = format!("{name}, {experts:?}");
        assert_within(&what, &actual.unwrap(), expected, tolerance(experts.dtype()));
    };

    check("rows", Some(experts.forward_dispatched(&plan.dispatch(&case.tokens)?)?), &outputs);
    let (output, tape) = experts.forward_training(&case.tokens, &plan)?;
    assert_same_bits("inference", &experts.forward_routed(&case.tokens, &plan)?, &output);
    check("output", Some(output), &dispatch.combine(&outputs, &weights, hidden));
    let gradients = tape.backward(&case.grad, ExpertsRequest::default())?;
    let per_slot = f64s(gradients.routing_weights.as_ref().unwrap());
    assert!(
        per_slot.iter().zip(&dispatch.slot_rows).all(|(&grad, &row)| row != NO_ROW || grad == 0.0)
    );
    check("routing weights' gradient", gradients.routing_weights, &grad_weights);
    check("down's gradient", gradients.down, &expected.down);
    check("gate_up's gradient", gradients.gate_up, &expected.gate_up);
    let grad_tokens = gradients.tokens.unwrap().sum(None)?;
    check(
        "tokens' gradient",
        Some(grad_tokens),
        &dispatch.dispatch_backward(&expected.rows, hidden),
    );
    Ok(())
}

fn a_callers_routing_matches_the_reference(device: &Device) -> Result<()> {
    for sizes in [[40, 64, 64, 4, 3], [1, 72, 40, 3, 9], [16, 136, 24, 3, 4], [17, 35, 19, 3, 5]] {
        for dtype in [BF16, F16, F32] {
            let case = LayerCase::new(sizes, dtype, device)?;
            check_experts(&case, &case.experts()?)?;
        }
    }
    Ok(())
}

fn separate_gate_and_up_match_in_any_layout(device: &Device) -> Result<()> {
    let alike = LAYOUTS.map(|layout| (layout, layout));
    let mixed = [(Layout::Contiguous, Layout::Sliced), (Layout::Transposed, Layout::Contiguous)];
    for (gate_layout, up_layout) in alike.into_iter().chain(mixed) {
        for (dtype, width) in [(BF16, 72), (F32, 20)] {
            let case = LayerCase::new([20, 40, width, 3, 2], dtype, device)?;
            let gate = relaid(&case.gate_up.narrow(1, 0, width)?, gate_layout)?;
            let up = relaid(&case.gate_up.narrow(1, width, width)?, up_layout)?;
            check_experts(&case, &SwiGluExperts::new(gate, up, relaid(&case.down, up_layout)?)?)?;
        }
    }
    Ok(())
}

fn a_nan_token_spoils_only_itself(device: &Device) -> Result<()> {
    for dtype in [BF16, F32] {
        let case = LayerCase::new([4, 72, 40, 2, 1], dtype, device)?;
        let (experts, plan) = (case.experts()?, plan_for(&[-1, 0, 1, 0], 1, 2, device)?);
        let step = || {
            let (output, tape) = experts.forward_training(&case.tokens, &plan)?;
            Ok::<_, Error>((output, tape.backward(&case.grad, ExpertsRequest::default())?))
        };
        let (clean, clean_gradients) = step()?;
        // Token 0 has no expert, and token 2's row follows those of expert 0.
        for token in [0, 2] {
            case.tokens.select(0, token)?.fill_bytes(0xFF)?;
            case.grad.select(0, token)?.fill_bytes(0xFF)?;
        }
        let (output, gradients) = step()?;
        assert_zeros("a token with no expert", &output.select(0, 0)?);
        assert_zeros("its weight's gradient", &gradients.routing_weights.unwrap().select(0, 0)?);
        assert!(f64s(&output.select(0, 2)?).iter().all(|value| value.is_nan()));
        for token in [1, 3] {
            assert_same_bits("a good token", &output.select(0, token)?, &clean.select(0, token)?);
        }
        for (spoilt, clean) in
            [(gradients.gate_up, clean_gradients.gate_up), (gradients.down, clean_gradients.down)]
        {
            assert_same_bits(
                "expert 0",
                &spoilt.unwrap().select(0, 0)?,
                &clean.unwrap().select(0, 0)?,
            );
        }
    }
    Ok(())
}

fn updates_in_place_take_effect(device: &Device) -> Result<()> {
    let case = LayerCase::new([3, 16, 8, 2, 1], BF16, device)?;
    let layer = case.layer()?;
    assert!(f64s(&layer.infer(&case.tokens)?).iter().any(|&value| value != 0.0));
    case.down.fill_bytes(0)?;
    assert_zeros("the output", &layer.infer(&case.tokens)?);
    Ok(())
}
