//! The gates, head norms and rotary embedding of Qwen's hybrid layers.

use proptest::prelude::*;

use crate::support::*;

on_each_kernel_path![model_and_odd_shapes_match_the_reference, extreme_logits_stay_finite];

mod default_path {
    use super::*;

    on_each_device![
        random_shapes_match_the_reference,
        large_counts_of_tokens_and_heads,
        views_and_work_in_place_match_copies,
        bad_calls_change_nothing
    ];
}

const EPS: f32 = 0.01;

/// Inputs for every operator here.
#[derive(Clone)]
struct Case {
    /// `[T,heads,d]`.
    x: Tensor,
    gate: Tensor,
    /// `[d]`.
    weight: Tensor,
    bias: Tensor,
    /// `[T]`.
    logits: Tensor,
    positions: Tensor,
    rope: RopeOptions,
}

impl Case {
    fn new(
        shape @ [tokens, heads, width]: [usize; 3],
        n_rot: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let (mut rng, parameters) = (Rng(width as u64), if heads % 2 == 0 { dtype } else { F32 });
        let positions: Vec<u32> = (0..tokens)
            .map(|token| [262_144, 0, rng.below(262_144) as u32][token.min(2)])
            .collect();
        Ok(Self {
            x: rng.tensor(&shape, 1.0, dtype, device)?,
            gate: rng.tensor(&shape, 2.0, dtype, device)?,
            weight: rng.tensor(&[width], 1.0, parameters, device)?,
            bias: rng.tensor(&[width], 1.0, parameters, device)?,
            logits: rng.tensor(&[tokens], 2.0, parameters, device)?,
            positions: Tensor::from_slice(&positions, &[tokens], device)?,
            rope: RopeOptions { n_rot, theta: 1e7 },
        })
    }

    fn relaid(&self, layout: Layout) -> Result<Self> {
        let [x, gate, weight, bias, logits, positions] =
            [&self.x, &self.gate, &self.weight, &self.bias, &self.logits, &self.positions]
                .map(|tensor| relaid(tensor, layout));
        Ok(Self {
            x: x?,
            gate: gate?,
            weight: weight?,
            bias: bias?,
            logits: logits?,
            positions: positions?,
            rope: self.rope,
        })
    }

    /// The operators whose output is like `x`, from `x` into `output`.
    fn map(&self, operator: usize, x: &Tensor, output: &Tensor) -> Result<()> {
        match operator {
            0 => head_rms_norm_into(x, &self.weight, EPS, output),
            1 => rms_norm_gated_into(x, &self.gate, &self.weight, EPS, output),
            2 => sigmoid_gate_elements_into(x, &self.gate, output),
            _ => (0..x.shape()[1]).try_for_each(|head| {
                sigmoid_gate_into(&x.select(1, head)?, &self.logits, &output.select(1, head)?)
            }),
        }
    }

    fn controls(&self) -> Result<DeltaControls> {
        gated_delta_controls(
            &self.x.select(1, 0)?,
            &self.gate.select(1, 0)?,
            &self.weight,
            &self.bias,
        )
    }

