//! The gated delta rule: linear attention whose state decays and corrects itself at each token.

use moeloom_core::{Carver, DType, Device, Error, Result, Tensor};

use crate::{expect, sequences::Sequences};

/// The widest key.
pub const MAX_KEY_WIDTH: usize = 1024;

/// Which key head a value head reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadOrder {
    /// Value head h reads key head `h div (Hv/Hk)`, as in Hugging Face checkpoints.
    Grouped,
    /// Value head h reads key head `h mod Hk`, as in GGUF files.
    Tiled,
}

/// One call of the rule. `q`, `k`, `v` and `output` are dense along their last dimension.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRule<'a> {
    /// `[T,Hk,dk]`.
    pub q: &'a Tensor,
    /// `[T,Hk,dk]`.
    pub k: &'a Tensor,
    /// `[T,Hv,dv]`.
    pub v: &'a Tensor,
    /// Contiguous f32 `[T,Hv]`.
    pub log_decay: &'a Tensor,
    /// Contiguous f32 `[T,Hv]`.
    pub beta: &'a Tensor,
    /// Which key head each value head reads.
    pub head_order: HeadOrder,
    /// As in [`Sequences::new`].
    pub cu_seqlens: Option<&'a Tensor>,
    /// Contiguous f32 `[N,Hv,dv,dk]`, updated in place.
    pub states: &'a Tensor,
    /// Output, `[T,Hv,dv]`.
    pub output: &'a Tensor,
    /// From [`DeltaSizes::scratch`].
    pub scratch: &'a Tensor,
}

/// The checked extents of a [`DeltaRule`].
#[derive(Clone, Copy, Debug)]
pub struct DeltaSizes {
    pub(crate) tokens: usize,
    pub(crate) sequences: usize,
    pub(crate) key_heads: usize,
    pub(crate) value_heads: usize,
    pub(crate) key_width: usize,
    pub(crate) value_width: usize,
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(crate) dtype: DType,
}

impl DeltaSizes {
    /// Checks that `k` and `v`, with any strides, fit each other and the limits.
    pub fn of(k: &Tensor, v: &Tensor, sequences: usize) -> Result<Self> {
        let (dtype, [tokens, key_heads, key_width]) = (k.dtype(), k.dims("k")?);
        let [_, value_heads, value_width] = v.dims("v")?;
        if !dtype.is_float() {
            return Err(Error::dtype("k", "f32, f16 or bf16", dtype));
        }
        expect::shaped("v", v, dtype, &[tokens, value_heads, value_width])?;
        if key_heads == 0 || key_width == 0 {
            return Err(Error::shape("k", "at least one head and one channel", k.shape()));
        }
        if !value_heads.is_multiple_of(key_heads) {
            let expected = format!("a multiple of the {key_heads} heads of `k`");
            return Err(Error::shape("v", expected, v.shape()));
        }
        Error::check_limit("the key width", key_width as u128, MAX_KEY_WIDTH)?;
        Ok(Self { tokens, sequences, key_heads, value_heads, key_width, value_width, dtype })
    }

    /// Scratch for what the chunked kernels prepare.
    pub fn scratch(&self, carver: &mut Carver<'_>) -> Result<Tensor> {
        carver.take(&self.scratch_shape(carver.device()), DType::U8)
    }

    fn scratch_shape(&self, device: &Device) -> [usize; 3] {
        on_backend!(device, delta_rule::scratch_shape(*self))
    }
}

/// Runs a [`DeltaRule`].
pub fn delta_rule(job: DeltaRule<'_>) -> Result<()> {
    let (device, dtype, [count, ..]) =
        (job.q.device(), job.k.dtype(), job.states.dims::<4>("state")?);
    let sizes @ DeltaSizes { tokens, value_heads, key_width, value_width, .. } =
        DeltaSizes::of(job.k, job.v, count)?;
    expect::rows("q", job.q, dtype, job.k.shape())?;
    expect::rows("k", job.k, dtype, job.k.shape())?;
    expect::rows("v", job.v, dtype, job.v.shape())?;
    expect::rows("output", job.output, dtype, job.v.shape())?;
    expect::contiguous("log_decay", job.log_decay, DType::F32, &[tokens, value_heads])?;
    expect::contiguous("beta", job.beta, DType::F32, &[tokens, value_heads])?;
    let state_shape = [count, value_heads, value_width, key_width];
    expect::contiguous("state", job.states, DType::F32, &state_shape)?;
    expect::contiguous("scratch", job.scratch, DType::U8, &sizes.scratch_shape(device))?;
    let sequences = Sequences::new(tokens, count, job.cu_seqlens)?;
    if job.v.elements() == 0 {
        return Ok(());
    }
    on_backend!(device, delta_rule::delta_rule(job, sizes, sequences))
}
