//! Launches `quantized/dequantize.cu`.

use moeloom_core::{
    QuantizedTensor, Result, Tensor,
    cuda::{Access, Image, Launch},
};

use super::{
    Gpu,
    heads::Heads,
    weights::{Matrices, decodes_vectors, suffix},
};

static IMAGE: Image = image!("quantized/dequantize");

const WARPS: usize = 8;
const MAX_MATRICES: usize = u16::MAX as usize;

#[repr(C)]
struct Params {
    weights: [Matrices; 2],
    output: Heads,
    indices: u64,
    offsets: u64,
    rows: u32,
    stored_rows: u32,
    width: u32,
}

pub(crate) fn dequantize(
    gpu: Gpu<'_>,
    weights: &QuantizedTensor,
    indices: Option<&Tensor>,
    output: &Tensor,
) -> Result<()> {
    match output.shape()[..] {
        _ if output.elements() == 0 => Ok(()),
        [_, _] => launch(gpu, &weights.unsqueeze(0)?, [indices, None], &output.unsqueeze(0)?),
        [count, _, _] => (0..count).step_by(MAX_MATRICES).try_for_each(|first| {
            let count = MAX_MATRICES.min(count - first);
            launch(
                gpu,
                &weights.narrow(0, first, count)?,
                [None; 2],
                &output.narrow(0, first, count)?,
            )
        }),
        _ => (0..output.shape()[0]).try_for_each(|index| {
            dequantize(gpu, &weights.select(0, index)?, None, &output.select(0, index)?)
        }),
    }
}

/// Decodes a stack of matrices, or the rows at `indices`. Those that `offsets` give no rows are skipped.
pub(super) fn launch(
    gpu: Gpu<'_>,
    weights: &QuantizedTensor,
    [indices, offsets]: [Option<&Tensor>; 2],
    output: &Tensor,
) -> Result<()> {
    let (access, [matrices, rows, width]) = (&mut Access::new(gpu.cuda), output.dims("output")?);
    let params = Params {
        weights: Matrices::with_scales(access, weights.into())?,
        output: Heads::write(access, output)?,
        indices: access.read_optional(indices)?,
        offsets: access.read_optional(offsets)?,
        rows: rows as u32,
        stored_rows: weights.shape()[1] as u32,
        width: width as u32,
    };
    let is_aligned = decodes_vectors(weights) && params.output.is_aligned(8, 2);
    let kernel = if is_aligned { "aligned" } else { "unaligned" };
    let name = format!("dequantize_{kernel}_{}", suffix(Some(weights.format()), output.dtype()));
    let launch = Launch { grid: [rows.div_ceil(WARPS), matrices, 1], ..Launch::new(0, 32 * WARPS) };
    // SAFETY: `Params` mirrors `DequantizeParams`, the callers checked the shapes, the kernel checks
    // each index, and vectors are used only where they are aligned.
    unsafe { gpu.launch(&IMAGE, &name, launch, &params) }
}
