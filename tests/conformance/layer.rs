//! The whole layer against the reference, forward and backward.

use crate::{grouped_routing, support::*};

on_each_kernel_path![
    aligned_shapes,
    odd_shapes,
    every_kind_of_routing,
    empty_inputs_give_zero_gradients,
    skewed_routing_with_idle_experts,
    any_layout_matches,
    frozen_parts_leave_the_others_alone,
    weight_gradients_accumulate_in_f32,
    stacked_layers_chain_their_gradients,
];

fn check_shapes(shapes: &[Sizes], device: &Device) -> Result<()> {
    for &sizes in shapes {
        for dtype in [BF16, F16, F32] {
            LayerCase::new(sizes, dtype, device)?.check()?;
        }
    }
    Ok(())
}

fn aligned_shapes(device: &Device) -> Result<()> {
    check_shapes(
        &[[1, 64, 64, 8, 8], [33, 128, 64, 8, 2], [150, 72, 136, 3, 2], [20, 264, 24, 40, 6]],
        device,
    )
}

fn odd_shapes(device: &Device) -> Result<()> {
    check_shapes(
        &[[9, 1, 1, 1, 1], [37, 67, 33, 5, 3], [11, 40, 12, 144, 10], [6, 20, 8, 384, 64]],
        device,
    )
}

fn every_kind_of_routing(device: &Device) -> Result<()> {
    let bias = Some(Rng(1).tensor(&[12], 0.1, F32, device)?);
    let grouped = GroupedRoutingOptions { bias, ..grouped_routing::options(3, 4, 2) };
    let routings: [Routing; 3] = [
        RoutingOptions { top_k: 3, renormalize: false }.into(),
        GroupedRoutingOptions { renormalize: false, ..grouped.clone() }.into(),
        grouped.into(),
    ];
    for routing in routings {
        for (tokens, dtype) in [(2, BF16), (70, BF16), (70, F32)] {
            LayerCase {
                routing: routing.clone(),
                ..LayerCase::new([tokens, 64, 32, 12, 3], dtype, device)?
            }
            .check()?;
        }
    }
    Ok(())
}

fn empty_inputs_give_zero_gradients(device: &Device) -> Result<()> {
    for sizes in [[0, 64, 32, 4, 2], [5, 16, 0, 4, 2], [5, 0, 16, 4, 2]] {
        for dtype in [BF16, F32] {
            let case = LayerCase::new(sizes, dtype, device)?;
            let shapes = [&case.tokens, &case.tokens, &case.router, &case.gate_up, &case.down];
            for (result, input) in case.step()?.iter().zip(shapes) {
                assert_eq!(result.shape(), input.shape());
                assert_zeros(&case.describe(), result);
            }
            assert_zeros("inference", &case.layer()?.infer(&case.tokens)?);
        }
    }
    Ok(())
}

fn skewed_routing_with_idle_experts(device: &Device) -> Result<()> {
    let sizes = [162, 0, 2577, 446, 0, 83];
    let uneven: Vec<i64> = (0..6).flat_map(|expert| vec![expert as i64; sizes[expert]]).collect();
    let tokens = uneven.len() / 2;
    let interleaved = (0..uneven.len()).map(|slot| uneven[slot / 2 + slot % 2 * tokens]).collect();
    for ids in [interleaved, [5, 1].repeat(tokens)] {
        for dtype in DType::FLOATS {
            let case = LayerCase::new([tokens, 32, 16, 6, 2], dtype, device)?;
            let ids = Tensor::from_slice::<i64>(&ids, &[tokens, 2], device)?;
            let (output, tape) = case.layer()?.forward_with_ids(&case.tokens, &ids)?;
            case.check_tape(&output, &tape)?;
        }
    }
    Ok(())
}

fn any_layout_matches(device: &Device) -> Result<()> {
    for (dtype, tokens) in [(BF16, 3), (F16, 40), (F32, 40)] {
        let case = LayerCase::new([tokens, 72, 40, 8, 2], dtype, device)?;
        let output = case.layer()?.infer(&case.tokens)?;
        for layout in LAYOUTS {
            case.map(|tensor| relaid(tensor, layout))?.check()?;
            let (tokens, target) = (
                relaid(&case.tokens, layout)?,
                Guarded::new(output.shape(), dtype, layout, device)?,
            );
            let mut workspace = Workspace::new(case.layer()?.workspace_bytes(100)?, device)?;
            case.layer()?.infer_into(&tokens, &target.view, &mut workspace)?;
            assert_same_bits(&format!("tokens and output {layout:?}"), &target.view, &output);
            target.assert_intact("the output");
        }
    }
    Ok(())
}

