//! Chooses and launches the kernels of `attention/`.

use moeloom_core::{
    DType, GemmPath, Result,
    cuda::{Access, Image, Launch, TensorMap},
};

use super::{Gpu, heads::Heads};
use crate::attention::{AttentionSizes, CausalAttention};

static HOPPER: Image = image!("attention/hopper");
static PORTABLE: Image = image!("attention/portable");
static GENERAL: Image = image!("attention/general");

/// The rows of a block in the kernels that can split the context.
const TILE_ROWS: usize = 16;
/// Up to this many rows for each KV head, the context is split and the rows are not.
const MOST_DECODED_ROWS: usize = 128;
/// What `merge_splits` can take.
const MOST_SPLITS: usize = 128;
const FEWEST_KEYS_IN_A_SPLIT: usize = 32;

#[derive(Clone, Copy)]
#[repr(C)]
struct Params {
    q: Heads,
    k: Heads,
    v: Heads,
    output: Heads,
    length: u64,
    partial_sums: u64,
    partial_scales: u64,
    tokens: u32,
    capacity: u32,
    kv_heads: u32,
    group: u32,
    width: u32,
    splits: u32,
    scale: f32,
}

#[repr(C)]
struct HopperParams {
    maps: [TensorMap; 4],
    problem: Params,
    paired: u32,
}

/// Enough splits to fill the card, or `None` where the rows do that.
fn splits(gpu: Gpu<'_>, sizes: AttentionSizes) -> Option<usize> {
    let tiles = sizes.kv_heads * sizes.rows().div_ceil(TILE_ROWS);
    let useful = sizes.capacity.div_ceil(FEWEST_KEYS_IN_A_SPLIT);
    let splits = (gpu.multiprocessors() / tiles.max(1)).min(useful).clamp(1, MOST_SPLITS);
    (sizes.rows() <= MOST_DECODED_ROWS && tiles <= 4 * gpu.multiprocessors()).then_some(splits)
}

/// A bound that depends on the width alone, so that one workspace serves every call of a model.
pub(crate) fn scratch_floats(gpu: Gpu<'_>, sizes: AttentionSizes) -> usize {
    4 * gpu.properties().multiprocessors * TILE_ROWS * (sizes.width + 2)
}

