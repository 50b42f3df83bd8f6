//! Shapes and strides.

use std::{fmt, ops::Deref};

use smallvec::SmallVec;

use crate::{DType, Error, Result};

/// The largest extent of one dimension. A tensor's element count may be far larger.
pub const MAX_DIMENSION: usize = u32::MAX as usize;

pub(crate) type Dims = SmallVec<[usize; 4]>;

/// The extents of a tensor, outermost first. Derefs to a slice.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shape(pub(crate) Dims);

impl Shape {
    /// Checks that each extent fits in `u32` and that the elements can be addressed.
    pub fn new(dims: &[usize]) -> Result<Self> {
        let mut elements = 1u128;
        for &dim in dims {
            Error::check_limit("a dimension", dim as u128, MAX_DIMENSION)?;
            elements = elements.saturating_mul(dim as u128);
        }
        let limit = isize::MAX as usize / DType::I64.size();
        Error::check_limit("the number of elements", elements, limit)?;
        Ok(Self(dims.into()))
    }

    /// The number of elements: 1 for a scalar.
    pub fn elements(&self) -> usize {
        if self.0.contains(&0) { 0 } else { self.0.iter().product() }
    }

    /// Row-major strides, in elements.
    pub(crate) fn contiguous_strides(&self) -> Dims {
        let mut strides = Dims::from_elem(1, self.len());
        for axis in (1..self.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(self[axis].max(1));
        }
        strides
    }

    /// Elements from the first to just past the last under `strides`, saturating.
    pub(crate) fn span(&self, strides: &[usize]) -> usize {
        if self.elements() == 0 {
            return 0;
        }
        let reach = self.iter().zip(strides).map(|(dim, stride)| stride.saturating_mul(dim - 1));
        reach.fold(1, usize::saturating_add)
    }

    /// Whether `strides` might map two indices to one element.
    pub(crate) fn may_overlap(&self, strides: &[usize]) -> bool {
        let mut axes: SmallVec<[(usize, usize); 4]> =
            strides.iter().copied().zip(self.iter().copied()).filter(|axis| axis.1 > 1).collect();
        axes.sort_unstable();
        let mut covered = 1;
        self.elements() > 0
            && axes.into_iter().any(|(stride, dim)| {
                let overlaps = stride < covered;
                covered += stride * (dim - 1);
                overlaps
            })
    }
}

impl Deref for Shape {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.0
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0.as_slice())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_hold_even_when_empty() {
        assert!(matches!(Shape::new(&[0, 1 << 32]), Err(Error::TooLarge { .. })));
        assert!(Shape::new(&[MAX_DIMENSION; 3]).is_err());
        assert_eq!(Shape::new(&[0, 8]).unwrap().elements(), 0);
        assert_eq!(Shape::new(&[MAX_DIMENSION, MAX_DIMENSION, 9, 0]).unwrap().elements(), 0);
        assert_eq!(Shape::new(&[513, 4096, 2048]).unwrap().elements(), 513 << 23);
    }

    #[test]
    fn overlap_is_found() {
        let shape = Shape::new(&[3, 4]).unwrap();
        assert!(!shape.may_overlap(&[4, 1]) && !shape.may_overlap(&[1, 3]));
        assert!(shape.may_overlap(&[0, 1]) && shape.may_overlap(&[3, 1]));
    }
}
