//! Capturing operators in CUDA graphs.

use crate::support::*;

on_cuda![
    inference_replays_after_a_larger_batch,
    a_training_step_replays,
    the_separate_steps_replay
];

/// Captures `work`, then `rounds` times calls `change` and expects a replay to equal an eager run.
pub fn check_replays(
    device: &Device,
    rounds: u64,
    work: impl Fn() -> Result<Vec<Tensor>>,
    mut change: impl FnMut(&mut Rng) -> Result<()>,
) -> Result<()> {
    let (graph, outputs) = device.as_cuda().expect("a GPU").capture(&work)?;
    for round in 0..rounds {
        change(&mut Rng(round))?;
        graph.replay()?;
        for (index, (replayed, eager)) in outputs.iter().zip(work()?).enumerate() {
            assert_same_bits(&format!("output {index} of replay {round}"), replayed, &eager);
        }
    }
    Ok(())
}

pub fn randomize(rng: &mut Rng, tensor: &Tensor) -> Result<()> {
    copy(&rng.tensor(tensor.shape(), 1.0, tensor.dtype(), tensor.device())?, tensor)
}

fn inference_replays_after_a_larger_batch(device: &Device) -> Result<()> {
    let case = LayerCase::new(
        [200, 64, 64, 8, 2],
        BF16,
        &retuned(device, |tuning| tuning.poison = false),
    )?;
    let (layer, small) = (case.layer()?, case.tokens.narrow(0, 0, 3)?);
    let mut workspace = Workspace::new(layer.workspace_bytes(200)?, device)?;
    let (output, large_output) =
        (Tensor::empty(&[3, 64], BF16, device)?, Tensor::empty(&[200, 64], BF16, device)?);
    let cuda = device.as_cuda().expect("a GPU");
    let (graph, ()) = cuda.capture(|| layer.infer_into(&small, &output, &mut workspace))?;
    for round in 0..100 {
        randomize(&mut Rng(round), &case.tokens)?;
        layer.infer_into(&case.tokens, &large_output, &mut workspace)?;
        graph.replay()?;
        assert_same_bits(&format!("replay {round}"), &output, &large_output.narrow(0, 0, 3)?);
    }
    Ok(())
}

fn a_training_step_replays(device: &Device) -> Result<()> {
    let case = LayerCase::new(
        [150, 72, 40, 8, 2],
        BF16,
        &retuned(device, |tuning| tuning.poison = false),
    )?;
    check_replays(device, 3, || case.step().map(Vec::from), |rng| randomize(rng, &case.tokens))
}

fn the_separate_steps_replay(device: &Device) -> Result<()> {
    let case = LayerCase::new([2100, 16, 8, 8, 2], F16, device)?;
    let (logits, experts) = (Tensor::zeros(&[2100, 8], F32, device)?, case.experts()?);
    let options = RoutingOptions { top_k: 2, renormalize: true };
    let work = || {
        let tape = route(&logits, options)?.into_training(&logits, options)?;
        let dispatched = tape.routing().dispatch(&case.tokens)?;
        let rows = experts.forward_dispatched(&dispatched)?;
        let gradients = dispatched.combine_backward(&rows, &case.grad)?;
        Ok(vec![
            dispatched.combine(&rows)?,
            dispatched.dispatch_backward(&gradients.dexpert)?,
            tape.backward(&gradients.dweights)?,
            grouped_matmul_nt(dispatched.values(), &case.gate_up, dispatched.row_experts())?,
        ])
    };
    check_replays(device, 3, work, |rng| randomize(rng, &logits))
}
