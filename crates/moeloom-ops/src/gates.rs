//! The gates of Qwen's hybrid layers.

use moeloom_core::{DType, Error, Result, Tensor};
use moeloom_kernels::gates::{self as kernel, Gate};

use crate::{
    RoutingOptions, RoutingPlan, check,
    layout::{dense_rows, empty_like, write_rows},
    route,
    row_maps::{map_rows, read_like, read_parameters, written_like},
};

/// Each token of `x [T,H]` times the sigmoid of its logit: the shared expert's gate.
///
/// `logits` is `[T]` or `[T,1]`, in the dtype of `x` or f32.
///
/// ```
/// use moeloom_ops::{Device, Tensor, sigmoid_gate};
///
/// let device = Device::auto();
/// let x = Tensor::from_slice(&[2f32, 4., 6., 8.], &[2, 2], &device)?;
/// let logits = Tensor::from_slice(&[0f32, 50.], &[2], &device)?;
/// assert_eq!(sigmoid_gate(&x, &logits)?.to_vec::<f32>()?, [1., 2., 6., 8.]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn sigmoid_gate(x: &Tensor, logits: &Tensor) -> Result<Tensor> {
    written_like(x, |output| sigmoid_gate_into(x, logits, output))
}

/// Like [`sigmoid_gate`], into `output`, which may be `x` itself.
pub fn sigmoid_gate_into(x: &Tensor, logits: &Tensor, output: &Tensor) -> Result<()> {
    let [tokens, _] = check::float("x", x)?;
    let logits = if logits.shape()[..] == [tokens, 1] { &logits.select(1, 0)? } else { logits };
    let gate = Gate::ByToken(&read_parameters("logits", logits, x)?);
    map_rows(x, output, |input, output| kernel::sigmoid_gate(input, gate, output))
}

/// `x · sigmoid(gate)`, element by element: attention's output gate. Both have 1 to 3 dimensions.
///
/// ```
/// use moeloom_ops::{Device, Tensor, sigmoid_gate_elements};
///
/// let vector = |values: [f32; 2]| Tensor::from_slice(&values, &[2], &Device::auto());
/// let gated = sigmoid_gate_elements(&vector([6., 6.])?, &vector([0., -200.])?)?;
/// assert_eq!(gated.to_vec::<f32>()?, [3., 0.]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn sigmoid_gate_elements(x: &Tensor, gate: &Tensor) -> Result<Tensor> {
    written_like(x, |output| sigmoid_gate_elements_into(x, gate, output))
}

/// Like [`sigmoid_gate_elements`], into `output`, which may be `x` itself.
pub fn sigmoid_gate_elements_into(x: &Tensor, gate: &Tensor, output: &Tensor) -> Result<()> {
    let gate = Gate::ByElement(&read_like("gate", gate, x)?);
    map_rows(x, output, |input, output| kernel::sigmoid_gate(input, gate, output))
}

/// The contiguous queries and gates, each `[T,heads,d]`, of `projection [T,heads,2·d]`, in whose
/// heads d queries are followed by d gates.
///
/// The other operators read strided views in place, so [`Tensor::narrow`] can often spare this copy.
///
/// ```
/// use moeloom_ops::{Device, Tensor, split_q_gate};
///
/// let projection = Tensor::from_slice(&[1f32, 2., 3., 4.], &[1, 2, 2], &Device::auto())?;
/// let (q, gate) = split_q_gate(&projection)?;
/// assert_eq!((q.to_vec::<f32>()?, gate.to_vec::<f32>()?), (vec![1., 3.], vec![2., 4.]));
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn split_q_gate(projection: &Tensor) -> Result<(Tensor, Tensor)> {
    let shape = half_shape(projection)?;
    let (q, gate) = (empty_like(projection, &shape)?, empty_like(projection, &shape)?);
    split_q_gate_into(projection, &q, &gate).map(|()| (q, gate))
}

