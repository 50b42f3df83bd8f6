//! The expert-parallel layer.

use moeloom_autograd::{
    Error, ExpertsTape, GradientRequest, MoeGradients, Result, Router, RouterLosses, RouterTape,
    Routing, RoutingPlan, SwiGluExperts, Tensor,
};
use moeloom_kernels::expect;

use crate::{
    Sharding, Transport,
    trip::{Leg, Trip},
};

/// One rank's part of a layer: a copy of the router, and its own share of the experts.
///
/// Every rank must make the same calls in the same order, even one that has no tokens.
#[derive(Clone, Debug)]
pub struct ParallelMoeLayer {
    router: Router,
    experts: SwiGluExperts,
    sharding: Sharding,
    /// The rank and the number of ranks.
    place: [usize; 2],
    capacity: usize,
}

/// What [`ParallelMoeLayer::forward`] saves.
#[derive(Clone, Debug)]
pub struct ParallelTape {
    layer: ParallelMoeLayer,
    router: RouterTape,
    experts: ExpertsTape,
    trip: Trip,
}

impl ParallelMoeLayer {
    /// A layer from the whole `router [E,H]` and the experts that [`Sharding`] gives this rank.
    ///
    /// `capacity` is the most tokens that this rank can receive in a call; more is an error. All
    /// ranks' tokens together always suffice. Scratch memory grows with it.
    pub fn new(
        router: Tensor,
        experts: SwiGluExperts,
        routing: impl Into<Routing>,
        transport: &dyn Transport,
        capacity: usize,
    ) -> Result<Self> {
        let (router, place) =
            (Router::new(router, routing)?, [transport.rank(), transport.ranks()]);
        let (weight, count) = (router.weight(), router.weight().shape()[0]);
        expect::shaped("router", weight, experts.dtype(), &[count, experts.hidden()])?;
        for (name, device) in [("router", weight.device()), ("experts", experts.device())] {
            if device != transport.device() {
                return Err(Error::device(name, transport.device(), device));
            }
        }
        let sharding = Sharding::new(count, transport.ranks())?;
        let own = sharding.experts_of(transport.rank());
        if experts.count() != own.len() {
            let expected = format!("experts {own:?}, the share of rank {}", transport.rank());
            return Err(Error::invalid(
                "experts",
                expected,
                format!("{} experts", experts.count()),
            ));
        }
        // Sizing a workspace checks the capacity against the limits.
        experts.workspace_bytes(capacity, router.routing().top_k())?;
        Ok(Self { router, experts, sharding, place, capacity })
    }

    /// The output `[T,H]` for this rank's `tokens [T,H]`, with the bits of [`forward`](Self::forward).
    pub fn infer(&self, transport: &mut dyn Transport, tokens: &Tensor) -> Result<Tensor> {
        let (trip, arrived, plan) = self.send(transport, tokens, &self.router.route(tokens)?)?;
        Self::collect(transport, &trip, &self.experts.forward_routed(&arrived, &plan)?)
    }

    /// The output `[T,H]` for this rank's `tokens [T,H]`, and the tape for its backward pass.
    pub fn forward(
        &self,
        transport: &mut dyn Transport,
        tokens: &Tensor,
    ) -> Result<(Tensor, ParallelTape)> {
        let router = self.router.forward_training(tokens)?;
        let (trip, arrived, plan) = self.send(transport, tokens, router.routing())?;
        let (partial, experts) = self.experts.forward_training(&arrived, &plan)?;
        let output = Self::collect(transport, &trip, &partial)?;
        Ok((output, ParallelTape { layer: self.clone(), router, experts, trip }))
    }

    fn send(
        &self,
        transport: &mut dyn Transport,
        tokens: &Tensor,
        plan: &RoutingPlan,
    ) -> Result<(Trip, Tensor, RoutingPlan)> {
        self.check_transport(transport)?;
        Trip::start(transport, self.sharding, self.capacity, (tokens, plan))
    }

    fn collect(transport: &mut dyn Transport, trip: &Trip, partial: &Tensor) -> Result<Tensor> {
        trip.sum(&trip.come_back(transport, Leg::Outputs, &[partial])?[0], None)
    }

    fn check_transport(&self, transport: &dyn Transport) -> Result<()> {
        let (actual, describe) =
            ([transport.rank(), transport.ranks()], |[rank, ranks]: [usize; 2]| {
                format!("rank {rank} of {ranks}")
            });
        if actual == self.place {
            return Ok(());
        }
        Err(Error::invalid("transport", describe(self.place), describe(actual)))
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
        let (GradientRequest { tokens, router, logits, .. }, trip) = (request, &self.trip);
        let experts = &self.layer.experts;
        self.layer.check_transport(transport)?;
        self.router.check_request(logits, router)?;
        request.shared.check_unused()?;
        expect::shaped(
            "grad",
            grad,
            experts.dtype(),
            &[self.routing().tokens(), experts.hidden()],
        )?;

        let arrived = trip.follow(transport, Leg::OutputGradients, grad)?;
        let local = self.experts.backward(&arrived, request.into())?;
        let mut gradients = MoeGradients {
            tokens: None,
            router: None,
            gate_up: local.gate_up,
            down: local.down,
            gate_up_bias: local.gate_up_bias,
            down_bias: local.down_bias,
            shared: Default::default(),
        };
        if let Some(grad_weights) = &local.routing_weights {
            let grad_tokens = local.tokens.map(|slots| slots.sum(None)).transpose()?;
            let fields: Vec<&Tensor> = [grad_weights].into_iter().chain(&grad_tokens).collect();
            let returned = trip.come_back(transport, Leg::InputGradients, &fields)?;
            let router =
                self.router.backward(&trip.sum(&returned[0], None)?, logits, tokens, router)?;
            gradients.tokens =
                returned.get(1).map(|rows| trip.sum(rows, router.tokens.as_ref())).transpose()?;
            gradients.router = router.weight;
        }
        Ok(gradients)
    }
}
