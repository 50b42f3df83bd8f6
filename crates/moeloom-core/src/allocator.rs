//! Taking memory from another library.

use std::any::Any;

use crate::{DType, Result, Shape};

/// Keeps memory valid until it is dropped.
pub type Owner = Box<dyn Any + Send + Sync>;

/// A framework's allocator, set by [`Device::with_allocator`](crate::Device::with_allocator).
///
/// # Safety
///
/// The address must be a multiple of 16, and start room for a contiguous tensor on that device which
/// nothing else touches while the owner lives. GPU memory must be reused only in the order of the
/// device's stream.
pub unsafe trait Allocator: Send + Sync {
    /// Returns the address of a new tensor, and its owner.
    fn allocate(&self, shape: &Shape, dtype: DType) -> Result<(usize, Owner)>;
}
