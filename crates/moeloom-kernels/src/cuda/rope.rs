//! Launches `qwen/rope.cu`.

use moeloom_core::{
    Result, Tensor,
    cuda::{Access, Image, Launch},
};

use super::{Gpu, heads::Heads};

static IMAGE: Image = image!("qwen/rope");

const THREADS: usize = 256;
const HEADS_PER_THREAD: usize = 2;

#[repr(C)]
struct Params {
    values: Heads,
    positions: u64,
    ratio: f64,
    tokens: u32,
    heads: u32,
    pairs: u32,
    aligned: u32,
}

pub(crate) fn rope(
    gpu: Gpu<'_>,
    x: &Tensor,
    positions: &Tensor,
    pairs: usize,
    ratio: f64,
) -> Result<()> {
    let ([tokens, heads, _], dtype) = (x.dims("x")?, x.dtype());
    let mut access = Access::new(&gpu);
    let (values, positions) = (Heads::write(&mut access, x)?, access.read(positions)?);
    let widest = 16 / dtype.size();
    let aligned = pairs.is_multiple_of(widest) && values.is_aligned(widest, dtype.size());
    let threads =
        tokens * heads.div_ceil(HEADS_PER_THREAD) * if aligned { pairs / widest } else { pairs };
    let [tokens, heads, pairs] = [tokens, heads, pairs].map(|size| size as u32);
    let params = Params { values, positions, ratio, tokens, heads, pairs, aligned: aligned.into() };
    let launch = Launch::new(threads.div_ceil(THREADS), THREADS);
    // SAFETY: `Params` mirrors `RopeParams`, the entry point checked that both halves fit in a row,
    // and vectors are used only where they are aligned.
    unsafe { gpu.launch(&IMAGE, &format!("rope_{dtype}"), launch, &params) }
}