    /// Checks every operator against the reference. It turns `x`, last.
    #[track_caller]
    fn check(&self) -> Result<()> {
        let [x, gate, weight, bias] = [&self.x, &self.gate, &self.weight, &self.bias].map(f64s);
        let (width, eps) = (weight.len(), EPS.into());
        assert_close(
            "head norm",
            &head_rms_norm(&self.x, &self.weight, EPS)?,
            &reference::head_rms_norm(&x, &weight, eps),
        );
        let gated = rms_norm_gated(&self.x, &self.gate, &self.weight, EPS)?;
        assert_close("gated norm", &gated, &reference::rms_norm_gated(&x, &gate, &weight, eps));
        assert_close(
            "element gate",
            &sigmoid_gate_elements(&self.x, &self.gate)?,
            &reference::sigmoid_gate_elements(&x, &gate),
        );

        let (a, b) = (self.x.select(1, 0)?, self.gate.select(1, 0)?);
        let gated = sigmoid_gate(&a, &self.logits.unsqueeze(1)?)?;
        assert_close(
            "token gate",
            &gated,
            &reference::sigmoid_gate(&f64s(&a), &f64s(&self.logits)),
        );
        let (controls, (log_decay, beta)) = (
            self.controls()?,
            reference::gated_delta_controls(&f64s(&a), &f64s(&b), &weight, &bias),
        );
        assert_close("log_decay", &controls.log_decay, &log_decay);
        assert_close("beta", &controls.beta, &beta);
        let (plan, (ids, weights)) = (
            softmax_topk(&a, width.min(3))?,
            reference::softmax_topk(&f64s(&a), width, width.min(3)),
        );
        assert_eq!(ids_of(plan.expert_indices()), ids);
        assert_close("top-k weights", plan.weights(), &weights);

        if width.is_multiple_of(2) {
            let ((q, gates), expected) =
                (split_q_gate(&self.x)?, reference::split_q_gate(&x, width / 2));
            assert_near("q", &q, &expected.0, 0.0);
            assert_near("gates", &gates, &expected.1, 0.0);
        }

        let (RopeOptions { n_rot, theta }, mut turned) = (self.rope, x);
        let still = self.x.narrow(2, n_rot, width - n_rot)?;
        let before = f64s(&still);
        text_rope(&self.x, &self.positions, self.rope)?;
        reference::text_rope(&mut turned, &u32s(&self.positions), width, n_rot, theta);
        assert_close("rope", &self.x, &turned);
        assert_near("the channels that do not turn", &still, &before, 0.0);
        Ok(())
    }
}

fn model_and_odd_shapes_match_the_reference(device: &Device) -> Result<()> {
    for dtype in DType::FLOATS {
        for (shape, n_rot) in [
            ([9, 16, 256], 64),
            ([5, 32, 128], 128),
            ([0, 2, 8], 8),
            ([40, 1, 1], 0),
            ([7, 3, 10], 6),
            ([3, 3, 24], 16),
            ([3, 2, 520], 512),
            ([3, 1, 1101], 2),
        ] {
            Case::new(shape, n_rot, dtype, device)?.check()?;
        }
    }
    Ok(())
}

fn random_shapes_match_the_reference(device: &Device) -> Result<()> {
    let width = prop_oneof![4..200usize, (1..80usize).prop_map(|groups| 8 * groups)];
    for_all(
        24,
        (3..12usize, 1..6usize, width, 0..=4usize, 0..3usize),
        |(tokens, heads, width, quarters, dtype)| {
            Case::new(
                [tokens, heads, width],
                width * quarters / 8 * 2,
                DType::FLOATS[dtype],
                device,
            )?
            .check()
        },
    );
    Ok(())
}

fn large_counts_of_tokens_and_heads(device: &Device) -> Result<()> {
    Case::new([66_000, 1, 4], 4, F32, device)?.check()?;
    Case::new([2, 66_000, 8], 4, BF16, device)?.check()
}

fn extreme_logits_stay_finite(device: &Device) -> Result<()> {
    let logits = [-1e30, -200.0, -80.0, -30.0, 0.0, 30.0, 89.0, 200.0, 1e30];
    let (a, ones) = (
        Tensor::from_slice(&logits, &[1, 9], device)?,
        Tensor::from_slice(&[1f32; 9], &[9], device)?,
    );
    let controls = gated_delta_controls(&a, &a, &ones, &Tensor::zeros(&[9], F32, device)?)?;
    let (softplus, sigmoid) =
        reference::gated_delta_controls(&f64s(&a), &f64s(&a), &[1.0; 9], &[0.0; 9]);
    let gated = sigmoid_gate_elements(&ones.unsqueeze(0)?, &a)?;
    for (actual, expected) in
        [(controls.log_decay, softplus), (controls.beta, sigmoid.clone()), (gated, sigmoid)]
    {
        for (actual, expected) in f64s(&actual).into_iter().zip(expected) {
            assert!(
                (actual - expected).abs() <= 1e-5 * expected + 1e-37,
                "{actual:e} is not {expected:e}"
            );
        }
    }
    Ok(())
}

