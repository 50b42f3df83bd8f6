//! One call from Python: its borrowed arguments, its allocations and its errors.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::{Arc, Mutex, PoisonError},
};

use moeloom_autograd::{
    Allocator, DType, Device, Error, Owner, Result, Shape, Tensor, copy, cuda::CudaDevice,
};
use pyo3::{
    exceptions::{PyRuntimeError, PyTypeError, PyValueError},
    intern,
    prelude::*,
};

use crate::torch::Torch;

pub(crate) type Object<'py> = Bound<'py, PyAny>;

/// Marks a tensor that the call made, which can be returned as it is.
struct Allocation {
    tensor: Py<PyAny>,
    shape: Shape,
    dtype: DType,
}

struct TorchAllocator {
    device: Py<PyAny>,
    /// PyTorch's own exception, such as `OutOfMemoryError`, to raise in place of ours.
    failure: Mutex<Option<PyErr>>,
}

// SAFETY: `torch.empty` gives fresh memory aligned to 64 bytes or more, and reuses GPU memory in the
// order of the current stream, which is the device's.
unsafe impl Allocator for TorchAllocator {
    fn allocate(&self, shape: &Shape, dtype: DType) -> Result<(usize, Owner)> {
        let attempt = Python::attach(|py| {
            let tensor = Torch::get(py)?.empty(shape, dtype, self.device.bind(py))?;
            let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
            let owner: Owner =
                Box::new(Allocation { tensor: tensor.unbind(), shape: shape.clone(), dtype });
            Ok((address, owner))
        });
        attempt.map_err(|error| {
            *self.failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(error);
            Error::OutOfMemory {
                device: self.device.to_string(),
                bytes: shape.elements() * dtype.size(),
            }
        })
    }
}

fn raise(error: Error) -> PyErr {
    match error {
        Error::DType { .. } => PyTypeError::new_err(error.to_string()),
        Error::Cuda { .. } | Error::CudaUnavailable { .. } | Error::Fault { .. } => {
            PyRuntimeError::new_err(error.to_string())
        }
        _ => PyValueError::new_err(error.to_string()),
    }
}

/// The device for PyTorch's current stream on GPU `index`, or the CPU for a negative one.
fn current_device(py: Python<'_>, index: isize) -> PyResult<Device> {
    static STREAMS: Mutex<BTreeMap<(usize, usize), Device>> = Mutex::new(BTreeMap::new());
    let Ok(ordinal) = usize::try_from(index) else { return Ok(Device::cpu()) };
    let stream = Torch::get(py)?.current_stream(py, ordinal)?;
    match STREAMS.lock().unwrap_or_else(PoisonError::into_inner).entry((ordinal, stream)) {
        Entry::Occupied(known) => Ok(known.get().clone()),
        Entry::Vacant(unknown) => {
            // SAFETY: PyTorch's streams are of the primary context and are never destroyed. The
            // package's documentation passes on the rule about graphs.
            let device = unsafe { CudaDevice::from_foreign_stream(ordinal, stream) };
            Ok(unknown.insert(device.map_err(raise)?).clone())
        }
    }
}

/// A call runs on the device of its first argument.
pub(crate) struct Call<'py> {
    py: Python<'py>,
    index: isize,
    device: Device,
    allocator: Arc<TorchAllocator>,
}

impl<'py> Call<'py> {
    pub(crate) fn new(first: &Object<'py>) -> PyResult<Self> {
        let py = first.py();
        let index = first.call_method0(intern!(py, "get_device"))?.extract()?;
        let device = first.getattr(intern!(py, "device"))?.unbind();
        let allocator = Arc::new(TorchAllocator { device, failure: Mutex::default() });
        Ok(Self {
            py,
            index,
            device: current_device(py, index)?.with_allocator(allocator.clone()),
            allocator,
        })
    }

