//! Experts with biases, other activations, and interleaved or transposed weights.

use Activation::*;

use crate::{
    dispatch::{ids_with_gaps, plan_for},
    support::*,
};

on_each_kernel_path![
    every_variant_matches_the_reference,
    a_tokens_bits_do_not_depend_on_its_batch,
    gradients_accumulate_freeze_and_follow_the_weights_layout,
    no_tokens_give_zero_gradients,
    options_that_do_not_fit_are_refused,
];
instances!(
    #[ignore = "needs an NVIDIA GPU"]
    cuda_wide_tiles,
    cuda(GemmPath::Hopper { features: 256, rows: 144 }),
    tiles_that_large_batches_take_match_the_reference
);

const CLAMPED: Activation = ClampedSwiGlu { alpha: 1.702, limit: 1.125 };
const ACTIVATIONS: [Activation; 5] = [SwiGlu, CLAMPED, GeGlu, GeGluTanh, ReluSquared];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Storage {
    Separate,
    Fused,
    Interleaved,
}

/// The rows of `gate_up`, or the values of its bias, from gate first to interleaved, or back.
fn reorder(tensor: &Tensor, to_interleaved: bool) -> Result<Tensor> {
    let (experts, width) = (tensor.shape()[0], tensor.shape()[1] / 2);
    let pairs = if to_interleaved { [2, width] } else { [width, 2] };
    let shape = [experts, pairs[0], pairs[1], tensor.shape()[2..].iter().product()];
    contiguous(&contiguous(tensor)?.reshape(&shape)?.transpose(1, 2)?)?.reshape(tensor.shape())
}

struct Case {
    plain: LayerCase,
    activation: Activation,
    biases: [Option<Tensor>; 2],
}

impl Case {
    /// The pre-activations are exact in every dtype, since the clamp's derivative jumps.
    fn new(
        sizes: Sizes,
        activation: Activation,
        biased: [bool; 2],
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let ([tokens, hidden, width, experts, _], mut rng) = (sizes, Rng(7));
        let both = width * (1 + usize::from(activation.is_gated()));
        let mut steps = |shape: &[usize], step: f32| {
            let values: Vec<_> =
                (0..shape.iter().product()).map(|_| (rng.below(3) as f32 - 1.0) * step).collect();
            Tensor::from_f32(&values, shape, dtype, device)
        };
        let plain = LayerCase {
            tokens: steps(&[tokens, hidden], 1.0)?,
            gate_up: steps(&[experts, both, hidden], 0.25)?,
            ..LayerCase::new(sizes, dtype, device)?
        };
        let biases = [
            biased[0].then_some(steps(&[experts, both], 0.5)?),
            biased[1].then_some(steps(&[experts, hidden], 0.5)?),
        ];
        Ok(Self { plain, activation, biases })
    }

    fn experts(&self, storage: Storage, layout: Layout) -> Result<SwiGluExperts> {
        let (LayerCase { gate_up, down, sizes, .. }, [mut first, second]) =
            (&self.plain, self.biases.clone());
        let (down, half) =
            (relaid(down, layout)?, |start| relaid(&gate_up.narrow(1, start, sizes[2])?, layout));
        let experts = match storage {
            _ if !self.activation.is_gated() => SwiGluExperts::ungated(half(0)?, down),
            Storage::Separate => SwiGluExperts::new(half(0)?, half(sizes[2])?, down),
            Storage::Fused => SwiGluExperts::from_fused(relaid(gate_up, layout)?, down),
            Storage::Interleaved => {
                first = first.map(|bias| reorder(&bias, true)).transpose()?;
                SwiGluExperts::from_interleaved(relaid(&reorder(gate_up, true)?, layout)?, down)
            }
        };
        let [first, second] =
            [first, second].map(|bias| bias.map(|bias| relaid(&bias, layout)).transpose());
        experts?.with_activation(self.activation)?.with_biases(first?, second?)
    }

