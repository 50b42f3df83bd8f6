//! Projections by quantised weights. Both ways round each weight to the dtype and sum in order, so
//! they give the bits of the plain kernels on the dequantised weights.

use moeloom_core::{
    GemmPath, QuantizedTensor, Result, Tensor, WeightsRef,
    cuda::{Access, Image, Launch},
};

use super::{
    Factors, choose, launch,
    product::{Epilogue, Groups, Output, Product, Tiling},
};
use crate::cuda::{
    Gpu, dequantize,
    weights::{Matrices, can_stream, rows_start_on, stage_bytes, suffix},
};

static STREAMED: Image = image!("quantized/streamed");

/// The rows in a tile of the streaming kernel, which decodes the weights again for each.
const TILE_ROWS: usize = 8;
/// With more rows than this in the mean group, decoding once into scratch is less work.
const MOST_STREAMED_ROWS: usize = 32;
const WARPS: usize = 4;
const STAGES: usize = 3;
/// The length of the sums that a warp should have, to make up for filling its ring.
const WORTH_A_WARP: usize = 2048;
/// Bounds the decoded weights of one launch, unless a single group's are larger.
const SCRATCH_BYTES: usize = 256 << 20;

/// Returns how many weight rows a block's tile has.
pub(super) fn project(gpu: Gpu<'_>, factors: Factors<'_>, output: Output) -> Result<usize> {
    match streamable(gpu, factors, output) {
        Some(weights) => stream(gpu, factors, weights, output),
        None => decode_and_multiply(gpu, factors, output),
    }
}

fn streamable<'a>(
    gpu: Gpu<'_>,
    factors: Factors<'a>,
    output: Output,
) -> Option<[&'a QuantizedTensor; 2]> {
    let (WeightsRef::Quantized(first), WeightsRef::Quantized(second)) =
        (factors.first, factors.second.unwrap_or(factors.first))
    else {
        return None;
    };
    let input = factors.input.values;
    let rows = factors.packing.map_or(input.shape()[0], |packing| packing.rows());
    let suits = gpu.tuning.gemm_path == GemmPath::Auto
        && input.dtype().size() == 2
        && rows_start_on(input, 16)
        && rows <= MOST_STREAMED_ROWS * first.shape()[0]
        && !factors.transposed
        && factors.second.is_some() == (output.kind == Epilogue::SwiGlu)
        && first.format() == second.format()
        && can_stream(first)
        && can_stream(second);
    suits.then_some([first, second])
}

fn stream(
    gpu: Gpu<'_>,
    factors: Factors<'_>,
    weights: [&QuantizedTensor; 2],
    output: Output,
) -> Result<usize> {
    #[repr(C)]
    struct Params {
        tiling: Tiling,
        output: Output,
        weights: [Matrices; 2],
        scales: [Matrices; 2],
        input: u64,
        input_pitch: u64,
        row_tokens: u64,
        depth: u32,
        input_rows: u32,
    }
    let (access, input) = (&mut Access::new(gpu.cuda), factors.input.values);
    let (format, [_, features, depth]) =
        (Some(weights[0].format()), factors.first.dims("weights")?);
    let groups = Groups::read(access, factors.packing, factors.input)?;
    let [first, first_scales] = Matrices::with_scales(access, weights[0].into())?;
    let [second, second_scales] = Matrices::with_scales(access, weights[1].into())?;
    let tiling = |units: usize| {
        groups.tiling(None, (features, output.kind), [TILE_ROWS, 16 * WARPS * units], 16)
    };
    let units = WORTH_A_WARP.div_ceil(depth).min(tiling(1).1 / (2 * gpu.multiprocessors())).max(1);
    let ((tiling, tiles), input_rows) = (tiling(units), groups.rows.min(TILE_ROWS));
    let params = Params {
        tiling,
        output,
        weights: [first, second],
        scales: [first_scales, second_scales],
        input: access.read(input)?,
        input_pitch: (input.strides()[0] as u64).wrapping_mul(2),
        row_tokens: groups.row_tokens,
        depth: depth as u32,
        input_rows: input_rows as u32,
    };
    let shared_memory = WARPS * STAGES * stage_bytes(format, input_rows);
    let launch = Launch { shared_memory, ..Launch::new(tiles, 32 * WARPS) };
    // SAFETY: `Params` mirrors `StreamedParams`, the entry point checked the shapes and `streamable`
    // the alignment, the indices are a packing's, and the kernel masks its stores by the tiling.
    unsafe {
        gpu.launch(
            &STREAMED,
            &format!("streamed_{}", suffix(format, input.dtype())),
            launch,
            &params,
        )?
    };
    Ok(16 * WARPS * units)
}

