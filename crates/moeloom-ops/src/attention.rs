//! Causal attention with grouped query heads, which can continue from a KV cache.

use moeloom_core::{Result, Tensor, Workspace};
use moeloom_kernels::attention::{AttentionSizes, CausalAttention, causal_attention};

use crate::{
    check,
    layout::{dense_rows, empty_like, write_rows},
};

/// The keys and values that [`causal_gqa`] attends to, such as a KV cache.
#[derive(Clone, Copy, Debug)]
pub struct KeyValues<'a> {
    /// `[S,Hkv,d]`.
    pub keys: &'a Tensor,
    /// `[S,Hkv,d]`.
    pub values: &'a Tensor,
    /// One i32 or u32: how many of the S positions are filled, the queries' own included. `None`
    /// means all. Later positions may hold anything.
    ///
    /// It is read on the device, so one graph serves every decoding step. A length over S counts
    /// as S, and a query that it leaves with no position gives zeros.
    pub length: Option<&'a Tensor>,
}

/// `softmax(q·kᵀ/√d)·v` over the positions up to each token's own, giving `[T,Hq,d]`.
///
/// `q [T,Hq,d]` holds the last T tokens of `context`. Query head h reads KV head `h div (Hq/Hkv)`.
///
/// ```
/// use moeloom_ops::{Device, KeyValues, Tensor, causal_gqa};
///
/// let device = Device::auto();
/// let column = |values: &[f32]| Tensor::from_slice(values, &[values.len(), 1, 1], &device);
/// let (keys, values) = (column(&[0., 0., f32::NAN])?, column(&[2., 4., f32::NAN])?);
/// let length = Tensor::from_slice(&[2u32], &[1], &device)?;
/// let cache = KeyValues { keys: &keys, values: &values, length: Some(&length) };
/// assert_eq!(causal_gqa(&column(&[1., 1.])?, cache)?.to_vec::<f32>()?, [2., 3.]);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
pub fn causal_gqa(q: &Tensor, context: KeyValues<'_>) -> Result<Tensor> {
    let mut workspace = Workspace::new(causal_gqa_workspace_bytes(q, context)?, q.device())?;
    let output = empty_like(q, q.shape())?;
    causal_gqa_into(q, context, &output, &mut workspace).map(|()| output)
}

/// The workspace that [`causal_gqa_into`] needs. It serves every call with this device and d.
pub fn causal_gqa_workspace_bytes(q: &Tensor, context: KeyValues<'_>) -> Result<usize> {
    let sizes = check_inputs(q, context)?;
    Workspace::measure(q.device(), |carver| sizes.scratch(carver))
}

/// Like [`causal_gqa`], into `output [T,Hq,d]`.
pub fn causal_gqa_into(
    q: &Tensor,
    context: KeyValues<'_>,
    output: &Tensor,
    workspace: &mut Workspace,
) -> Result<()> {
    let sizes = check_inputs(q, context)?;
    check::like("output", output, q, q.shape())?;
    let scratch = &sizes.scratch(&mut workspace.carver(q.device())?)?;
    let (q, k, v) = (&dense_rows(q)?, &dense_rows(context.keys)?, &dense_rows(context.values)?);
    write_rows(output, |output| {
        causal_attention(CausalAttention { q, k, v, length: context.length, output, scratch })
    })
}

fn check_inputs(q: &Tensor, context: KeyValues<'_>) -> Result<AttentionSizes> {
    let ([_, _, width], [capacity, heads, _]) = (check::float("q", q)?, context.keys.dims("keys")?);
    check::like("keys", context.keys, q, &[capacity, heads, width])?;
    check::like("values", context.values, q, context.keys.shape())?;
    context.length.map(|length| check::on_device("length", length, q.device())).transpose()?;
    AttentionSizes::of(q, context.keys)
}