    fn check(&self, storage: Storage, layout: Layout) -> Result<()> {
        let (case, experts) = (&self.plain, self.experts(storage, layout)?);
        let [tokens, hidden, _, count, top_k] = case.sizes;
        let ids = ids_with_gaps(&mut Rng(2), tokens * top_k, count - 1, 5);
        let (plan, dispatch) = (
            plan_for(&ids, top_k, count, experts.device())?,
            reference::Dispatch::new(&ids, count, top_k),
        );
        let (rows, weights) = (dispatch.gather(&f64s(&case.tokens), hidden), f64s(plan.weights()));
        let [first, second] = self.biases.each_ref().map(|bias| bias.as_ref().map(f64s));
        let activation = match self.activation {
            SwiGlu => reference::Activation::SwiGlu,
            ClampedSwiGlu { alpha, limit } => {
                reference::Activation::ClampedSwiGlu { alpha: alpha.into(), limit: limit.into() }
            }
            GeGlu => reference::Activation::GeGlu,
            GeGluTanh => reference::Activation::GeGluTanh,
            _ => reference::Activation::ReluSquared,
        };
        let variant = reference::Variant {
            activation,
            gate_up_bias: first.as_deref(),
            down_bias: second.as_deref(),
        };
        let (outputs, grad_weights, expected) = case.with_reference(|layer| {
            let experts = reference::Experts { variant, ..layer.experts };
            let outputs = experts.forward(&rows, &dispatch.row_experts);
            let (grad_outputs, grad_weights) =
                dispatch.combine_backward(&outputs, &weights, &f64s(&case.grad), hidden);
            (outputs, grad_weights, experts.backward(&rows, &dispatch.row_experts, &grad_outputs))
        });

        let (output, tape) = experts.forward_training(&case.tokens, &plan)?;
        let dispatched = plan.dispatch(&case.tokens)?;
        let packed = experts.forward_dispatched(&dispatched)?;
        assert_same_bits("the separate steps", &dispatched.combine(&packed)?, &output);
        assert_same_bits("inference", &experts.forward_routed(&case.tokens, &plan)?, &output);
        let all = tape.backward(&relaid(&case.grad, layout)?, ExpertsRequest::default())?;
        assert_eq!(
            [all.gate_up_bias.is_some(), all.down_bias.is_some()],
            [first.is_some(), second.is_some()]
        );
        let interleaved = storage == Storage::Interleaved && self.activation.is_gated();
        let gate_first =
            |tensor: Tensor| if interleaved { reorder(&tensor, false) } else { Ok(tensor) };
        for (name, actual, expected) in [
            ("rows", Some(packed), &outputs),
            ("output", Some(output), &dispatch.combine(&outputs, &weights, hidden)),
            (
                "tokens",
                Some(all.tokens.unwrap().sum(None)?),
                &dispatch.dispatch_backward(&expected.rows, hidden),
            ),
            ("routing weights", Some(all.routing_weights.unwrap()), &grad_weights),
            ("gate_up", Some(gate_first(all.gate_up.unwrap())?), &expected.gate_up),
            ("down", Some(all.down.unwrap()), &expected.down),
            ("gate_up_bias", all.gate_up_bias.map(gate_first).transpose()?, &expected.gate_up_bias),
            ("down_bias", all.down_bias, &expected.down_bias),
        ] {
            let what = format!("{name}, {storage:?}, {experts:?}");
            actual.inspect(|actual| {
                assert_within(&what, actual, expected, tolerance(experts.dtype()))
            });
        }
        Ok(())
    }
}

fn every_variant_matches_the_reference(device: &Device) -> Result<()> {
    let mut layouts = LAYOUTS.into_iter().cycle();
    let mut biases = [[true, true], [false, false], [true, false], [true, true], [false, true]]
        .into_iter()
        .cycle();
    let mut sizes = [[40, 64, 72, 4, 3], [17, 35, 19, 3, 5]].into_iter().cycle();
    for (turn, activation) in ACTIVATIONS.into_iter().enumerate() {
        for (index, storage) in
            [Storage::Separate, Storage::Fused, Storage::Interleaved].into_iter().enumerate()
        {
            for dtype in [DType::FLOATS[(turn + index) % 3], BF16, F32] {
                let case = Case::new(
                    sizes.next().unwrap(),
                    activation,
                    biases.next().unwrap(),
                    dtype,
                    device,
                )?;
                case.check(storage, layouts.next().unwrap())?;
            }
        }
    }
    // Rows that are longer than one pass of a GPU block.
    Case::new([3, 24, 1096, 3, 4], CLAMPED, [true; 2], BF16, device)?
        .check(Storage::Interleaved, Layout::Transposed)?;
    Case::new([3, 1096, 8, 3, 4], ReluSquared, [true; 2], BF16, device)?
        .check(Storage::Fused, Layout::Contiguous)
}

fn tiles_that_large_batches_take_match_the_reference(device: &Device) -> Result<()> {
    let case = Case::new([400, 264, 136, 3, 2], CLAMPED, [true; 2], BF16, device)?;
    case.check(Storage::Interleaved, Layout::Transposed)?;
    case.check(Storage::Separate, Layout::Contiguous)
}

