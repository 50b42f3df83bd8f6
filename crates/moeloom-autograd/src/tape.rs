//! The layer's backward pass.

use moeloom_ops::{
    ExpertsGradients, ExpertsRequest, ExpertsTape, Result, RouterGradients, RouterLosses,
    RouterTape, RoutingPlan, SavedShared, SharedGradients, SharedRequest, SharedTape, Tensor,
    WeightGradient, scale_add_into,
};

/// What a forward pass saves: the tokens, the pre-activations and the routing.
#[derive(Clone, Debug)]
pub struct MoeTape {
    pub(crate) router: RouterTape,
    pub(crate) experts: ExpertsTape,
    pub(crate) shared: Option<SharedTape>,
}

/// The tensors that [`MoeLayer::restore_tape`](crate::MoeLayer::restore_tape) rebuilds a tape from.
#[derive(Clone, Debug)]
pub struct SavedForward {
    /// f32 `[T,E]`.
    pub logits: Tensor,
    /// `[T,k]`.
    pub ids: Tensor,
    /// `[T·k,2I]`.
    pub pre_activations: Tensor,
    /// The shared expert's, if there is one.
    pub shared: Option<SavedShared>,
}

/// The gradients of a layer, each with the shape and dtype of what it is the gradient of.
#[derive(Clone, Debug)]
pub struct MoeGradients<T = Tensor> {
    /// `[T,H]`, through the router and the experts.
    pub tokens: T,
    /// `[E,H]`.
    pub router: T,
    /// `[E,2I,H]`, gate rows first unless they are interleaved, also if `gate` and `up` are separate.
    pub gate_up: T,
    /// `[E,H,I]`.
    pub down: T,
    /// `[E,2I]`, if the experts have this bias.
    pub gate_up_bias: Option<Tensor>,
    /// `[E,H]`, if the experts have this bias.
    pub down_bias: Option<Tensor>,
    /// Those of the shared expert, if there is one.
    pub shared: SharedGradients,
}

impl MoeGradients<Option<Tensor>> {
    /// Joins the parts' gradients, adding up those of the tokens.
    #[doc(hidden)]
    pub fn from_parts(
        experts: ExpertsGradients,
        router: RouterGradients,
        shared: SharedGradients,
    ) -> Result<Self> {
        Ok(Self {
            tokens: experts.tokens.map(|slots| slots.sum(router.tokens.as_ref())).transpose()?,
            router: router.weight,
            gate_up: experts.gate_up,
            down: experts.down,
            gate_up_bias: experts.gate_up_bias,
            down_bias: experts.down_bias,
            shared,
        })
    }

    /// The result of the default [`GradientRequest`], which has every gradient.
    ///
    /// # Panics
    ///
    /// If one is missing.
    #[doc(hidden)]
    pub fn into_all(self) -> MoeGradients {
        let [tokens, router, gate_up, down] = [self.tokens, self.router, self.gate_up, self.down]
            .map(|gradient| gradient.expect("the default request returns every gradient"));
        let Self { gate_up_bias, down_bias, shared, .. } = self;
        MoeGradients { tokens, router, gate_up, down, gate_up_bias, down_bias, shared }
    }
}

/// The gradients that [`MoeTape::backward_with`] computes. The default is all, in new tensors.
#[derive(Clone, Copy, Debug)]
pub struct GradientRequest<'a> {
    /// Whether to compute the gradient of the tokens.
    pub tokens: bool,
    /// The router's weight.
    pub router: WeightGradient<'a>,
    /// The experts' `gate` and `up`.
    pub gate_up: WeightGradient<'a>,
    /// The experts' `down`.
    pub down: WeightGradient<'a>,
    /// The bias after `gate` and `up`, if there is one.
    pub gate_up_bias: WeightGradient<'a>,
    /// The bias after `down`, if there is one.
    pub down_bias: WeightGradient<'a>,
    /// The shared expert's weights, if there is one.
    pub shared: SharedRequest<'a>,
    /// A further f32 gradient `[T,E]` of the router's logits, as [`RouterLosses::backward`] gives.
    pub logits: Option<&'a Tensor>,
}

