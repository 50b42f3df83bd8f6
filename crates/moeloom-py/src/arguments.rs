//! Reading the long argument lists of the layer's operators, in the order of their schemas.

use moeloom_autograd::{Error, QuantizedTensor, Result, Tensor, WeightGradient, Weights};
use pyo3::{exceptions::PyTypeError, prelude::*, types::PyTuple};

use crate::call::{Call, Tensors, raise};

/// The Python names of the arguments that Rust calls something else.
const NAMES: [(&str, &str); 5] = [
    ("tokens", "hidden"),
    ("ids", "expert_ids"),
    ("weights", "expert_weights"),
    ("up", "gate_up"),
    ("bias", "sigmoid.bias"),
];

/// The arguments that are still to be read.
pub(crate) struct Arguments<'a, 'py> {
    pub(crate) call: Call<'py>,
    all: &'a Bound<'py, PyTuple>,
    read: usize,
}

impl<'a, 'py> Arguments<'a, 'py> {
    /// Starts a call on the device of the first argument, and borrows that argument.
    pub(crate) fn new(
        name: &'static str,
        all: &'a Bound<'py, PyTuple>,
    ) -> PyResult<(Self, Tensor)> {
        let (call, first) = Call::new(name, &*all.get_borrowed_item(0)?)?;
        Ok((Self { call, all, read: 1 }, first))
    }

    pub(crate) fn object(&mut self, name: &'static str) -> PyResult<Borrowed<'a, 'py, PyAny>> {
        self.read += 1;
        let missing = |_| PyTypeError::new_err(format!("`{name}` is missing"));
        self.all.get_borrowed_item(self.read - 1).map_err(missing)
    }

    pub(crate) fn tensor(&mut self, name: &'static str) -> PyResult<Tensor> {
        let tensor = self.object(name)?;
        self.call.borrow(name, &tensor)
    }

    pub(crate) fn optional(&mut self, name: &'static str) -> PyResult<Option<Tensor>> {
        let tensor = self.object(name)?;
        (!tensor.is_none()).then(|| self.call.borrow(name, &tensor)).transpose()
    }

    pub(crate) fn value<T: FromPyObject<'a, 'py>>(&mut self, name: &'static str) -> PyResult<T> {
        let value = self.object(name)?;
        value.extract().map_err(|error: T::Error| {
            let reason: PyErr = error.into();
            PyTypeError::new_err(format!("`{name}` is {value:?}: {}", reason.value(value.py())))
        })
    }

    pub(crate) fn count(&mut self, name: &'static str) -> PyResult<usize> {
        let count: i64 = self.value(name)?;
        count.try_into().map_err(|_| raise(Error::invalid(name, "a count", count)))
    }

    /// Two arguments: weights, which may be `None`, and their scales if they are FP8.
    pub(crate) fn weights(
        &mut self,
        [name, scales_name]: [&'static str; 2],
    ) -> PyResult<Option<Weights>> {
        let (values, scales) = (self.object(name)?, self.optional(scales_name)?);
        if values.is_none() {
            return Ok(None);
        }
        let Some(scales) = scales else { return Ok(Some(self.call.borrow(name, &values)?.into())) };
        let weights = QuantizedTensor::from_fp8(self.call.borrow_fp8(name, &values)?, scales);
        let names = [("values", name), ("scales", scales_name)];
        weights.map(|weights| Some(weights.into())).map_err(|error| raise(renamed(error, &names)))
    }

    pub(crate) fn wanted(&mut self) -> PyResult<Wanted<'a>> {
        self.value("wanted").map(Wanted)
    }

    /// [`Call::run`], with Python's names in its errors.
    pub(crate) fn run<R: IntoIterator<Item = Tensor>>(
        &self,
        work: impl FnOnce() -> Result<R> + Send,
    ) -> Tensors {
        self.call.run(|| work().map_err(python_names))
    }
}

/// The names of the arguments whose gradients a backward pass returns, with spaces between them.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a>(&'a str);

impl Wanted<'_> {
    pub(crate) fn has(self, name: &str) -> bool {
        self.0.split_whitespace().any(|wanted| wanted == name)
    }

    pub(crate) fn weight(self, name: &str) -> WeightGradient<'static> {
        if self.has(name) { WeightGradient::New } else { WeightGradient::Frozen }
    }

    /// The wanted ones of `gradients`, in the order of their names.
    pub(crate) fn pick(self, mut gradients: Vec<(&str, Option<Tensor>)>) -> Result<Vec<Tensor>> {
        let take = |wanted| {
            let found = gradients.iter_mut().find(|(name, _)| *name == wanted);
            let missing = || Error::invalid("wanted", "arguments that have gradients", wanted);
            found.and_then(|(_, gradient)| gradient.take()).ok_or_else(missing)
        };
        self.0.split_whitespace().map(take).collect()
    }
}

pub(crate) fn python_names(error: Error) -> Error {
    renamed(error, &NAMES)
}

/// Replaces the Rust name of the argument at fault by the Python name that `names` pairs it with.
pub(crate) fn renamed(mut error: Error, names: &[(&str, &'static str)]) -> Error {
    if let Error::Shape { argument, .. }
    | Error::DType { argument, .. }
    | Error::Invalid { argument, .. } = &mut error
        && let Some((_, python)) = names.iter().find(|(rust, _)| rust == argument)
    {
        *argument = python;
    }
    error
}
