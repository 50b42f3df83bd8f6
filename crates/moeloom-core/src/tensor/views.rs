//! Views: other shapes and strides over the same memory.

use super::Tensor;
use crate::{DType, Error, Result, Shape, Tuning};

impl Tensor {
    /// A view with any shape and strides, starting `offset` elements after this one's first.
    ///
    /// It must stay inside the bytes that this tensor spans. A stride of 0 broadcasts.
    pub fn as_strided(&self, shape: &[usize], strides: &[usize], offset: usize) -> Result<Self> {
        let view = self.restride(shape, strides, offset)?;
        if view.elements() > 0 && view.offset + view.span_bytes() > self.offset + self.span_bytes()
        {
            return Err(outside(shape, strides, offset));
        }
        Ok(view)
    }

    /// Like `as_strided`, but bounded by the storage.
    pub(super) fn restride(
        &self,
        shape: &[usize],
        strides: &[usize],
        offset: usize,
    ) -> Result<Self> {
        if strides.len() != shape.len() {
            return Err(Error::invalid(
                "strides",
                "one for each dimension",
                format!("{strides:?}"),
            ));
        }
        let mut view = Self { shape: Shape::new(shape)?, strides: strides.into(), ..self.clone() };
        if view.elements() == 0 {
            view.strides = view.shape.contiguous_strides();
            return Ok(view);
        }
        let end = view.shape.span(strides).saturating_add(offset).saturating_mul(self.dtype.size());
        if end > self.storage.bytes.saturating_sub(self.offset) {
            return Err(outside(shape, strides, offset));
        }
        view.offset += offset * self.dtype.size();
        Ok(view)
    }

    /// Indices `start..start + length` of `axis`.
    pub fn narrow(&self, axis: usize, start: usize, length: usize) -> Result<Self> {
        let extent = self.extent(axis)?;
        if start > extent || length > extent - start {
            let actual = format!("{start} with length {length}");
            return Err(Error::invalid("start", format!("a range within 0..{extent}"), actual));
        }
        let mut view = self.clone();
        view.shape.0[axis] = length;
        if view.elements() > 0 {
            view.offset += start * self.strides[axis] * self.dtype.size();
        }
        Ok(view)
    }

    /// The slice at `index` of `axis`, without that dimension.
    pub fn select(&self, axis: usize, index: usize) -> Result<Self> {
        let mut view = self.narrow(axis, index, 1)?;
        view.shape.0.remove(axis);
        view.strides.remove(axis);
        Ok(view)
    }

    /// The same elements with a new dimension of extent 1 at `axis`.
    pub fn unsqueeze(&self, axis: usize) -> Result<Self> {
        let rank = self.shape.len();
        if axis > rank {
            return Err(Error::invalid("axis", format!("at most {rank}"), axis));
        }
        let mut view = self.clone();
        view.shape.0.insert(axis, 1);
        view.strides.insert(axis, self.shape.span(&self.strides));
        Ok(view)
    }

    /// The same elements with two dimensions exchanged.
    pub fn transpose(&self, first: usize, second: usize) -> Result<Self> {
        self.extent(first)?;
        self.extent(second)?;
        let mut view = self.clone();
        view.shape.0.swap(first, second);
        view.strides.swap(first, second);
        Ok(view)
    }

    /// The elements of a contiguous tensor in another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let shape = Shape::new(shape)?;
        if shape.elements() != self.elements() {
            return Err(Error::shape("shape", format!("{} elements", self.elements()), &shape));
        }
        self.require_contiguous()?;
        Ok(Self { strides: shape.contiguous_strides(), shape, ..self.clone() })
    }

    /// The bytes of a contiguous tensor from `offset` on, read as another type and shape.
    pub fn reinterpret(&self, offset: usize, shape: &[usize], dtype: DType) -> Result<Self> {
        self.require_contiguous()?;
        let shape = Shape::new(shape)?;
        let bytes = shape.elements() * dtype.size();
        if offset > self.bytes() || bytes > self.bytes() - offset {
            let expected = format!("at most {} bytes from offset {offset}", self.bytes());
            return Err(Error::shape("shape", expected, &shape));
        }
        if !(self.address() + offset).is_multiple_of(dtype.size()) {
            return Err(Error::invalid("offset", format!("one aligned for {dtype}"), offset));
        }
        let strides = shape.contiguous_strides();
        let (storage, device) = (self.storage.clone(), self.device.clone());
        Ok(Self { storage, device, dtype, shape, strides, offset: self.offset + offset })
    }

    /// The same memory, on this tensor's device with other kernel choices.
    pub fn with_tuning(&self, tuning: Tuning) -> Self {
        Self { device: self.device.with_tuning(tuning), ..self.clone() }
    }

    fn extent(&self, axis: usize) -> Result<usize> {
        let wrong = || Error::invalid("axis", format!("a dimension of {}", self.shape), axis);
        self.shape.get(axis).copied().ok_or_else(wrong)
    }

    pub(super) fn require_contiguous(&self) -> Result<()> {
        if self.is_contiguous() {
            return Ok(());
        }
        Err(Error::invalid("tensor", "a contiguous one", format!("{self:?}")))
    }
}

fn outside(shape: &[usize], strides: &[usize], offset: usize) -> Error {
    let actual = format!("{strides:?} with shape {shape:?} and offset {offset}");
    Error::invalid("strides", "a view that stays inside the tensor", actual)
}