pub(crate) fn causal_attention(
    gpu: Gpu<'_>,
    job: CausalAttention<'_>,
    sizes: AttentionSizes,
) -> Result<()> {
    let (dtype, splits) = (job.q.dtype(), splits(gpu, sizes));
    let partials = sizes.kv_heads * sizes.rows() * splits.unwrap_or(0);
    let mut access = Access::new(&gpu);
    let scratch = access.write_optional(splits.map(|_| job.scratch))?;
    let params = Params {
        q: Heads::read(&mut access, job.q)?,
        k: Heads::read(&mut access, job.k)?,
        v: Heads::read(&mut access, job.v)?,
        output: Heads::write(&mut access, job.output)?,
        length: access.read_optional(job.length)?,
        partial_scales: scratch,
        partial_sums: scratch + 8 * partials.next_multiple_of(2) as u64,
        tokens: sizes.tokens as u32,
        capacity: sizes.capacity as u32,
        kv_heads: sizes.kv_heads as u32,
        group: sizes.group as u32,
        width: sizes.width as u32,
        splits: splits.unwrap_or(1) as u32,
        scale: (std::f64::consts::LOG2_E / (sizes.width as f64).sqrt()) as f32,
    };
    let operands = [params.q, params.k, params.v, params.output];
    let on_tensor_cores = dtype != DType::F32
        && sizes.width <= 256
        && sizes.width.is_multiple_of(8)
        && operands.iter().all(|heads| heads.is_aligned(8, 2));
    let suits_tma = operands.iter().all(|heads| heads.token_stride > 0 && heads.head_stride > 0);
    let on_hopper = gpu.properties().is_hopper() && gpu.tuning.gemm_path != GemmPath::Portable;

    let launch = |image: &Image, name: String, launch: Launch| {
        // SAFETY: `Params` mirrors `AttentionParams`. The entry point checked the shapes, the
        // scratch holds `partials`, and the kernels cut the length to the capacity.
        unsafe { gpu.launch(image, &name, launch, &params) }
    };
    let blocks = |rows| sizes.kv_heads * sizes.rows().div_ceil(rows) * splits.unwrap_or(1);
    let padded = sizes.width.next_power_of_two().max(64);
    let row_bytes = 2 * padded;
    if !on_tensor_cores {
        let grid = [blocks(TILE_ROWS), sizes.width.div_ceil(256), 1];
        let shared_memory = 4 * (256 * TILE_ROWS + 32 * 257);
        launch(
            &GENERAL,
            format!("attend_{dtype}"),
            Launch { grid, shared_memory, ..Launch::new(0, 128) },
        )?;
    } else if splits.is_some() {
        // The queries, then for each warp three stages of 16 keys and 16 values.
        let (query_bytes, warp_bytes) = (TILE_ROWS * row_bytes, 3 * 32 * row_bytes);
        let warps = ((gpu.properties().shared_memory - query_bytes) / warp_bytes).min(4);
        let shared_memory = query_bytes + warps * warp_bytes;
        let geometry = Launch { shared_memory, ..Launch::new(blocks(TILE_ROWS), 32 * warps) };
        launch(&PORTABLE, format!("decode_{padded}_{dtype}"), geometry)?;
    } else if on_hopper && suits_tma {
        prefill_on_hopper(gpu, params, sizes, (padded, dtype))?;
    } else {
        let shared_memory = (64 + 4 * if padded == 256 { 32 } else { 64 }) * row_bytes;
        let geometry = Launch { shared_memory, ..Launch::new(blocks(64), 128) };
        launch(&PORTABLE, format!("prefill_{padded}_{dtype}"), geometry)?;
    }
    if splits.is_some() {
        let blocks = sizes.kv_heads * sizes.rows() * sizes.width.div_ceil(32);
        launch(&GENERAL, format!("merge_splits_{dtype}"), Launch::new(blocks, 256))?;
    }
    Ok(())
}

fn prefill_on_hopper(
    gpu: Gpu<'_>,
    problem: Params,
    sizes: AttentionSizes,
    (padded, dtype): (usize, DType),
) -> Result<()> {
    let (heads, tile_keys) = (sizes.kv_heads * sizes.group, if padded == 256 { 80 } else { 128 });
    let map = |tensor: Heads, [tokens, heads]: [usize; 2], box_rows: usize| {
        let strides = [tensor.token_stride, tensor.head_stride];
        gpu.tensor_map(
            tensor.values,
            dtype,
            [sizes.width, tokens, heads],
            strides,
            [64, box_rows, 1],
        )
    };
    let (queries, keys) = ([sizes.tokens, heads], [sizes.capacity, sizes.kv_heads]);
    let paired = sizes.group.is_multiple_of(2);
    let maps = [
        map(problem.q, queries, 64)?,
        map(problem.k, keys, tile_keys)?,
        map(problem.v, keys, tile_keys)?,
        map(problem.output, queries, 64)?,
    ];
    let launch = Launch {
        // Queries and four tiles, with room for the barriers and for alignment.
        shared_memory: (128 + 4 * tile_keys) * 2 * padded + 2048,
        cluster: if paired { 2 } else { 1 },
        ..Launch::new(heads * sizes.tokens.div_ceil(128), 384)
    };
    let params = HopperParams { maps, problem, paired: paired.into() };
    // SAFETY: the struct mirrors `HopperAttentionParams`, and the maps bound every access.
    unsafe { gpu.launch(&HOPPER, &format!("prefill_{padded}_{dtype}"), launch, &params) }
}
