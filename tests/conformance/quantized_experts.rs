//! The layer on quantised experts.

use crate::support::{Quantization::*, *};

on_each_kernel_path![
    each_format_matches_its_dequantized_weights,
    formats_mix_with_each_other_and_with_plain_weights,
    fp8_has_ragged_blocks,
    a_token_has_the_same_bits_in_any_batch,
    idle_experts_and_empty_slots_are_not_read,
    biases_and_other_activations_apply,
    bad_experts_are_refused,
];

/// More threads cut a product's columns inside blocks of weights and of scales.
#[test]
fn the_number_of_threads_changes_no_bit() -> Result<()> {
    for format in Quantization::ALL {
        let case = Case::new([500, 768, 512, 2, 2], [Some(format); 3], false, BF16, &cpu(None))?;
        let step = || {
            let (output, tape) = case.layer.forward(&case.tokens)?;
            let gradients = tape.backward_with(&case.grad, GradientRequest::frozen_experts())?;
            let alone = case.layer.infer(&case.tokens.narrow(0, 0, 1)?)?;
            Result::Ok([output, gradients.tokens.unwrap(), alone])
        };
        let [one, many] = [1, 13].map(|threads| {
            rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(step)
        });
        for (many, one) in many?.iter().zip(&one?) {
            assert_same_bits(format.name(), many, one);
        }
    }
    Ok(())
}

/// The formats of gate, up and down. `None` is plain.
type Formats = [Option<Quantization>; 3];

/// Quantised experts, beside a case that holds their values in f32.
struct Case {
    formats: Formats,
    exact: LayerCase,
    layer: MoeLayer,
    tokens: Tensor,
    grad: Tensor,
}

impl Case {
    fn new(
        sizes: Sizes,
        formats: Formats,
        fused: bool,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let ([_, hidden, width, experts, _], mut rng) = (sizes, Rng(11));
        let mut weights = |format: Option<Quantization>, [rows, depth]: [usize; 2]| {
            let (shape, deviation) = ([experts, rows, depth], (depth as f32).powf(-0.5));
            let Some(format) = format else {
                let plain = rng.tensor(&shape, deviation, dtype, device)?;
                // Dense along the other dimension than a quantised partner is.
                let columns = contiguous(&plain.transpose(1, 2)?)?.transpose(1, 2)?;
                return Ok((Weights::from(columns), plain.to_f32()?));
            };
            let quantized = rng.quantized(format, &shape, deviation, device)?;
            // Products in floating point take each weight as the dtype rounds it.
            let held = if rounds_to_bytes(Some(format), dtype, device) { F32 } else { dtype };
            let values = Tensor::from_f32(&decoded(&quantized)?, &shape, held, &Device::cpu())?;
            values.to_f32().map(|values| (quantized.into(), values))
        };
        let (down, down_values) = weights(formats[2], [hidden, width])?;
        let (experts, gate_up_values) = if fused {
            let (gate_up, values) = weights(formats[0], [2 * width, hidden])?;
            (SwiGluExperts::from_fused_weights(gate_up, down, dtype)?, values)
        } else {
            let (gate, up) =
                (weights(formats[0], [width, hidden])?, weights(formats[1], [width, hidden])?);
            let halves = gate.1.chunks(width * hidden).zip(up.1.chunks(width * hidden));
            let values = halves.flat_map(|(gate, up)| [gate, up].concat()).collect();
            (SwiGluExperts::from_weights(gate.0, up.0, down, dtype)?, values)
        };
        let plain = LayerCase::new(sizes, dtype, device)?;
        let exact = plain.map(|tensor| cast(tensor, F32))?;
        let holding =
            |values: &[f32], like: &Tensor| Tensor::from_slice(values, like.shape(), device);
        let (gate_up, down) =
            (holding(&gate_up_values, &exact.gate_up)?, holding(&down_values, &exact.down)?);
        Ok(Self {
            formats,
            exact: LayerCase { gate_up, down, ..exact },
            layer: MoeLayer::new(plain.router, experts, plain.routing)?,
            tokens: plain.tokens,
            grad: plain.grad,
        })
    }

    fn tolerance(&self) -> f64 {
        quantized_tolerance(&self.formats, self.tokens.dtype(), self.tokens.device())
    }

