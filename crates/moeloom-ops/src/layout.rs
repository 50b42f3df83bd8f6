//! Copies and casts, and bringing any view into a layout that kernels accept.

use moeloom_core::{Carver, DType, Device, Result, Tensor, Weights, WeightsRef, Workspace};

use crate::check;

/// Copies `source` to `target`, which have one shape and any strides.
///
/// Floating-point dtypes may differ, and values then round to nearest even.
pub fn copy(source: &Tensor, target: &Tensor) -> Result<()> {
    check::on_device("target", target, source.device())?;
    moeloom_kernels::copy::copy(source, target)
}

/// `tensor` itself if it is contiguous, and otherwise a contiguous copy.
pub fn contiguous(tensor: &Tensor) -> Result<Tensor> {
    cast(tensor, tensor.dtype())
}

/// `tensor` as a contiguous tensor of `dtype`, copied only if it is not one already.
///
/// ```
/// use moeloom_ops::{DType, Device, Tensor, cast};
///
/// let values = Tensor::from_slice(&[1.0f32, 1.001], &[2], &Device::auto())?;
/// assert_eq!(cast(&values, DType::BF16)?.to_f32()?, [1.0, 1.0]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn cast(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.dtype() == dtype && tensor.is_contiguous() {
        return Ok(tensor.clone());
    }
    let result = Tensor::empty(tensor.shape(), dtype, tensor.device())?;
    copy(tensor, &result).map(|()| result)
}

fn has_dense_rows(tensor: &Tensor) -> bool {
    tensor.is_dense_along(tensor.shape().len().saturating_sub(1))
}

/// `tensor`, copied if it is not dense along its last dimension.
pub(crate) fn dense_rows(tensor: &Tensor) -> Result<Tensor> {
    if has_dense_rows(tensor) { Ok(tensor.clone()) } else { contiguous(tensor) }
}

/// Weights `[G,N,K]`, copied if they are dense along neither N nor K.
pub(crate) fn dense_weights(weights: &Tensor) -> Result<Tensor> {
    if weights.is_dense_along(1) { Ok(weights.clone()) } else { dense_rows(weights) }
}

/// Plain weights as `relay` lays them out. Kernels read any quantised weights in place.
pub(crate) fn relay_plain(
    weights: WeightsRef<'_>,
    relay: fn(&Tensor) -> Result<Tensor>,
) -> Result<Weights> {
    match weights {
        WeightsRef::Plain(tensor) => relay(tensor).map(Weights::from),
        WeightsRef::Quantized(tensor) => Ok(tensor.clone().into()),
    }
}

/// Lets `write` fill `output`, through a temporary if its rows are not dense.
pub(crate) fn write_rows(output: &Tensor, write: impl FnOnce(&Tensor) -> Result<()>) -> Result<()> {
    if has_dense_rows(output) {
        return write(output);
    }
    let dense = empty_like(output, output.shape())?;
    write(&dense)?;
    copy(&dense, output)
}

/// A new tensor of `shape`, with the dtype and device of `model`.
pub(crate) fn empty_like(model: &Tensor, shape: &[usize]) -> Result<Tensor> {
    Tensor::empty(shape, model.dtype(), model.device())
}

/// A scratch matrix whose rows start on 16-byte boundaries, as the fastest kernels need.
pub(crate) fn aligned_rows(
    carver: &mut Carver<'_>,
    [rows, width]: [usize; 2],
    dtype: DType,
) -> Result<Tensor> {
    carver.take(&[rows, width.next_multiple_of(8)], dtype)?.narrow(1, 0, width)
}

/// Runs `layout` on memory of its own, which is freed with the last tensor cut from it.
pub(crate) fn allocate<T>(
    device: &Device,
    layout: impl Fn(&mut Carver<'_>) -> Result<T>,
) -> Result<T> {
    let mut memory = Workspace::new(Workspace::measure(device, &layout)?, device)?;
    layout(&mut memory.carver(device)?)
}
