//! The parts of PyTorch that a call uses, looked up once.

use moeloom_autograd::DType;
use pyo3::{
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{PyFloat, PyInt, PyString, PyTuple},
};

use crate::call::Object;

/// PyTorch has next to no u32 operators, so ids go out as int32. The first match counts both ways.
const DTYPES: [(DType, &str); 7] = [
    (DType::BF16, "bfloat16"),
    (DType::F32, "float32"),
    (DType::F16, "float16"),
    (DType::I64, "int64"),
    (DType::I32, "int32"),
    (DType::U8, "uint8"),
    (DType::U32, "int32"),
];

/// The functions of `torch._C` that are true while something watches or changes operators' calls.
const OBSERVERS: [&str; 6] = [
    "_is_any_autocast_enabled",
    "_len_torch_dispatch_stack",
    "_is_torch_function_mode_enabled",
    "_are_functorch_transforms_active",
    "_is_tracing",
    "_autograd._profiler_enabled",
];

pub(crate) struct Torch {
    internals: Py<PyAny>,
    tensor: Py<PyAny>,
    parameter: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    /// `None` if this version of PyTorch lacks one.
    observers: Option<Vec<Py<PyAny>>>,
    dtypes: Vec<(DType, Py<PyAny>)>,
    pub(crate) fp8: Py<PyAny>,
}

impl Torch {
    pub(crate) fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let module = py.import("torch")?.into_any();
            let find = |path: &str| {
                path.split('.')
                    .try_fold(module.clone(), |at, name| at.getattr(name))
                    .map(Bound::unbind)
            };
            let dtypes = DTYPES.iter().map(|&(dtype, name)| Ok((dtype, find(name)?)));
            Ok(Self {
                internals: find("_C")?,
                tensor: find("Tensor")?,
                parameter: find("nn.Parameter")?,
                is_grad_enabled: find("is_grad_enabled")?,
                observers: OBSERVERS.iter().map(|name| find(&format!("_C.{name}")).ok()).collect(),
                dtypes: dtypes.collect::<PyResult<_>>()?,
                fp8: find("float8_e4m3fn")?,
            })
        })
    }

    pub(crate) fn our_dtype(&self, dtype: &Object<'_>) -> Option<DType> {
        self.dtypes.iter().find(|(_, theirs)| dtype.is(theirs)).map(|(ours, _)| *ours)
    }

    pub(crate) fn their_dtype(&self, dtype: DType) -> Option<&Py<PyAny>> {
        self.dtypes.iter().find(|(ours, _)| *ours == dtype).map(|(_, theirs)| theirs)
    }

    pub(crate) fn is_tensor(&self, object: &Object<'_>) -> PyResult<bool> {
        Ok(self.is_ordinary(object) || object.is_instance(self.tensor.bind(object.py()))?)
    }

    /// Whether `object` is a tensor of no subclass that could override an operator.
    fn is_ordinary(&self, object: &Object<'_>) -> bool {
        let class = object.get_type_ptr().cast();
        class == self.tensor.as_ptr() || class == self.parameter.as_ptr()
    }

    /// The `CUstream` that PyTorch is queuing GPU `ordinal`'s work on.
    pub(crate) fn current_stream(&self, py: Python<'_>, ordinal: usize) -> PyResult<usize> {
        // `torch.cuda.current_stream` builds an object, which costs more than a kernel launch.
        let function = intern!(py, "_cuda_getCurrentRawStream");
        self.internals.bind(py).call_method1(function, (ordinal,))?.extract()
    }
}

/// Whether PyTorch's dispatcher would only hand `arguments` to the native function, unseen.
#[pyfunction]
pub(crate) fn is_direct(arguments: &Bound<'_, PyTuple>) -> PyResult<bool> {
    let py = arguments.py();
    let torch = Torch::get(py)?;
    let Some(observers) = &torch.observers else { return Ok(false) };
    for is_active in observers {
        if is_active.bind(py).call0()?.is_truthy()? {
            return Ok(false);
        }
    }
    let records = torch.is_grad_enabled.bind(py).call0()?.is_truthy()?;
    for argument in arguments.iter_borrowed() {
        let has = |flag| argument.getattr(flag)?.is_truthy();
        let is_direct = if torch.is_ordinary(&argument) {
            (has(intern!(py, "is_cuda"))? || has(intern!(py, "is_cpu"))?)
                && !(records && has(intern!(py, "requires_grad"))?)
                && !argument.call_method0(intern!(py, "is_neg"))?.is_truthy()?
        } else {
            is_scalar(&argument)
        };
        if !is_direct {
            return Ok(false);
        }
    }
    Ok(true)
}

fn is_scalar(object: &Object<'_>) -> bool {
    object.is_none()
        || object.is_instance_of::<PyInt>()
        || object.is_instance_of::<PyFloat>()
        || object.is_instance_of::<PyString>()
}
