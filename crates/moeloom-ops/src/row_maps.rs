//! What the operators that map rows to rows share.

use moeloom_core::{Error, Result, Tensor};

use crate::{
    check,
    layout::{contiguous, copy, dense_rows, empty_like, write_rows},
};

/// `[W]`, `[T,W]` or `[T,heads,W]`, as `[T,heads,W]`.
fn as_heads(name: &'static str, tensor: &Tensor) -> Result<Tensor> {
    match tensor.shape().len() {
        1 => tensor.unsqueeze(0)?.unsqueeze(0),
        2 => tensor.unsqueeze(1),
        3 => Ok(tensor.clone()),
        _ => Err(Error::shape(name, "1 to 3 dimensions", tensor.shape())),
    }
}

/// A tensor that must be like `x`, as dense rows `[T,heads,W]`.
pub(crate) fn read_like(name: &'static str, tensor: &Tensor, x: &Tensor) -> Result<Tensor> {
    check::like(name, tensor, x, x.shape())?;
    as_heads(name, &dense_rows(tensor)?)
}

/// A tensor that must be on the device of `x`, contiguous.
pub(crate) fn read_parameters(name: &'static str, tensor: &Tensor, x: &Tensor) -> Result<Tensor> {
    check::on_device(name, tensor, x.device())?;
    contiguous(tensor)
}

/// Runs `kernel` on `x` and `output` as dense rows `[T,heads,W]`.
pub(crate) fn map_rows(
    x: &Tensor,
    output: &Tensor,
    kernel: impl FnOnce(&Tensor, &Tensor) -> Result<()>,
) -> Result<()> {
    let input = read_like("x", x, x)?;
    check::like("output", output, x, x.shape())?;
    write_rows(&as_heads("output", output)?, |output| kernel(&input, output))
}

/// Lets `kernel` change `tensor` as dense rows `[T,heads,W]`.
pub(crate) fn update_rows(
    name: &'static str,
    tensor: &Tensor,
    kernel: impl FnOnce(&Tensor) -> Result<()>,
) -> Result<()> {
    let heads = as_heads(name, tensor)?;
    update_through(&heads, &dense_rows(&heads)?, kernel)
}

/// Lets `kernel` change `usable`, which is `tensor` or a copy of it, and brings `tensor` up to date.
pub(crate) fn update_through(
    tensor: &Tensor,
    usable: &Tensor,
    kernel: impl FnOnce(&Tensor) -> Result<()>,
) -> Result<()> {
    kernel(usable)?;
    if usable.address() == tensor.address() { Ok(()) } else { copy(usable, tensor) }
}

/// A new tensor like `x`, filled by `write`.
pub(crate) fn written_like(
    x: &Tensor,
    write: impl FnOnce(&Tensor) -> Result<()>,
) -> Result<Tensor> {
    let output = empty_like(x, x.shape())?;
    write(&output).map(|()| output)
}
