//! The module against the same layer in plain candle, with candle's own gradients.

#[path = "../examples/per_expert_loop/mod.rs"]
mod per_expert_loop;

use std::cell::Cell;

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use moeloom_candle::{Activation, Moe, SharedExpert, SigmoidRouting};
use per_expert_loop::{choose, combine, route};

const BOUNDS: [(DType, f32); 3] = [(DType::F32, 1e-5), (DType::F16, 2e-3), (DType::BF16, 1e-2)];
/// Tokens, router, `gate_up` and `down`.
const LAYER: [&[usize]; 4] = [&[37, 72], &[6, 72], &[6, 80, 72], &[6, 72, 40]];

/// Seeded variables that keep outputs near 1. The first is the tokens.
fn variables(shapes: &[&[usize]], dtype: DType, device: &Device) -> Result<Vec<Tensor>> {
    let state = Cell::new(1u64);
    let uniform = || {
        state.set(state.get().wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407));
        (state.get() >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    let variable = |(index, shape): (usize, &&[usize])| {
        let scale = if index == 0 { 3f32 } else { 3. / shape[shape.len() - 1] as f32 }.sqrt();
        let values = Vec::from_iter((0..shape.iter().product()).map(|_: usize| uniform() * scale));
        Var::from_tensor(&Tensor::from_vec(values, *shape, device)?.to_dtype(dtype)?)
            .map(Var::into_inner)
    };
    shapes.iter().enumerate().map(variable).collect()
}

fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
}

fn assert_close(actual: &Tensor, expected: &Tensor, bound: f32) -> Result<()> {
    assert_eq!(actual.dims(), expected.dims());
    let norm = |tensor: &Tensor| tensor.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    let error = norm(&(actual.to_dtype(DType::F32)? - expected)?)? / norm(expected)?;
    assert!(error <= bound, "{error} for {:?}", actual.shape());
    Ok(())
}

type Function<'a> = &'a dyn Fn(&[Tensor]) -> Result<Tensor>;

/// The output, and the gradient of each tracked input, agree with `plain` in f32.
fn compare(inputs: &[Tensor], bound: f32, ours: Function<'_>, plain: Function<'_>) -> Result<()> {
    let exact = |input: &Tensor| {
        Var::from_tensor(&input.detach().to_dtype(DType::F32)?).map(Var::into_inner)
    };
    let exact: Vec<_> = inputs.iter().map(exact).collect::<Result<_>>()?;
    let (output, expected) = (ours(inputs)?, plain(&exact)?);
    assert_close(&output, &expected, bound)?;
    let inferred = ours(&Vec::from_iter(inputs.iter().map(Tensor::detach)))?;
    assert!(!inferred.track_op());
    assert_eq!(values(&inferred)?, values(&output)?);

    let grad = variables(&[output.dims()], output.dtype(), output.device())?[0].detach().cos()?;
    let (gradients, wanted) =
        ((output * &grad)?.backward()?, (expected * grad.to_dtype(DType::F32)?)?.backward()?);
    for (input, exact) in inputs.iter().zip(&exact).filter(|(input, _)| input.track_op()) {
        assert_close(gradients.get(input).unwrap(), wanted.get(exact).unwrap(), bound)?;
    }
    Ok(())
}

fn module(inputs: &[Tensor]) -> Moe {
    Moe::new(inputs[1].clone(), inputs[2].clone(), inputs[3].clone(), 3)
}

fn linear(rows: &Tensor, weight: &Tensor) -> Result<Tensor> {
    rows.matmul(&weight.t()?)
}

fn sigmoid(x: &Tensor) -> Result<Tensor> {
    (x.neg()?.exp()? + 1.)?.recip()
}

fn swiglu(rows: &Tensor, gate_up: &Tensor, down: &Tensor) -> Result<Tensor> {
    let halves = linear(rows, gate_up)?.chunk(2, 1)?;
    linear(&(halves[0].silu()? * &halves[1])?, down)
}

fn plain_layer(x: &[Tensor]) -> Result<Tensor> {
    combine(&x[0], route(&x[0], &x[1], 3)?, |id, rows| swiglu(rows, &x[2].get(id)?, &x[3].get(id)?))
}

