//! Argmax, the reductions and the small Qwen operators in CUDA graphs, and past 2^32 elements.

use crate::{
    graphs::{check_replays, randomize},
    support::*,
};

on_cuda![all_replay, large_strides_reach_past_four_billion_elements];

/// Every operator on `x [T,W]`, whose width is a multiple of 64. It changes none of its arguments.
fn run_all(x: &Tensor, vector: &Tensor, positions: &Tensor) -> Result<Vec<Tensor>> {
    let ([tokens, width], device) = (x.dims("x")?, x.device());
    let as_heads =
        |x: &Tensor| x.as_strided(&[tokens, width / 64, 64], &[x.strides()[0], 64, 1], 0);
    let (heads, head_weight) = (as_heads(x)?, vector.narrow(0, 0, 64)?);
    let residual = rms_norm(x, vector, 1e-6)?;
    let state = Tensor::zeros(&[width, 3], F32, device)?;
    let taps = contiguous(&vector.as_strided(&[width, 4], &[1, 0], 0)?)?;
    let (controls, (q, gate)) =
        (gated_delta_controls(x, x, vector, vector)?, split_q_gate(&heads)?);
    text_rope(&q, positions, RopeOptions { n_rot: 16, theta: 1e6 })?;
    let portable = x.with_tuning(Tuning { gemm_path: GemmPath::Portable, ..device.tuning() });
    Ok(vec![
        argmax(x)?,
        argmax_pair(&portable)?,
        matvec(x, vector)?,
        add_rms_norm(x, &residual, vector, 1e-6)?,
        residual,
        causal_conv1d_silu(x, &taps, &state, None)?,
        state,
        controls.log_decay,
        controls.beta,
        head_rms_norm(&heads, &head_weight, 1e-6)?,
        rms_norm_gated(&heads, &heads, &head_weight, 1e-6)?,
        sigmoid_gate(x, &vector.narrow(0, 0, tokens)?)?,
        sigmoid_gate_elements(x, x)?,
        softmax_topk(&x.narrow(1, 0, 256)?, 8)?.weights().clone(),
        q,
        gate,
    ])
}

fn inputs(tokens: usize, width: usize, device: &Device) -> Result<[Tensor; 3]> {
    let positions =
        Tensor::from_slice(&(1..=tokens as u32).collect::<Vec<_>>(), &[tokens], device)?;
    Ok([
        Rng(1).tensor(&[tokens, width], 1.0, BF16, device)?,
        Rng(2).tensor(&[width], 1.0, BF16, device)?,
        positions,
    ])
}

fn all_replay(device: &Device) -> Result<()> {
    // Wide enough for argmax to share a row between blocks.
    let [x, vector, positions] = inputs(5, 40_960, device)?;
    check_replays(device, 4, || run_all(&x, &vector, &positions), |rng| randomize(rng, &x))
}

fn large_strides_reach_past_four_billion_elements(device: &Device) -> Result<()> {
    let [x, vector, positions] = inputs(6, 512, device)?;
    let spread =
        Tensor::empty(&[6, 900_000_000], BF16, &retuned(device, |tuning| tuning.poison = false))?
            .narrow(1, 0, 512)?;
    copy(&x, &spread)?;
    for (index, (far, near)) in run_all(&spread, &vector, &positions)?
        .iter()
        .zip(run_all(&x, &vector, &positions)?)
        .enumerate()
    {
        assert_same_bits(&format!("output {index}"), far, &near);
    }
    for rows in [&spread, &x] {
        rms_norm_into(rows, &vector, 1e-6, rows)?;
        text_rope(&rows.unsqueeze(1)?, &positions, RopeOptions { n_rot: 64, theta: 1e6 })?;
    }
    assert_same_bits("in place", &spread, &x);
    Ok(())
}
