//! Moving values into and out of tensors, and between devices.

use super::Tensor;
use crate::{Backend, DType, Device, Element, Error, Real, Result, with_real};

impl Tensor {
    /// A contiguous tensor that holds a copy of `values`, in row-major order.
    pub fn from_slice<T: Element>(values: &[T], shape: &[usize], device: &Device) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(values), shape, T::DTYPE, device)
    }

    /// Like [`Tensor::from_slice`], from native-endian bytes.
    pub fn from_bytes(
        bytes: &[u8],
        shape: &[usize],
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let tensor = Self::allocate(shape, dtype, device, false)?;
        tensor.write_bytes(bytes)?;
        Ok(tensor)
    }

    /// Like [`Tensor::from_slice`], rounding each value to the floating-point `dtype`.
    pub fn from_f32(
        values: &[f32],
        shape: &[usize],
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        with_real!("dtype", dtype, T => {
            let rounded: Vec<T> = values.iter().map(|&value| T::round_from(value)).collect();
            Self::from_slice(&rounded, shape, device)
        })
    }

    /// Overwrites a contiguous tensor with `values`, after the work already queued.
    pub fn write_slice<T: Element>(&self, values: &[T]) -> Result<()> {
        self.require_dtype::<T>()?;
        self.write_bytes(bytemuck::cast_slice(values))
    }

    /// Like [`Tensor::write_slice`], from native-endian bytes.
    pub fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        self.require_contiguous()?;
        if bytes.len() != self.bytes() {
            let expected = format!("{} for shape {}", self.elements(), self.shape);
            let actual = format!("{} elements long", bytes.len() as f64 / self.dtype.size() as f64);
            return Err(Error::invalid("values", expected, actual));
        }
        match self.device.backend() {
            Backend::Cpu => self.host_bytes_mut().map(|mut target| target.copy_from_slice(bytes)),
            #[cfg(feature = "cuda")]
            Backend::Cuda(cuda) => cuda.upload(bytes, self),
        }
    }

    /// Sets every byte of a contiguous tensor: 0 gives zeros, and `0xFF` gives NaN.
    pub fn fill_bytes(&self, byte: u8) -> Result<()> {
        self.require_contiguous()?;
        match self.device.backend() {
            Backend::Cpu => self.host_bytes_mut().map(|mut target| target.fill(byte)),
            #[cfg(feature = "cuda")]
            Backend::Cuda(cuda) => cuda.fill(self, byte),
        }
    }

    /// The elements in row-major order. Waits for the device, and reports its faults.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.require_dtype::<T>()?;
        self.read_as()
    }

    /// Like [`Tensor::to_vec`], as native-endian bytes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.read_as()
    }

    /// Like [`Tensor::to_vec`], widening any floating-point dtype.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        with_real!("tensor", self.dtype, T => {
            Ok(self.to_vec::<T>()?.into_iter().map(T::widen).collect())
        })
    }

    /// This tensor on `device`: a view if it is there already, and otherwise a contiguous copy.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        if self.device == *device {
            return Ok(self.with_tuning(device.tuning()));
        }
        if self.device.is_cpu() && self.is_contiguous() {
            return Self::from_bytes(&self.host_bytes()?, &self.shape, self.dtype, device);
        }
        Self::from_bytes(&self.to_bytes()?, &self.shape, self.dtype, device)
    }

    fn read_as<T: Element>(&self) -> Result<Vec<T>> {
        let mut values = zeroed_vec::<T>(self.bytes())?;
        let packed = bytemuck::cast_slice_mut(&mut values);
        match self.device.backend() {
            Backend::Cpu => self.pack(&self.host_bytes()?, packed),
            #[cfg(feature = "cuda")]
            Backend::Cuda(cuda) if self.is_contiguous() => cuda.download(self, packed)?,
            #[cfg(feature = "cuda")]
            Backend::Cuda(cuda) => {
                let mut span = zeroed_vec(self.span_bytes())?;
                cuda.download(self, &mut span)?;
                self.pack(&span, packed);
            }
        }
        Ok(values)
    }

    /// Copies the elements out of their `span` in row-major order, a dense run at a time.
    fn pack(&self, span: &[u8], packed: &mut [u8]) {
        if packed.is_empty() {
            return;
        }
        let (mut outer, mut run) = (self.shape.len(), 1);
        while outer > 0 && (self.shape[outer - 1] == 1 || self.strides[outer - 1] == run) {
            outer -= 1;
            run *= self.shape[outer];
        }
        let size = self.dtype.size();
        for (mut index, target) in packed.chunks_exact_mut(run * size).enumerate() {
            let mut start = 0;
            for axis in (0..outer).rev() {
                start += index % self.shape[axis] * self.strides[axis];
                index /= self.shape[axis];
            }
            target.copy_from_slice(&span[start * size..][..run * size]);
        }
    }
}

fn zeroed_vec<T: Element>(bytes: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(bytes / size_of::<T>())
        .map_err(|()| Error::OutOfMemory { device: "cpu".into(), bytes })
}
