//! Several ranks at once. The bodies in `checks` serve FIFO channels here, and NCCL too.

pub mod checks;

use std::{
    thread,
    time::{Duration, Instant},
};

use moeloom_parallel::{Fifo, FifoOptions, ParallelMoeLayer, Transport, records::Workers};

use self::checks::*;
use crate::{records::SPECS, support::*};

macro_rules! on_each_device_alone {
    ($($body:ident),+ $(,)?) => {
        instances!(#[cfg(test)] cpu, cpu(None), $($body),+);
        instances!(#[ignore = "needs an NVIDIA GPU"] cuda holding write, cuda(GemmPath::Auto), $($body),+);
    };
}

on_each_device_alone![
    records_reach_their_ranks,
    the_layer_matches_one_device,
    ten_thousand_rounds_on_one_workspace,
    a_missing_rank_is_an_error_within_the_deadline,
    disagreements_and_overflows_are_errors,
    a_wrong_share_is_refused,
    too_small_a_capacity_is_an_error,
];

const FEW_WORKERS: Option<Workers> = Some(Workers { blocks: 1, warps: 2 });

fn group(
    device: &Device,
    ranks: usize,
    workers: Option<Workers>,
    deadline: Duration,
) -> Result<Vec<Fifo>> {
    let devices: Vec<_> = (0..ranks).map(|_| device.with_new_stream()).collect::<Result<_>>()?;
    Fifo::group(&devices, FifoOptions { deadline, workers })
}

/// Runs `body` as each rank of a new group, on a thread of its own.
fn on_ranks(
    device: &Device,
    ranks: usize,
    workers: Option<Workers>,
    body: impl Fn(&mut Fifo) -> Result<()> + Sync,
) -> Result<()> {
    let deadline = Duration::from_secs(if device.is_cpu() { 60 } else { 3 });
    let (mut group, body) = (group(device, ranks, workers, deadline)?, &body);
    thread::scope(|scope| {
        let threads: Vec<_> =
            group.iter_mut().map(|rank| scope.spawn(move || body(rank))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

fn records_reach_their_ranks(device: &Device) -> Result<()> {
    [2, 3, 8]
        .into_iter()
        .try_for_each(|ranks| on_ranks(device, ranks, FEW_WORKERS, |rank| check_records(rank)))
}

fn the_layer_matches_one_device(device: &Device) -> Result<()> {
    [1, 2, 3, 4, 8]
        .into_iter()
        .try_for_each(|ranks| on_ranks(device, ranks, None, |rank| check_layers(rank)))
}

/// On a GPU the rounds are graph replays, so the ranks' kernels alone keep them in step.
fn ten_thousand_rounds_on_one_workspace(device: &Device) -> Result<()> {
    on_ranks(device, 2, FEW_WORKERS, |rank| {
        let traffic = [1, 2].map(|seed| {
            Traffic::new(rank, SPECS[2], seed, |from, to| (from + 2 * to + seed as usize) % 4)
                .unwrap()
        });
        let rounds = |rank: &mut Fifo, count: usize| {
            (0..count).try_for_each(|round| traffic[round % 2].run(rank))
        };
        rounds(rank, if device.is_cpu() { 10_000 } else { 2 })?;
        #[cfg(feature = "cuda")]
        if let Some(cuda) = rank.device().as_cuda().cloned() {
            let (graph, ()) = cuda.capture(|| rounds(rank, 100))?;
            // Each eager round makes the ranks meet, so that neither builds or frees its graph
            // while the other's kernels wait.
            rounds(rank, 1)?;
            (0..100).try_for_each(|_| graph.replay())?;
            rounds(rank, 1)?;
            rank.device().synchronize()?;
        }
        traffic.iter().for_each(Traffic::check);
        Ok(())
    })
}

fn a_missing_rank_is_an_error_within_the_deadline(device: &Device) -> Result<()> {
    let new_group = || group(device, 2, FEW_WORKERS, Duration::from_millis(50));
    let (start, mut alone) = (Instant::now(), new_group()?.remove(0));
    let traffic = Traffic::new(&alone, SPECS[3], 1, |_, _| 100)?;
    for _ in 0..2 {
        assert_refused(traffic.finish(&mut alone), "deadline");
    }
    // In a graph, it is the kernel that gives up.
    #[cfg(feature = "cuda")]
    if !device.is_cpu() {
        let mut alone = new_group()?.remove(0);
        let (own, traffic) =
            (alone.device().clone(), Traffic::new(&alone, SPECS[3], 1, |_, _| 100)?);
        let (graph, ()) = own.as_cuda().unwrap().capture(|| traffic.run(&mut alone))?;
        for _ in 0..2 {
            assert_refused(graph.replay().and_then(|()| own.synchronize()), "missed its deadline");
        }
    }
    assert!(start.elapsed() < Duration::from_secs(20), "the default deadline was used");
    Ok(())
}

fn disagreements_and_overflows_are_errors(device: &Device) -> Result<()> {
    on_ranks(device, 3, FEW_WORKERS, |rank| check_disagreement(rank))?;
    on_ranks(device, 3, FEW_WORKERS, |rank| check_overflow(rank))
}

fn a_wrong_share_is_refused(device: &Device) -> Result<()> {
    let mut group = group(device, 2, FEW_WORKERS, Duration::from_secs(1))?;
    let case = LayerCase::new([3, 8, 8, 5, 2], F32, group[0].device())?;
    let new = |count: usize, rank: &Fifo| {
        let experts = SwiGluExperts::from_fused(
            case.gate_up.narrow(0, 0, count)?,
            case.down.narrow(0, 0, count)?,
        )?;
        ParallelMoeLayer::new(case.router.clone(), experts, case.routing.clone(), rank, 6)
    };
    assert_refused(new(3, &group[0]), "expected experts 0..2, the share of rank 0");
    assert_refused(
        new(2, &group[0])?.infer(&mut group[1], &case.tokens),
        "`transport` is rank 1 of 2",
    );
    assert_refused(moeloom_parallel::Sharding::new(5, 6), "`ranks` is 6");
    Ok(())
}

fn too_small_a_capacity_is_an_error(device: &Device) -> Result<()> {
    on_ranks(device, 2, FEW_WORKERS, |rank| {
        // Every token takes both experts, so each rank is sent 10.
        let case = LayerCase::new([5, 8, 8, 2, 2], BF16, rank.device())?;
        let own = |weights: &Tensor| weights.narrow(0, rank.rank(), 1);
        let experts = SwiGluExperts::from_fused(own(&case.gate_up)?, own(&case.down)?)?;
        let layer = ParallelMoeLayer::new(case.router, experts, case.routing, rank, 9)?;
        let output = layer.infer(rank, &case.tokens).and_then(|output| output.to_bytes());
        assert_refused(output, "receive buffer holds");
        Ok(())
    })
}

#[cfg(feature = "cuda")]
mod graphs {
    use super::*;
    use crate::graphs::{check_replays, randomize};

    on_cuda![a_parallel_step_replays];

    fn a_parallel_step_replays(device: &Device) -> Result<()> {
        let rank = group(device, 1, FEW_WORKERS, Duration::from_secs(10))?.remove(0);
        let device = &rank.device().clone();
        let case = LayerCase::new([40, 64, 32, 6, 2], BF16, device)?;
        let layer = ParallelMoeLayer::new(
            case.router.clone(),
            case.experts()?,
            case.routing.clone(),
            &rank,
            50,
        )?;
        let rank = std::cell::RefCell::new(rank);
        let work = || {
            let rank = &mut *rank.borrow_mut();
            let (output, tape) = layer.forward(rank, &case.tokens)?;
            let MoeGradients { tokens, router, down, .. } = tape.backward(rank, &case.grad)?;
            Ok(vec![output, tokens, router, down])
        };
        check_replays(device, 3, work, |rng| randomize(rng, &case.tokens))
    }
}
