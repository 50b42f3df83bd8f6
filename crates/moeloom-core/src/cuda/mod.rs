//! The CUDA runtime: streams, memory, kernel launches and graphs, on the driver API alone.

mod access;
mod context;
mod graph;
mod interop;
mod launch;
mod memory;
mod stream;
mod tensor_map;
mod timing;

pub use access::Access;
pub use context::{Image, Properties};
pub use graph::Graph;
pub use launch::Launch;
pub use stream::{CudaDevice, SYNC_WORDS};
pub use tensor_map::TensorMap;

use cudarc::driver::{DriverError, sys};

use crate::{Error, Result};

/// Turns a driver status into an error that says what was being done.
fn check(status: sys::CUresult, action: impl std::fmt::Display) -> Result<()> {
    status
        .result()
        .map_err(|error| Error::Cuda { action: action.to_string(), reason: describe(error) })
}

fn describe(error: DriverError) -> String {
    let text = error.error_string().map(|text| text.to_string_lossy().into_owned());
    format!("{} ({:?})", text.unwrap_or_default(), error.0)
}

/// A driver handle that threads may share.
#[derive(Clone, Copy)]
struct Handle<T>(T);

// SAFETY: the driver API is thread-safe for the handles kept in this type.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}
