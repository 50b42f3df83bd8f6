//! The preconditions that keep kernels inside their tensors.
//!
//! `moeloom-ops` checks and normalises what users pass. These checks make the entry points sound
//! for any other caller.

use moeloom_core::{DType, Error, Result, Tensor, WeightsRef};

/// Has this dtype and shape, with any strides.
pub fn shaped(name: &'static str, tensor: &Tensor, dtype: DType, shape: &[usize]) -> Result<()> {
    if tensor.dtype() != dtype {
        return Err(Error::dtype(name, dtype, tensor.dtype()));
    }
    if tensor.shape()[..] != *shape {
        return Err(Error::shape(name, format!("{shape:?}"), tensor.shape()));
    }
    Ok(())
}

/// Has this shape, and is either quantised or of this dtype.
pub fn weights(
    name: &'static str,
    weights: WeightsRef<'_>,
    dtype: DType,
    shape: &[usize],
) -> Result<()> {
    match weights.plain() {
        Some(plain) => shaped(name, plain, dtype, shape),
        None if weights.shape()[..] == *shape => Ok(()),
        None => Err(Error::shape(name, format!("{shape:?}"), weights.shape())),
    }
}

/// Has this dtype and shape, and is dense along its last dimension.
pub fn rows(name: &'static str, tensor: &Tensor, dtype: DType, shape: &[usize]) -> Result<()> {
    shaped(name, tensor, dtype, shape)?;
    layout(name, tensor, tensor.is_dense_along(shape.len() - 1), "dense rows")
}

/// Has this dtype and shape, and is contiguous.
pub fn contiguous(
    name: &'static str,
    tensor: &Tensor,
    dtype: DType,
    shape: &[usize],
) -> Result<()> {
    shaped(name, tensor, dtype, shape)?;
    layout(name, tensor, tensor.is_contiguous(), "a contiguous tensor")
}

/// Is a floating-point matrix with dense rows. Returns its extents.
pub(crate) fn float_rows(name: &'static str, tensor: &Tensor) -> Result<[usize; 2]> {
    if !tensor.dtype().is_float() {
        return Err(Error::dtype(name, "f32, f16 or bf16", tensor.dtype()));
    }
    let shape = tensor.dims(name)?;
    rows(name, tensor, tensor.dtype(), &shape).map(|()| shape)
}

pub(crate) fn layout(
    name: &'static str,
    tensor: &Tensor,
    holds: bool,
    expected: &str,
) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(name, expected, format!("{tensor:?}"))) }
}

/// Is floating-point `[tokens, heads, width]` with dense rows. Returns its extents.
pub(crate) fn float_heads(name: &'static str, tensor: &Tensor) -> Result<[usize; 3]> {
    if !tensor.dtype().is_float() {
        return Err(Error::dtype(name, "f32, f16 or bf16", tensor.dtype()));
    }
    let shape = tensor.dims(name)?;
    rows(name, tensor, tensor.dtype(), &shape).map(|()| shape)
}

/// Has this shape, is contiguous, and is f32 or has the `dtype` of the values that it applies to.
pub(crate) fn parameters(
    name: &'static str,
    tensor: &Tensor,
    dtype: DType,
    shape: &[usize],
) -> Result<()> {
    if ![dtype, DType::F32].contains(&tensor.dtype()) {
        return Err(Error::dtype(name, format!("f32 or the input's {dtype}"), tensor.dtype()));
    }
    contiguous(name, tensor, tensor.dtype(), shape)
}

/// Whether two tensors are the same elements in the same order, as in a call that works in place.
pub(crate) fn is_same_view(first: &Tensor, second: &Tensor) -> bool {
    let key = |tensor: &Tensor| (tensor.address(), tensor.dtype());
    let same_step =
        |axis: usize| first.shape()[axis] == 1 || first.strides()[axis] == second.strides()[axis];
    key(first) == key(second)
        && first.device() == second.device()
        && first.shape() == second.shape()
        && (0..first.shape().len()).all(same_step)
}
