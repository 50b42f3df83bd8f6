//! The causal depthwise convolution.

use moeloom_core::{Error, Result, Tensor};
use moeloom_kernels::conv::{Conv, conv};

use crate::{
    check,
    layout::{contiguous, dense_rows, write_rows},
    row_maps::{read_parameters, update_through, written_like},
};

/// `silu(Σ weight · (state, x))` for each channel of `x [T,C]`, with no bias.
///
/// `weight [C,W]` has the dtype of `x` or f32, and at most 256 taps. The f32 `state [C,W−1]` holds
/// the inputs before `x`, oldest first, and is moved on past `x`. Any split of a sequence gives the
/// bits of one pass.
///
/// With a `state [N,C,W−1]`, the tokens are N sequences end to end. They are of equal length, as in
/// a decoding step, unless `cu_seqlens` (i32 or u32 `[N+1]`) gives their bounds. Bounds that do not
/// rise from 0 to T are an error on the CPU and give NaN on a GPU; either way no state changes.
///
/// ```
/// use moeloom_ops::{Device, Tensor, causal_conv1d_silu};
///
/// let tensor = |values: &[f32], shape: &[usize]| Tensor::from_slice(values, shape, &Device::auto());
/// let (weight, state) = (tensor(&[1., 10.], &[1, 2])?, tensor(&[5.], &[1, 1])?);
/// let output = causal_conv1d_silu(&tensor(&[2., 3.], &[2, 1])?, &weight, &state, None)?;
/// // This far above 0, SiLU changes nothing.
/// assert_eq!(output.to_vec::<f32>()?, [25., 32.]);
/// assert_eq!(state.to_vec::<f32>()?, [3.]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn causal_conv1d_silu(
    x: &Tensor,
    weight: &Tensor,
    state: &Tensor,
    cu_seqlens: Option<&Tensor>,
) -> Result<Tensor> {
    written_like(x, |output| causal_conv1d_silu_into(x, weight, state, cu_seqlens, output))
}

/// Like [`causal_conv1d_silu`], into `output`, which must not overlap `x`.
pub fn causal_conv1d_silu_into(
    x: &Tensor,
    weight: &Tensor,
    state: &Tensor,
    cu_seqlens: Option<&Tensor>,
    output: &Tensor,
) -> Result<()> {
    check::on_device("state", state, x.device())?;
    check::on_device("output", output, x.device())?;
    let states = match state.shape().len() {
        2 => state.unsqueeze(0)?,
        3 => state.clone(),
        _ => return Err(Error::shape("state", "[C,W−1] or [N,C,W−1]", state.shape())),
    };
    let (input, weight) = (&dense_rows(x)?, &read_parameters("weight", weight, x)?);
    let cu_seqlens =
        cu_seqlens.map(|bounds| read_parameters("cu_seqlens", bounds, x)).transpose()?;
    update_through(&states, &contiguous(&states)?, |states| {
        write_rows(output, |output| {
            conv(Conv { input, weight, states, cu_seqlens: cu_seqlens.as_ref(), output })
        })
    })
}