    /// Checks the output, and the gradients that pass through the frozen experts.
    fn check(&self) -> Result<()> {
        let what =
            format!("{:?} in {}, {}", self.formats, self.tokens.dtype(), self.exact.describe());
        let (output, tape) = self.layer.forward(&self.tokens)?;
        assert_same_bits(&format!("inference, {what}"), &self.layer.infer(&self.tokens)?, &output);
        let gradients = tape.backward_with(&self.grad, GradientRequest::frozen_experts())?;
        assert!(gradients.gate_up.is_none() && gradients.down.is_none());

        let (tokens, ids) = (f64s(&self.tokens), ids_of(tape.routing().expert_indices()));
        let (expected_output, expected) = self.exact.with_reference(|layer| {
            (layer.forward(&tokens, &ids), layer.backward(&tokens, &ids, &f64s(&self.grad)))
        });
        for (name, actual, expected) in [
            ("output", output, expected_output),
            ("tokens' gradient", gradients.tokens.unwrap(), expected.tokens),
            ("router's gradient", gradients.router.unwrap(), expected.router),
        ] {
            assert_within(&format!("{name}, {what}"), &actual, &expected, self.tolerance());
        }
        Ok(())
    }
}

fn each_format_matches_its_dequantized_weights(device: &Device) -> Result<()> {
    for format in Quantization::ALL {
        for (dtype, sizes, fused) in [
            (BF16, [41, 512, 256, 3, 2], false),
            (F16, [9, 256, 512, 4, 2], true),
            (F32, [7, 256, 256, 3, 2], false),
            (BF16, [0, 256, 256, 2, 1], true),
        ] {
            Case::new(sizes, [Some(format); 3], fused, dtype, device)?.check()?;
        }
    }
    Case::new([300, 96, 32, 2, 2], [Some(Q8_0); 3], true, BF16, device)?.check()
}

fn formats_mix_with_each_other_and_with_plain_weights(device: &Device) -> Result<()> {
    for (formats, sizes) in [
        ([Some(Q4K), Some(Q4K), Some(Q6K)], [12, 256, 256, 4, 2]),
        ([Some(Q5K), Some(Q6K), Some(Q8_0)], [12, 256, 96, 4, 2]),
        ([Some(Q4K), Some(Q8_0), None], [12, 256, 37, 3, 2]),
        ([None, Some(Q6K), Some(Fp8)], [12, 256, 45, 3, 2]),
        ([Some(Fp8), Some(Q8_0), None], [12, 64, 24, 3, 2]),
        ([None, None, Some(Q5K)], [12, 51, 256, 3, 2]),
    ] {
        for dtype in [F32, BF16] {
            Case::new(sizes, formats, false, dtype, device)?.check()?;
        }
    }
    Ok(())
}

/// When they are fused, gate and up then share a block of scales.
fn fp8_has_ragged_blocks(device: &Device) -> Result<()> {
    for (dtype, sizes) in
        [(BF16, [20, 136, 200, 3, 2]), (F32, [6, 259, 131, 3, 2]), (F16, [9, 40, 3, 3, 2])]
    {
        for fused in [false, true] {
            Case::new(sizes, [Some(Fp8); 3], fused, dtype, device)?.check()?;
        }
    }
    Ok(())
}

fn a_token_has_the_same_bits_in_any_batch(device: &Device) -> Result<()> {
    for format in Quantization::ALL {
        let Case { layer, tokens, grad, .. } =
            Case::new([150, 768, 256, 4, 2], [Some(format); 3], false, BF16, device)?;
        let (all, tape) = layer.forward(&tokens)?;
        for (start, count) in [(0, 1), (149, 1), (5, 2), (9, 8), (20, 17), (40, 100)] {
            let part = layer.infer(&tokens.narrow(0, start, count)?)?;
            assert_same_bits(
                &format!("{count} tokens on {format}"),
                &part,
                &all.narrow(0, start, count)?,
            );
        }
        let dispatched = tape.routing().dispatch(&tokens)?;
        let rows = layer.experts().forward_dispatched(&dispatched)?;
        assert_same_bits(&format!("separate steps on {format}"), &dispatched.combine(&rows)?, &all);
        let backward = || tape.backward_with(&grad, GradientRequest::frozen_experts());
        assert_same_bits(format.name(), &backward()?.tokens.unwrap(), &backward()?.tokens.unwrap());
    }
    Ok(())
}

