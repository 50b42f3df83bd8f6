//! Dispatch, combine and their backward passes.

use crate::support::*;

on_each_kernel_path![
    worked_offsets,
    combining_the_dispatched_values_returns_the_tokens,
    the_sort_is_stable_at_every_size,
    rows_match_the_reference,
    absent_experts_add_nothing_and_bad_ids_give_nan,
    the_sum_is_in_slot_order_and_rounded_once,
    strategies_agree,
];

pub fn plan_for(ids: &[i64], top_k: usize, experts: usize, device: &Device) -> Result<RoutingPlan> {
    let shape = [ids.len() / top_k, top_k];
    let weights = Rng(11).tensor(&shape, 1.0, F32, device)?;
    RoutingPlan::from_weights(&Tensor::from_slice(ids, &shape, device)?, &weights, experts)
}

/// Random ids, about one in `gaps` of which means "no expert".
pub fn ids_with_gaps(rng: &mut Rng, slots: usize, experts: usize, gaps: usize) -> Vec<i64> {
    let mut ids = rng.ids(slots, experts);
    for id in &mut ids {
        if rng.below(gaps) == 0 {
            *id = [-1, experts as i64][rng.below(2)];
        }
    }
    ids
}

fn worked_offsets(device: &Device) -> Result<()> {
    for tokens in [3, 257, 0] {
        let logits = Tensor::from_slice(&[2f32, 1., 0., 0.].repeat(tokens), &[tokens, 4], device)?;
        let plan = route(&logits, RoutingOptions { top_k: 2, renormalize: true })?;
        // The clone outlives the original and the plan.
        let dispatched = plan.dispatch(&Tensor::zeros(&[tokens, 5], F16, device)?)?.clone();
        drop(plan);
        assert_eq!(u32s(dispatched.expert_offsets()), [0, 1, 2, 2, 2].map(|n| n * tokens as u32));
        assert_eq!(dispatched.values().shape()[..], [2 * tokens, 5]);
        assert_eq!(dispatched.combine(dispatched.values())?.shape()[..], [tokens, 5]);
    }
    Ok(())
}

fn combining_the_dispatched_values_returns_the_tokens(device: &Device) -> Result<()> {
    for dtype in DType::FLOATS {
        let tokens = Rng(1).tensor(&[50, 72], 1.0, dtype, device)?;
        let logits = Rng(2).tensor(&[50, 12], 1.0, BF16, device)?;
        let dispatched =
            route(&logits, RoutingOptions { top_k: 4, renormalize: true })?.dispatch(&tokens)?;
        assert_within("tokens", &dispatched.combine(dispatched.values())?, &f64s(&tokens), 1e-6);
    }
    Ok(())
}

fn check_sort(ids: &[i64], top_k: usize, experts: usize, device: &Device) -> Result<()> {
    let what = format!("{} slots, k {top_k}, {experts} experts", ids.len());
    let tokens = Tensor::zeros(&[ids.len() / top_k, 0], F32, device)?;
    let dispatched = plan_for(ids, top_k, experts, device)?.dispatch(&tokens)?;
    let expected = reference::Dispatch::new(ids, experts, top_k);
    assert_indices(&format!("offsets, {what}"), dispatched.expert_offsets(), &expected.offsets);
    assert_indices(&format!("slot rows, {what}"), dispatched.slot_rows(), &expected.slot_rows);
    assert_indices(
        &format!("row experts, {what}"),
        dispatched.row_experts(),
        &expected.row_experts,
    );
    Ok(())
}

fn the_sort_is_stable_at_every_size(device: &Device) -> Result<()> {
    let one_launch =
        [(1, 1, 1), (1, 8, 256), (33, 1, 2), (1024, 8, 256), (8, 64, 4096), (100, 6, 1500)];
    let two_launches =
        [(8193, 1, 256), (1025, 8, 4096), (3000, 10, 40), (1400, 6, 1499), (70_001, 5, 8)];
    for (tokens, top_k, experts) in one_launch.into_iter().chain(two_launches) {
        let ids = ids_with_gaps(&mut Rng(3), tokens * top_k, experts, 9);
        check_sort(&ids, top_k, experts, device)?;
    }
    check_sort(&[6; 9000], 3, 7, device)?;
    check_sort(&[-1; 9000], 3, 7, device)
}

