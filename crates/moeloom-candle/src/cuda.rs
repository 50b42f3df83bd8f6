//! candle's CUDA streams and memory.

use std::{cell::RefCell, sync::Arc};

use candle_core::{
    CudaDevice, CudaStorage, Error, Result, Storage,
    cuda::{
        CudaStorageSlice,
        cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DeviceRepr},
    },
};
use moeloom_autograd::{self as loom, DType};

use crate::call::{Guard, Output};

/// One of candle's streams, as a moeloom device.
#[derive(Clone)]
pub(crate) struct Gpu {
    /// Dropped before the stream that it borrows.
    pub(crate) device: loom::Device,
    stream: Arc<CudaStream>,
}

thread_local! {
    /// candle's default handle names a different stream in each thread, and each stream needs the
    /// counters of a device of its own.
    static KNOWN: RefCell<Vec<Gpu>> = RefCell::default();
}

/// Evaluates `$body` with `$slice` bound to the slice of any dtype that moeloom takes.
macro_rules! with_slice {
    ($storage:expr, $slice:ident => $body:expr) => {
        match $storage {
            CudaStorageSlice::F32($slice) => Some($body),
            CudaStorageSlice::F16($slice) => Some($body),
            CudaStorageSlice::BF16($slice) => Some($body),
            CudaStorageSlice::U32($slice) => Some($body),
            _ => None,
        }
    };
}

impl Gpu {
    pub(crate) fn of(device: &CudaDevice) -> Result<Self> {
        let stream = device.cuda_stream();
        let key = |stream: &CudaStream| (stream.context().ordinal(), stream.cu_stream() as usize);
        KNOWN.with_borrow_mut(|known| {
            if let Some(gpu) = known.iter().find(|gpu| key(&gpu.stream) == key(&stream)) {
                return Ok(Self { device: gpu.device.clone(), stream });
            }
            let (ordinal, handle) = key(&stream);
            // SAFETY: candle uses the primary context, and `KNOWN` keeps the stream for longer than
            // any call. The documentation passes on the rule about graphs.
            let device = unsafe { loom::cuda::CudaDevice::from_foreign_stream(ordinal, handle) };
            let gpu = Self { device: device.map_err(Error::wrap)?, stream };
            known.push(gpu.clone());
            Ok(gpu)
        })
    }

    /// The address of `storage`. Dropping the guard tells candle's other streams of the read.
    pub(crate) fn read<'a>(
        &'a self,
        name: &str,
        storage: &'a CudaStorage,
    ) -> Result<(usize, Guard<'a>)> {
        let found = with_slice!(&storage.slice, slice => slice.device_ptr(&self.stream));
        let (address, guard) =
            found.ok_or_else(|| Error::msg(format!("`{name}` has an unsupported dtype")))?;
        Ok((address as usize, Some(Box::new(guard))))
    }

    /// Tells candle's other streams that the work queued so far writes `output`.
    pub(crate) fn wrote(&self, mut output: Output) -> Output {
        if let Storage::Cuda(storage) = &mut output.storage {
            with_slice!(&mut storage.slice, slice => drop(slice.device_ptr_mut(&self.stream)));
        }
        output
    }
}

/// Storage for `elements` of f16, bf16, u32 or else f32, and its address.
pub(crate) fn new_storage(
    device: &CudaDevice,
    elements: usize,
    dtype: DType,
) -> Option<(Storage, usize)> {
    fn make<T: DeviceRepr>(
        device: &CudaDevice,
        elements: usize,
        wrap: fn(CudaSlice<T>) -> CudaStorageSlice,
    ) -> Option<(Storage, usize)> {
        // SAFETY: any bits are a value of these types, and an operator writes all of its result.
        let slice = unsafe { device.alloc::<T>(elements) }.ok()?;
        let address = slice.device_ptr(&device.cuda_stream()).0 as usize;
        Some((Storage::Cuda(CudaStorage { slice: wrap(slice), device: device.clone() }), address))
    }
    match dtype {
        DType::F16 => make(device, elements, CudaStorageSlice::F16),
        DType::BF16 => make(device, elements, CudaStorageSlice::BF16),
        DType::U32 => make(device, elements, CudaStorageSlice::U32),
        _ => make(device, elements, CudaStorageSlice::F32),
    }
}