impl<'a> From<GradientRequest<'a>> for ExpertsRequest<'a> {
    fn from(request: GradientRequest<'a>) -> Self {
        let GradientRequest { tokens, router, gate_up, down, gate_up_bias, down_bias, .. } =
            request;
        let routing_weights = tokens || router.is_wanted();
        Self { tokens, routing_weights, gate_up, down, gate_up_bias, down_bias }
    }
}

impl GradientRequest<'_> {
    /// The gradients of the tokens, the router and any gate alone, as quantised experts allow.
    pub fn frozen_experts() -> Self {
        let ExpertsRequest { tokens, gate_up, down, gate_up_bias, down_bias, .. } =
            ExpertsRequest::frozen_experts();
        let shared = SharedRequest { gate: WeightGradient::New, ..SharedRequest::frozen() };
        Self { tokens, gate_up, down, gate_up_bias, down_bias, shared, ..Self::default() }
    }
}

impl Default for GradientRequest<'_> {
    fn default() -> Self {
        let new = WeightGradient::New;
        Self {
            tokens: true,
            router: new,
            gate_up: new,
            down: new,
            gate_up_bias: new,
            down_bias: new,
            shared: SharedRequest::default(),
            logits: None,
        }
    }
}

impl MoeTape {
    /// The experts that each token chose, and their weights.
    pub fn routing(&self) -> &RoutingPlan {
        self.router.routing()
    }

    /// The load-balancing loss, the z-loss and each expert's load. `mask` is u8 `[T]`, with 0 for padding.
    pub fn losses(&self, mask: Option<&Tensor>) -> Result<RouterLosses> {
        self.router.losses(mask)
    }

    /// What the tape holds, for a framework that keeps only tensors between the passes.
    pub fn saved(&self) -> SavedForward {
        SavedForward {
            logits: self.router.logits().clone(),
            ids: self.routing().expert_indices().clone(),
            pre_activations: self.experts.pre_activations().clone(),
            shared: self.shared.as_ref().map(SharedTape::saved),
        }
    }

    /// The bytes that the tape keeps alive, beyond the tokens and the weights.
    pub fn saved_bytes(&self) -> usize {
        self.router.saved_bytes()
            + self.experts.saved_bytes()
            + self.shared.as_ref().map_or(0, SharedTape::saved_bytes)
    }

    /// All gradients, given `grad [T,H]` of the output.
    ///
    /// Quantised weights have none, so their layers take [`GradientRequest::frozen_experts`].
    pub fn backward(&self, grad: &Tensor) -> Result<MoeGradients> {
        self.backward_with(grad, GradientRequest::default()).map(MoeGradients::into_all)
    }

    /// The requested gradients. One that is frozen or accumulated is `None`.
    ///
    /// The shape, dtype and device of every buffer are checked before any is added to.
    pub fn backward_with(
        &self,
        grad: &Tensor,
        request: GradientRequest<'_>,
    ) -> Result<MoeGradients<Option<Tensor>>> {
        let GradientRequest { tokens, router, shared, logits, .. } = request;
        self.router.check_request(logits, router)?;
        self.shared
            .as_ref()
            .map_or_else(|| shared.check_unused(), |tape| tape.check_request(grad, shared))?;
        let experts = self.experts.backward(grad, request.into())?;
        let router = match &experts.routing_weights {
            Some(grad_weights) => self.router.backward(grad_weights, logits, tokens, router)?,
            None => RouterGradients::default(),
        };
        let shared = self.shared.as_ref().map(|tape| tape.backward(grad, tokens, shared));
        let (through_shared, shared) = shared.transpose()?.unwrap_or_default();
        if let Some((addend, sum)) = through_shared.as_ref().zip(router.tokens.as_ref()) {
            scale_add_into(sum, 1.0, Some(addend), sum)?;
        }
        MoeGradients::from_parts(experts, router, shared)
    }
}
