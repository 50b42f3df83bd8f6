//! Weights and gradients for a given selection.

use crate::support::{RouterScoring::*, *};

on_each_kernel_path![
    softmax_worked_values,
    a_single_renormalised_choice_is_constant,
    repeats_add_up,
    four_zeros_are_exact_in_every_dtype,
    a_bad_id_makes_its_row_nan,
    matches_the_reference,
    a_tape_keeps_the_selection_and_recomputes_weights,
];

fn options(scoring: RouterScoring, renormalize: bool, scale: f32) -> RouterWeightOptions {
    RouterWeightOptions { scoring, renormalize, scale }
}

fn row<T: Element>(values: &[T], device: &Device) -> Result<Tensor> {
    Tensor::from_slice(values, &[1, values.len()], device)
}

fn softmax_worked_values(device: &Device) -> Result<()> {
    let (logits, ids) = (row(&[1f32, 2., 4., 8.].map(f32::ln), device)?, row(&[3, 2], device)?);
    let options = options(Softmax, false, 2.5);
    assert_near(
        "weights",
        &selected_router_weights(&logits, &ids, options)?,
        &[4. / 3., 2. / 3.],
        2e-6,
    );
    let backward =
        |grad: [f32; 2]| selected_router_backward(&logits, &ids, &row(&grad, device)?, options);
    assert_near("gradient", &backward([1., -2.])?, &[0., 0., -4. / 3., 4. / 3.], 2e-6);
    assert!(f64s(&backward([1., 1.])?)[..2].iter().all(|&unselected| unselected < 0.0));
    Ok(())
}

fn a_single_renormalised_choice_is_constant(device: &Device) -> Result<()> {
    let (logits, ids) = (row(&[0.3f32, -200., 2.], device)?, row(&[1u32], device)?);
    for scoring in [Softmax, Sigmoid] {
        let options = options(scoring, true, 1.5);
        assert_eq!(f64s(&selected_router_weights(&logits, &ids, options)?), [1.5]);
        assert_zeros(
            "gradient",
            &selected_router_backward(&logits, &ids, &row(&[7f32], device)?, options)?,
        );
    }
    Ok(())
}

fn repeats_add_up(device: &Device) -> Result<()> {
    let (logits, ids) = (row(&[0f32; 3], device)?, row(&[1i64, 1, 2], device)?);
    let (options, grad) = (options(Sigmoid, false, 2.0), row(&[1f32, 2., 4.], device)?);
    assert_eq!(f64s(&selected_router_weights(&logits, &ids, options)?), [1.; 3]);
    assert_eq!(f64s(&selected_router_backward(&logits, &ids, &grad, options)?), [0., 1.5, 2.]);
    Ok(())
}

fn four_zeros_are_exact_in_every_dtype(device: &Device) -> Result<()> {
    let (options, grad) = (options(Softmax, false, 1.0), row(&[1f32, 1.], device)?);
    for dtype in DType::FLOATS {
        for ids in [row(&[0i32, 2], device)?, row(&[0u32, 2], device)?, row(&[0i64, 2], device)?] {
            let logits = Tensor::zeros(&[1, 4], dtype, device)?;
            assert_eq!(
                selected_router_weights(&logits, &ids, options)?.to_vec::<f32>()?,
                [0.25; 2]
            );
            let gradient = selected_router_backward(&logits, &ids, &grad, options)?;
            assert_eq!(gradient.dtype(), dtype);
            assert_eq!(f64s(&gradient), [0.125, -0.125, 0.125, -0.125]);
        }
    }
    Ok(())
}

