//! Experts that are spread over ranks, under the caller's routing.

use moeloom_autograd::{
    DType, Error, ExpertsGradients, ExpertsRequest, ExpertsTape, Result, RoutingPlan,
    SlotGradients, SwiGluExperts, Tensor, contiguous,
};
use moeloom_kernels::expect;

use crate::{
    Sharding, Transport,
    trip::{Leg, Trip},
};

/// One rank's share of the experts, for tokens that are already routed among all of them.
///
/// Every rank must make the same calls in the same order, even one that has no tokens.
#[derive(Clone, Debug)]
pub struct ParallelExperts {
    local: SwiGluExperts,
    /// The experts of all ranks.
    count: usize,
    sharding: Sharding,
    /// The rank and the number of ranks.
    place: [usize; 2],
    capacity: usize,
}

/// What [`ParallelExperts::forward`] saves.
#[derive(Clone, Debug)]
pub struct ParallelExpertsTape {
    experts: ParallelExperts,
    trip: Trip,
    arrived: (Tensor, RoutingPlan),
    local: ExpertsTape,
}

/// The tensors that [`ParallelExperts::restore_tape`] rebuilds a tape from. C is the capacity.
#[derive(Clone, Debug)]
pub struct SavedArrivals {
    /// u32 or i32 `[ranks+1]`: where each rank's tokens start.
    pub offsets: Tensor,
    /// `[C,H]`.
    pub tokens: Tensor,
    /// `[C,k]`, among this rank's experts.
    pub ids: Tensor,
    /// `[C,k]`.
    pub weights: Tensor,
    /// `[C·k,2I]`.
    pub pre_activations: Tensor,
}

impl ParallelExperts {
    /// From the `experts` that [`Sharding`] gives this rank, of `count` in all.
    ///
    /// `capacity` is the most tokens that this rank can receive in a call; more is an error. All
    /// ranks' tokens together always suffice. Scratch memory grows with it.
    pub fn new(
        experts: SwiGluExperts,
        count: usize,
        transport: &dyn Transport,
        capacity: usize,
    ) -> Result<Self> {
        let place @ [rank, ranks] = [transport.rank(), transport.ranks()];
        if experts.device() != transport.device() {
            return Err(Error::device("experts", transport.device(), experts.device()));
        }
        let sharding = Sharding::new(count, ranks)?;
        let own = sharding.experts_of(rank);
        if experts.count() != own.len() {
            let expected = format!("experts {own:?}, the share of rank {rank}");
            return Err(Error::invalid(
                "experts",
                expected,
                format!("{} experts", experts.count()),
            ));
        }
        Ok(Self { local: experts, count, sharding, place, capacity })
    }

    /// The same experts with another capacity.
    pub fn with_capacity(self, capacity: usize) -> Self {
        Self { capacity, ..self }
    }

    /// The output `[T,H]` for this rank's `tokens [T,H]`, with the bits of [`forward`](Self::forward).
    pub fn infer(
        &self,
        transport: &mut dyn Transport,
        tokens: &Tensor,
        plan: &RoutingPlan,
    ) -> Result<Tensor> {
        let trip = self.trip(transport, tokens, plan, None)?;
        let (arrived, plan) = trip.start(transport, tokens, plan)?;
        collect(transport, &trip, &self.local.forward_routed(&arrived, &plan)?)
    }

    /// The output `[T,H]` for this rank's `tokens [T,H]`, and the tape for its backward pass.
    pub fn forward(
        &self,
        transport: &mut dyn Transport,
        tokens: &Tensor,
        plan: &RoutingPlan,
    ) -> Result<(Tensor, ParallelExpertsTape)> {
        let trip = self.trip(transport, tokens, plan, None)?;
        let arrived = trip.start(transport, tokens, plan)?;
        let (partial, local) = self.local.forward_training(&arrived.0, &arrived.1)?;
        let output = collect(transport, &trip, &partial)?;
        Ok((output, ParallelExpertsTape { experts: self.clone(), trip, arrived, local }))
    }