    /// Borrows a tensor that PyTorch's dispatcher has passed to a CPU or CUDA implementation.
    pub(crate) fn borrow(&self, name: &'static str, tensor: &Object<'py>) -> PyResult<Tensor> {
        let py = self.py;
        if tensor.call_method0(intern!(py, "get_device"))?.extract::<isize>()? != self.index {
            return Err(raise(Error::device(
                name,
                &self.allocator.device,
                tensor.getattr("device")?,
            )));
        }
        let theirs = tensor.getattr(intern!(py, "dtype"))?;
        let unsupported = || {
            PyTypeError::new_err(format!(
                "`{name}` has dtype {theirs}, which moeloom does not support"
            ))
        };
        let dtype = Torch::get(py)?.dtype_of(&theirs).ok_or_else(unsupported)?;
        let shape: Vec<usize> = tensor.getattr(intern!(py, "shape"))?.extract()?;
        let strides: Vec<usize> = tensor.call_method0(intern!(py, "stride"))?.extract()?;
        let address: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        if address == 0 && !shape.contains(&0) {
            return Err(raise(Error::invalid(
                name,
                "a tensor with memory",
                "one whose storage was freed",
            )));
        }
        let owner = Box::new(tensor.clone().unbind());
        // SAFETY: the owner keeps the tensor's memory, which PyTorch frees in stream order. As with
        // its own operators, the caller must not change a tensor from another thread meanwhile.
        // The operators that write to an argument have checked that it overlaps no other.
        unsafe { Tensor::from_foreign(address, &shape, &strides, dtype, &self.device, owner) }
            .map_err(raise)
    }

    /// Runs `work` and hands its tensors to PyTorch. Other threads may run beside CPU work.
    pub(crate) fn run<R: IntoIterator<Item = Tensor>>(
        &self,
        work: impl FnOnce() -> Result<R> + Send,
    ) -> PyResult<Vec<Py<PyAny>>> {
        let whole = || work()?.into_iter().map(into_allocation).collect::<Result<Vec<_>>>();
        let outcome = if self.device.is_cpu() { self.py.detach(whole) } else { whole() };
        let failure =
            || self.allocator.failure.lock().unwrap_or_else(PoisonError::into_inner).take();
        let tensors = outcome.map_err(|error| failure().unwrap_or_else(|| raise(error)))?;
        Ok(tensors
            .iter()
            .filter_map(Tensor::owner::<Allocation>)
            .map(|owner| owner.tensor.clone_ref(self.py))
            .collect())
    }
}

/// The tensor if it is a whole allocation, and otherwise a copy that is.
fn into_allocation(tensor: Tensor) -> Result<Tensor> {
    let is_whole =
        |owner: &Allocation| owner.shape == *tensor.shape() && owner.dtype == tensor.dtype();
    if tensor.owner().is_some_and(is_whole) && tensor.is_contiguous() {
        return Ok(tensor);
    }
    let whole = Tensor::empty(tensor.shape(), tensor.dtype(), tensor.device())?;
    copy(&tensor, &whole).map(|()| whole)
}

/// Refuses an argument to be written that shares memory with one to be read.
///
/// Borrowed tensors do not know of each other, so their leases cannot find this.
pub(crate) fn require_apart<'a>(
    name: &'static str,
    written: &Tensor,
    read: impl IntoIterator<Item = &'a Tensor>,
) -> PyResult<()> {
    let span = |tensor: &Tensor| tensor.address()..tensor.address() + tensor.span_bytes();
    let overlaps = |other: &Tensor| {
        span(written).start.max(span(other).start) < span(written).end.min(span(other).end)
    };
    if read.into_iter().any(overlaps) {
        return Err(PyValueError::new_err(format!("`{name}` shares memory with an input")));
    }
    Ok(())
}

/// Starts a [`Call`] as `$call`, and shadows each argument with its borrowed tensor.
macro_rules! borrow {
    ($call:ident: $first:ident $(, $rest:ident)*) => {
        let $call = $crate::call::Call::new($first)?;
        let $first = $call.borrow(stringify!($first), $first)?;
        $(let $rest = $call.borrow(stringify!($rest), $rest)?;)*
    };
}
pub(crate) use borrow;

/// What every function returns: its new tensors.
pub(crate) type Tensors = PyResult<Vec<Py<PyAny>>>;