fn the_layer_in_each_dtype(device: &Device) -> Result<()> {
    BOUNDS.into_iter().try_for_each(|(dtype, bound)| {
        compare(
            &variables(&LAYER, dtype, device)?,
            bound,
            &|x| module(x).forward(&x[0]),
            &plain_layer,
        )
    })
}

fn any_inputs_may_be_frozen(device: &Device) -> Result<()> {
    let all = variables(&LAYER, DType::F32, device)?;
    (1..15).try_for_each(|tracked| {
        let pick = |(index, x): (usize, &Tensor)| {
            if tracked >> index & 1 == 1 { x.clone() } else { x.detach() }
        };
        compare(
            &Vec::from_iter(all.iter().enumerate().map(pick)),
            1e-5,
            &|x| module(x).forward(&x[0]),
            &plain_layer,
        )
    })
}

fn a_layer_can_run_twice_on_views(device: &Device) -> Result<()> {
    let inputs = variables(&[&[38, 75], LAYER[1], LAYER[2], LAYER[3]], DType::F32, device)?;
    let view = |x: &[Tensor]| x[0].narrow(0, 1, 36)?.narrow(1, 3, 72);
    let ours = |x: &[Tensor]| {
        let once = module(x).forward(&view(x)?)?;
        module(x).forward(&once.reshape((4, 9, 72))?)?.flatten_to(1)
    };
    let plain = |x: &[Tensor]| {
        let on = |tokens| plain_layer(&[&[tokens], &x[1..]].concat());
        on(on(view(x)?.contiguous()?)?)
    };
    compare(&inputs, 1e-5, &ours, &plain)
}

fn gpt_oss_experts(device: &Device) -> Result<()> {
    let shapes: [&[usize]; 6] =
        [LAYER[0], LAYER[1], &[6, 72, 80], &[6, 40, 72], &[6, 80], &[6, 72]];
    let ours = |x: &[Tensor]| {
        let layer = Moe {
            activation: Activation::ClampedSwiGlu { alpha: 1.702, limit: 1.0 },
            interleaved: true,
            gate_up_bias: Some(x[4].clone()),
            down_bias: Some(x[5].clone()),
            ..Moe::new(x[1].clone(), x[2].t()?, x[3].t()?, 3)
        };
        layer.forward(&x[0])
    };
    let plain = |x: &[Tensor]| {
        combine(&x[0], route(&x[0], &x[1], 3)?, |id, rows| {
            let both =
                rows.matmul(&x[2].get(id)?)?.broadcast_add(&x[4].get(id)?)?.reshape(((), 40, 2))?;
            let (gate, up) =
                (both.get_on_dim(2, 0)?.minimum(1f32)?, both.get_on_dim(2, 1)?.clamp(-1f32, 1f32)?);
            let units = ((sigmoid(&(&gate * 1.702)?)? * gate)? * (up + 1.)?)?;
            units.matmul(&x[3].get(id)?)?.broadcast_add(&x[5].get(id)?)
        })
    };
    compare(&variables(&shapes, DType::F32, device)?, 1e-5, &ours, &plain)
}

fn ungated_experts(device: &Device) -> Result<()> {
    let inputs = variables(&[LAYER[0], LAYER[1], &[6, 40, 72], LAYER[3]], DType::F32, device)?;
    let ours =
        |x: &[Tensor]| Moe { activation: Activation::ReluSquared, ..module(x) }.forward(&x[0]);
    let plain = |x: &[Tensor]| {
        combine(&x[0], route(&x[0], &x[1], 3)?, |id, rows| {
            linear(&linear(rows, &x[2].get(id)?)?.relu()?.sqr()?, &x[3].get(id)?)
        })
    };
    compare(&inputs, 1e-5, &ours, &plain)
}