/// Compares both passes with the reference, with every input in `layout`.
pub fn check_selected(
    logits: &Tensor,
    ids: &[i64],
    top_k: usize,
    options: RouterWeightOptions,
    layout: Layout,
) -> Result<Tensor> {
    let ([tokens, experts], device) = (logits.dims("logits")?, logits.device());
    let (what, rule) = (format!("{logits:?}, k {top_k}, {options:?}"), reference_options(options));
    let id_tensor = relaid(&Tensor::from_slice(ids, &[tokens, top_k], device)?, layout)?;
    let grad = relaid(&Rng(7).tensor(&[tokens, top_k], 1.0, logits.dtype(), device)?, layout)?;
    let (values, logits) = (f64s(logits), relaid(logits, layout)?);
    let gradient = selected_router_backward(&logits, &id_tensor, &grad, options)?;
    let expected =
        reference::selected_router_backward(&values, experts, ids, &f64s(&grad), top_k, rule);
    assert_close(&format!("gradient, {what}"), &gradient, &expected);
    let weights = selected_router_weights(&logits, &id_tensor, options)?;
    let expected = reference::selected_router_weights(&values, experts, ids, top_k, rule);
    assert_close(&format!("weights, {what}"), &weights, &expected);
    Ok(weights)
}

fn each_rule() -> [RouterWeightOptions; 4] {
    [(Softmax, false), (Softmax, true), (Sigmoid, false), (Sigmoid, true)]
        .map(|(scoring, renormalize)| options(scoring, renormalize, 1.5))
}

fn a_bad_id_makes_its_row_nan(device: &Device) -> Result<()> {
    let logits = Rng(1).tensor(&[5, 4], 1.0, F32, device)?;
    let ids = [0, -1, 4, 1, 2, 3, 1, 1 << 40, (1 << 32) + 1, 0];
    for options in each_rule() {
        let weights = f64s(&check_selected(&logits, &ids, 2, options, Layout::Contiguous)?);
        let nan: Vec<bool> = weights.iter().map(|weight| weight.is_nan()).collect();
        assert_eq!(nan, [[true; 2], [true; 2], [false; 2], [true; 2], [true; 2]].concat());
    }
    Ok(())
}

fn matches_the_reference(device: &Device) -> Result<()> {
    let sizes =
        [(0, 8, 2), (9, 3, 5), (9, 40, 6), (5, 256, 8), (5, 300, 33), (2, MAX_EXPERTS, MAX_TOP_K)];
    for (index, (tokens, experts, top_k)) in sizes.into_iter().enumerate() {
        for (turn, options) in each_rule().into_iter().enumerate() {
            let (mut rng, dtype) = (Rng(index as u64), DType::FLOATS[(index + turn) % 3]);
            let logits = rng.tensor(&[tokens, experts], 1.0, dtype, device)?;
            let ids = rng.ids(tokens * top_k, experts);
            check_selected(&logits, &ids, top_k, options, LAYOUTS[(index + turn) % 5])?;
        }
    }
    Ok(())
}

fn a_tape_keeps_the_selection_and_recomputes_weights(device: &Device) -> Result<()> {
    let mut rng = Rng(2);
    let (old, live) =
        (rng.tensor(&[6, 10], 1.0, F32, device)?, rng.tensor(&[6, 10], 1.0, F32, device)?);
    let plan = route(&old, RoutingOptions { top_k: 3, renormalize: false })?;
    let (ids, options) = (plan.expert_indices().clone(), options(Sigmoid, true, 2.0));
    let tape = plan.into_training(&live, options)?;
    let replayed = RoutingPlan::from_logits(&ids, &live, options)?;
    for plan in [tape.routing(), &replayed] {
        assert_same_bits("ids", plan.expert_indices(), &ids);
        assert_same_bits(
            "weights",
            plan.weights(),
            &selected_router_weights(&live, &ids, options)?,
        );
    }
    let grad = rng.tensor(&[6, 3], 1.0, F32, device)?;
    let expected = selected_router_backward(&live, &ids, &grad, options)?;
    assert_same_bits("gradient", &tape.backward(&grad)?, &expected);

    // Unlike in a plan from weights, −1 is a bad id here.
    let absent =
        RoutingPlan::from_logits(&row(&[-1, -1], device)?, &live.narrow(0, 0, 1)?, options)?;
    let dispatched = absent.dispatch(&row(&[1f32], device)?)?;
    assert!(f64s(&dispatched.combine(dispatched.values())?)[0].is_nan());
    Ok(())
}
