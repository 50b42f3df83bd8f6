//! Where a tensor's rows are. They lie along the last dimension, and are numbered in row-major order.

use moeloom_core::Tensor;

/// Worked out once, since finding a short row must cost less than reading it.
pub(super) struct RowLayout<'a> {
    pub tensor: &'a Tensor,
    pub rows: usize,
    pub width: usize,
    /// The step between a row's elements.
    pub stride: usize,
    /// The step between rows, if it is always the same.
    pitch: Option<usize>,
}

impl<'a> RowLayout<'a> {
    pub(super) fn new(tensor: &'a Tensor) -> Self {
        let (shape, strides) = (&tensor.shape()[..], tensor.strides());
        let (width, last) = (shape.last().copied().unwrap_or(1), shape.len().saturating_sub(1));
        let continues =
            |axis: usize| Some(strides[axis - 1]) == strides[axis].checked_mul(shape[axis]);
        let pitch =
            (1..last).all(continues).then(|| last.checked_sub(1).map_or(0, |axis| strides[axis]));
        let stride = if width <= 1 { 1 } else { strides[last] };
        Self {
            tensor,
            rows: tensor.elements().checked_div(width).unwrap_or(0),
            width,
            stride,
            pitch,
        }
    }

    /// The elements before `row`.
    #[inline]
    pub(super) fn offset(&self, row: usize) -> usize {
        self.pitch.map_or_else(|| self.uneven_offset(row), |pitch| row * pitch)
    }

    fn uneven_offset(&self, mut row: usize) -> usize {
        let (shape, strides) = (self.tensor.shape(), self.tensor.strides());
        let mut offset = 0;
        for axis in (1..shape.len() - 1).rev() {
            offset += row % shape[axis] * strides[axis];
            row /= shape[axis];
        }
        offset + row * strides[0]
    }
}