fn frozen_parts_leave_the_others_alone(device: &Device) -> Result<()> {
    let case = LayerCase::new([30, 64, 40, 4, 2], BF16, device)?;
    let (_, tape) = case.layer()?.forward(&case.tokens)?;
    let all = tape.backward(&case.grad)?;
    for mask in 0..16 {
        let wanted = [1, 2, 4, 8].map(|bit| mask & bit != 0);
        let [_, router, gate_up, down] =
            wanted.map(|wanted| if wanted { WeightGradient::New } else { WeightGradient::Frozen });
        let some = tape.backward_with(
            &case.grad,
            GradientRequest { tokens: wanted[0], router, gate_up, down, ..Default::default() },
        )?;
        let some = [some.tokens, some.router, some.gate_up, some.down];
        assert_eq!(some.each_ref().map(Option::is_some), wanted);
        for (some, all) in some.iter().zip([&all.tokens, &all.router, &all.gate_up, &all.down]) {
            some.iter().for_each(|some| assert_same_bits(&format!("{wanted:?}"), some, all));
        }
    }
    Ok(())
}

fn weight_gradients_accumulate_in_f32(device: &Device) -> Result<()> {
    for (dtype, layout) in
        [(BF16, Layout::Contiguous), (F16, Layout::Misaligned), (F32, Layout::Sliced)]
    {
        let case = LayerCase::new([12, 72, 40, 16, 2], dtype, device)?;
        let (_, tape) = case.layer()?.forward(&case.tokens)?;
        // 16-bit sums would lose the gradients beside this value.
        let start = |like: &Tensor| {
            relaid(&Tensor::from_slice(&vec![8f32; like.elements()], like.shape(), device)?, layout)
        };
        let buffers = [start(&case.router)?, start(&case.gate_up)?, start(&case.down)?];
        let [router, gate_up, down] = buffers.each_ref().map(WeightGradient::Accumulate);
        for _ in 0..3 {
            let returned = tape.backward_with(
                &case.grad,
                GradientRequest { tokens: false, router, gate_up, down, ..Default::default() },
            )?;
            assert!(
                returned.router.is_none() && returned.gate_up.is_none() && returned.down.is_none()
            );
        }
        let expected = &case.expected(&ids_of(tape.routing().expert_indices())).1;
        for (buffer, expected) in
            buffers.iter().zip([&expected.router, &expected.gate_up, &expected.down])
        {
            let mean: Vec<f32> = buffer.to_f32()?.iter().map(|sum| (sum - 8.0) / 3.0).collect();
            let mean = Tensor::from_slice(&mean, buffer.shape(), &Device::cpu())?;
            assert_within(&format!("{dtype}, {layout:?}"), &mean, expected, tolerance(dtype));
        }
    }
    Ok(())
}

fn stacked_layers_chain_their_gradients(device: &Device) -> Result<()> {
    let first = LayerCase::new([25, 48, 24, 4, 2], F32, device)?;
    let second = LayerCase::new([25, 48, 16, 6, 3], F32, device)?;
    let (middle, first_tape) = first.layer()?.forward(&first.tokens)?;
    let (_, second_tape) = second.layer()?.forward(&middle)?;
    let gradients = first_tape.backward(&second_tape.backward(&second.grad)?.tokens)?;

    let [first_ids, second_ids] =
        [first_tape, second_tape].map(|tape| ids_of(tape.routing().expert_indices()));
    let (tokens, grad) = (f64s(&first.tokens), f64s(&second.grad));
    let middle = first.with_reference(|layer| layer.forward(&tokens, &first_ids));
    let grad = second.with_reference(|layer| layer.backward(&middle, &second_ids, &grad)).tokens;
    let expected = first.with_reference(|layer| layer.backward(&tokens, &first_ids, &grad));
    assert_close("tokens", &gradients.tokens, &expected.tokens);
    assert_close("router", &gradients.router, &expected.router);
    assert_close("gate_up", &gradients.gate_up, &expected.gate_up);
    Ok(())
}

#[test]
fn the_tape_saves_little_beyond_the_pre_activations() -> Result<()> {
    let case = LayerCase::new([64, 16, 512, 8, 8], BF16, &cpu(None))?;
    let (_, tape) = case.layer()?.forward(&case.tokens)?;
    let pre_activations = 64 * 8 * 1024 * 2;
    assert!((pre_activations..pre_activations * 102 / 100).contains(&tape.saved_bytes()));
    Ok(())
}

mod large {
    use super::*;

    on_each_kernel_path![real_widths_that_fill_no_tile, many_tokens];

    fn real_widths_that_fill_no_tile(device: &Device) -> Result<()> {
        for sizes in [[3, 64, 1856, 3, 2], [3, 40, 3420, 2, 2], [3, 3584, 40, 3, 2]] {
            LayerCase::new(sizes, BF16, device)?.check()?;
        }
        Ok(())
    }

    fn many_tokens(device: &Device) -> Result<()> {
        check_shapes(&[[66_000, 8, 8, 3, 2]], device)
    }
}
