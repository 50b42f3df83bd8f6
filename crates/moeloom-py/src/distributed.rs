//! Expert parallelism, with a Python function as the all-to-all collective.

use moeloom_autograd::{Error, ExpertsRequest, Result};
use moeloom_parallel::{AllToAll, Collective, ParallelExperts, SavedArrivals, Sharding, Shares};
use pyo3::{prelude::*, types::PyTuple};

use crate::{
    arguments::{Arguments, renamed},
    call::{Failure, Tensors, allocation, raise},
    experts::{Routed, request},
};

/// Called with the outgoing tensor and its offsets, then the incoming tensor and its offsets.
struct Function {
    function: Py<PyAny>,
    failure: Failure,
}

impl AllToAll for Function {
    fn all_to_all(&mut self, outgoing: Shares<'_>, incoming: Shares<'_>) -> Result<()> {
        let attempt = Python::attach(|py| {
            let (sent, received) = (allocation(py, outgoing.rows)?, allocation(py, incoming.rows)?);
            self.function.call1(py, (sent, outgoing.offsets, received, incoming.offsets)).map(drop)
        });
        attempt.map_err(|error| {
            self.failure.set(error);
            Error::Communication { reason: "the all-to-all raised an exception".into() }
        })
    }
}

/// This rank's part, from the arguments that follow those of [`Routed`].
struct Rank {
    transport: Collective<Function>,
    /// With no capacity yet.
    experts: ParallelExperts,
    count: usize,
}

impl Rank {
    fn read(arguments: &mut Arguments<'_, '_>, routed: &Routed) -> PyResult<Self> {
        let count = arguments.count("num_experts")?;
        let (rank, ranks) = (arguments.count("rank")?, arguments.count("ranks")?);
        let function = arguments.object("all_to_all")?.to_owned().unbind();
        let link = Function { function, failure: arguments.call.failure() };
        let transport =
            Collective::new(link, rank, ranks, routed.hidden.device()).map_err(raise)?;
        sharding(count, ranks)?;
        let experts = ParallelExperts::new(routed.experts.clone(), count, &transport, 0);
        Ok(Self {
            transport,
            experts: experts.map_err(|error| raise(renamed(error, &[("experts", "gate_up")])))?,
            count,
        })
    }
}

fn sharding(count: usize, ranks: usize) -> PyResult<Sharding> {
    if count < ranks {
        return Err(raise(Error::invalid(
            "num_experts",
            format!("at least the {ranks} ranks"),
            count,
        )));
    }
    Sharding::new(count, ranks).map_err(raise)
}

/// The first expert of `rank`, and the one after its last.
#[pyfunction]
pub(crate) fn experts_of(
    num_experts: usize,
    rank: usize,
    ranks: usize,
) -> PyResult<(usize, usize)> {
    let own = sharding(num_experts, ranks)?.experts_of(rank);
    Ok((own.start, own.end))
}

#[pyfunction(signature = (*all))]
pub(crate) fn parallel_experts(all: &Bound<'_, PyTuple>) -> Tensors {
    let (mut arguments, routed) = Routed::read(all)?;
    let Rank { mut transport, experts, count } = Rank::read(&mut arguments, &routed)?;
    arguments.run(|| {
        let (hidden, plan) = (&routed.hidden, &routed.plan(count)?);
        Ok([transport.fit(experts, hidden, plan)?.infer(&mut transport, hidden, plan)?])
    })
}

#[pyfunction(signature = (*all))]
pub(crate) fn parallel_experts_training(all: &Bound<'_, PyTuple>) -> Tensors {
    let (mut arguments, routed) = Routed::read(all)?;
    let Rank { mut transport, experts, count } = Rank::read(&mut arguments, &routed)?;
    arguments.run(|| {
        let (hidden, plan) = (&routed.hidden, &routed.plan(count)?);
        let (output, tape) =
            transport.fit(experts, hidden, plan)?.forward(&mut transport, hidden, plan)?;
        let SavedArrivals { offsets, tokens, ids, weights, pre_activations } = tape.saved();
        Ok([output, offsets, tokens, ids, weights, pre_activations])
    })
}

#[pyfunction(signature = (*all))]
pub(crate) fn parallel_experts_backward(all: &Bound<'_, PyTuple>) -> Tensors {
    let (mut arguments, routed) = Routed::read(all)?;
    let Rank { mut transport, experts, count } = Rank::read(&mut arguments, &routed)?;
    let saved = SavedArrivals {
        offsets: arguments.tensor("offsets")?,
        tokens: arguments.tensor("arrived")?,
        ids: arguments.tensor("arrived_ids")?,
        weights: arguments.tensor("arrived_weights")?,
        pre_activations: arguments.tensor("pre_activations")?,
    };
    let (grad, wanted) = (arguments.tensor("grad")?, arguments.wanted()?);
    // Another rank may want these two although this one does not.
    let request = ExpertsRequest { tokens: true, routing_weights: true, ..request(wanted) };
    arguments.run(|| {
        let experts = experts.with_capacity(saved.tokens.dims::<2>("arrived")?[0]);
        let tape =
            experts.restore_tape(&transport, &routed.hidden, &routed.plan(count)?, &saved)?;
        routed.pick(wanted, tape.backward(&mut transport, &grad, request)?)
    })
}
