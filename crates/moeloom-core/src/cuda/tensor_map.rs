//! Descriptors for Hopper's tensor memory accelerator.

use cudarc::driver::sys;

use super::{CudaDevice, check};
use crate::{DType, Error, Result};

/// A `CUtensorMap`: how to copy boxes of a tensor to shared memory.
#[derive(Clone, Copy)]
#[repr(C, align(128))]
pub struct TensorMap([u64; 16]);

impl TensorMap {
    /// Fills a kernel argument that the launch does not use.
    pub const UNUSED: Self = Self([0; 16]);
}

impl CudaDevice {
    /// Describes floating-point elements at `address`, copied in the 128-byte swizzle.
    ///
    /// `extents` and `tile` list the dense dimension first, and `strides` gives the other two in
    /// elements. The address and the strides must be multiples of 16 bytes, and `tile[0]` at most
    /// 128 bytes. Elements outside the extents read as 0.
    pub fn tensor_map(
        &self,
        address: u64,
        dtype: DType,
        extents: [usize; 3],
        strides: [usize; 2],
        tile: [usize; 3],
    ) -> Result<TensorMap> {
        use sys::CUtensorMapDataType::*;
        let element = match dtype {
            DType::F32 => CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
            DType::F16 => CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            DType::BF16 => CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            other => return Err(Error::dtype("dtype", "f32, f16 or bf16", other)),
        };
        let _entered = self.context.enter()?;
        let mut map = TensorMap::UNUSED;
        // SAFETY: `map` has the size and alignment of a `CUtensorMap`, and the arrays have the
        // lengths that rank 3 needs. The call only encodes the address.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                (&raw mut map).cast(),
                element,
                3,
                address as *mut _,
                extents.map(|extent| extent as u64).as_ptr(),
                strides.map(|stride| (stride as u64).saturating_mul(dtype.size() as u64)).as_ptr(),
                tile.map(|extent| extent as u32).as_ptr(),
                [1; 3].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        check(status, format_args!("describe a tensor of {extents:?} with strides {strides:?}"))?;
        Ok(map)
    }
}
