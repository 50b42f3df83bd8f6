//! Launchers of the kernels in `kernels-cu/`.

/// The image that `cargo xtask build-kernels` builds from `kernels-cu/$name.cu`.
macro_rules! image {
    ($name:literal) => {
        moeloom_core::cuda::Image {
            name: $name,
            bytes: include_bytes!(concat!(
                env!("CARGO_MANIFEST_DIR"),
                "/images/",
                $name,
                ".fatbin"
            )),
        }
    };
}

pub(crate) mod activation;
pub(crate) mod argmax;
pub(crate) mod attention;
pub(crate) mod conv;
pub(crate) mod copy;
pub(crate) mod delta_rule;
pub(crate) mod dequantize;
pub(crate) mod elementwise;
pub(crate) mod few_tokens;
pub(crate) mod fifo;
pub(crate) mod gates;
pub(crate) mod gemm;
mod heads;
pub(crate) mod indexed;
pub(crate) mod losses;
pub(crate) mod matvec;
pub(crate) mod norm;
mod operands;
pub(crate) mod packing;
pub(crate) mod records;
pub(crate) mod rope;
pub(crate) mod routing;
pub(crate) mod rows;
pub(crate) mod sharding;
mod weights;

use moeloom_core::{Tuning, cuda::CudaDevice};

/// The stream that a call runs on, with the overrides in force. Derefs to the stream.
#[derive(Clone, Copy)]
pub(crate) struct Gpu<'a> {
    pub(crate) cuda: &'a CudaDevice,
    pub(crate) tuning: Tuning,
}

impl Gpu<'_> {
    /// How many multiprocessors a persistent kernel may occupy.
    pub(crate) fn multiprocessors(&self) -> usize {
        let all = self.properties().multiprocessors;
        self.tuning.sm_budget.map_or(all, |budget| all.min(budget.max(1).into()))
    }
}

impl std::ops::Deref for Gpu<'_> {
    type Target = CudaDevice;

    fn deref(&self) -> &CudaDevice {
        self.cuda
    }
}
