//! Running one test body, a `fn(&Device) -> Result<()>`, on each backend.

use std::sync::RwLock;

use moeloom_autograd::{CpuIsa, Device, GemmPath, Tuning};

/// Tests hold it for reading, and those whose ranks share the GPU for writing: another thread's
/// module load would wait for one rank's kernel while it blocks the launch of the other's.
pub static MACHINE: RwLock<()> = RwLock::new(());

/// Fresh memory holds NaN on every test device, so that a missed write or a stale read shows.
pub fn cpu(cpu_isa: Option<CpuIsa>) -> Device {
    Device::cpu().with_tuning(Tuning { cpu_isa, poison: true, ..Tuning::default() })
}

/// The first GPU, on a stream of the test's own.
pub fn cuda(gemm_path: GemmPath) -> Device {
    let device = Device::cuda(0).and_then(|device| device.with_new_stream()).expect("a GPU");
    device.with_tuning(Tuning { gemm_path, poison: true, ..Tuning::default() })
}

/// The same device, with its tuning changed by `change`.
pub fn retuned(device: &Device, change: impl FnOnce(&mut Tuning)) -> Device {
    let mut tuning = device.tuning();
    change(&mut tuning);
    device.with_tuning(tuning)
}

/// Defines `module::body` as a test, for each body.
macro_rules! instances {
    (#[$attribute:meta] $module:ident, $device:expr, $($body:ident),+) => {
        instances!(#[$attribute] $module holding read, $device, $($body),+);
    };
    (#[$attribute:meta] $module:ident holding $lock:ident, $device:expr, $($body:ident),+) => {
        mod $module {
            $(
                #[test]
                #[$attribute]
                fn $body() {
                    use crate::support::*;
                    let _held = MACHINE.$lock();
                    let device = $device;
                    super::$body(&device).and_then(|()| device.synchronize()).unwrap();
                }
            )+
        }
    };
}

/// Runs each body on the GPU.
macro_rules! on_cuda {
    ($($body:ident),+ $(,)?) => {
        instances!(#[ignore = "needs an NVIDIA GPU"] cuda, cuda(GemmPath::Auto), $($body),+);
    };
}

/// Runs each body on the CPU and on the GPU.
macro_rules! on_each_device {
    ($($body:ident),+ $(,)?) => {
        instances!(#[cfg(test)] cpu, cpu(None), $($body),+);
        on_cuda!($($body),+);
    };
}

/// Like `on_each_device`, also forcing each lower instruction set and the `mma.sync` kernels.
macro_rules! on_each_kernel_path {
    ($($body:ident),+ $(,)?) => {
        on_each_device!($($body),+);
        instances!(#[cfg(target_arch = "x86_64")] cpu_sse2, cpu(Some(CpuIsa::Baseline)), $($body),+);
        instances!(#[cfg(target_arch = "x86_64")] cpu_avx2, cpu(Some(CpuIsa::Avx2)), $($body),+);
        instances!(#[cfg(target_arch = "x86_64")] cpu_avx512, cpu(Some(CpuIsa::Avx512)), $($body),+);
        instances!(#[ignore = "needs an NVIDIA GPU"] cuda_portable, cuda(GemmPath::Portable), $($body),+);
    };
}
