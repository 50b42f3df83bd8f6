//! Mirrors `Heads` of `common/heads.cuh`.

use moeloom_core::{Result, Tensor, cuda::Access};

use crate::expect::is_same_view;

/// A `[tokens, heads, width]` tensor that is dense along its width, or `[tokens, width]` as one head.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Heads {
    pub(super) values: u64,
    pub(super) token_stride: usize,
    pub(super) head_stride: usize,
}

impl Heads {
    pub(super) fn read<'a>(access: &mut Access<'a>, tensor: &'a Tensor) -> Result<Self> {
        access.read(tensor).map(|values| Self::at(values, tensor))
    }

    pub(super) fn write<'a>(access: &mut Access<'a>, tensor: &'a Tensor) -> Result<Self> {
        access.write(tensor).map(|values| Self::at(values, tensor))
    }

    /// An input, and an output that may be the input itself.
    pub(super) fn read_and_write<'a>(
        access: &mut Access<'a>,
        input: &'a Tensor,
        output: &'a Tensor,
    ) -> Result<[Self; 2]> {
        let written = Self::write(access, output)?;
        Ok([
            if is_same_view(input, output) { written } else { Self::read(access, input)? },
            written,
        ])
    }

    /// A dimension of extent 1 may have any stride, so it gets one that suits every kernel.
    fn at(values: u64, tensor: &Tensor) -> Self {
        let steps = |axis: usize| axis + 1 < tensor.shape().len() && tensor.shape()[axis] != 1;
        let stride = |axis: usize| if steps(axis) { tensor.strides()[axis] } else { 1024 };
        Self { values, token_stride: stride(0), head_stride: stride(1) }
    }

    /// Whether every row starts at a multiple of `count` elements of `size` bytes.
    pub(super) fn is_aligned(&self, count: usize, size: usize) -> bool {
        (self.values as usize).is_multiple_of(count * size)
            && (self.token_stride | self.head_stride).is_multiple_of(count)
    }
}
