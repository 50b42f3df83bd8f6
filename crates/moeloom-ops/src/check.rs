//! Checks of what callers pass, with errors that name the argument.

use moeloom_core::{DType, Device, Error, Result, Tensor, WeightsRef};
use moeloom_kernels::expect;

pub(crate) fn on_device(name: &'static str, tensor: &Tensor, device: &Device) -> Result<()> {
    if tensor.device() == device {
        Ok(())
    } else {
        Err(Error::device(name, device, tensor.device()))
    }
}

/// Has this device, dtype and shape.
pub(crate) fn exactly(
    name: &'static str,
    tensor: &Tensor,
    device: &Device,
    dtype: DType,
    shape: &[usize],
) -> Result<()> {
    on_device(name, tensor, device)?;
    expect::shaped(name, tensor, dtype, shape)
}

/// Has this device and shape, and is either quantised or of this dtype.
pub(crate) fn weights(
    name: &'static str,
    weights: WeightsRef<'_>,
    device: &Device,
    dtype: DType,
    shape: &[usize],
) -> Result<()> {
    if weights.device() != device {
        return Err(Error::device(name, device, weights.device()));
    }
    expect::weights(name, weights, dtype, shape)
}

/// Has this shape, and the device and dtype of `model`.
pub(crate) fn like(
    name: &'static str,
    tensor: &Tensor,
    model: &Tensor,
    shape: &[usize],
) -> Result<()> {
    exactly(name, tensor, model.device(), model.dtype(), shape)
}

/// Is floating-point and has `N` dimensions, which it returns.
pub(crate) fn float<const N: usize>(name: &'static str, tensor: &Tensor) -> Result<[usize; N]> {
    if !tensor.dtype().is_float() {
        return Err(Error::dtype(name, "f32, f16 or bf16", tensor.dtype()));
    }
    tensor.dims(name)
}

/// Is a floating-point matrix of `rows` rows on `device`. Returns its width.
pub(crate) fn float_rows(
    name: &'static str,
    tensor: &Tensor,
    device: &Device,
    rows: usize,
) -> Result<usize> {
    let [_, width] = float(name, tensor)?;
    exactly(name, tensor, device, tensor.dtype(), &[rows, width]).map(|()| width)
}

/// Is `[T, hidden]`, with the device and dtype of `weights`. Returns T.
pub(crate) fn tokens(tokens: &Tensor, weights: &Tensor, hidden: usize) -> Result<usize> {
    let [count, _] = tokens.dims("tokens")?;
    like("tokens", tokens, weights, &[count, hidden]).map(|()| count)
}

/// Is a dtype that operators compute in.
pub(crate) fn float_dtype(dtype: DType) -> Result<DType> {
    if dtype.is_float() {
        Ok(dtype)
    } else {
        Err(Error::invalid("dtype", "f32, f16 or bf16", dtype))
    }
}
