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
    types::{IntoPyDict, PyTuple},
};

use smallvec::SmallVec;

use crate::{threads::on_torch_threads, torch::Torch};

pub(crate) type Object<'py> = Bound<'py, PyAny>;

/// Marks a tensor that the call made, which can be returned as it is.
struct Allocation {
    tensor: Py<PyAny>,
    shape: Shape,
    dtype: DType,
}

/// Python's own exception, such as `OutOfMemoryError`, to raise in place of a call's error.
#[derive(Clone, Default)]
pub(crate) struct Failure(Arc<Mutex<Option<PyErr>>>);

impl Failure {
    pub(crate) fn set(&self, error: PyErr) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(error);
    }

    fn take(&self) -> Option<PyErr> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

struct TorchAllocator {
    /// A tensor on the call's device. Its `new_empty` is quicker than `torch.empty`.
    model: Py<PyAny>,
    /// The model's, which `new_empty` need not be told.
    dtype: DType,
    failure: Failure,
}

impl TorchAllocator {
    fn empty<'py>(&self, py: Python<'py>, shape: &[usize], dtype: DType) -> PyResult<Object<'py>> {
        let name_dtype =
            || [(intern!(py, "dtype"), Torch::get(py)?.their_dtype(dtype))].into_py_dict(py);
        let options = (self.dtype != dtype).then(name_dtype).transpose()?;
        // PyTorch reads separate extents faster than one tuple of them.
        let shape =
            if shape.is_empty() { ((),).into_pyobject(py)? } else { PyTuple::new(py, shape)? };
        self.model.bind(py).call_method(intern!(py, "new_empty"), shape, options.as_ref())
    }

    fn device_name(&self, py: Python<'_>) -> String {
        self.model
            .getattr(py, "device")
            .map_or_else(|error| error.to_string(), |name| name.to_string())
    }
}

// SAFETY: `new_empty` gives fresh memory aligned to 64 bytes or more, and reuses GPU memory in the
// order of the current stream, which is the device's.
unsafe impl Allocator for TorchAllocator {
    fn allocate(&self, shape: &Shape, dtype: DType) -> Result<(usize, Owner)> {
        Python::attach(|py| {
            let attempt = self.empty(py, shape, dtype).and_then(|tensor| {
                let address = address_of(&tensor)?;
                let owner: Owner =
                    Box::new(Allocation { tensor: tensor.unbind(), shape: shape.clone(), dtype });
                Ok((address, owner))
            });
            attempt.map_err(|error| {
                self.failure.set(error);
                let bytes = shape.elements() * dtype.size();
                Error::OutOfMemory { device: self.device_name(py), bytes }
            })
        })
    }
}

