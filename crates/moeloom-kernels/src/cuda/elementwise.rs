//! Launches `decoder/elementwise.cu`.

use moeloom_core::{
    DType, Result, Tensor,
    cuda::{Access, Image, Launch},
};

use super::{Gpu, heads::Heads};
use crate::{elementwise::Formula, expect::is_same_view};

static IMAGE: Image = image!("decoder/elementwise");

const THREADS: usize = 256;
const VECTOR: usize = 8;

#[repr(C)]
struct Params {
    first: Heads,
    second: Heads,
    logits: Heads,
    output: Heads,
    vectors: usize,
    row_vectors: u32,
    reads_f32: u32,
    scale: f32,
    is_swiglu: u32,
}

pub(crate) fn elementwise<'a>(
    gpu: Gpu<'_>,
    x: &'a Tensor,
    formula: Formula<'a>,
    result: &'a Tensor,
) -> Result<()> {
    let (width, [second, logits]) = (x.shape()[1], formula.partners());
    let mut access = Access::new(&gpu);
    let output = Heads::write(&mut access, result)?;
    let logits = logits.map_or(Ok(Heads::default()), |logits| Heads::read(&mut access, logits))?;
    let mut read = |tensor| {
        if is_same_view(tensor, result) { Ok(output) } else { Heads::read(&mut access, tensor) }
    };
    let (first, second) = (read(x)?, second.map_or(Ok(Heads::default()), read)?);
    // Whatever the dtype, a vector is moved 16 bytes at a time.
    let aligned = width.is_multiple_of(VECTOR)
        && [first, second, output].iter().all(|rows| rows.is_aligned(VECTOR, 2));
    let (kernel, vector) = if aligned { ("aligned", VECTOR) } else { ("unaligned", 1) };
    let params = Params {
        first,
        second,
        logits,
        output,
        vectors: x.elements() / vector,
        row_vectors: (width / vector) as u32,
        reads_f32: (x.dtype() == DType::F32).into(),
        scale: if let Formula::ScaledSum { scale, .. } = formula { scale } else { 1.0 },
        is_swiglu: matches!(formula, Formula::SwiGlu { .. }).into(),
    };
    let launch = Launch::new(params.vectors.div_ceil(THREADS), THREADS);
    // SAFETY: `Params` mirrors `ElementwiseParams`, the entry point checked the shapes, and vectors
    // are used only where they are aligned.
    unsafe {
        gpu.launch(&IMAGE, &format!("elementwise_{kernel}_{}", result.dtype()), launch, &params)
    }
}
