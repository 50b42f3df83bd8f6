//! Threads and streams.

use std::{
    sync::{Arc, Barrier, mpsc},
    thread,
    time::Duration,
};

use crate::support::*;

on_each_device![threads_share_a_device, streams_run_side_by_side];

/// Runs the case on each of `devices` at once, and expects the bits of a run alone.
fn check_together(device: &Device, devices: &[Device]) -> Result<()> {
    let case = LayerCase::new([90, 64, 64, 8, 2], BF16, device)?;
    let (expected, case) = (&case.step()?, &case);
    let work = |device: &Device| {
        let own = case.map(|tensor| tensor.to_device(device))?;
        for _ in 0..4 {
            let (step, single) = (own.step()?, own.layer()?.infer(&own.tokens.narrow(0, 0, 1)?)?);
            assert!(step.iter().all(|result| result.device() == device));
            assert_same_step("beside other work", &step, expected);
            assert_same_bits("one token", &single, &expected[0].narrow(0, 0, 1)?);
        }
        Ok(())
    };
    thread::scope(|scope| {
        let workers: Vec<_> = devices.iter().map(|device| scope.spawn(|| work(device))).collect();
        workers.into_iter().try_for_each(|worker| worker.join().unwrap())
    })
}

fn threads_share_a_device(device: &Device) -> Result<()> {
    check_together(device, &[device.clone(), device.clone(), device.clone()])
}

fn streams_run_side_by_side(device: &Device) -> Result<()> {
    check_together(device, &[device.with_new_stream()?, device.with_new_stream()?, device.clone()])
}

/// A forked process has such a pool: its threads stayed with the parent.
#[test]
fn cpu_operators_finish_when_the_pool_never_answers() -> Result<()> {
    let work = || {
        let (device, mut rng) = (&cpu(None), Rng(1));
        LayerCase::new([20_000, 8, 8, 4, 2], BF16, device)?.step()?;
        let mut tensor = |shape: &[usize]| rng.tensor(shape, 1.0, F32, device);
        let (q, keys) = (tensor(&[8, 1, 16])?, &tensor(&[2000, 1, 16])?);
        causal_gqa(&q, KeyValues { keys, values: keys, length: None })?;
        let (x, weight, state) =
            (tensor(&[2, 50_000])?, tensor(&[50_000, 4])?, tensor(&[2, 50_000, 3])?);
        let starts = Tensor::from_slice(&[0u32, 1, 2], &[3], device)?;
        causal_conv1d_silu(&x, &weight, &state, Some(&starts)).map(drop)
    };
    let meeting = Arc::new(Barrier::new(rayon::current_num_threads() + 1));
    let in_pool = meeting.clone();
    rayon::spawn_broadcast(move |_| (0..2).for_each(|_| _ = in_pool.wait()));
    meeting.wait();
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(work()));
    let outcome = receiver.recv_timeout(Duration::from_secs(120));
    meeting.wait();
    outcome.expect("an operator waited for the pool")
}
