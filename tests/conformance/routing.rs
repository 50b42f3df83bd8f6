//! Softmax top-k routing.

use crate::support::*;

on_each_kernel_path![
    worked_values,
    unrankable_rows_leave_others_alone,
    matches_the_reference_at_every_size,
    the_last_bit_of_a_logit_counts,
    any_layout_routes_alike,
    writes_only_to_the_callers_buffers,
];

const INFINITY: f32 = f32::INFINITY;

fn route_row(
    logits: &[f32],
    top_k: usize,
    renormalize: bool,
    device: &Device,
) -> Result<RoutingPlan> {
    route(
        &Tensor::from_slice(logits, &[1, logits.len()], device)?,
        RoutingOptions { top_k, renormalize },
    )
}

/// Routes `logits`, and compares the ids exactly and the weights by the accuracy rule.
pub fn check_route(logits: &Tensor, options: RoutingOptions) -> Result<RoutingPlan> {
    let (plan, what) = (route(logits, options)?, format!("{logits:?}, {options:?}"));
    let (ids, weights) =
        reference::route(&f64s(logits), logits.shape()[1], options.top_k, options.renormalize);
    let ids: Vec<u32> = ids.into_iter().map(|id| id as u32).collect();
    assert_indices(&what, plan.expert_indices(), &ids);
    assert_close(&what, plan.weights(), &weights);
    Ok(plan)
}

fn worked_values(device: &Device) -> Result<()> {
    let powers = [1f32, 2., 4., 8.].map(f32::ln);
    for (renormalize, total) in [(false, 15.), (true, 12.)] {
        let plan = route_row(&powers, 2, renormalize, device)?;
        assert_eq!(u32s(plan.expert_indices()), [3, 2]);
        assert_near("powers of two", plan.weights(), &[8. / total, 4. / total], 2e-6);
    }
    for zeros in [[0.; 4], [-0., 0., -0., 0.]] {
        let plan = route_row(&zeros, 4, false, device)?;
        assert_eq!(u32s(plan.expert_indices()), [0, 1, 2, 3]);
        assert_eq!(f64s(plan.weights()), [0.25; 4]);
    }
    let plan = route_row(&[1., -INFINITY, 0., -INFINITY], 4, false, device)?;
    assert_eq!(u32s(plan.expert_indices()), [0, 2, 1, 3]);
    assert_eq!(f64s(plan.weights())[2..], [0., 0.]);
    Ok(())
}

fn unrankable_rows_leave_others_alone(device: &Device) -> Result<()> {
    for (experts, top_k) in [(5, 3), (256, 8), (1000, 40)] {
        let mut values = Rng(1).values(7 * experts, 2.0);
        values[2 * experts - 1] = f32::NAN;
        values[2 * experts + 3] = -f32::NAN;
        values[4 * experts + 4] = INFINITY;
        values[5 * experts..6 * experts].fill(-INFINITY);
        for (dtype, renormalize) in [(F32, false), (F32, true), (F16, true), (BF16, false)] {
            let logits = Tensor::from_f32(&values, &[7, experts], dtype, device)?;
            let plan = check_route(&logits, RoutingOptions { top_k, renormalize })?;
            let is_nan = |row: &[f64]| row.iter().all(|weight| weight.is_nan());
            let nan_rows: Vec<bool> = f64s(plan.weights()).chunks(top_k).map(is_nan).collect();
            assert_eq!(nan_rows, [false, true, true, false, true, true, false]);
        }
    }
    Ok(())
}

/// 16-bit logits tie often, so this covers ties too.
fn matches_the_reference_at_every_size(device: &Device) -> Result<()> {
    let sizes =
        [(1, 1), (8, 2), (33, 33), (40, 6), (64, 64), (65, 8), (128, 8), (129, 32), (144, 10)];
    let wide = [(256, 8), (257, 1), (384, 6), (512, 10), (513, 8), (MAX_EXPERTS, MAX_TOP_K)];
    for (index, (experts, top_k)) in sizes.into_iter().chain(wide).enumerate() {
        for (turn, dtype) in DType::FLOATS.into_iter().enumerate() {
            let logits = Rng(index as u64).tensor(&[9, experts], 3.0, dtype, device)?;
            let options = RoutingOptions { top_k, renormalize: (index + turn) % 2 == 0 };
            let plan = check_route(&logits, options)?;
            let tape = plan.clone().into_training(&logits, options)?;
            assert_same_bits("recomputed weights", tape.routing().weights(), plan.weights());
        }
    }
    check_route(
        &Tensor::zeros(&[2, 200], F32, device)?,
        RoutingOptions { top_k: 16, renormalize: true },
    )?;
    let tall = Rng(2).tensor(&[70_001, 4], 1.0, F32, device)?;
    check_route(&tall, RoutingOptions { top_k: 2, renormalize: true })?;
    check_route(&tall.narrow(0, 0, 0)?, RoutingOptions { top_k: 2, renormalize: true }).map(drop)
}

fn the_last_bit_of_a_logit_counts(device: &Device) -> Result<()> {
    let mut logits = [1f32; 300];
    (logits[299], logits[0]) = (1f32.next_up(), 1f32.next_down());
    assert_eq!(u32s(route_row(&logits, 3, true, device)?.expert_indices()), [299, 1, 2]);
    let huge = route_row(&[-3e38, 3e38, 1e-45, 0.], 4, false, device)?;
    assert_eq!(u32s(huge.expert_indices()), [1, 2, 3, 0]);
    assert_eq!(f64s(huge.weights()), [1., 0., 0., 0.]);
    Ok(())
}

fn any_layout_routes_alike(device: &Device) -> Result<()> {
    let logits = Rng(3).tensor(&[37, 40], 2.0, BF16, device)?;
    let options = RoutingOptions { top_k: 6, renormalize: false };
    let expected = route(&logits, options)?;
    for layout in LAYOUTS {
        let plan = check_route(&relaid(&logits, layout)?, options)?;
        assert_same_bits(&format!("{layout:?}"), plan.weights(), expected.weights());
    }
    Ok(())
}

fn writes_only_to_the_callers_buffers(device: &Device) -> Result<()> {
    let logits = Rng(4).tensor(&[5, 40], 2.0, F32, device)?;
    let options = RoutingOptions { top_k: 3, renormalize: true };
    let ids = Guarded::new(&[5, 3], U32, Layout::Misaligned, device)?;
    let weights = Guarded::new(&[5, 3], F32, Layout::Misaligned, device)?;
    route_into(&logits, options, &ids.view, &weights.view)?;
    let expected = route(&logits, options)?;
    assert_same_bits("ids", &ids.view, expected.expert_indices());
    assert_same_bits("weights", &weights.view, expected.weights());
    ids.assert_intact("ids");
    weights.assert_intact("weights");
    Ok(())
}
