//! Launches the kernels of `kernels-cu/few_tokens`.

use moeloom_core::{
    GemmPath, Result, WeightsRef,
    cuda::{Access, Image, Launch},
};

use super::{
    Gpu,
    weights::{MAX_STREAMED_WIDTH, Matrices, can_stream, rows_start_on, stage_bytes, suffix},
};
use crate::few_tokens::{FewTokens, Routing, Sizes};

static PLAIN: Image = image!("few_tokens/layer");
static QUANTIZED: Image = image!("quantized/few_tokens");

const MAX_TOKENS: usize = 16;
const MAX_SLOTS: usize = 128;
const SLOTS_PER_JOB: usize = 3;
/// Covers the kernels' static shared memory.
const RESERVED_BYTES: usize = 8 << 10;

#[repr(C)]
struct Params {
    /// Gate, up and down.
    matrices: [Matrices; 3],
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
    scales: [Matrices; 3],
}

/// Whether every row is dense and made of whole, aligned 16-byte chunks.
fn has_aligned_rows(matrices: WeightsRef<'_>) -> bool {
    let tensor = match matrices {
        WeightsRef::Plain(tensor) => tensor,
        WeightsRef::Quantized(tensor) => return can_stream(tensor),
    };
    let last = tensor.shape().len() - 1;
    rows_start_on(tensor, 16)
        && tensor.is_dense_along(last)
        && (8..=MAX_STREAMED_WIDTH).contains(&tensor.shape()[last])
        && tensor.shape()[last].is_multiple_of(8)
}

pub(crate) fn try_run(gpu: Gpu<'_>, job: &FewTokens<'_>, sizes: Sizes) -> Result<bool> {
    let Sizes { tokens, hidden, width, experts, top_k } = sizes;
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
        && job.gate.format() == job.up.format()
        && [job.tokens.into(), job.gate, job.up, job.down].into_iter().all(has_aligned_rows);
    if !applies {
        return Ok(false);
    }

    let input_rows = tokens.min(SLOTS_PER_JOB);
    let access = &mut Access::new(gpu.cuda);
    let mut read = |weights| Matrices::with_scales(access, weights);
    let stored = [read(job.gate)?, read(job.up)?, read(job.down)?];
    let params = Params {
        matrices: stored.map(|[values, _]| values),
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
        scales: stored.map(|[_, scales]| scales),
    };

    let most_jobs = slots.min((slots + experts * (input_rows - 1)) / input_rows);
    let (swiglu, warps, stages) = if tokens > 1 { ("swiglu_8", 8, 3) } else { ("swiglu_4", 4, 5) };
    let launches = [
        (
            swiglu,
            job.gate.format(),
            (most_jobs * width / 8).min(gpu.multiprocessors()),
            warps,
            stages,
        ),
        ("down", job.down.format(), hidden.div_ceil(16), most_jobs, 3),
    ];
    for (name, format, blocks, warps, stages) in launches {
        let ring_bytes = stages * stage_bytes(format, input_rows);
        let fitting = (gpu.properties().shared_memory - RESERVED_BYTES) / ring_bytes;
        let warps = warps.min(fitting).clamp(MAX_SLOTS / 32, 8);
        let launch =
            Launch { shared_memory: warps * ring_bytes, ..Launch::new(blocks, 32 * warps) };
        let image = if format.is_some() { &QUANTIZED } else { &PLAIN };
        // SAFETY: the shapes and the alignment are checked, the slots fit the job list, and the
        // kernels skip ids that are not below `experts`.
        unsafe {
            gpu.launch(image, &format!("few_{name}_{}", suffix(format, dtype)), launch, &params)?
        };
    }
    Ok(true)
}
