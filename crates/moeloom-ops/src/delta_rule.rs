//! The gated delta rule, the linear attention of Qwen's hybrid models.

use moeloom_core::{DType, Error, Result, Tensor, Workspace};
pub use moeloom_kernels::delta_rule::HeadOrder;
use moeloom_kernels::delta_rule::{DeltaRule, DeltaSizes, delta_rule};

use crate::{
    check,
    layout::{cast, contiguous, copy, dense_rows, empty_like, write_rows},
};

/// The inputs of [`gated_delta_rule`].
#[derive(Clone, Copy, Debug)]
pub struct DeltaRuleInputs<'a> {
    /// `[T,Hk,dk]`, with dk at most 1024.
    pub q: &'a Tensor,
    /// `[T,Hk,dk]`.
    pub k: &'a Tensor,
    /// `[T,Hv,dv]`, with Hv a multiple of Hk.
    pub v: &'a Tensor,
    /// `[T,Hv]`. It is copied unless it is contiguous f32.
    pub log_decay: &'a Tensor,
    /// `[T,Hv]`, likewise.
    pub beta: &'a Tensor,
    /// Which key head each value head reads.
    pub head_order: HeadOrder,
    /// i32 or u32 `[N+1]`: where each of N packed sequences starts, then T. Without it, the
    /// sequences have equal lengths, as in a decoding batch.
    ///
    /// Values that do not rise from 0 to T are an error on the CPU and give NaN outputs on a GPU.
    /// Either way no state changes.
    pub cu_seqlens: Option<&'a Tensor>,
}

/// Advances `state` over the tokens in place, and gives their outputs `[T,Hv,dv]`.
///
/// `state` is f32 `[Hv,dv,dk]`, or `[N,Hv,dv,dk]` for N sequences. With `k̂ = k/√(Σk² + 1e-6)`, and
/// q̂ likewise and then divided by √dk, each token does
/// `S ← e^log_decay·S; S ← S + beta·(v − S·k̂)·k̂ᵀ; out = S·q̂`.
///
/// ```
/// use moeloom_ops::{DType, DeltaRuleInputs, Device, HeadOrder, Tensor, gated_delta_rule};
///
/// let device = Device::auto();
/// let keys = Tensor::from_slice(&[5f32, 5.], &[2, 1, 1], &device)?;
/// let inputs = DeltaRuleInputs {
///     q: &keys,
///     k: &keys,
///     v: &Tensor::from_slice(&[8f32, 8.], &[2, 1, 1], &device)?,
///     log_decay: &Tensor::zeros(&[2, 1], DType::F32, &device)?,
///     beta: &Tensor::from_slice(&[0.5f32, 0.5], &[2, 1], &device)?,
///     head_order: HeadOrder::Grouped,
///     cu_seqlens: None,
/// };
/// // Each token moves what the state recalls for its key halfway to its value.
/// let state = Tensor::zeros(&[1, 1, 1], DType::F32, &device)?;
/// let output = gated_delta_rule(inputs, &state)?.to_vec::<f32>()?;
/// assert!((output[0] - 4.).abs() < 1e-5 && (output[1] - 6.).abs() < 1e-5);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn gated_delta_rule(inputs: DeltaRuleInputs<'_>, state: &Tensor) -> Result<Tensor> {
    let bytes = gated_delta_rule_workspace_bytes(inputs, state)?;
    let mut workspace = Workspace::new(bytes, inputs.q.device())?;
    let output = empty_like(inputs.q, inputs.v.shape())?;
    gated_delta_rule_into(inputs, state, &output, &mut workspace).map(|()| output)
}

/// The workspace that [`gated_delta_rule_into`] needs. It also serves fewer tokens.
pub fn gated_delta_rule_workspace_bytes(
    inputs: DeltaRuleInputs<'_>,
    state: &Tensor,
) -> Result<usize> {
    let (sizes, _) = check_inputs(inputs, state)?;
    Workspace::measure(inputs.q.device(), |carver| sizes.scratch(carver))
}

/// Like [`gated_delta_rule`], into `output [T,Hv,dv]`.
pub fn gated_delta_rule_into(
    inputs: DeltaRuleInputs<'_>,
    state: &Tensor,
    output: &Tensor,
    workspace: &mut Workspace,
) -> Result<()> {
    let (sizes, states) = check_inputs(inputs, state)?;
    check::like("output", output, inputs.q, inputs.v.shape())?;
    let scratch = &sizes.scratch(&mut workspace.carver(inputs.q.device())?)?;
    let (cu_seqlens, dense_states) =
        (inputs.cu_seqlens.map(contiguous).transpose()?, contiguous(&states)?);
    write_rows(output, |output| {
        delta_rule(DeltaRule {
            q: &dense_rows(inputs.q)?,
            k: &dense_rows(inputs.k)?,
            v: &dense_rows(inputs.v)?,
            log_decay: &cast(inputs.log_decay, DType::F32)?,
            beta: &cast(inputs.beta, DType::F32)?,
            head_order: inputs.head_order,
            cu_seqlens: cu_seqlens.as_ref(),
            states: &dense_states,
            output,
            scratch,
        })
    })?;
    if states.is_contiguous() { Ok(()) } else { copy(&dense_states, &states) }
}

/// Also returns `state` with its dimension of sequences.
fn check_inputs(inputs: DeltaRuleInputs<'_>, state: &Tensor) -> Result<(DeltaSizes, Tensor)> {
    let DeltaRuleInputs { q, k, v, .. } = inputs;
    let ([tokens, _, key_width], [_, heads, value_width]) = (check::float("q", q)?, v.dims("v")?);
    check::like("k", k, q, q.shape())?;
    check::like("v", v, q, &[tokens, heads, value_width])?;
    let (states, sequences) = match state.shape()[..] {
        [_, _, _] => (state.unsqueeze(0)?, &[][..]),
        [_, _, _, _] => (state.clone(), &state.shape()[..1]),
        _ => return Err(Error::shape("state", "[Hv, dv, dk] or [N, Hv, dv, dk]", state.shape())),
    };
    let sizes = DeltaSizes::of(k, v, states.shape()[0])?;
    let shape = [sequences, &[heads, value_width, key_width]].concat();
    check::exactly("state", state, q.device(), DType::F32, &shape)?;
    for (name, control) in [("log_decay", inputs.log_decay), ("beta", inputs.beta)] {
        check::float::<2>(name, control)?;
        check::exactly(name, control, q.device(), control.dtype(), &[tokens, heads])?;
    }
    inputs
        .cu_seqlens
        .map(|bounds| check::on_device("cu_seqlens", bounds, q.device()))
        .transpose()?;
    Ok((sizes, states))
}
