//! Mirrors `Heads` of `common/heads.cuh`.

use moeloom_core::{Result, Tensor, cuda::Access};

/// A `[tokens, heads, width]` tensor that is dense along its width.
#[derive(Clone, Copy)]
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

    /// A dimension of extent 1 may have any stride, so it gets one that suits every kernel.
    fn at(values: u64, tensor: &Tensor) -> Self {
        let stride =
            |axis: usize| if tensor.shape()[axis] == 1 { 1024 } else { tensor.strides()[axis] };
        Self { values, token_stride: stride(0), head_stride: stride(1) }
    }

    /// Whether every row starts at a multiple of `count` elements of `size` bytes.
    pub(super) fn is_aligned(&self, count: usize, size: usize) -> bool {
        (self.values as usize).is_multiple_of(count * size)
            && (self.token_stride | self.head_stride).is_multiple_of(count)
    }
}
