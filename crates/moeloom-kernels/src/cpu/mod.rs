//! CPU kernels: rayon across cores, and SIMD chosen at run time.
//!
//! Kernels widen what they read to `f32`, compute, and round once as they store, so one body
//! serves every dtype. No result depends on the number of threads.

pub(crate) mod activation;
pub(crate) mod argmax;
pub(crate) mod attention;
pub(crate) mod conv;
mod convert;
pub(crate) mod copy;
pub(crate) mod delta_rule;
pub(crate) mod dequantize;
pub(crate) mod elementwise;
pub(crate) mod gates;
pub(crate) mod gemm;
pub(crate) mod helpers;
pub(crate) mod indexed;
mod isa;
mod lines;
pub(crate) mod losses;
mod math;
pub(crate) mod matvec;
pub(crate) mod norm;
pub(crate) mod packing;
mod parallel;
mod quantized;
pub(crate) mod records;
pub(crate) mod rope;
pub(crate) mod routing;
mod row_layout;
pub(crate) mod rows;
mod selection;
pub(crate) mod sharding;
mod slopes;

use isa::{Isa, vectorized};
