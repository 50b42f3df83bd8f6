//! Strided tensors: construction and properties.

mod host;
mod transfer;
mod views;

use std::{fmt, sync::Arc};

pub use host::{HostSlice, HostSliceMut};

use crate::{
    DType, Device, Error, Owner, Result, Shape,
    shape::Dims,
    storage::{Lease, Storage},
};

/// A strided view of memory on a device. Clones and views share that memory.
///
/// ```
/// use moeloom_core::{Device, Tensor};
///
/// let matrix = Tensor::from_slice(&[1f32, 2., 3., 4., 5., 6.], &[2, 3], &Device::cpu())?;
/// assert_eq!(matrix.transpose(0, 1)?.to_vec::<f32>()?, [1., 4., 2., 5., 3., 6.]);
/// # Ok::<(), moeloom_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    pub(crate) storage: Arc<Storage>,
    device: Device,
    dtype: DType,
    shape: Shape,
    strides: Dims,
    /// Bytes from the start of the storage; a multiple of the element size.
    offset: usize,
}

impl Tensor {
    pub(crate) fn over(storage: Arc<Storage>, shape: Shape, dtype: DType, device: &Device) -> Self {
        let strides = shape.contiguous_strides();
        Self { storage, device: device.clone(), dtype, shape, strides, offset: 0 }
    }

    fn allocate(shape: &[usize], dtype: DType, device: &Device, zeroed: bool) -> Result<Self> {
        let shape = Shape::new(shape)?;
        let bytes = shape.elements() * dtype.size();
        let storage = match &device.allocator {
            Some(allocator) => {
                let (address, owner) = allocator.allocate(&shape, dtype)?;
                Storage::new(address, bytes, owner)
            }
            None => Storage::allocate(device, bytes, zeroed)?,
        };
        Ok(Self::over(storage, shape, dtype, device))
    }

    /// A contiguous tensor with unspecified contents.
    pub fn empty(shape: &[usize], dtype: DType, device: &Device) -> Result<Self> {
        let tensor = Self::allocate(shape, dtype, device, false)?;
        if device.tuning().poison {
            tensor.fill_bytes(0xFF)?;
        }
        Ok(tensor)
    }

    /// A contiguous tensor of zeros.
    pub fn zeros(shape: &[usize], dtype: DType, device: &Device) -> Result<Self> {
        let tensor = Self::allocate(shape, dtype, device, true)?;
        if !device.is_cpu() || device.allocator.is_some() {
            tensor.fill_bytes(0)?;
        }
        Ok(tensor)
    }

    /// A read-only CPU tensor over the bytes of `owner` from `offset` on, such as a mapped file.
    ///
    /// The bytes are copied only if they are not aligned for `dtype`.
    pub fn from_shared_bytes(
        owner: Arc<dyn AsRef<[u8]> + Send + Sync>,
        offset: usize,
        shape: &[usize],
        dtype: DType,
    ) -> Result<Self> {
        let checked = Shape::new(shape)?;
        let length = checked.elements() * dtype.size();
        let all = (*owner).as_ref();
        let bytes = all.get(offset..).and_then(|rest| rest.get(..length)).ok_or_else(|| {
            let expected = format!("{length} bytes from offset {offset}");
            Error::invalid("owner", expected, format!("{} bytes long", all.len()))
        })?;
        let address = bytes.as_ptr().expose_provenance();
        if !address.is_multiple_of(dtype.size()) {
            return Ok(Self::from_bytes(bytes, shape, dtype, &Device::cpu())?.into_read_only());
        }
        let storage = Storage::new(address, length, Box::new(owner));
        Ok(Self::over(storage, checked, dtype, &Device::cpu()).into_read_only())
    }

    /// Borrows memory that another library owns, keeping `owner` until the last view drops.
    ///
    /// # Safety
    ///
    /// The bytes that `shape` and `strides` (in elements) span from `address` must be initialised
    /// and valid on `device` while `owner` lives, and on a GPU until the work queued on them has
    /// run. While an operator reads them nothing else may write them, and while one writes them
    /// nothing else may touch them, other tensors made by this function included.
    pub unsafe fn from_foreign(
        address: usize,
        shape: &[usize],
        strides: &[usize],
        dtype: DType,
        device: &Device,
        owner: Owner,
    ) -> Result<Self> {
        if !address.is_multiple_of(dtype.size()) {
            return Err(Error::invalid("address", format!("one aligned for {dtype}"), address));
        }
        let checked = Shape::new(shape)?;
        let bytes = checked.span(strides).saturating_mul(dtype.size());
        Error::check_limit("the tensor's span in bytes", bytes as u128, isize::MAX as usize)?;
        Self::over(Storage::new(address, bytes, owner), checked, dtype, device)
            .restride(shape, strides, 0)
    }

    /// Forbids all later writes to this memory, through any view.
    ///
    /// Kernels trust the indices in a plan because they are frozen this way.
    pub fn into_read_only(self) -> Self {
        self.storage.freeze();
        self
    }

    /// What [`Tensor::from_foreign`] or an [`Allocator`](crate::Allocator) gave to keep the memory.
    pub fn owner<T: 'static>(&self) -> Option<&T> {
        self.storage.owner.downcast_ref()
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The device that holds the memory.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The extents, outermost first.
    #[inline]
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The extents of a tensor that must have `N` dimensions. An error names `argument`.
    pub fn dims<const N: usize>(&self, argument: &'static str) -> Result<[usize; N]> {
        let wrong = |_| Error::shape(argument, format!("{N} dimensions"), &self.shape);
        self.shape[..].try_into().map_err(wrong)
    }

    /// The step along each dimension, in elements.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.elements()
    }

    /// The size of the elements in bytes, not counting gaps between them.
    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.size()
    }

    /// The address of the first element, for alignment decisions. It grants no access.
    pub fn address(&self) -> usize {
        self.storage.address + self.offset
    }

    /// Whether the elements are in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        let mut dense = 1usize;
        let mut fits = |(&dim, &stride): (&usize, &usize)| {
            let expected = dense;
            dense = dense.saturating_mul(dim);
            dim == 1 || stride == expected
        };
        self.shape.iter().zip(&self.strides).rev().all(&mut fits) || self.elements() == 0
    }

    /// Whether neighbours along `axis` are neighbours in memory.
    pub fn is_dense_along(&self, axis: usize) -> bool {
        let unit = |&dim: &usize| dim == 1 || self.strides[axis] == 1 || self.elements() == 0;
        self.shape.get(axis).is_some_and(unit)
    }

    /// Bytes from the first element to just past the last.
    pub fn span_bytes(&self) -> usize {
        self.shape.span(&self.strides) * self.dtype.size()
    }

    pub(crate) fn lease(&self, writes: bool) -> Result<Lease<'_>> {
        if writes && self.shape.may_overlap(&self.strides) {
            let actual =
                format!("a view of shape {} with strides {:?}", self.shape, self.strides());
            return Err(Error::invalid("output", "elements that do not overlap", actual));
        }
        self.storage.lease(self.offset..self.offset + self.span_bytes(), writes)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, shape, device, .. } = self;
        write!(f, "Tensor({dtype} {shape}, strides {:?}, {device})", self.strides())
    }
}
