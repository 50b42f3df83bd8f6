//! The parts of PyTorch that a call uses, looked up once.

use moeloom_autograd::DType;
use pyo3::{prelude::*, sync::PyOnceLock, types::PyDict};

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

pub(crate) struct Torch {
    module: Py<PyModule>,
    empty: Py<PyAny>,
    dtypes: Vec<(DType, Py<PyAny>)>,
}

impl Torch {
    pub(crate) fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let module = py.import("torch")?;
            let find = |name| module.getattr(name).map(Bound::unbind);
            let dtypes = DTYPES
                .iter()
                .map(|&(dtype, name)| Ok((dtype, find(name)?)))
                .collect::<PyResult<_>>()?;
            Ok(Self { empty: find("empty")?, dtypes, module: module.unbind() })
        })
    }

    pub(crate) fn dtype_of(&self, dtype: &Bound<'_, PyAny>) -> Option<DType> {
        self.dtypes.iter().find(|(_, theirs)| dtype.is(theirs)).map(|(ours, _)| *ours)
    }

    pub(crate) fn empty<'py>(
        &self,
        shape: &[usize],
        dtype: DType,
        device: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = device.py();
        let options = PyDict::new(py);
        let theirs = self.dtypes.iter().find(|(ours, _)| *ours == dtype).map(|(_, theirs)| theirs);
        options.set_item(pyo3::intern!(py, "dtype"), theirs)?;
        options.set_item(pyo3::intern!(py, "device"), device)?;
        self.empty.bind(py).call((shape,), Some(&options))
    }

    /// The `CUstream` that PyTorch is queuing GPU `ordinal`'s work on.
    pub(crate) fn current_stream(&self, py: Python<'_>, ordinal: usize) -> PyResult<usize> {
        // `torch.cuda.current_stream` builds an object, which costs more than a kernel launch.
        let internals = self.module.bind(py).getattr(pyo3::intern!(py, "_C"))?;
        internals
            .call_method1(pyo3::intern!(py, "_cuda_getCurrentRawStream"), (ordinal,))?
            .extract()
    }
}
