//! Launches `reductions/matvec.cu`.

use moeloom_core::{
    DType, Result, Tensor, WeightsRef,
    cuda::{Access, Image, Launch},
};

use super::{Gpu, dequantize::plain};
use crate::matvec::LANES;

static IMAGE: Image = image!("reductions/matvec");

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
}

pub(crate) fn matvec(
    gpu: Gpu<'_>,
    weights: WeightsRef<'_>,
    x: &Tensor,
    output: &Tensor,
    accumulate: bool,
) -> Result<()> {
    let weights = plain(weights)?;
    let ([rows, width], dtype) = (weights.dims("weights")?, weights.dtype());
    let mut access = Access::new(&gpu);
    let params = Params {
        weights: access.read(weights)?,
        row_stride: weights.strides()[0],
        x: access.read(x)?,
        output: access.write(output)?,
        output_stride: output.strides()[0],
        rows: rows as u32,
        width: width as u32,
        output_is_f32: (output.dtype() == DType::F32).into(),
        accumulates: accumulate.into(),
    };
    let aligned = (params.weights | params.x).is_multiple_of(16)
        && (params.row_stride | width).is_multiple_of(8);
    let (kernel, launch) =
        if dtype.size() == 2 && aligned && rows >= ROWS_FOR_WARPS * gpu.multiprocessors() {
            ("matvec_by_warp", Launch::new(rows.div_ceil(WARPS), 32 * WARPS))
        } else {
            ("matvec_by_block", Launch::new(rows, LANES))
        };
    // SAFETY: `Params` mirrors `MatvecParams`, the entry point checked the shapes, and vectors are
    // used only where they are aligned.
    unsafe { gpu.launch(&IMAGE, &format!("{kernel}_{dtype}"), launch, &params) }
}
