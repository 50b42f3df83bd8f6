//! Launches `reductions/matvec.cu`.

use moeloom_core::{
    DType, Result, Tensor, WeightsRef,
    cuda::{Access, Image, Launch},
};

use super::{
    Gpu,
    weights::{Matrices, decodes_vectors, rows_start_on, suffix},
};
use crate::matvec::LANES;

static PLAIN: Image = image!("reductions/matvec");
static QUANTIZED: Image = image!("quantized/matvec");

const WARPS: usize = 4;
/// With fewer rows than this for each multiprocessor, a warp to a row leaves too few loads in flight.
const ROWS_FOR_WARPS: usize = 8;

#[repr(C)]
struct Params {
    weights: u64,
    row_stride: usize,
    x: u64,
    output: u64,
    output_stride: usize,
    rows: u32,
    width: u32,
    output_is_f32: u32,
    accumulates: u32,
    scales: Matrices,
}

pub(crate) fn matvec(
    gpu: Gpu<'_>,
    weights: WeightsRef<'_>,
    x: &Tensor,
    output: &Tensor,
    accumulate: bool,
) -> Result<()> {
    let ([rows, width], dtype) = (weights.dims("weights")?, x.dtype());
    let (image, stored_size, suits_warps) = match weights {
        WeightsRef::Plain(plain) => {
            let is_aligned =
                dtype.size() == 2 && rows_start_on(plain, 16) && width.is_multiple_of(8);
            (&PLAIN, dtype.size(), is_aligned && rows >= ROWS_FOR_WARPS * gpu.multiprocessors())
        }
        WeightsRef::Quantized(quantized) => (&QUANTIZED, 1, decodes_vectors(quantized)),
    };
    let mut access = Access::new(&gpu);
    let [stored, scales] = Matrices::with_scales(&mut access, weights)?;
    let params = Params {
        weights: stored.data,
        row_stride: stored.pitch as usize / stored_size,
        x: access.read(x)?,
        output: access.write(output)?,
        output_stride: output.strides()[0],
        rows: rows as u32,
        width: width as u32,
        output_is_f32: (output.dtype() == DType::F32).into(),
        accumulates: accumulate.into(),
        scales,
    };
    let (kernel, launch) = if suits_warps && params.x.is_multiple_of(16) {
        ("matvec_by_warp", Launch::new(rows.div_ceil(WARPS), 32 * WARPS))
    } else {
        ("matvec_by_block", Launch::new(rows, LANES))
    };
    // SAFETY: `Params` mirrors `MatvecParams`, the entry point checked the shapes, and vectors are
    // used only where they are aligned.
    unsafe {
        gpu.launch(image, &format!("{kernel}_{}", suffix(weights.format(), dtype)), launch, &params)
    }
}