fn views_and_work_in_place_match_copies(device: &Device) -> Result<()> {
    for (dtype, layout) in
        [F32, BF16].into_iter().flat_map(|dtype| LAYOUTS.map(|layout| (dtype, layout)))
    {
        let case = Case::new([5, 3, 48], 32, dtype, device)?;
        let (view, expected) =
            (case.relaid(layout)?, Tensor::empty(case.x.shape(), dtype, device)?);
        let output = Guarded::new(case.x.shape(), dtype, layout, device)?;
        for operator in 0..4 {
            case.map(operator, &case.x, &expected)?;
            view.map(operator, &view.x, &output.view)?;
            assert_same_bits(&format!("operator {operator}, {layout:?}"), &output.view, &expected);
            copy(&case.x, &output.view)?;
            view.map(operator, &output.view, &output.view)?;
            assert_same_bits(
                &format!("operator {operator} in place, {layout:?}"),
                &output.view,
                &expected,
            );
        }
        assert_same_bits("log_decay", &view.controls()?.log_decay, &case.controls()?.log_decay);
        assert_same_bits("gates", &split_q_gate(&view.x)?.1, &split_q_gate(&case.x)?.1);
        copy(&case.x, &output.view)?;
        text_rope(&output.view, &view.positions, case.rope)?;
        text_rope(&case.x, &case.positions, case.rope)?;
        assert_same_bits("rope", &output.view, &case.x);
        output.assert_intact("an operator");
    }
    Ok(())
}

fn bad_calls_change_nothing(device: &Device) -> Result<()> {
    let Case { x, gate, weight, positions, logits, rope, .. } =
        &Case::new([4, 2, 8], 8, F16, device)?;
    let (before, zeros) = (f64s(x), |shape: &[usize], dtype| Tensor::zeros(shape, dtype, device));
    for n_rot in [3, 10] {
        assert_refused(text_rope(x, positions, RopeOptions { n_rot, ..*rope }), "`n_rot`");
    }
    for theta in [0.0, -1.0, f64::NAN, f64::INFINITY] {
        assert_refused(text_rope(x, positions, RopeOptions { theta, ..*rope }), "`theta`");
    }
    assert_refused(text_rope(x, &zeros(&[5], U32)?, *rope), "`positions` has shape [5]");
    assert_refused(text_rope(x, &zeros(&[4], I64)?, *rope), "`positions` has dtype i64");
    assert_refused(head_rms_norm_into(x, weight, f32::NAN, x), "`eps`");
    assert_refused(head_rms_norm_into(x, &zeros(&[16], F16)?, EPS, x), "`weight` has shape [16]");
    assert_refused(
        rms_norm_gated_into(x, &zeros(&[4, 3, 8], F16)?, weight, EPS, x),
        "`gate` has shape [4, 3, 8]",
    );
    assert_refused(
        sigmoid_gate_elements_into(x, gate, &zeros(&[4, 2, 8], BF16)?),
        "`output` has dtype bf16",
    );
    assert_refused(sigmoid_gate(&zeros(&[5, 8], F16)?, logits), "`logits` has shape [4]");
    assert_refused(split_q_gate(&zeros(&[4, 2, 7], F16)?), "[T,heads,2·d]");
    let a = &x.select(1, 0)?;
    assert_refused(gated_delta_controls(a, a, &zeros(&[7], F32)?, weight), "`ssm_a` has shape [7]");
    assert_refused(
        gated_delta_controls(a, &zeros(&[4, 9], F16)?, weight, weight),
        "`b` has shape [4, 9]",
    );
    assert_near("x", x, &before, 0.0);
    Ok(())
}
