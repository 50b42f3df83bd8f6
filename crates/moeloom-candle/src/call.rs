//! One call into moeloom: candle's tensors borrowed in place, and results in candle's memory.

use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::allocation::try_zeroed_vec;
use candle_core::{
    CpuStorage, DType, Device, Error, Result, Shape, Storage, Tensor, op::BackpropOp,
};
use moeloom_autograd::{self as loom, Allocator, Owner};

/// A tensor, and the name that errors give it.
pub(crate) type Named<'a> = (&'static str, &'a Tensor);

/// Views of a call's inputs, which must not outlive it.
pub(crate) struct Borrowed(Vec<(&'static str, loom::Tensor)>);

impl Borrowed {
    pub(crate) fn optional(&self, name: &str) -> Option<loom::Tensor> {
        self.0.iter().find(|(known, _)| *known == name).map(|(_, tensor)| tensor.clone())
    }

    pub(crate) fn get(&self, name: &'static str) -> loom::Result<loom::Tensor> {
        self.optional(name).ok_or_else(|| loom::Error::invalid(name, "a tensor", "missing"))
    }
}

/// New contiguous memory of candle's.
pub(crate) struct Output {
    pub(crate) storage: Storage,
    pub(crate) shape: Shape,
    /// Whether the result is the transpose of these matrices, as a transposed weight's gradient is.
    transposed: bool,
}

impl Output {
    /// One element, whose value nothing reads.
    pub(crate) fn placeholder(device: &Device) -> Result<Self> {
        let (storage, _) = new_storage(device, 1, loom::DType::F32).map_err(Error::wrap)?;
        Ok(Self { storage, shape: 1.into(), transposed: false })
    }

    pub(crate) fn into_tensor(self) -> Result<Tensor> {
        let tensor = Tensor::from_storage(self.storage, self.shape, BackpropOp::none(), false);
        if self.transposed { tensor.transpose(1, 2) } else { Ok(tensor) }
    }
}

/// Returns the storage and its address.
fn new_storage(
    device: &Device,
    elements: usize,
    dtype: loom::DType,
) -> loom::Result<(Storage, usize)> {
    fn on_cpu<T: bytemuck::Zeroable>(
        elements: usize,
        wrap: fn(Vec<T>) -> CpuStorage,
    ) -> Option<(Storage, usize)> {
        let mut values = try_zeroed_vec::<T>(elements).ok()?;
        let address = values.as_mut_ptr().expose_provenance();
        Some((Storage::Cpu(wrap(values)), address))
    }
    let made = match (device, dtype) {
        (_, dtype) if !is_candles(dtype) => {
            return Err(loom::Error::dtype("result", "f32, f16, bf16 or u32", dtype));
        }
        #[cfg(feature = "cuda")]
        (Device::Cuda(gpu), _) => crate::cuda::new_storage(gpu, elements, dtype),
        (_, loom::DType::F16) => on_cpu::<half::f16>(elements, CpuStorage::F16),
        (_, loom::DType::BF16) => on_cpu::<half::bf16>(elements, CpuStorage::BF16),
        (_, loom::DType::U32) => on_cpu(elements, CpuStorage::U32),
        _ => on_cpu(elements, CpuStorage::F32),
    };
    made.ok_or_else(|| loom::Error::OutOfMemory {
        device: format!("{:?}", device.location()),
        bytes: elements * dtype.size(),
    })
}

/// Whether a tensor of this dtype can be a result. The others are scratch.
fn is_candles(dtype: loom::DType) -> bool {
    dtype.is_float() || dtype == loom::DType::U32
}

/// Owns candle's memory until it becomes an [`Output`].
struct Allocation {
    storage: Mutex<Option<Storage>>,
    shape: loom::Shape,
}

struct CandleAllocator {
    device: Device,
    /// The same device with moeloom's own allocator, which reuses large blocks of scratch.
    plain: loom::Device,
}

// SAFETY: the memory is fresh and its alignment is checked. Both libraries free GPU memory in the
// order of the one stream.
unsafe impl Allocator for CandleAllocator {
    fn allocate(&self, shape: &loom::Shape, dtype: loom::DType) -> loom::Result<(usize, Owner)> {
        if is_candles(dtype) {
            let (storage, address) = new_storage(&self.device, shape.elements(), dtype)?;
            if address.is_multiple_of(16) {
                let storage = Mutex::new(Some(storage));
                return Ok((address, Box::new(Allocation { storage, shape: shape.clone() })));
            }
        }
        let own = loom::Tensor::empty(shape, dtype, &self.plain)?;
        Ok((own.address(), Box::new(own)))
    }
}

/// Takes the memory of `tensor`, which nothing may use afterwards. A mere view of it is copied.
fn hand_over(tensor: &loom::Tensor, device: &Device) -> loom::Result<Output> {
    let take = |view: &loom::Tensor, transposed| {
        let owner = view
            .owner::<Allocation>()
            .filter(|owner| owner.shape == *view.shape() && view.is_contiguous())?;
        let storage = owner.storage.lock().unwrap_or_else(PoisonError::into_inner).take()?;
        Some(Output { storage, shape: view.shape()[..].into(), transposed })
    };
    if let Some(whole) = take(tensor, false).or_else(|| take(&tensor.transpose(1, 2).ok()?, true)) {
        return Ok(whole);
    }
    let (shape, dtype) = (Shape::from(&tensor.shape()[..]), tensor.dtype());
    let (storage, address) = new_storage(device, shape.elem_count(), dtype)?;
    let layout = candle_core::Layout::contiguous(&shape);
    // SAFETY: `storage` is fresh, has this layout, and outlives the view.
    let target = unsafe { view(address, &layout, dtype, tensor.device()) }?;
    loom::copy(tensor, &target).map(|()| Output { storage, shape, transposed: false })
}

/// # Safety
///
/// That of [`loom::Tensor::from_foreign`], for the storage at `address` and while the view lives.
unsafe fn view(
    address: usize,
    layout: &candle_core::Layout,
    dtype: loom::DType,
    device: &loom::Device,
) -> loom::Result<loom::Tensor> {
    let first = address + layout.start_offset() * dtype.size();
    // SAFETY: candle keeps a layout inside its storage, and the caller promises the rest.
    unsafe {
        loom::Tensor::from_foreign(
            first,
            layout.dims(),
            layout.stride(),
            dtype,
            device,
            Box::new(()),
        )
    }
}

fn our_dtype((name, tensor): Named<'_>) -> Result<loom::DType> {
    Ok(match tensor.dtype() {
        DType::F32 => loom::DType::F32,
        DType::F16 => loom::DType::F16,
        DType::BF16 => loom::DType::BF16,
        DType::U32 => loom::DType::U32,
        other => {
            candle_core::bail!("`{name}` has dtype {}, expected f32, f16 or bf16", other.as_str())
        }
    })
}

/// What must live until the work on a storage is queued.
pub(crate) type Guard<'a> = Option<Box<dyn Send + 'a>>;

fn address_of<'a>(
    name: &str,
    storage: &'a Storage,
    backend: &'a Backend,
) -> Result<(usize, Guard<'a>)> {
    let address = match (storage, backend) {
        (Storage::Cpu(CpuStorage::F32(values)), _) => values.as_ptr().expose_provenance(),
        (Storage::Cpu(CpuStorage::F16(values)), _) => values.as_ptr().expose_provenance(),
        (Storage::Cpu(CpuStorage::BF16(values)), _) => values.as_ptr().expose_provenance(),
        (Storage::Cpu(CpuStorage::U32(values)), _) => values.as_ptr().expose_provenance(),
        #[cfg(feature = "cuda")]
        (Storage::Cuda(storage), Backend::Cuda(gpu)) => return gpu.read(name, storage),
        _ => candle_core::bail!("`{name}` has a storage that moeloom cannot read"),
    };
    Ok((address, None))
}

/// Where a call runs.
enum Backend {
    Cpu,
    #[cfg(feature = "cuda")]
    Cuda(crate::cuda::Gpu),
}

impl Backend {
    fn of(device: &Device) -> Result<Self> {
        match device {
            Device::Cpu => Ok(Self::Cpu),
            #[cfg(feature = "cuda")]
            Device::Cuda(gpu) => crate::cuda::Gpu::of(gpu).map(Self::Cuda),
            _ => candle_core::bail!(
                "`tokens` is on {:?}, expected the CPU, or CUDA with moeloom-candle's `cuda` feature",
                device.location()
            ),
        }
    }

    fn device(&self) -> loom::Device {
        match self {
            Self::Cpu => loom::Device::cpu(),
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => gpu.device.clone(),
        }
    }

    /// Tells candle's other streams that the work queued so far writes `output`.
    fn finish(&self, output: Output) -> Output {
        match self {
            Self::Cpu => output,
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => gpu.wrote(output),
        }
    }
}

/// Runs `work` on the device of the first input. It must keep no tensor but its distinct results.
pub(crate) fn call(
    inputs: &[Named<'_>],
    work: impl FnOnce(&Borrowed) -> loom::Result<Vec<loom::Tensor>>,
) -> Result<Vec<Output>> {
    let device = inputs[0].1.device();
    let backend = Backend::of(device)?;
    let allocator = CandleAllocator { device: device.clone(), plain: backend.device() };
    let ours = backend.device().with_allocator(Arc::new(allocator));
    let locked: Vec<_> = inputs.iter().map(|(_, tensor)| tensor.storage_and_layout()).collect();
    let (mut views, mut guards) = (Vec::new(), Vec::new());
    for (&(name, tensor), (storage, layout)) in inputs.iter().zip(&locked) {
        if !tensor.device().same_device(device) {
            let (actual, expected) = (tensor.device().location(), device.location());
            candle_core::bail!(
                "`{name}` is on {actual:?}, expected the tokens' device {expected:?}"
            );
        }
        let dtype = our_dtype((name, tensor))?;
        let (address, guard) = address_of(name, storage, &backend)?;
        guards.push(guard);
        // SAFETY: the read lock keeps the storage alive and unchanged for longer than the view, which
        // is only read. candle frees GPU memory in stream order.
        views.push((name, unsafe { view(address, layout, dtype, &ours) }.map_err(Error::wrap)?));
    }
    let results = work(&Borrowed(views)).map_err(Error::wrap)?;
    let finish = |result| {
        hand_over(result, device).map(|output| backend.finish(output)).map_err(Error::wrap)
    };
    results.iter().map(finish).collect()
}
