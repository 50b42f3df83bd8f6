//! Times one layer of granite-1b's shape on the CPU, beside a per-expert loop in plain candle.
//!
//! `cargo run --release -p moeloom-candle --example speed`

mod per_expert_loop;

use std::time::Instant;

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use moeloom_candle::Moe;

const HIDDEN: usize = 1024;
const WIDTH: usize = 512;
const EXPERTS: usize = 32;
const TOP_K: usize = 8;
const ROUNDS: usize = 3;

/// The layer, and a copy of each expert's gate, up and down as tensors of their own.
fn layers(dtype: DType, training: bool) -> Result<(Moe, Vec<[Tensor; 3]>)> {
    let random =
        |shape: &[usize]| Tensor::rand(-0.05f32, 0.05, shape, &Device::Cpu)?.to_dtype(dtype);
    let own = |tensor: &Tensor| {
        let copy = tensor.force_contiguous()?;
        if training { Var::from_tensor(&copy).map(Var::into_inner) } else { Ok(copy) }
    };
    let (gate_up, down) =
        (random(&[EXPERTS, 2 * WIDTH, HIDDEN])?, random(&[EXPERTS, HIDDEN, WIDTH])?);
    let separate = |id| {
        let halves = gate_up.get(id)?.chunk(2, 0)?;
        Ok([own(&halves[0])?, own(&halves[1])?, own(&down.get(id)?)?])
    };
    let layer = Moe::new(own(&random(&[EXPERTS, HIDDEN])?)?, own(&gate_up)?, own(&down)?, TOP_K);
    Ok((layer, (0..EXPERTS).map(separate).collect::<Result<_>>()?))
}

fn main() -> Result<()> {
    // candle has no bf16 product on the CPU.
    for dtype in [DType::F32, DType::F16] {
        for (count, training) in [(1, false), (512, false), (512, true)] {
            let (layer, separate) = layers(dtype, training)?;
            let looped = |tokens: &Tensor| {
                let routing = per_expert_loop::route(tokens, &layer.router, TOP_K)?;
                per_expert_loop::combine(tokens, routing, |id, rows| {
                    let [gate, up, down] = &separate[id];
                    (rows.matmul(&gate.t()?)?.silu()? * rows.matmul(&up.t()?)?)?.matmul(&down.t()?)
                })
            };
            // Single tokens differ, so that they reach all the experts.
            let batch = |_| Tensor::randn(0f32, 1., (count, HIDDEN), &Device::Cpu)?.to_dtype(dtype);
            let batches: Vec<_> = (0..64usize.div_ceil(count)).map(batch).collect::<Result<_>>()?;
            let mut best = [f64::INFINITY; 2];
            for _ in 0..ROUNDS {
                for (best, module) in best.iter_mut().zip([&layer as &dyn Module, &looped]) {
                    let start = Instant::now();
                    for tokens in &batches {
                        if training {
                            module.forward(Var::from_tensor(tokens)?.as_tensor())?.backward()?;
                        } else {
                            module.forward(tokens)?;
                        }
                    }
                    *best = best.min(start.elapsed().as_secs_f64() * 1e3 / batches.len() as f64);
                }
            }
            let (pass, [ours, theirs]) =
                (if training { "forward and backward" } else { "forward" }, best);
            println!(
                "{dtype:?}, {count} tokens, {pass}: {ours:.2} ms, loop {theirs:.2} ms, {:.1}x",
                theirs / ours
            );
        }
    }
    Ok(())
}
