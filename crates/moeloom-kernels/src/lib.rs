//! CPU and CUDA kernels behind moeloom's operators. Use `moeloom-ops` unless you are adding one.
//!
//! Each module here is the device-neutral door to one family of kernels. It states what the
//! kernels expect, refuses anything else, and calls the module of the same name under `cpu` or
//! `cuda`, which may then rely on those shapes. No kernel waits for the GPU, and only large
//! products with quantised weights allocate memory there.
//!
//! *Rows* means a matrix whose rows are dense, with any row stride and alignment.

/// Calls `module::function(arguments)` of the backend of `device`, passing the backend first.
macro_rules! on_backend {
    ($device:expr, $module:ident::$function:ident($($argument:expr),*)) => {{
        let device: &moeloom_core::Device = $device;
        #[cfg(feature = "cuda")]
        if let Some(cuda) = device.as_cuda() {
            let gpu = $crate::cuda::Gpu { cuda, tuning: device.tuning() };
            return $crate::cuda::$module::$function(gpu, $($argument),*);
        }
        $crate::cpu::$module::$function(device.tuning(), $($argument),*)
    }};
}

pub mod activation;
pub mod argmax;
pub mod attention;
pub mod conv;
pub mod copy;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub mod delta_rule;
pub mod dequantize;
pub mod elementwise;
pub mod expect;
pub mod few_tokens;
pub mod gates;
pub mod gemm;
pub mod indexed;
pub mod losses;
pub mod matvec;
pub mod norm;
pub mod packing;
pub mod records;
pub mod rope;
pub mod routing;
pub mod rows;
pub mod sequences;
pub mod sharding;

pub use cpu::helpers::{Team, with_team};
