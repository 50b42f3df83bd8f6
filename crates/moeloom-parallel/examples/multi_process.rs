//! One rank of an expert-parallel training step over NCCL. Start a process for each GPU:
//!
//! ```sh
//! cargo build --release -p moeloom-parallel --example multi_process
//! torchrun --nproc-per-node 8 --no-python target/release/examples/multi_process
//! ```

use std::time::Duration;

use moeloom_autograd::{DType, Device, Result, RoutingOptions, SwiGluExperts, Tensor};
use moeloom_parallel::{Nccl, ParallelMoeLayer, Placement, Sharding};

const TOKENS: usize = 1024;
const HIDDEN: usize = 256;
const INTERMEDIATE: usize = 128;
const EXPERTS: usize = 64;

fn main() -> Result<()> {
    let placement @ Placement { rank, ranks, .. } = Placement::from_env()?;
    let device = Device::cuda(placement.local_rank)?;
    let mut transport = Nccl::connect(&placement, &device, Duration::from_secs(60))?;

    let wave = |shape: &[usize], phase: usize| {
        let value = |index: usize| (((index * index) % 9973 + phase) as f32).sin() / 16.0;
        let values: Vec<f32> = (0..shape.iter().product()).map(value).collect();
        Tensor::from_f32(&values, shape, DType::BF16, &device)
    };
    // Every rank has the same router, and its own experts and tokens.
    let own = Sharding::new(EXPERTS, ranks)?.experts_of(rank);
    let gate_up = wave(&[own.len(), 2 * INTERMEDIATE, HIDDEN], rank)?;
    let experts =
        SwiGluExperts::from_fused(gate_up, wave(&[own.len(), HIDDEN, INTERMEDIATE], rank)?)?;
    let (router, routing) =
        (wave(&[EXPERTS, HIDDEN], 0)?, RoutingOptions { top_k: 4, renormalize: true });
    let layer = ParallelMoeLayer::new(router, experts, routing, &transport, ranks * TOKENS)?;

    let (output, tape) = layer.forward(&mut transport, &wave(&[TOKENS, HIDDEN], rank)?)?;
    let gradients = tape.backward(&mut transport, &output)?;
    // An optimiser would now all-reduce `gradients.router`; the others are complete.
    let squares: f32 = gradients.down.to_f32()?.iter().map(|value| value * value).sum();
    println!("rank {rank} of {ranks}: experts {own:?}, |grad down| = {:.3e}", squares.sqrt());
    Ok(())
}
