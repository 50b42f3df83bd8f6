//! The error type of every moeloom library call.

use std::fmt::Display;

use crate::{DType, Shape};

/// The result of a moeloom call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. `argument` names the parameter at fault.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message shows its fields")]
pub enum Error {
    /// A tensor has the wrong shape.
    #[error("`{argument}` has shape {actual}, expected {expected}")]
    Shape { argument: &'static str, expected: String, actual: Shape },
    /// A tensor has the wrong element type.
    #[error("`{argument}` has dtype {actual}, expected {expected}")]
    DType { argument: &'static str, expected: String, actual: DType },
    /// A tensor is on the wrong device or stream.
    #[error("`{argument}` is on {actual}, expected {expected}")]
    Device { argument: &'static str, expected: String, actual: String },
    /// A value or a layout is not allowed.
    #[error("`{argument}` is {actual}, expected {expected}")]
    Invalid { argument: &'static str, expected: String, actual: String },
    /// A size is past a documented limit.
    #[error("{what} is {actual}, over the limit of {limit}")]
    TooLarge { what: &'static str, actual: u128, limit: u128 },
    /// A write overlaps another access, in the same call or on another thread.
    #[error("a tensor to be written overlaps one that this call or another thread is using")]
    InUse,
    /// A write to a mapped file or to the indices of a plan.
    #[error("a tensor to be written is read-only")]
    ReadOnly,
    /// An allocation failed. Smaller calls still work.
    #[error("out of memory on {device}: could not allocate {bytes} bytes")]
    OutOfMemory { device: String, bytes: usize },
    /// There is no usable GPU.
    #[error("CUDA is not available: {reason}")]
    CudaUnavailable { reason: String },
    /// The CUDA driver refused a call.
    #[error("CUDA failed to {action}: {reason}")]
    Cuda { action: String, reason: String },
    /// Ranks could not meet, or could not exchange their records.
    #[error("communication between ranks failed: {reason}")]
    Communication { reason: String },
    /// A kernel reported a fault through the device's status word.
    #[error("a kernel on {device} {reason}")]
    Fault { device: String, reason: &'static str },
}

impl Error {
    /// An [`Error::Shape`].
    pub fn shape(argument: &'static str, expected: impl Display, actual: &Shape) -> Self {
        Self::Shape { argument, expected: expected.to_string(), actual: actual.clone() }
    }

    /// An [`Error::DType`].
    pub fn dtype(argument: &'static str, expected: impl Display, actual: DType) -> Self {
        Self::DType { argument, expected: expected.to_string(), actual }
    }

    /// An [`Error::Device`].
    pub fn device(argument: &'static str, expected: impl Display, actual: impl Display) -> Self {
        Self::Device { argument, expected: expected.to_string(), actual: actual.to_string() }
    }

    /// An [`Error::Invalid`].
    pub fn invalid(argument: &'static str, expected: impl Display, actual: impl Display) -> Self {
        Self::Invalid { argument, expected: expected.to_string(), actual: actual.to_string() }
    }

    /// Passes if `actual` is at most `limit`, and is an [`Error::TooLarge`] otherwise.
    pub fn check_limit(what: &'static str, actual: u128, limit: usize) -> Result<()> {
        let limit = limit as u128;
        if actual > limit { Err(Self::TooLarge { what, actual, limit }) } else { Ok(()) }
    }
}
