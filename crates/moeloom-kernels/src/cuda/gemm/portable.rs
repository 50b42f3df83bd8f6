//! Launches the GEMM of `kernels-cu/gemm/portable_kernel.cuh`.

use moeloom_core::{
    DType, Result,
    cuda::{Image, Launch},
};

use super::product::{Form, Output, Product, Stack, Tiling};
use crate::cuda::{Gpu, weights::Matrices};

static F32: Image = image!("gemm/portable_f32");
static F16: Image = image!("gemm/portable_f16");
static BF16: Image = image!("gemm/portable_bf16");

/// The rows and the features of a tile.
pub(super) const SIDE: usize = 128;
const SHARED_MEMORY: usize = 96 << 10;
/// About the square root of the number of blocks that run at once.
const BAND: usize = 16;

#[repr(C)]
struct Params {
    tiling: Tiling,
    output: Output,
    operands: [Matrices; 3],
    row_tokens: u64,
    gathers_right: u32,
    depths: [u32; 2],
    alignment: u32,
    whole_chunks: u32,
}

pub(super) fn launch(gpu: Gpu<'_>, product: &Product) -> Result<()> {
    let dtype = product.dtype;
    let (form, depths, gathers_right) = match product.form {
        Form::Projection { transposed: false, depths, .. } => ("project", depths, false),
        Form::Projection { depths, .. } => ("project_transposed", depths, false),
        Form::Gradient { gathers_right, .. } => ("gradient", [0; 2], gathers_right),
    };
    let matrices = |stack: Stack| {
        let [pitch, group_pitch] = stack.strides.map(|stride| (stride * dtype.size()) as u64);
        Matrices { data: stack.address, pitch, group_pitch }
    };
    let ends_evenly = |stack: &Stack| (stack.extents[0] * dtype.size()).is_multiple_of(16);
    let (tiling, tiles) = product.tiling([SIDE; 2], BAND);
    let params = Params {
        tiling,
        output: product.output,
        operands: product.operands().map(matrices),
        row_tokens: product.groups.row_tokens,
        gathers_right: gathers_right.into(),
        depths: depths.map(|depth| depth as u32),
        alignment: product.alignment() as u32,
        whole_chunks: (product.alignment() == 16 && product.operands().iter().all(ends_evenly))
            .into(),
    };
    let image = match dtype {
        DType::F16 => &F16,
        DType::BF16 => &BF16,
        _ => &F32,
    };
    let launch = Launch { shared_memory: SHARED_MEMORY, ..Launch::new(tiles, 128) };
    // SAFETY: the entry point checked the shapes, the indices are a packing's, and the kernel masks
    // every load and store by the extents and takes the alignment from the argument.
    unsafe { gpu.launch(image, &format!("portable_{form}_{dtype}"), launch, &params) }
}