/// Compares all four row operators with the reference, with inputs and outputs in `layout`.
pub fn check_rows(
    ids: &[i64],
    [top_k, experts, width]: [usize; 3],
    dtype: DType,
    layout: Layout,
    device: &Device,
) -> Result<()> {
    let (slots, tokens) = (ids.len(), ids.len() / top_k);
    let (plan, expected) =
        (plan_for(ids, top_k, experts, device)?, reference::Dispatch::new(ids, experts, top_k));
    let check = |name: &str, output: &Guarded, expected: &[f64]| {
        let what = format!("{name}, k {top_k}, {experts} experts, {layout:?}");
        assert_close(&what, &output.view, expected);
        output.assert_intact(&what);
    };
    let output = |rows: usize| Guarded::new(&[rows, width], dtype, layout, device);
    let by_token = relaid(&Rng(4).tensor(&[tokens, width], 1.0, dtype, device)?, layout)?;
    let mut row_values = Rng(5).values(slots * width, 1.0);
    row_values[expected.offsets[experts] as usize * width..].fill(f32::NAN);
    let rows = relaid(&Tensor::from_f32(&row_values, &[slots, width], dtype, device)?, layout)?;
    let (token_values, row_values, weights) = (f64s(&by_token), f64s(&rows), f64s(plan.weights()));

    let (values, combined, summed, dexpert) =
        (output(slots)?, output(tokens)?, output(tokens)?, output(slots)?);
    let dispatched = plan.dispatch_into(&by_token, &values.view)?;
    check("dispatch", &values, &expected.gather(&token_values, width));
    dispatched.combine_into(&rows, &combined.view)?;
    check("combine", &combined, &expected.combine(&row_values, &weights, width));
    dispatched.dispatch_backward_into(&rows, &summed.view)?;
    check("dispatch_backward", &summed, &expected.dispatch_backward(&row_values, width));

    let dweights = Guarded::new(&[tokens, top_k], F32, Layout::Misaligned, device)?;
    let gradients =
        CombineGradients { dexpert: dexpert.view.clone(), dweights: dweights.view.clone() };
    let (grad_rows, grad_weights) =
        expected.combine_backward(&row_values, &weights, &token_values, width);
    for strategy in [CombineGradientStrategy::Plane, CombineGradientStrategy::Serial] {
        dispatched.combine_backward_into(&rows, &by_token, strategy, &gradients)?;
        check(&format!("dexpert, {strategy:?}"), &dexpert, &grad_rows);
        check(&format!("dweights, {strategy:?}"), &dweights, &grad_weights);
    }
    Ok(())
}

fn rows_match_the_reference(device: &Device) -> Result<()> {
    let sizes = [
        (0, 2, 4, 8),
        (1, 1, 1, 1),
        (13, 6, 40, 65),
        (9, 10, 5, 264),
        (3, 64, 70, 24),
        (3, 8, 9, 3584),
    ];
    for (index, (tokens, top_k, experts, width)) in sizes.into_iter().enumerate() {
        let ids = ids_with_gaps(&mut Rng(index as u64), tokens * top_k, experts, 7);
        for dtype in DType::FLOATS {
            check_rows(&ids, [top_k, experts, width], dtype, Layout::Contiguous, device)?;
        }
        check_rows(&ids, [top_k, experts, width], BF16, LAYOUTS[index % 4 + 1], device)?;
    }
    check_rows(&Rng(6).ids(66_000, 3), [1, 3, 2], F16, Layout::Contiguous, device)
}

fn absent_experts_add_nothing_and_bad_ids_give_nan(device: &Device) -> Result<()> {
    let nan = f32::NAN;
    let weights = Tensor::from_f32(&[1., 2., nan, 1., 1., 1., nan, 4.], &[4, 2], BF16, device)?;
    let tokens = Tensor::from_slice(&[1., nan, 3., 4.], &[4, 1], device)?;
    for ids in [
        Tensor::from_slice(&[1i64, 1, -1, 3, 1 << 40, 0, 3, 2], &[4, 2], device)?,
        Tensor::from_slice(&[1i32, 1, -1, 3, -2, 0, 3, 2], &[4, 2], device)?,
        Tensor::from_slice(&[1u32, 1, u32::MAX, 3, 4, 0, 3, 2], &[4, 2], device)?,
    ] {
        let dispatched = RoutingPlan::from_weights(&ids, &weights, 3)?.dispatch(&tokens)?;
        assert_eq!(u32s(dispatched.expert_offsets()), [0, 1, 3, 4]);
        assert_eq!(u32s(dispatched.slot_rows()), [1, 2, NO_ROW, NO_ROW, NO_ROW, 0, NO_ROW, 3]);
        assert_eq!(f64s(dispatched.values()), [3., 1., 1., 4., 0., 0., 0., 0.]);
        assert_near(
            "output",
            &dispatched.combine(dispatched.values())?,
            &[3., 0., f64::NAN, 16.],
            0.0,
        );
        let gradients = dispatched.combine_backward(dispatched.values(), &tokens)?;
        assert_eq!(f64s(&gradients.dweights), [1., 1., 0., 0., 0., 9., 0., 16.]);
    }
    Ok(())
}

fn the_sum_is_in_slot_order_and_rounded_once(device: &Device) -> Result<()> {
    // Rows are in expert order, which is the reverse of slot order here.
    let plan = plan_for(&[2, 1, 0], 3, 3, device)?;
    for (dtype, rows, sum) in [(F32, [-1e8, 1e8, 1.], 0.), (BF16, [1., 1., 256.], 258.)] {
        let dispatched = plan.dispatch(&Tensor::zeros(&[1, 1], dtype, device)?)?;
        let rows = Tensor::from_f32(&rows, &[3, 1], dtype, device)?;
        assert_eq!(f64s(&dispatched.dispatch_backward(&rows)?), [sum]);
    }
    Ok(())
}

fn strategies_agree(device: &Device) -> Result<()> {
    for dtype in DType::FLOATS {
        let mut rng = Rng(8);
        let grad = rng.tensor(&[21, 65], 1.0, dtype, device)?;
        let rows = rng.tensor(&[63, 65], 1.0, dtype, device)?;
        let dispatched = plan_for(&rng.ids(63, 5), 3, 5, device)?.dispatch(&grad)?;
        let serial = dispatched.combine_backward_with_strategy(
            &rows,
            &grad,
            CombineGradientStrategy::Serial,
        )?;
        let plane = dispatched.combine_backward(&rows, &grad)?;
        assert_same_bits("dexpert", &serial.dexpert, &plane.dexpert);
        for (serial, plane) in f64s(&serial.dweights).into_iter().zip(f64s(&plane.dweights)) {
            assert!((serial - plane).abs() <= 3e-5 * serial.abs().max(1.0), "{serial} and {plane}");
        }
    }
    Ok(())
}
