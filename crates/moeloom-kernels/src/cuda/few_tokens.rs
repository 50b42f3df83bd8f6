//! Launches the kernels of `kernels-cu/few_tokens`.

use moeloom_core::{
    GemmPath, Result, Tensor,
    cuda::{Access, Image, Launch},
};

use super::{Gpu, dequantize::plain};
use crate::few_tokens::{FewTokens, Routing, Sizes};

static IMAGE: Image = image!("few_tokens/layer");

const MAX_TOKENS: usize = 16;
const MAX_SLOTS: usize = 128;
const SLOTS_PER_JOB: usize = 3;
/// Keeps byte offsets within a row, and across the activations, in 32 bits.
const MAX_WIDTH: usize = 1 << 20;
/// Covers the kernels' static shared memory.
const RESERVED_BYTES: usize = 8 << 10;

#[repr(C)]
struct Weights {
    data: u64,
    pitch: u64,
    expert_pitch: u64,
}

#[repr(C)]
struct Params {
    gate: Weights,
    up: Weights,
    down: Weights,
    tokens: u64,
    token_pitch: u64,
    logits: u64,
    logits_stride: u64,
    ids: u64,
    weights: u64,
    activations: u64,
    output: u64,
    output_stride: u64,
    token_count: u32,
    hidden: u32,
    width: u32,
    experts: u32,
    top_k: u32,
    renormalize: u32,
    input_rows: u32,
}

/// Whether every row is dense and made of whole, aligned 16-byte chunks.
fn has_aligned_rows(tensor: &Tensor) -> bool {
    let last = tensor.shape().len() - 1;
    let steps_evenly =
        |axis: usize| tensor.shape()[axis] == 1 || tensor.strides()[axis].is_multiple_of(8);
    tensor.address().is_multiple_of(16)
        && tensor.is_dense_along(last)
        && (8..=MAX_WIDTH).contains(&tensor.shape()[last])
        && tensor.shape()[last].is_multiple_of(8)
        && (0..last).all(steps_evenly)
}

fn read_weights<'a>(access: &mut Access<'a>, weights: &'a Tensor) -> Result<Weights> {
    let pitch = |axis: usize| (weights.strides()[axis] as u64).wrapping_mul(2);
    Ok(Weights { data: access.read(weights)?, pitch: pitch(1), expert_pitch: pitch(0) })
}

pub(crate) fn try_run(gpu: Gpu<'_>, job: &FewTokens<'_>, sizes: Sizes) -> Result<bool> {
    let Sizes { tokens, hidden, width, experts, top_k } = sizes;
    let (gate, up, down) = (plain(job.gate)?, plain(job.up)?, plain(job.down)?);
    let (dtype, slots) = (job.tokens.dtype(), tokens * top_k);
    let (logits, renormalize, given) = match job.routing {
        Routing::Softmax { logits, renormalize, .. } => (Some(logits), renormalize, None),
        Routing::Given { ids, weights } => (None, false, Some((ids, weights))),
    };
    // An expert with more slots than one job holds is read again, which must be rare and cheap.
    let rarely_repeats =
        slots <= 2 * experts && (slots <= experts || hidden.saturating_mul(width) <= 1 << 22);
    let applies = gpu.tuning.gemm_path == GemmPath::Auto
        && dtype.size() == 2
        && experts > 0
        && (1..=MAX_TOKENS).contains(&tokens)
        && slots <= MAX_SLOTS
        && (tokens <= SLOTS_PER_JOB || rarely_repeats)
        && [job.tokens, gate, up, down].into_iter().all(has_aligned_rows);
    if !applies {
        return Ok(false);
    }

    let input_rows = tokens.min(SLOTS_PER_JOB);
    let access = &mut Access::new(gpu.cuda);
    let params = Params {
        gate: read_weights(access, gate)?,
        up: read_weights(access, up)?,
        down: read_weights(access, down)?,
        tokens: access.read(job.tokens)?,
        token_pitch: (job.tokens.strides()[0] as u64).wrapping_mul(2),
        logits: access.read_optional(logits)?,
        logits_stride: logits.map_or(0, |logits| logits.strides()[0] as u64),
        ids: access.read_optional(given.map(|given| given.0))?,
        weights: access.read_optional(given.map(|given| given.1))?,
        activations: access.write(job.activations)?,
        output: access.write(job.output)?,
        output_stride: job.output.strides()[0] as u64,
        token_count: tokens as u32,
        hidden: hidden as u32,
        width: width as u32,
        experts: experts as u32,
        top_k: top_k as u32,
        renormalize: renormalize.into(),
        input_rows: input_rows as u32,
    };

    let stage_bytes = (16 + input_rows) * 256;
    let most_jobs = slots.min((slots + experts * (input_rows - 1)) / input_rows);
    let down_fits = (gpu.properties().shared_memory - RESERVED_BYTES) / (3 * stage_bytes);
    let down_warps = most_jobs.min(down_fits).clamp(MAX_SLOTS / 32, 8);
    let (swiglu, warps, stages) = if tokens > 1 { ("swiglu_8", 8, 3) } else { ("swiglu_4", 4, 5) };
    let launches = [
        (swiglu, (most_jobs * width / 8).min(gpu.multiprocessors()), warps, stages),
        ("down", hidden.div_ceil(16), down_warps, 3),
    ];
    for (name, blocks, warps, stages) in launches {
        let launch = Launch {
            shared_memory: warps * stages * stage_bytes,
            ..Launch::new(blocks, 32 * warps)
        };
        // SAFETY: the shapes and the alignment are checked, the slots fit the job list, and the
        // kernels skip ids that are not below `experts`.
        unsafe { gpu.launch(&IMAGE, &format!("few_{name}_{dtype}"), launch, &params)? };
    }
    Ok(true)
}