    /// The tape of an earlier [`forward`](Self::forward) with these arguments and this capacity, for
    /// a framework that keeps only tensors between the passes. It involves no other rank.
    pub fn restore_tape(
        &self,
        transport: &dyn Transport,
        tokens: &Tensor,
        plan: &RoutingPlan,
        saved: &SavedArrivals,
    ) -> Result<ParallelExpertsTape> {
        let offsets =
            contiguous(&saved.offsets)?.reinterpret(0, &[self.place[1] + 1], DType::U32)?;
        let trip = self.trip(transport, tokens, plan, Some(offsets))?;
        let plan = RoutingPlan::from_weights(&saved.ids, &saved.weights, self.local.count())?;
        let local = self.local.restore_tape(&saved.tokens, &plan, &saved.pre_activations)?;
        Ok(ParallelExpertsTape {
            experts: self.clone(),
            trip,
            arrived: (saved.tokens.clone(), plan),
            local,
        })
    }

    /// Checks the arguments, and sorts the tokens by their destinations.
    pub(crate) fn trip(
        &self,
        transport: &dyn Transport,
        tokens: &Tensor,
        plan: &RoutingPlan,
        arrivals: Option<Tensor>,
    ) -> Result<Trip> {
        self.check_transport(transport)?;
        self.check_rows("tokens", tokens, plan.tokens())?;
        if plan.experts() != self.count {
            return Err(Error::invalid(
                "plan",
                format!("one for {}", self.count),
                format!("for {} experts", plan.experts()),
            ));
        }
        Trip::new(self.sharding, self.place[1], self.capacity, (tokens, plan), arrivals)
    }

    fn check_rows(&self, name: &'static str, rows: &Tensor, count: usize) -> Result<()> {
        if rows.device() != self.local.device() {
            return Err(Error::device(name, self.local.device(), rows.device()));
        }
        expect::shaped(name, rows, self.local.dtype(), &[count, self.local.hidden()])
    }

    fn check_transport(&self, transport: &dyn Transport) -> Result<()> {
        let actual = [transport.rank(), transport.ranks()];
        let describe = |[rank, ranks]: [usize; 2]| format!("rank {rank} of {ranks}");
        if actual == self.place {
            return Ok(());
        }
        Err(Error::invalid("transport", describe(self.place), describe(actual)))
    }
}

fn collect(transport: &mut dyn Transport, trip: &Trip, partial: &Tensor) -> Result<Tensor> {
    trip.shares(&trip.come_back(transport, Leg::Outputs, &[partial])?[0]).sum(None)
}

impl ParallelExpertsTape {
    /// What the tape holds, for a framework that keeps only tensors between the passes.
    pub fn saved(&self) -> SavedArrivals {
        let (tokens, plan) = &self.arrived;
        SavedArrivals {
            offsets: self.trip.arrivals().clone(),
            tokens: tokens.clone(),
            ids: plan.expert_indices().clone(),
            weights: plan.weights().clone(),
            pre_activations: self.local.pre_activations().clone(),
        }
    }

    /// The requested gradients, all complete, given `grad [T,H]` of this rank's output.
    ///
    /// The ranks must agree on `request.tokens` and `request.routing_weights`.
    pub fn backward(
        &self,
        transport: &mut dyn Transport,
        grad: &Tensor,
        request: ExpertsRequest<'_>,
    ) -> Result<ExpertsGradients> {
        let trip = &self.trip;
        self.experts.check_transport(transport)?;
        self.experts.check_rows("grad", grad, trip.tokens())?;
        let arrived = trip.follow(transport, Leg::OutputGradients, grad)?;
        let mut gradients = self.local.backward(&arrived, request)?;
        let tokens = gradients.tokens.take().map(|slots| slots.sum(None)).transpose()?;
        let weights = gradients.routing_weights.take();
        let fields: Vec<&Tensor> = weights.iter().chain(&tokens).collect();
        if !fields.is_empty() {
            let returned = trip.come_back(transport, Leg::InputGradients, &fields)?;
            let mut shares = returned.iter().map(|rows| trip.shares(rows));
            let weights: Option<SlotGradients> = weights.and_then(|_| shares.next());
            gradients.routing_weights = weights.map(|shares| shares.sum(None)).transpose()?;
            gradients.tokens = shares.next();
        }
        Ok(gradients)
    }
}