fn a_tokens_bits_do_not_depend_on_its_batch(device: &Device) -> Result<()> {
    for activation in ACTIVATIONS {
        let sizes = [150, 64, 40, 4, 2];
        let case = Case::new(sizes, activation, [true; 2], BF16, device)?;
        let LayerCase { tokens, router, routing, .. } = LayerCase::new(sizes, BF16, device)?;
        let layer = MoeLayer::new(
            router,
            case.experts(Storage::Interleaved, Layout::Transposed)?,
            routing,
        )?;
        let (output, _) = layer.forward(&tokens)?;
        for (start, count) in [(149, 1), (3, 16), (20, 70)] {
            let part = layer.infer(&tokens.narrow(0, start, count)?)?;
            assert_same_bits(&format!("{activation:?}"), &part, &output.narrow(0, start, count)?);
        }
    }
    Ok(())
}

fn gradients_accumulate_freeze_and_follow_the_weights_layout(device: &Device) -> Result<()> {
    let case = Case::new([30, 40, 24, 3, 2], CLAMPED, [true; 2], BF16, device)?;
    let LayerCase { tokens, grad, router, routing, .. } = case.plain.clone();
    let layer =
        MoeLayer::new(router, case.experts(Storage::Interleaved, Layout::Transposed)?, routing)?;
    let (_, tape) = layer.forward(&tokens)?;
    let all = tape.backward(&grad)?;
    assert!(
        all.gate_up.transpose(1, 2)?.is_contiguous() && all.down.transpose(1, 2)?.is_contiguous()
    );

    let once = [all.gate_up, all.gate_up_bias.unwrap(), all.down_bias.unwrap()];
    let sums =
        once.each_ref().map(|gradient| Tensor::zeros(gradient.shape(), F32, device).unwrap());
    let [gate_up, gate_up_bias, down_bias] = sums.each_ref().map(WeightGradient::Accumulate);
    let frozen = WeightGradient::Frozen;
    let together = GradientRequest {
        tokens: false,
        router: frozen,
        gate_up,
        down: frozen,
        gate_up_bias,
        down_bias,
        ..Default::default()
    };
    let none =
        GradientRequest { gate_up: frozen, gate_up_bias: frozen, down_bias: frozen, ..together };
    for request in [
        together,
        GradientRequest { gate_up, ..none },
        GradientRequest { gate_up_bias, ..none },
        GradientRequest { down_bias, ..none },
    ] {
        let new = tape.backward_with(&grad, request)?;
        assert!(
            [new.tokens, new.router, new.gate_up, new.down, new.gate_up_bias, new.down_bias]
                .iter()
                .all(Option::is_none)
        );
    }
    for (sum, once) in sums.iter().zip(&once) {
        let twice: Vec<f64> = f64s(once).iter().map(|value| 2.0 * value).collect();
        assert_within("an accumulated gradient", sum, &twice, tolerance(BF16));
    }
    Ok(())
}

fn no_tokens_give_zero_gradients(device: &Device) -> Result<()> {
    let case = Case::new([0, 16, 8, 3, 2], GeGlu, [true; 2], BF16, device)?;
    let LayerCase { tokens, grad, router, routing, .. } = case.plain.clone();
    let layer = MoeLayer::new(router, case.experts(Storage::Fused, Layout::Contiguous)?, routing)?;
    assert_eq!(layer.infer(&tokens)?.shape()[..], [0, 16]);
    let all = layer.forward(&tokens)?.1.backward(&grad)?;
    for gradient in [all.gate_up, all.down, all.gate_up_bias.unwrap(), all.down_bias.unwrap()] {
        assert_zeros("a gradient", &gradient);
    }
    Ok(())
}

fn options_that_do_not_fit_are_refused(device: &Device) -> Result<()> {
    let case = LayerCase::new([2, 16, 8, 3, 2], BF16, device)?;
    let zeros = |shape: &[usize], dtype| Tensor::zeros(shape, dtype, device).map(Some);
    assert_refused(case.experts()?.with_activation(ReluSquared), "have a gate");
    assert_refused(
        case.experts()?.with_activation(ClampedSwiGlu { alpha: 1.0, limit: f32::NAN }),
        "positive limit",
    );
    assert_refused(case.experts()?.with_biases(zeros(&[3, 8], BF16)?, None), "gate_up_bias");
    assert_refused(case.experts()?.with_biases(None, zeros(&[3, 16], F32)?), "down_bias");
    assert_refused(SwiGluExperts::ungated(case.gate_up.clone(), case.down.clone()), "down");
    let ungated = SwiGluExperts::ungated(case.gate_up.narrow(1, 0, 8)?, case.down.clone())?;
    assert_refused(ungated.with_activation(GeGlu), "have none");

    let buffer = zeros(&[3, 16], F32)?.unwrap();
    let request =
        GradientRequest { down_bias: WeightGradient::Accumulate(&buffer), ..Default::default() };
    assert_refused(
        case.layer()?.forward(&case.tokens)?.1.backward_with(&case.grad, request),
        "lack this bias",
    );
    Ok(())
}
