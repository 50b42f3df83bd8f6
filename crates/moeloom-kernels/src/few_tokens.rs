//! Routing, experts and their sum for a few tokens on a GPU, with the bits of the general kernels.
//!
//! At this size launches and their latencies cost as much as reading the weights, so this path has
//! no sort and no separate sum.

use moeloom_core::{DType, Result, Tensor, WeightsRef};

use crate::expect;

/// How the tokens find their experts.
#[derive(Clone, Copy, Debug)]
pub enum Routing<'a> {
    /// By softmax top-k.
    Softmax {
        /// f32 rows `[T,E]`.
        logits: &'a Tensor,
        /// k.
        top_k: usize,
        /// Divides the weights by their sum.
        renormalize: bool,
    },
    /// As in a plan. An id of E or more has no expert.
    Given {
        /// Contiguous u32 `[T,k]`.
        ids: &'a Tensor,
        /// Contiguous f32 `[T,k]`.
        weights: &'a Tensor,
    },
}

/// SwiGLU experts and the weighted sum of their outputs.
#[derive(Clone, Copy, Debug)]
pub struct FewTokens<'a> {
    /// Rows `[T,H]`.
    pub tokens: &'a Tensor,
    /// How they find their experts.
    pub routing: Routing<'a>,
    /// `[E,I,H]`.
    pub gate: WeightsRef<'a>,
    /// `[E,I,H]`.
    pub up: WeightsRef<'a>,
    /// `[E,H,I]`.
    pub down: WeightsRef<'a>,
    /// Scratch, contiguous `[T·k,I]`.
    pub activations: &'a Tensor,
    /// Output, rows `[T,H]`.
    pub output: &'a Tensor,
}

/// The sizes of a checked [`FewTokens`].
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub(crate) struct Sizes {
    pub(crate) tokens: usize,
    pub(crate) hidden: usize,
    pub(crate) width: usize,
    pub(crate) experts: usize,
    pub(crate) top_k: usize,
}

impl FewTokens<'_> {
    fn check(&self) -> Result<Sizes> {
        let (dtype, [tokens, hidden]) =
            (self.tokens.dtype(), expect::float_rows("tokens", self.tokens)?);
        let [experts, width, _] = self.gate.dims("gate")?;
        expect::weights("gate", self.gate, dtype, &[experts, width, hidden])?;
        expect::weights("up", self.up, dtype, &[experts, width, hidden])?;
        expect::weights("down", self.down, dtype, &[experts, hidden, width])?;
        expect::rows("output", self.output, dtype, &[tokens, hidden])?;
        let top_k = match self.routing {
            Routing::Softmax { top_k, logits, .. } => {
                expect::rows("logits", logits, DType::F32, &[tokens, experts])?;

                crate::routing::check_choosable(top_k, experts).map(|()| top_k)?
            }
            Routing::Given { ids, weights } => {
                let [_, top_k] = ids.dims("ids")?;
                expect::contiguous("ids", ids, DType::U32, &[tokens, top_k])?;
                expect::contiguous("weights", weights, DType::F32, &[tokens, top_k])
                    .map(|()| top_k)?
            }
        };
        crate::routing::check_limits(experts, top_k)?;
        expect::contiguous("activations", self.activations, dtype, &[tokens * top_k, width])?;
        Ok(Sizes { tokens, hidden, width, experts, top_k })
    }

    /// Runs the job and returns true, unless its device, size or layout needs the general kernels.
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub fn try_run(&self) -> Result<bool> {
        let sizes = self.check()?;
        #[cfg(feature = "cuda")]
        if let Some(cuda) = self.tokens.device().as_cuda() {
            let gpu = crate::cuda::Gpu { cuda, tuning: self.tokens.device().tuning() };
            return crate::cuda::few_tokens::try_run(gpu, self, sizes);
        }
        Ok(false)
    }
}
