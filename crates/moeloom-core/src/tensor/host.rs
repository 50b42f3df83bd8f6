//! CPU tensors as Rust slices.

use std::{
    ops::{Deref, DerefMut},
    ptr::NonNull,
};

use super::Tensor;
use crate::{Element, Error, Result, storage::Lease};

/// A CPU tensor's memory from its first element to its last, to be indexed by its strides.
pub struct HostSlice<'a, T> {
    values: NonNull<[T]>,
    _lease: Lease<'a>,
}

/// The writable form of [`HostSlice`].
pub struct HostSliceMut<'a, T>(HostSlice<'a, T>);

// SAFETY: it stands for a `&[T]` or `&mut [T]` of plain data, and its lease is thread-safe.
unsafe impl<T: Element> Send for HostSlice<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Element> Sync for HostSlice<'_, T> {}

impl Tensor {
    /// Borrows a CPU tensor's memory. Writes that overlap it fail until the borrow ends.
    pub fn host<T: Element>(&self) -> Result<HostSlice<'_, T>> {
        self.require_dtype::<T>()?;
        self.borrow_as(false)
    }

    /// Borrows a CPU tensor's memory for writing. Accesses that overlap it fail until it ends.
    pub fn host_mut<T: Element>(&self) -> Result<HostSliceMut<'_, T>> {
        self.require_dtype::<T>()?;
        self.borrow_as(true).map(HostSliceMut)
    }

    /// Like [`Tensor::host`], as bytes.
    pub fn host_bytes(&self) -> Result<HostSlice<'_, u8>> {
        self.borrow_as(false)
    }

    /// Like [`Tensor::host_mut`], as bytes.
    pub fn host_bytes_mut(&self) -> Result<HostSliceMut<'_, u8>> {
        self.borrow_as(true).map(HostSliceMut)
    }

    pub(super) fn require_dtype<T: Element>(&self) -> Result<()> {
        if self.dtype == T::DTYPE {
            Ok(())
        } else {
            Err(Error::dtype("tensor", T::DTYPE, self.dtype))
        }
    }

    /// `T` is the element type or `u8`, so the address is aligned for it.
    fn borrow_as<T>(&self, writes: bool) -> Result<HostSlice<'_, T>> {
        if !self.device.is_cpu() {
            return Err(Error::device("tensor", "cpu", &self.device));
        }
        let lease = self.lease(writes)?;
        let length = self.span_bytes() / size_of::<T>();
        let first = NonNull::new(self.address() as *mut T).filter(|_| length > 0);
        let values = NonNull::slice_from_raw_parts(first.unwrap_or(NonNull::dangling()), length);
        Ok(HostSlice { values, _lease: lease })
    }
}

impl<T> Deref for HostSlice<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the lease covers these initialised, aligned bytes and excludes other writers.
        unsafe { self.values.as_ref() }
    }
}

impl<T> Deref for HostSliceMut<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for HostSliceMut<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: this lease is exclusive.
        unsafe { self.0.values.as_mut() }
    }
}