fn idle_experts_and_empty_slots_are_not_read(device: &Device) -> Result<()> {
    let ids = Tensor::from_slice(&[3i32, -1, 1, 3, 4, -1], &[3, 2], device)?;
    let plan = RoutingPlan::from_weights(&ids, &Rng(1).tensor(&[3, 2], 1.0, F32, device)?, 4)?;
    for format in Quantization::ALL {
        let weights = |seed| Rng(seed).quantized(format, &[4, 256, 256], 0.06, device);
        let (gate, up, down) = (weights(2)?, weights(3)?, weights(4)?);
        let experts = SwiGluExperts::from_weights(gate.clone(), up.clone(), down.clone(), BF16)?;
        let tokens = Rng(5).tensor(&[3, 256], 1.0, BF16, device)?;
        let step = || {
            let (output, tape) = experts.forward_training(&tokens, &plan)?;
            let gradients = tape.backward(&tokens, ExpertsRequest::frozen_experts())?;
            Result::Ok([output, gradients.tokens.unwrap().sum(None)?])
        };
        let before = step()?;
        // These bytes are NaN in every format.
        for (weights, idle) in
            [&gate, &up, &down].into_iter().flat_map(|each| [(each, 0), (each, 2)])
        {
            weights.data().select(0, idle)?.fill_bytes(0xFF)?;
        }
        for (after, before) in step()?.iter().zip(&before) {
            assert_same_bits(format.name(), after, before);
            assert_zeros("a token with no expert", &after.select(0, 2)?);
        }
    }
    Ok(())
}

fn biases_and_other_activations_apply(device: &Device) -> Result<()> {
    for (format, fused) in [(Q4K, false), (Fp8, true)] {
        let case = Case::new([12, 256, 256, 3, 2], [Some(format); 3], fused, BF16, device)?;
        let plan = case.layer.router().route(&case.tokens)?;
        let step = |experts: SwiGluExperts| {
            let dtype = experts.dtype();
            let bias =
                |width| cast(&Rng(6).tensor(&[3, width], 0.5, BF16, device)?, dtype).map(Some);
            let experts = experts
                .with_activation(Activation::ClampedSwiGlu { alpha: 1.702, limit: 70.0 })?
                .with_biases(bias(512)?, bias(256)?)?;
            let (output, tape) = experts.forward_training(&cast(&case.tokens, dtype)?, &plan)?;
            let request = ExpertsRequest {
                gate_up_bias: WeightGradient::New,
                ..ExpertsRequest::frozen_experts()
            };
            let gradients = tape.backward(&cast(&case.grad, dtype)?, request)?;
            Result::Ok([
                output,
                gradients.tokens.unwrap().sum(None)?,
                gradients.gate_up_bias.unwrap(),
            ])
        };
        for (actual, plain) in
            step(case.layer.experts().clone())?.iter().zip(step(case.exact.experts()?)?)
        {
            assert_within(format.name(), actual, &f64s(&plain), case.tolerance());
        }
    }
    Ok(())
}

fn bad_experts_are_refused(device: &Device) -> Result<()> {
    let case = Case::new([4, 256, 32, 2, 1], [None, Some(Q4K), Some(Q8_0)], false, BF16, device)?;
    let (_, tape) = case.layer.forward(&case.tokens)?;
    assert_refused(
        tape.backward(&case.grad),
        "`gate_up` is requested for Q4_K weights, expected frozen",
    );
    let buffer = Tensor::zeros(&[2, 256, 32], F32, device)?;
    let request = GradientRequest {
        down: WeightGradient::Accumulate(&buffer),
        ..GradientRequest::frozen_experts()
    };
    assert_refused(tape.backward_with(&case.grad, request), "`down` is requested for Q8_0 weights");
    assert_refused(case.layer.infer(&cast(&case.tokens, F16)?), "has dtype f16, expected bf16");

    let weights = |shape: &[usize]| Rng(1).quantized(Q8_0, shape, 1.0, device);
    let (gate, down) = (weights(&[2, 64, 32])?, weights(&[2, 32, 64])?);
    let experts = |up: Weights, down: &QuantizedTensor, dtype| {
        SwiGluExperts::from_weights(gate.clone(), up, down.clone(), dtype)
    };
    assert_refused(experts(gate.clone().into(), &down, U8), "f32, f16 or bf16");
    assert_refused(experts(down.clone().into(), &down, F16), "`up` has shape [2, 32, 64]");
    assert_refused(experts(gate.clone().into(), &gate, F16), "`down` has shape [2, 64, 32]");
    let plain = Tensor::zeros(&[2, 64, 32], F32, device)?;
    assert_refused(experts(plain.into(), &down, F16), "`up` has dtype f32, expected f16");
    assert_refused(
        SwiGluExperts::from_fused_weights(weights(&[2, 63, 32])?, down, F16),
        "[E, 2I, H]",
    );
    Ok(())
}
