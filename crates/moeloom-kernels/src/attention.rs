//! Causal attention with grouped query heads.

use moeloom_core::{Carver, DType, Device, Error, Result, Tensor};

use crate::expect;

/// The most keys in a context, and the most tokens times query heads in a call.
pub const MAX_CONTEXT: usize = 1 << 30;
/// The widest head.
pub const MAX_HEAD_WIDTH: usize = 4096;

/// `softmax(q·kᵀ/√d)·v` over the keys up to each token's own. All are dense along `d`.
#[derive(Clone, Copy, Debug)]
pub struct CausalAttention<'a> {
    /// `[T,Hq,d]`: the last T tokens of the context.
    pub q: &'a Tensor,
    /// `[S,Hkv,d]`.
    pub k: &'a Tensor,
    /// `[S,Hkv,d]`.
    pub v: &'a Tensor,
    /// One i32 or u32: how many of the S positions the context has. It is cut to S.
    pub length: Option<&'a Tensor>,
    /// Output, `[T,Hq,d]`.
    pub output: &'a Tensor,
    /// From [`AttentionSizes::scratch`].
    pub scratch: &'a Tensor,
}

/// The checked extents of a [`CausalAttention`].
#[derive(Clone, Copy, Debug)]
pub struct AttentionSizes {
    pub(crate) tokens: usize,
    pub(crate) capacity: usize,
    pub(crate) kv_heads: usize,
    /// Query heads for each KV head.
    pub(crate) group: usize,
    pub(crate) width: usize,
}

impl AttentionSizes {
    /// Checks that `q` and `k`, with any strides, fit each other and the limits.
    pub fn of(q: &Tensor, k: &Tensor) -> Result<Self> {
        let ([tokens, heads, width], [capacity, kv_heads, _]) = (q.dims("q")?, k.dims("k")?);
        expect::shaped("k", k, q.dtype(), &[capacity, kv_heads, width])?;
        if kv_heads == 0 || !heads.is_multiple_of(kv_heads) {
            let expected = format!("a number of heads that divides the {heads} of `q`");
            return Err(Error::shape("keys", expected, k.shape()));
        }
        if capacity < tokens {
            let expected = format!("at least the {tokens} tokens of `q`");
            return Err(Error::shape("keys", expected, k.shape()));
        }
        Error::check_limit("the context", capacity as u128, MAX_CONTEXT)?;
        Error::check_limit("tokens × query heads", tokens as u128 * heads as u128, MAX_CONTEXT)?;
        Error::check_limit("the head width", width as u128, MAX_HEAD_WIDTH)?;
        Ok(Self { tokens, capacity, kv_heads, group: heads / kv_heads, width })
    }

    /// The rows that share a KV head: one for each token and each query head of its group.
    pub(crate) fn rows(&self) -> usize {
        self.tokens * self.group
    }

    /// Scratch for the partial results of a split context.
    pub fn scratch(&self, carver: &mut Carver<'_>) -> Result<Tensor> {
        carver.take(&[self.scratch_floats(carver.device())], DType::F32)
    }

    fn scratch_floats(&self, device: &Device) -> usize {
        on_backend!(device, attention::scratch_floats(*self))
    }
}

/// Runs a [`CausalAttention`].
pub fn causal_attention(job: CausalAttention<'_>) -> Result<()> {
    let (sizes, device, dtype) = (AttentionSizes::of(job.q, job.k)?, job.q.device(), job.q.dtype());
    if !dtype.is_float() {
        return Err(Error::dtype("q", "f32, f16 or bf16", dtype));
    }
    expect::rows("q", job.q, dtype, job.q.shape())?;
    expect::rows("k", job.k, dtype, job.k.shape())?;
    expect::rows("v", job.v, dtype, job.k.shape())?;
    expect::rows("output", job.output, dtype, job.q.shape())?;
    if let Some(length) = job.length {
        if !matches!(length.dtype(), DType::I32 | DType::U32) {
            return Err(Error::dtype("length", "i32 or u32", length.dtype()));
        }
        if length.elements() != 1 {
            return Err(Error::shape("length", "one element", length.shape()));
        }
    }
    expect::contiguous("scratch", job.scratch, DType::F32, &[sizes.scratch_floats(device)])?;
    if job.q.elements() == 0 {
        return Ok(());
    }
    on_backend!(device, attention::causal_attention(job, sizes))
}
