//! Chooses and launches the kernels of `delta_rule/`.

use moeloom_core::{
    DType, GemmPath, Result,
    cuda::{Access, Image, Launch},
};

use super::{Gpu, heads::Heads};
use crate::{
    delta_rule::{DeltaRule, DeltaSizes, HeadOrder},
    sequences::{DeviceSequences, Sequences},
};

static RECURRENT: Image = image!("delta_rule/recurrent");
static PREPARE: Image = image!("delta_rule/prepare");
static SCAN: Image = image!("delta_rule/scan");

const CHUNK: usize = 64;
const RECORD_BYTES: usize = 11_264;
/// Sequences that are this short on average take the recurrent kernel.
const MOST_RECURRENT_TOKENS: usize = 8;
/// What the smallest supported cards give a block.
const PORTABLE_SHARED_BYTES: usize = 99 * 1024;

#[repr(C)]
struct Params {
    q: Heads,
    k: Heads,
    v: Heads,
    output: Heads,
    log_decay: u64,
    beta: u64,
    states: u64,
    records: u64,
    sequences: DeviceSequences,
    key_heads: u32,
    value_heads: u32,
    key_width: u32,
    value_width: u32,
    tiled_heads: u32,
    stages: u32,
    query_scale: f32,
}

/// The records of each value head, or 0 if the sizes need the recurrent kernel.
fn records(sizes: DeltaSizes) -> usize {
    let fits = sizes.dtype != DType::F32
        && sizes.key_width <= 128
        && (sizes.key_width | sizes.value_width).is_multiple_of(8)
        && sizes.tokens > MOST_RECURRENT_TOKENS * sizes.sequences;
    if fits { sizes.tokens / CHUNK + sizes.sequences } else { 0 }
}

pub(crate) fn scratch_shape(_gpu: Gpu<'_>, sizes: DeltaSizes) -> [usize; 3] {
    [records(sizes), sizes.value_heads, RECORD_BYTES]
}

pub(crate) fn delta_rule<'a>(
    gpu: Gpu<'a>,
    job: DeltaRule<'a>,
    sizes: DeltaSizes,
    sequences: Sequences<'a>,
) -> Result<()> {
    let mut access = Access::new(gpu.cuda);
    let mut params = Params {
        q: Heads::read(&mut access, job.q)?,
        k: Heads::read(&mut access, job.k)?,
        v: Heads::read(&mut access, job.v)?,
        log_decay: access.read(job.log_decay)?,
        beta: access.read(job.beta)?,
        sequences: sequences.on_gpu(&mut access)?,
        output: Heads::write(&mut access, job.output)?,
        states: access.write(job.states)?,
        records: access.write(job.scratch)?,
        key_heads: sizes.key_heads as u32,
        value_heads: sizes.value_heads as u32,
        key_width: sizes.key_width as u32,
        value_width: sizes.value_width as u32,
        tiled_heads: (job.head_order == HeadOrder::Tiled).into(),
        stages: 0,
        query_scale: (sizes.key_width as f32).sqrt().recip(),
    };
    let launch = |image: &Image, name: &str, width: usize, launch: Launch, params: &Params| {
        let name = format!("{name}_{width}_{}", sizes.dtype);
        // SAFETY: `Params` mirrors `DeltaParams`, the entry point checked the shapes and the
        // scratch, and the kernels check `cu_seqlens` before they index with it.
        unsafe { gpu.launch(image, &name, launch, params) }
    };
    let blocks = |rows| sizes.sequences * sizes.value_heads * sizes.value_width.div_ceil(rows);
    let is_aligned = |operands: &[Heads], count: usize| {
        params.states.is_multiple_of(16)
            && operands.iter().all(|heads| heads.is_aligned(count, sizes.dtype.size()))
    };
    let padded = sizes.key_width.next_power_of_two().max(64);

    if records(sizes) == 0 || !is_aligned(&[params.q, params.k, params.v, params.output], 8) {
        let aligned = sizes.key_width.is_multiple_of(4) && is_aligned(&[params.q, params.k], 4);
        let (width, lanes) = if padded <= 256 { (padded, padded / 16) } else { (1024, 32) };
        let name = if aligned { "recurrent" } else { "unaligned" };
        return launch(&RECURRENT, name, width, Launch::new(blocks(128 / lanes), 128), &params);
    }

    let shared_bytes = match gpu.tuning.gemm_path {
        GemmPath::Portable => PORTABLE_SHARED_BYTES,
        _ => gpu.properties().shared_memory,
    };
    let stage_bytes = |warps: usize| 4 * CHUNK * padded + RECORD_BYTES + CHUNK * (32 * warps + 16);
    // Narrow slices spread one sequence over the card, and wide ones load the keys less often.
    let is_crowded = blocks(32) > gpu.multiprocessors() && 2 * stage_bytes(4) <= shared_bytes;
    let warps = if is_crowded { 4 } else { 2 };
    let stages = (shared_bytes / stage_bytes(warps)).min(3);
    params.stages = stages as u32;
    launch(
        &PREPARE,
        "prepare",
        padded,
        Launch::new(records(sizes) * sizes.value_heads, 128),
        &params,
    )?;
    let shared_memory = stages * stage_bytes(warps);
    let geometry = Launch { shared_memory, ..Launch::new(blocks(16 * warps), 32 * (warps + 2)) };
    launch(&SCAN, "scan", padded, geometry, &params)
}
