//! Runs the layer expert-parallel, with a thread for each rank.

use std::{
    io::Write,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use moeloom_autograd::{DType, Device, RoutingOptions, Tensor};
use moeloom_parallel::{Fifo, FifoOptions, ParallelMoeLayer, Sharding, Transport};

use super::{Batch, Gradients, Results, Weights};

/// All ranks must take the same number of steps, so it cannot depend on their timing.
const STEPS: usize = 4;

/// All ranks' results joined on the CPU, and the slowest rank's median time after the first step.
pub(super) fn time_steps(
    out: &mut dyn Write,
    weights: &Weights,
    batch: &Batch,
    device: &Device,
    count: usize,
) -> Result<(Results, Duration)> {
    let sharding = Sharding::new(weights.shape.experts, count)?;
    let own_gpus = (0..count).map(Device::cuda).collect::<Result<Vec<_>, _>>();
    let (devices, places) = match own_gpus {
        _ if device.is_cpu() => (vec![device.clone(); count], "on threads".into()),
        Ok(gpus) if count > 1 => (gpus, format!("on cuda:0 to cuda:{}", count - 1)),
        _ => (
            (0..count).map(|_| device.with_new_stream()).collect::<Result<_, _>>()?,
            format!("sharing {device}"),
        ),
    };
    let group = Fifo::group(&devices, FifoOptions::default())?;
    writeln!(out, "ranks   {count} {places}, joined by FIFO channels")?;
    let ranks = thread::scope(|scope| {
        let start = |transport| scope.spawn(|| run_rank(transport, sharding, weights, batch));
        let threads: Vec<_> = group.into_iter().map(start).collect();
        let join = |thread: thread::ScopedJoinHandle<'_, _>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(join).collect::<Result<Vec<(Results, Duration)>>>()
    })?;
    let time = ranks.iter().map(|rank| rank.1).max().unwrap_or_default();
    let gradients: Option<Vec<_>> = ranks.iter().map(|rank| rank.0.gradients.as_ref()).collect();
    let results = Results {
        output: concatenate(ranks.iter().map(|rank| &rank.0.output))?,
        ids: concatenate(ranks.iter().map(|rank| &rank.0.ids))?,
        weights: concatenate(ranks.iter().map(|rank| &rank.0.weights))?,
        gradients: gradients.map(|gradients| join_gradients(&gradients)).transpose()?,
    };
    Ok((results, time))
}

fn run_rank(
    mut transport: Fifo,
    sharding: Sharding,
    weights: &Weights,
    batch: &Batch,
) -> Result<(Results, Duration)> {
    let (device, rank, ranks) = (transport.device().clone(), transport.rank(), transport.ranks());
    let share = |tensor: &Tensor, own: std::ops::Range<usize>| {
        tensor.narrow(0, own.start, own.len())?.to_device(&device)
    };
    let own = sharding.experts_of(rank);
    let experts =
        weights.experts.map(|all| all.narrow(0, own.start, own.len())?.to_device(&device))?;
    let routing = RoutingOptions { top_k: weights.shape.top_k, renormalize: weights.renormalize };
    let layer = ParallelMoeLayer::new(
        weights.router.to_device(&device)?,
        experts.into_experts(weights.router.dtype())?,
        routing,
        &transport,
        batch.tokens(),
    )?;
    let own = rank * batch.tokens() / ranks..(rank + 1) * batch.tokens() / ranks;
    let grad = batch.grad_output.as_ref().map(|grad| share(grad, own.clone())).transpose()?;
    let (hidden, mut times) = (share(&batch.hidden, own)?, Vec::new());
    loop {
        let start = Instant::now();
        let (output, tape) = layer.forward(&mut transport, &hidden)?;
        let gradients = grad
            .as_ref()
            .map(|grad| {
                Gradients::new(tape.backward_with(&mut transport, grad, weights.request())?)
            })
            .transpose()?;
        device.synchronize()?;
        times.push(start.elapsed());
        if times.len() == STEPS {
            let (ids, weights) =
                (tape.routing().expert_indices().clone(), tape.routing().weights().clone());
            times[1..].sort_unstable();
            return Ok((Results { output, ids, weights, gradients }, times[STEPS / 2]));
        }
    }
}

/// The ranks' tensors one after another, on the CPU.
fn concatenate<'a>(parts: impl Iterator<Item = &'a Tensor>) -> Result<Tensor> {
    let (mut bytes, mut rows, mut last) = (Vec::new(), 0, None);
    for part in parts {
        bytes.extend(part.to_bytes()?);
        (rows, last) = (rows + part.shape()[0], Some(part));
    }
    let (shape, dtype) =
        last.map_or((&[0][..], DType::F32), |last| (&last.shape()[..], last.dtype()));
    Ok(Tensor::from_bytes(&bytes, &[&[rows], &shape[1..]].concat(), dtype, &Device::cpu())?)
}

/// The router's gradient is the sum of the ranks', as an all-reduce would give.
fn join_gradients(ranks: &[&Gradients]) -> Result<Gradients> {
    let mut router = vec![0.0; ranks[0].router.elements()];
    for rank in ranks {
        router.iter_mut().zip(rank.router.to_f32()?).for_each(|(sum, value)| *sum += value);
    }
    let like = &ranks[0].router;
    let experts: Option<Vec<_>> = ranks.iter().map(|rank| rank.experts.as_ref()).collect();
    let join = |ranks: Vec<&(Tensor, Tensor)>| -> Result<_> {
        Ok((
            concatenate(ranks.iter().map(|rank| &rank.0))?,
            concatenate(ranks.iter().map(|rank| &rank.1))?,
        ))
    };
    Ok(Gradients {
        tokens: concatenate(ranks.iter().map(|rank| &rank.tokens))?,
        router: Tensor::from_f32(&router, like.shape(), like.dtype(), &Device::cpu())?,
        experts: experts.map(join).transpose()?,
    })
}
