//! The expert-parallel layer.

use moeloom_autograd::{
    Error, GradientRequest, MoeGradients, Result, Router, RouterGradients, RouterLosses,
    RouterTape, Routing, RoutingPlan, SwiGluExperts, Tensor,
};
use moeloom_kernels::expect;

use crate::{ParallelExperts, ParallelExpertsTape, Transport};

/// One rank's part of a layer: a copy of the router, and its own share of the experts.
///
/// Every rank must make the same calls in the same order, even one that has no tokens.
#[derive(Clone, Debug)]
pub struct ParallelMoeLayer {
    router: Router,
    experts: ParallelExperts,
}

/// What [`ParallelMoeLayer::forward`] saves.
#[derive(Clone, Debug)]
pub struct ParallelTape {
    router: RouterTape,
    experts: ParallelExpertsTape,
}

impl ParallelMoeLayer {
    /// A layer from the whole `router [E,H]` and the experts that
    /// [`Sharding`](crate::Sharding) gives this rank.
    ///
    /// `capacity` is that of [`ParallelExperts::new`].
    pub fn new(
        router: Tensor,
        experts: SwiGluExperts,
        routing: impl Into<Routing>,
        transport: &dyn Transport,
        capacity: usize,
    ) -> Result<Self> {
        let router = Router::new(router, routing)?;
        let (weight, count) = (router.weight(), router.weight().shape()[0]);
        expect::shaped("router", weight, experts.dtype(), &[count, experts.hidden()])?;
        if weight.device() != transport.device() {
            return Err(Error::device("router", transport.device(), weight.device()));
        }
        // Sizing a workspace checks the capacity against the limits.
        experts.workspace_bytes(capacity, router.routing().top_k())?;
        Ok(Self { router, experts: ParallelExperts::new(experts, count, transport, capacity)? })
    }

    /// The output `[T,H]` for this rank's `tokens [T,H]`, with the bits of [`forward`](Self::forward).
    pub fn infer(&self, transport: &mut dyn Transport, tokens: &Tensor) -> Result<Tensor> {
        self.experts.infer(transport, tokens, &self.router.route(tokens)?)
    }

    /// The output `[T,H]` for this rank's `tokens [T,H]`, and the tape for its backward pass.
    pub fn forward(
        &self,
        transport: &mut dyn Transport,
        tokens: &Tensor,
    ) -> Result<(Tensor, ParallelTape)> {
        let router = self.router.forward_training(tokens)?;
        let (output, experts) = self.experts.forward(transport, tokens, router.routing())?;
        Ok((output, ParallelTape { router, experts }))
    }
}

impl ParallelTape {
    /// The experts, numbered over all ranks, that this rank's tokens chose, and their weights.
    pub fn routing(&self) -> &RoutingPlan {
        self.router.routing()
    }

    /// The router's losses over this rank's tokens. `mask` is u8 `[T]`, with 0 for padding.
    pub fn losses(&self, mask: Option<&Tensor>) -> Result<RouterLosses> {
        self.router.losses(mask)
    }

    /// All four gradients, given `grad [T,H]` of this rank's output.
    ///
    /// Those of the tokens and of this rank's experts are complete. That of the router covers this
    /// rank's tokens only: **the caller must still all-reduce it** (a sum).
    pub fn backward(&self, transport: &mut dyn Transport, grad: &Tensor) -> Result<MoeGradients> {
        self.backward_with(transport, grad, GradientRequest::default()).map(MoeGradients::into_all)
    }

    /// Like [`backward`](Self::backward), for the requested gradients. All ranks must request the same.
    pub fn backward_with(
        &self,
        transport: &mut dyn Transport,
        grad: &Tensor,
        request: GradientRequest<'_>,
    ) -> Result<MoeGradients<Option<Tensor>>> {
        let GradientRequest { tokens, router, logits, .. } = request;
        self.router.check_request(logits, router)?;
        request.shared.check_unused()?;
        let experts = self.experts.backward(transport, grad, request.into())?;
        let router = match &experts.routing_weights {
            Some(grad_weights) => self.router.backward(grad_weights, logits, tokens, router)?,
            None => RouterGradients::default(),
        };
        MoeGradients::from_parts(experts, router, Default::default())
    }
}
