//! Launches `reductions/rms_norm.cu` and `reductions/head_norm.cu`.

use moeloom_core::{
    Result,
    cuda::{Access, Image, Launch},
};

use super::{Gpu, heads::Heads, operands::Parameters};
use crate::{
    matvec::LANES,
    norm::{Norm, NormKind},
};

static EXACT: Image = image!("reductions/rms_norm");
static HEAD: Image = image!("reductions/head_norm");

/// The exact kernels keep a multiple of this many steps of a row in registers, up to the most.
const KEPT_STEP: usize = 8;
const MOST_KEPT: usize = 32;
const HEAD_THREADS: usize = 256;
/// A head kernel's thread moves groups of 8 elements, and keeps two.
const GROUP: usize = 8;
const KEPT_GROUPS: usize = 2;

#[repr(C)]
struct Params {
    input: Heads,
    extra: Heads,
    output: Heads,
    weight: Parameters,
    rows: usize,
    heads: u32,
    width: u32,
    eps: f32,
    row_threads: u32,
}

pub(crate) fn norm(gpu: Gpu<'_>, job: Norm<'_>) -> Result<()> {
    let ([_, heads, width], dtype) = (job.input.dims("x")?, job.input.dtype());
    let mut access = Access::new(&gpu);
    let [input, output] = Heads::read_and_write(&mut access, job.input, job.output)?;
    let extra = match job.kind {
        NormKind::Exact { residual: Some(residual) } => Heads::write(&mut access, residual)?,
        NormKind::Head { gate: Some(gate) } => Heads::read(&mut access, gate)?,
        _ => Heads::default(),
    };
    let weight = Parameters::read(&mut access, job.weight)?;
    let rows = job.input.elements().checked_div(width).unwrap_or(0);
    let aligned = |elements: usize| {
        width.is_multiple_of(elements)
            && weight.is_aligned()
            && [input, extra, output].iter().all(|rows| rows.is_aligned(elements, dtype.size()))
    };

    let (image, kernel, row_threads, launch) = if let NormKind::Exact { .. } = job.kind {
        let threads = if dtype.size() == 2 && aligned(2) { LANES / 2 } else { LANES };
        let kept = width.div_ceil(LANES).next_multiple_of(KEPT_STEP).min(MOST_KEPT);
        (&EXACT, format!("rms_norm_{kept}_{dtype}"), threads, Launch::new(rows, threads))
    } else {
        let threads = width.div_ceil(KEPT_GROUPS * GROUP).next_power_of_two().min(32);
        let kernel =
            format!("head_norm_{}_{dtype}", if aligned(GROUP) { "aligned" } else { "unaligned" });
        (&HEAD, kernel, threads, Launch::new(rows.div_ceil(HEAD_THREADS / threads), HEAD_THREADS))
    };
    let (heads, width, row_threads) = (heads as u32, width as u32, row_threads as u32);
    let params =
        Params { input, extra, output, weight, rows, heads, width, eps: job.eps, row_threads };
    // SAFETY: `Params` mirrors `NormParams`, the entry point checked the shapes, and vectors are
    // used only where they are aligned.
    unsafe { gpu.launch(image, &kernel, launch, &params) }
}