/// Like [`split_q_gate`], into `q` and `gate`.
pub fn split_q_gate_into(projection: &Tensor, q: &Tensor, gate: &Tensor) -> Result<()> {
    let shape = half_shape(projection)?;
    check::like("q", q, projection, &shape)?;
    check::like("gate", gate, projection, &shape)?;
    moeloom_kernels::copy::split(projection, [q, gate])
}

fn half_shape(projection: &Tensor) -> Result<[usize; 3]> {
    match check::float("projection", projection)? {
        [tokens, heads, both] if both.is_multiple_of(2) => Ok([tokens, heads, both / 2]),
        _ => Err(Error::shape("projection", "[T,heads,2·d]", projection.shape())),
    }
}

/// [`route`] with renormalisation.
///
/// ```
/// use moeloom_ops::{Device, Tensor, softmax_topk};
///
/// let plan = softmax_topk(&Tensor::from_slice(&[3f32, 0., 3.], &[1, 3], &Device::auto())?, 2)?;
/// assert_eq!(plan.expert_indices().to_vec::<u32>()?, [0, 2]);
/// assert_eq!(plan.weights().to_vec::<f32>()?, [0.5, 0.5]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn softmax_topk(logits: &Tensor, top_k: usize) -> Result<RoutingPlan> {
    route(logits, RoutingOptions { top_k, renormalize: true })
}

/// What steers the gated delta rule. Both are f32 `[T,heads]`.
#[derive(Clone, Debug)]
pub struct DeltaControls {
    /// The logarithm of the factor by which the state fades.
    pub log_decay: Tensor,
    /// How strongly the token is written into the state.
    pub beta: Tensor,
}

/// `log_decay = ssm_a · softplus(a + dt_bias)` and `beta = sigmoid(b)`, for `a` and `b` of `[T,heads]`.
///
/// `ssm_a` is already `−exp(A_log)`. It and `dt_bias` are `[heads]`, in the dtype of `a` or f32.
///
/// ```
/// use moeloom_ops::{Device, Tensor, gated_delta_controls};
///
/// let one = |value: f32, shape: &[usize]| Tensor::from_slice(&[value], shape, &Device::auto());
/// let (a, b) = (one(199., &[1, 1])?, one(0., &[1, 1])?);
/// let controls = gated_delta_controls(&a, &b, &one(-0.5, &[1])?, &one(1., &[1])?)?;
/// assert_eq!(controls.log_decay.to_vec::<f32>()?, [-100.]);
/// assert_eq!(controls.beta.to_vec::<f32>()?, [0.5]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn gated_delta_controls(
    a: &Tensor,
    b: &Tensor,
    ssm_a: &Tensor,
    dt_bias: &Tensor,
) -> Result<DeltaControls> {
    let fresh = || Tensor::empty(a.shape(), DType::F32, a.device());
    let output = DeltaControls { log_decay: fresh()?, beta: fresh()? };
    gated_delta_controls_into(a, b, ssm_a, dt_bias, &output).map(|()| output)
}

/// Like [`gated_delta_controls`], into `output`.
pub fn gated_delta_controls_into(
    a: &Tensor,
    b: &Tensor,
    ssm_a: &Tensor,
    dt_bias: &Tensor,
    output: &DeltaControls,
) -> Result<()> {
    for (name, tensor) in [("b", b), ("log_decay", &output.log_decay), ("beta", &output.beta)] {
        check::on_device(name, tensor, a.device())?;
    }
    let (ssm_a, dt_bias) =
        (&read_parameters("ssm_a", ssm_a, a)?, &read_parameters("dt_bias", dt_bias, a)?);
    let (a, b) = (&dense_rows(a)?, &dense_rows(b)?);
    write_rows(&output.log_decay, |log_decay| {
        write_rows(&output.beta, |beta| {
            kernel::delta_controls(kernel::DeltaControls { a, b, ssm_a, dt_bias, log_decay, beta })
        })
    })
}
