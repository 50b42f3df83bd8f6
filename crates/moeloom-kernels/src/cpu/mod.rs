//! CPU kernels: rayon across cores, and SIMD chosen at run time.

pub(crate) mod copy;
pub(crate) mod gemm;
pub(crate) mod packing;
pub(crate) mod routing;
pub(crate) mod rows;