pub(crate) fn raise(error: Error) -> PyErr {
    match error {
        Error::DType { .. } => PyTypeError::new_err(error.to_string()),
        Error::Cuda { .. }
        | Error::CudaUnavailable { .. }
        | Error::Fault { .. }
        | Error::Communication { .. } => PyRuntimeError::new_err(error.to_string()),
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
    torch: &'static Torch,
    index: isize,
    device: Device,
    allocator: Arc<TorchAllocator>,
}

impl<'py> Call<'py> {
    /// Starts a call, and borrows its first argument.
    pub(crate) fn new(name: &'static str, first: &Object<'py>) -> PyResult<(Self, Tensor)> {
        let (py, torch) = (first.py(), Torch::get(first.py())?);
        let dtype = our_dtype(name, first)?;
        let index = first.call_method0(intern!(py, "get_device"))?.extract()?;
        let model = first.clone().unbind();
        let allocator = Arc::new(TorchAllocator { model, dtype, failure: Failure::default() });
        let device = current_device(py, index)?.with_allocator(allocator.clone());
        let call = Self { py, torch, index, device, allocator };
        call.view(name, first, dtype).map(|first| (call, first))
    }

    pub(crate) fn failure(&self) -> Failure {
        self.allocator.failure.clone()
    }

    /// Borrows a CPU or CUDA tensor.
    pub(crate) fn borrow(&self, name: &'static str, tensor: &Object<'py>) -> PyResult<Tensor> {
        self.borrow_as(name, tensor, our_dtype(name, tensor)?)
    }

    /// Borrows the bytes of an FP8 tensor.
    pub(crate) fn borrow_fp8(&self, name: &'static str, tensor: &Object<'py>) -> PyResult<Tensor> {
        let theirs = dtype_of(name, tensor)?;
        if !theirs.is(&self.torch.fp8) {
            return Err(PyTypeError::new_err(format!(
                "`{name}` has dtype {theirs}, expected torch.float8_e4m3fn as it has scales"
            )));
        }
        self.borrow_as(name, tensor, DType::U8)
    }

    fn borrow_as(
        &self,
        name: &'static str,
        tensor: &Object<'py>,
        dtype: DType,
    ) -> PyResult<Tensor> {
        let py = self.py;
        if tensor.call_method0(intern!(py, "get_device"))?.extract::<isize>()? != self.index {
            let expected = self.allocator.device_name(py);
            return Err(raise(Error::device(name, expected, tensor.getattr("device")?)));
        }
        self.view(name, tensor, dtype)
    }

    /// `tensor` is on the call's device, and its elements have the size of `dtype`.
    fn view(&self, name: &'static str, tensor: &Object<'py>, dtype: DType) -> PyResult<Tensor> {
        let py = self.py;
        let shape = sizes(&tensor.getattr(intern!(py, "shape"))?)?;
        let strides = sizes(&tensor.call_method0(intern!(py, "stride"))?)?;
        let address = address_of(tensor)?;
        if address == 0 && !shape.contains(&0) {
            return Err(raise(Error::invalid(name, "a tensor with memory", "one with no storage")));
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
    ) -> Tensors {
        let whole = || work()?.into_iter().map(into_allocation).collect::<Result<Vec<_>>>();
        let outcome =
            if self.device.is_cpu() { self.py.detach(|| on_torch_threads(whole)) } else { whole() };
        let failure = |error| self.allocator.failure.take().unwrap_or_else(|| raise(error));
        let hand_over = |(tensor, transposed): &(Tensor, bool)| {
            let theirs = allocation(self.py, tensor)?;
            if *transposed {
                // In place, so that autograd gets a tensor that it may keep and not a view.
                theirs.call_method1(intern!(self.py, "transpose_"), (1, 2))?;
            }
            Ok(theirs.unbind())
        };
        outcome.map_err(failure)?.iter().map(hand_over).collect()
    }
}

fn our_dtype(name: &'static str, tensor: &Object<'_>) -> PyResult<DType> {
    let (torch, theirs) = (Torch::get(tensor.py())?, dtype_of(name, tensor)?);
    torch.our_dtype(&theirs).ok_or_else(|| {
        let remedy = if theirs.is(&torch.fp8) { " without scales" } else { "" };
        PyTypeError::new_err(format!(
            "`{name}` has dtype {theirs}, which moeloom does not support{remedy}"
        ))
    })
}

fn dtype_of<'py>(name: &'static str, tensor: &Object<'py>) -> PyResult<Object<'py>> {
    if !Torch::get(tensor.py())?.is_tensor(tensor)? {
        let class = tensor.get_type().name()?;
        return Err(PyTypeError::new_err(format!("`{name}` is a {class}, expected a tensor")));
    }
    tensor.getattr(intern!(tensor.py(), "dtype"))
}

fn address_of(tensor: &Object<'_>) -> PyResult<usize> {
    tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract::<u64>().map(|at| at as usize)
}

/// Extents or strides, which are never negative. Python converts to a signed integer faster.
fn sizes(tuple: &Object<'_>) -> PyResult<SmallVec<[usize; 4]>> {
    tuple
        .cast::<PyTuple>()?
        .iter_borrowed()
        .map(|size| size.extract().map(isize::unsigned_abs))
        .collect()
}

/// The PyTorch tensor that the call allocated for `tensor`.
pub(crate) fn allocation<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Object<'py>> {
    let foreign = || PyRuntimeError::new_err(format!("{tensor:?} is not from PyTorch's allocator"));
    Ok(tensor.owner::<Allocation>().ok_or_else(foreign)?.tensor.bind(py).clone())
}

/// A whole allocation that holds `tensor`, and whether as its transpose. Any other view is copied.
fn into_allocation(tensor: Tensor) -> Result<(Tensor, bool)> {
    let is_whole = |view: &Tensor| {
        let fits = |owner: &Allocation| owner.shape == *view.shape() && owner.dtype == view.dtype();
        view.owner().is_some_and(fits) && view.is_contiguous()
    };
    if is_whole(&tensor) {
        return Ok((tensor, false));
    }
    if tensor.transpose(1, 2).is_ok_and(|transposed| is_whole(&transposed)) {
        return Ok((tensor, true));
    }
    let whole = Tensor::empty(tensor.shape(), tensor.dtype(), tensor.device())?;
    copy(&tensor, &whole).map(|()| (whole, false))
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
        let ($call, $first) = $crate::call::Call::new(stringify!($first), $first)?;
        $(let $rest = $call.borrow(stringify!($rest), $rest)?;)*
    };
}
pub(crate) use borrow;

/// What every function returns: its new tensors.
pub(crate) type Tensors = PyResult<Vec<Py<PyAny>>>;