/// Takes the groups in batches: decodes their weights into scratch, then runs a plain kernel on it.
fn decode_and_multiply(gpu: Gpu<'_>, factors: Factors<'_>, output: Output) -> Result<usize> {
    let (input, count) = (factors.input.values, factors.first.shape()[0]);
    let both = [Some(factors.first), factors.second];
    let matrix_bytes =
        |weights: WeightsRef<'_>| weights.shape().elements() / count * input.dtype().size();
    let largest =
        SCRATCH_BYTES / both.into_iter().flatten().map(matrix_bytes).sum::<usize>().max(1);
    let batch = count.div_ceil(count.div_ceil(largest.max(1)));
    let scratch = scratch_for(gpu, both, batch, input)?;

    let mut tile_features = 0;
    for start in (0..count).step_by(batch) {
        let count = batch.min(count - start);
        let offsets = factors
            .packing
            .map(|packing| packing.offsets().narrow(0, start, count + 1))
            .transpose()?;
        let values = |weights: WeightsRef<'_>, scratch: &Option<Tensor>| match weights {
            WeightsRef::Plain(plain) => plain.narrow(0, start, count),
            WeightsRef::Quantized(stored) => {
                let decoded = scratch.as_ref().expect("made above").narrow(0, 0, count)?;
                let stored = stored.narrow(0, start, count)?;
                dequantize::launch(gpu, &stored, [None, offsets.as_ref()], &decoded)
                    .map(|()| decoded)
            }
        };
        let first = factors.orient(&values(factors.first, &scratch[0])?)?;
        let second = factors
            .second
            .map(|second| factors.orient(&values(second, &scratch[1])?))
            .transpose()?;
        let access = &mut Access::new(gpu.cuda);
        let whole = factors.product(access, (&first, second.as_ref()), output)?;
        let groups =
            Groups { offsets: access.read_optional(offsets.as_ref())?, count, ..whole.groups };
        // Choosing for all the groups gives each batch the same tile.
        tile_features = launch(gpu, &Product { groups, ..whole }, choose(gpu, &whole))?;
    }
    Ok(tile_features)
}

/// Room for `batch` matrices of each of `both` that is quantised, in the dtype of `input`.
fn scratch_for(
    gpu: Gpu<'_>,
    both: [Option<WeightsRef<'_>>; 2],
    batch: usize,
    input: &Tensor,
) -> Result<[Option<Tensor>; 2]> {
    let quantized = both.map(|weights| weights.filter(|weights| weights.format().is_some()));
    let padded = |weights: WeightsRef<'_>| {
        [batch, weights.shape()[1], weights.shape()[2].next_multiple_of(8)]
    };
    let [first_bytes, second_bytes] = quantized.map(|weights| {
        let shape = weights.map_or([0; 3], padded);
        shape.into_iter().fold(input.dtype().size(), usize::saturating_mul)
    });
    let memory = gpu.scratch(first_bytes.saturating_add(second_bytes), input.device())?;
    let view = |weights: Option<WeightsRef<'_>>, start| {
        let Some(weights) = weights else { return Ok(None) };
        let rows = memory.reinterpret(start, &padded(weights), input.dtype())?;
        rows.narrow(2, 0, weights.shape()[2]).map(Some)
    };
    Ok([view(quantized[0], 0)?, view(quantized[1], first_bytes)?])
}
