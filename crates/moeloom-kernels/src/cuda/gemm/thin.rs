//! Launches the GEMM of `kernels-cu/gemm/thin.cu`.

use moeloom_core::{
    Result,
    cuda::{Image, Launch},
};

use super::product::Product;
use crate::cuda::Gpu;

static IMAGE: Image = image!("gemm/thin");

#[repr(C)]
struct Params {
    input: u64,
    weights: u64,
    output: u64,
    input_pitch: u64,
    weight_pitch: u64,
    output_stride: u64,
    rows: u32,
    features: u32,
    row_bytes: u32,
}

pub(super) fn launch(gpu: Gpu<'_>, product: &Product, [rows, features]: [usize; 2]) -> Result<()> {
    let [input, weights, _] = product.operands();
    let params = Params {
        input: input.address,
        weights: weights.address,
        output: product.output.values,
        input_pitch: 2 * input.strides[0] as u64,
        weight_pitch: 2 * weights.strides[0] as u64,
        output_stride: product.output.row_stride,
        rows: product.groups.rows as u32,
        features: product.features as u32,
        row_bytes: 2 * input.extents[0] as u32,
    };
    let grid = [product.features.div_ceil(features), product.groups.rows.div_ceil(rows), 1];
    // compute-sanitizer takes an operand of wgmma to span 64 rows, even where it repeats the first 8.
    let slack = if gpu.properties().is_hopper() { 8 << 10 } else { 0 };
    let launch = Launch { grid, threads: 256, shared_memory: (96 << 10) + slack, cluster: 1 };
    // SAFETY: the entry point checked the shapes, and `choice` that rows are whole aligned chunks.
    unsafe {
        gpu.launch(&IMAGE, &format!("thin_{rows}x{features}_{}", product.dtype), launch, &params)
    }
}
