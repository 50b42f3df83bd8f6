//! Tensors, devices and errors for the moeloom mixture-of-experts kernels.
//!
//! A [`Tensor`] is a strided view of shared memory on a [`Device`]. Clones and views alias, so
//! every access takes a lease on the bytes it spans: a write that overlaps another access in
//! progress is an [`Error::InUse`], never a data race.

mod allocator;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
mod dtype;
mod error;
mod host_memory;
mod quantized;
mod shape;
mod storage;
mod tensor;
mod tuning;
mod workspace;

pub use allocator::{Allocator, Owner};
pub use device::{Backend, Device};
pub use dtype::{DType, Element, Real};
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use quantized::{FP8_SCALE_BLOCK, Quantization, QuantizedTensor, Weights, WeightsRef};
pub use shape::{MAX_DIMENSION, Shape};
pub use tensor::{HostSlice, HostSliceMut, Tensor};
pub use tuning::{CpuIsa, GemmPath, Tuning};
pub use workspace::{Carver, Workspace};
