//! Threads and streams.

use std::thread;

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
