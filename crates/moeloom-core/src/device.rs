//! Where tensors live and work runs.

use std::{fmt, sync::Arc};

#[cfg(feature = "cuda")]
use crate::cuda::CudaDevice;
use crate::{Allocator, Result, Tuning};

/// The CPU, or one stream of one GPU. Cheap to clone.
///
/// Two devices are equal when they order their work together, whatever their tuning or allocator.
#[derive(Clone)]
pub struct Device {
    backend: Backend,
    tuning: Tuning,
    pub(crate) allocator: Option<Arc<dyn Allocator>>,
}

/// What a [`Device`] runs on.
#[derive(Clone)]
pub enum Backend {
    /// The host's cores, through the current rayon pool.
    Cpu,
    /// A CUDA stream.
    #[cfg(feature = "cuda")]
    Cuda(Arc<CudaDevice>),
}

impl Device {
    /// The CPU.
    pub fn cpu() -> Self {
        Self::new(Backend::Cpu)
    }

    /// GPU number `ordinal`. Every call gives the same stream.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        #[cfg(feature = "cuda")]
        return CudaDevice::shared(ordinal).map(|cuda| Self::new(Backend::Cuda(cuda)));
        #[cfg(not(feature = "cuda"))]
        Err(crate::Error::CudaUnavailable {
            reason: format!("GPU {ordinal} was asked for, but the `cuda` feature is off"),
        })
    }

    /// The first GPU if it is usable, and otherwise the CPU.
    pub fn auto() -> Self {
        Self::cuda(0).unwrap_or_else(|_| Self::cpu())
    }

    pub(crate) fn new(backend: Backend) -> Self {
        Self { backend, tuning: Tuning::default(), allocator: None }
    }

    /// The same GPU with a stream of its own, whose work runs beside this one's.
    ///
    /// Tensors move between streams by [`Tensor::to_device`](crate::Tensor::to_device). The CPU
    /// has no streams and is returned as it is.
    pub fn with_new_stream(&self) -> Result<Self> {
        let backend = match &self.backend {
            Backend::Cpu => Backend::Cpu,
            #[cfg(feature = "cuda")]
            Backend::Cuda(cuda) => Backend::Cuda(cuda.with_new_stream()?),
        };
        Ok(Self { backend, tuning: self.tuning, allocator: None })
    }

    /// The same device with other kernel choices.
    pub fn with_tuning(&self, tuning: Tuning) -> Self {
        Self { tuning, ..self.clone() }
    }

    /// The same device, on which new tensors, and so operators' outputs, come from `allocator`.
    pub fn with_allocator(&self, allocator: Arc<dyn Allocator>) -> Self {
        Self { allocator: Some(allocator), ..self.clone() }
    }

    /// The overrides in force.
    pub fn tuning(&self) -> Tuning {
        self.tuning
    }

    /// What this device runs on.
    pub fn backend(&self) -> &Backend {
        &self.backend
    }

    /// Whether this is the CPU.
    pub fn is_cpu(&self) -> bool {
        matches!(self.backend, Backend::Cpu)
    }

    /// The CUDA stream behind this device, unless it is the CPU.
    #[cfg(feature = "cuda")]
    pub fn as_cuda(&self) -> Option<&Arc<CudaDevice>> {
        match &self.backend {
            Backend::Cpu => None,
            Backend::Cuda(cuda) => Some(cuda),
        }
    }

    /// The hardware's name, such as `NVIDIA H100 80GB HBM3`.
    pub fn hardware(&self) -> String {
        match &self.backend {
            Backend::Cpu => format!("{} CPU", std::env::consts::ARCH),
            #[cfg(feature = "cuda")]
            Backend::Cuda(cuda) => cuda.properties().name.clone(),
        }
    }

    /// Waits for all queued work, and returns any fault that a kernel has reported.
    pub fn synchronize(&self) -> Result<()> {
        match &self.backend {
            Backend::Cpu => Ok(()),
            #[cfg(feature = "cuda")]
            Backend::Cuda(cuda) => cuda.synchronize(),
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        match (&self.backend, &other.backend) {
            (Backend::Cpu, Backend::Cpu) => true,
            #[cfg(feature = "cuda")]
            (Backend::Cuda(left), Backend::Cuda(right)) => Arc::ptr_eq(left, right),
            #[cfg(feature = "cuda")]
            _ => false,
        }
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.backend {
            Backend::Cpu => f.write_str("cpu"),
            #[cfg(feature = "cuda")]
            Backend::Cuda(cuda) => cuda.fmt(f),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
