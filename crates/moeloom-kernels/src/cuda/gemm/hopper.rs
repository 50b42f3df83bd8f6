//! Launches the GEMM of `kernels-cu/gemm/hopper_kernel.cuh`.

use moeloom_core::{
    DType, Error, Result,
    cuda::{Image, Launch, TensorMap},
};

use super::{
    choice::HopperTile,
    product::{Epilogue, Form, Output, Product, Stack, Tiling},
};
use crate::cuda::Gpu;

static F16: Image = image!("gemm/hopper_f16");
static BF16: Image = image!("gemm/hopper_bf16");

const SHARED_MEMORY: usize = 227 << 10;
const CONTROL_BYTES: usize = 3 << 10;
const MAX_STAGES: usize = 12;
/// The height, in blocks, of the bands in which tiles are drawn.
const BAND: usize = 8;
/// The side of a TMA box, and the length of the sum in a stage.
const BOX: usize = 64;

#[repr(C)]
struct Params {
    m_maps: [TensorMap; 2],
    n_map: TensorMap,
    output_map: TensorMap,
    tiling: Tiling,
    output: Output,
    row_tokens: u64,
    gathered: u64,
    counters: u64,
    gathered_pitch: u32,

    depths: [u32; 2],
    box_rows: u32,
    weight_lines: u32,
    paired: u32,
    stages: u32,
    stage_bytes: u32,
    staging_bytes: u32,
    releases_early: u32,
    keeps_weights_briefly: u32,
    wave_patience: u32,
}

fn boxes(gpu: Gpu<'_>, dtype: DType, stack: Stack, lines: usize) -> Result<TensorMap> {
    gpu.tensor_map(
        stack.address,
        dtype,
        stack.extents,
        stack.strides,
        [128 / dtype.size(), lines, 1],
    )
}

/// Addresses a matrix's lines by the sum of two coordinates. The first has the extent of one box,
/// so that moving it clips the box at any line.
fn ragged_boxes(gpu: Gpu<'_>, dtype: DType, matrix: Stack) -> Result<TensorMap> {
    let Stack { address, extents: [width, lines, _], strides: [stride, _] } = matrix;
    boxes(
        gpu,
        dtype,
        Stack { address, extents: [width, BOX, lines + 1], strides: [stride; 2] },
        BOX,
    )
}

fn output_map(gpu: Gpu<'_>, product: &Product) -> Result<TensorMap> {
    let dtype = product.output_dtype();
    let Output { values, row_stride, group_stride, .. } = product.output;
    let strides = [row_stride as usize, group_stride as usize];
    match product.gradient_rows() {
        Some(rows) => {
            let strides = if product.groups.count > 1 { strides } else { [strides[0]; 2] };
            let extents = [product.features, rows, product.groups.count];
            boxes(gpu, dtype, Stack { address: values, extents, strides }, BOX)
        }
        // A store cannot start below coordinate 0, so the map starts a box early instead.
        None => {
            let address = values.wrapping_sub((dtype.size() * BOX) as u64 * row_stride);
            ragged_boxes(
                gpu,
                dtype,
                Stack { address, extents: [product.features, product.groups.rows, 1], strides },
            )
        }
    }
}

pub(super) fn launch(gpu: Gpu<'_>, product: &Product, tile: HopperTile) -> Result<()> {
    let dtype = product.dtype;
    let gathers = product.groups.row_tokens != 0;
    let unless_gathered =
        |map: &dyn Fn() -> Result<TensorMap>| if gathers { Ok(TensorMap::UNUSED) } else { map() };
    let team = if tile.paired { 2 } else { 1 };
    // A pair doubles the side of the tile that it does not share.
    let (mut name, mut team_tile) = (String::new(), [tile.rows, team * tile.features]);
    let mut weight_lines = BOX;
    let (m_maps, n_map, gathered, depths) = match product.form {
        Form::Projection { input, weights, transposed, depths } => {
            let (form, most) =
                (if transposed { "project_transposed" } else { "project" }, tile.kernel_rows());
            name += &format!("{form}_{}x{most}", tile.features);
            if tile.features == 256 {
                team_tile = [team * tile.rows, tile.features];
            }
            if !transposed {
                weight_lines = (tile.features / 2).min(product.features);
            }
            let first = boxes(gpu, dtype, weights[0], weight_lines)?;
            let has_second = depths[1] > 0 || product.output.kind == Epilogue::SwiGlu;
            let second =
                if has_second { boxes(gpu, dtype, weights[1], weight_lines)? } else { first };
            (
                [first, second],
                unless_gathered(&|| boxes(gpu, dtype, input, tile.box_rows))?,
                input,
                depths,
            )
        }
        Form::Gradient { left, right, gathers_right } => {
            let (on_m, on_n) = if gathers && !gathers_right {
                name += "gradient_left";
                team_tile.reverse();
                (left, right)
            } else {
                name += "gradient_right";
                (right, left)
            };
            let m_map = unless_gathered(&|| ragged_boxes(gpu, dtype, on_m))?;
            ([m_map; 2], ragged_boxes(gpu, dtype, on_n)?, on_m, [0; 2])
        }
    };

    // Either two buffers for each multiplying warpgroup, or the whole tile for the epilogue's.
    let staged = if tile.stores_itself {
        4 * BOX * BOX
    } else {
        tile.features * tile.rows.next_multiple_of(16)
    };
    let staging_bytes = staged * product.output_dtype().size();
    let stage_bytes = 2 * BOX * (tile.features + tile.rows);
    let stages = ((SHARED_MEMORY - CONTROL_BYTES - staging_bytes) / stage_bytes).min(MAX_STAGES);
    let (tiling, tiles) = product.tiling(team_tile, BAND / team);
    Error::check_limit("a product's number of tiles", tiles as u128, i32::MAX as usize)?;

    let params = Params {
        m_maps,
        n_map,
        output_map: if tile.stores_itself { output_map(gpu, product)? } else { TensorMap::UNUSED },
        tiling,
        output: product.output,
        row_tokens: product.groups.row_tokens,
        gathered: gathered.address,
        counters: gpu.sync_words(),
        gathered_pitch: 2 * gathered.strides[0] as u32,

        depths: depths.map(|depth| depth as u32),
        box_rows: tile.box_rows as u32,
        weight_lines: weight_lines as u32,
        paired: tile.paired.into(),
        stages: stages as u32,
        stage_bytes: stage_bytes as u32,
        staging_bytes: staging_bytes as u32,
        wave_patience: tile.wave_patience as u32,
        releases_early: (stages < 4).into(),
        keeps_weights_briefly: tile.reads_weights_once.into(),
    };
    let launch = Launch {
        grid: [team * tiles.min(gpu.multiprocessors() / team), 1, 1],
        threads: if tile.stores_itself { 384 } else { 512 },
        shared_memory: stages * stage_bytes + staging_bytes + CONTROL_BYTES,
        cluster: team,
    };
    let image = if product.dtype == DType::F16 { &F16 } else { &BF16 };
    // SAFETY: the entry point checked the shapes, and `choice` the alignment and the tile. TMA clips
    // to the maps' extents, the indices are a packing's, and the epilogue masks by the tiling.
    unsafe { gpu.launch(image, &format!("{name}_{}", product.dtype), launch, &params) }
}
