//! Mirrors `Parameters` of `common/operands.cuh`.

use moeloom_core::{DType, Result, Tensor, cuda::Access};

/// Contiguous parameters in f32 or in the kernel's dtype.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Parameters {
    values: u64,
    is_f32: u64,
}

impl Parameters {
    pub(super) fn read<'a>(access: &mut Access<'a>, tensor: &'a Tensor) -> Result<Self> {
        Ok(Self { values: access.read(tensor)?, is_f32: (tensor.dtype() == DType::F32).into() })
    }

    /// Whether they can be read as vectors of any size.
    pub(super) fn is_aligned(&self) -> bool {
        self.values.is_multiple_of(16)
    }
}