fn sigmoid_routing_and_a_shared_expert(device: &Device) -> Result<()> {
    let all =
        variables(&[&LAYER[..], &[&[48, 72], &[72, 24], &[1, 72]]].concat(), DType::F32, device)?;
    // The bias rules out the first expert.
    let bias = Tensor::new(&[-9f32, 0., 0., 0., 0., 0.], device)?;
    let ours = |x: &[Tensor]| {
        let sigmoid = SigmoidRouting { bias: Some(bias.clone()), scale: 2.5, ..Default::default() };
        let shared =
            SharedExpert { gate_up: x[4].clone(), down: x[5].clone(), gate: x.get(6).cloned() };
        Moe { sigmoid: Some(sigmoid), shared: Some(shared), ..module(x) }.forward(&x[0])
    };
    let plain = |x: &[Tensor]| {
        let (ids, weights) = choose(&sigmoid(&linear(&x[0], &x[1])?)?.broadcast_add(&bias)?, 3)?;
        let routed = combine(&x[0], (ids, (weights * 2.5)?), |id, rows| {
            swiglu(rows, &x[2].get(id)?, &x[3].get(id)?)
        })?;
        let shared = swiglu(&x[0], &x[4], &x[5])?;
        let Some(gate) = x.get(6) else { return routed + shared };
        routed + shared.broadcast_mul(&sigmoid(&linear(&x[0], gate)?)?)?
    };
    [6, 7].into_iter().try_for_each(|count| compare(&all[..count], 1e-5, &ours, &plain))
}

fn threads_can_share_a_graph(device: &Device) -> Result<()> {
    let inputs = variables(&LAYER, DType::F32, device)?;
    let output = module(&inputs).forward(&inputs[0])?;
    let gradient = |scale: f64| values((&output * scale)?.backward()?.get(&inputs[0]).unwrap());
    let expected = [gradient(1.)?, gradient(2.)?];
    std::thread::scope(|scope| {
        for (scale, expected) in [1., 2.].into_iter().zip(&expected) {
            scope.spawn(move || {
                (0..20).for_each(|_| assert_eq!(&gradient(scale).unwrap(), expected))
            });
        }
    });
    Ok(())
}

fn no_tokens_give_zero_gradients(device: &Device) -> Result<()> {
    let inputs = variables(&LAYER, DType::F32, device)?;
    let output = module(&inputs).forward(&Tensor::zeros((2, 0, 72), DType::F32, device)?)?;
    assert_eq!(output.dims(), [2, 0, 72]);
    assert!(values(output.backward()?.get(&inputs[3]).unwrap())?.iter().all(|&value| value == 0.));
    Ok(())
}

fn errors_name_the_argument(device: &Device) -> Result<()> {
    let x = variables(&LAYER, DType::F32, device)?;
    let shared = SharedExpert { gate_up: x[2].get(0)?, down: x[3].get(0)?.t()?, gate: None };
    let cases = [
        (module(&x), x[0].narrow(1, 0, 71)?, "`tokens`"),
        (module(&x), x[0].to_dtype(DType::F64)?, "`tokens`"),
        (module(&x), x[0].sum_all()?, "`tokens`"),
        (Moe { router: x[1].to_dtype(DType::F16)?, ..module(&x) }, x[0].clone(), "`router`"),
        (Moe { down: x[3].t()?, ..module(&x) }, x[0].clone(), "`down`"),
        (Moe { top_k: 7, ..module(&x) }, x[0].clone(), "`top_k`"),
        (Moe { shared: Some(shared), ..module(&x) }, x[0].clone(), "`shared`"),
    ];
    for (layer, tokens, name) in cases {
        let message = layer.forward(&tokens).unwrap_err().to_string();
        assert!(message.contains(name), "{message}");
    }
    Ok(())
}

macro_rules! on_each_device {
    ($($name:ident),*) => {$(
        mod $name {
            use candle_core::{Device, Result};

            #[test]
            fn cpu() -> Result<()> {
                super::$name(&Device::Cpu)
            }

            #[cfg(feature = "cuda")]
            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn cuda() -> Result<()> {
                super::$name(&Device::new_cuda(0)?)
            }
        }
    )*};
}

on_each_device!(
    the_layer_in_each_dtype,
    any_inputs_may_be_frozen,
    a_layer_can_run_twice_on_views,
    gpt_oss_experts,
    ungated_experts,
    sigmoid_routing_and_a_shared_expert,
    threads_can_share_a_graph,
    no_tokens_give_zero_gradients,
    errors_name_the_argument
);
