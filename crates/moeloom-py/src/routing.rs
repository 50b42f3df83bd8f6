//! Routing by the caller's logits, and the router's losses.

use moeloom_autograd::{
    self as ops, DType, Error, GroupScore, GroupedRoutingOptions, Result, RouterLosses,
    RouterScoring, Routing, RoutingOptions, RoutingPlan, Tensor, cast,
};
use pyo3::{prelude::*, types::PyTuple};

use crate::{
    arguments::{Arguments, python_names},
    call::{Tensors, raise},
};

/// The `ROUTING` group of a schema.
pub(crate) struct Choice {
    pub(crate) routing: Routing,
    /// Recorded ids, which take the place of the router's own.
    pub(crate) replayed: Option<Tensor>,
}

impl Choice {
    pub(crate) fn read(arguments: &mut Arguments<'_, '_>) -> PyResult<Self> {
        let (top_k, renormalize) = (arguments.count("top_k")?, arguments.value("renormalize")?);
        let (replayed, sigmoid) = (arguments.optional("expert_ids")?, arguments.value("sigmoid")?);
        let (bias, scale) = (arguments.optional("sigmoid.bias")?, arguments.value("scale")?);
        let (groups, top_groups) = (arguments.count("groups")?, arguments.count("top_groups")?);
        let group_score = match arguments.value("group_score")? {
            "best_two" if groups > 1 => GroupScore::BestTwo,
            "best" | "best_two" => GroupScore::Best,
            other => {
                return Err(raise(Error::invalid(
                    "group_score",
                    "'best' or 'best_two'",
                    format!("'{other}'"),
                )));
            }
        };
        if let Some(ids) = replayed.as_ref().filter(|ids| ids.shape().last() != Some(&top_k)) {
            return Err(raise(Error::shape(
                "expert_ids",
                format!("`top_k` = {top_k} for each token"),
                ids.shape(),
            )));
        }
        let routing = if sigmoid {
            let bias = bias.map(in_f32).transpose().map_err(|error| raise(python_names(error)))?;
            GroupedRoutingOptions {
                top_k,
                groups,
                top_groups,
                group_score,
                bias,
                renormalize,
                scale,
            }
            .into()
        } else {
            RoutingOptions { top_k, renormalize }.into()
        };
        Ok(Self { routing, replayed })
    }

    fn plan(&self, logits: &Tensor) -> Result<RoutingPlan> {
        match (&self.replayed, &self.routing) {
            (Some(ids), routing) => RoutingPlan::from_logits(ids, logits, routing.weight_options()),
            (None, Routing::Softmax(options)) => ops::route(logits, *options),
            (None, Routing::Grouped(options)) => ops::route_grouped(logits, options),
        }
    }
}

/// `Module.to(dtype)` casts a selection bias with the weights. Any other dtype is refused later.
fn in_f32(bias: Tensor) -> Result<Tensor> {
    if bias.dtype().is_float() { cast(&bias, DType::F32) } else { Ok(bias) }
}

#[pyfunction(signature = (*all))]
pub(crate) fn route(all: &Bound<'_, PyTuple>) -> Tensors {
    let (mut arguments, logits) = Arguments::new("logits", all)?;
    let choice = Choice::read(&mut arguments)?;
    arguments.run(|| {
        choice.plan(&logits).map(|plan| [plan.weights().clone(), plan.expert_indices().clone()])
    })
}

#[pyfunction(signature = (*all))]
pub(crate) fn route_backward(all: &Bound<'_, PyTuple>) -> Tensors {
    let (mut arguments, logits) = Arguments::new("logits", all)?;
    let options = Choice::read(&mut arguments)?.routing.weight_options();
    let (ids, grad, wanted) =
        (arguments.tensor("ids")?, arguments.tensor("grad")?, arguments.wanted()?);
    arguments.run(|| {
        wanted.pick(vec![(
            "logits",
            Some(ops::selected_router_backward(&logits, &ids, &grad, options)?),
        )])
    })
}

/// Reads the arguments that follow `logits`, and gives the function that computes the losses.
fn read_losses(
    arguments: &mut Arguments<'_, '_>,
) -> PyResult<impl FnOnce(&Tensor) -> Result<RouterLosses> + use<>> {
    let (ids, mask) = (arguments.tensor("expert_ids")?, arguments.optional("mask")?);
    let scoring =
        if arguments.value("sigmoid")? { RouterScoring::Sigmoid } else { RouterScoring::Softmax };
    Ok(move |logits: &Tensor| ops::router_losses(logits, &ids, scoring, mask.as_ref()))
}

#[pyfunction(signature = (*all))]
pub(crate) fn router_losses(all: &Bound<'_, PyTuple>) -> Tensors {
    let (mut arguments, logits) = Arguments::new("logits", all)?;
    let compute = read_losses(&mut arguments)?;
    arguments.run(|| {
        let losses = compute(&logits)?;
        Ok([losses.values().clone(), losses.tokens_per_expert()?])
    })
}

#[pyfunction(signature = (*all))]
pub(crate) fn router_losses_backward(all: &Bound<'_, PyTuple>) -> Tensors {
    let (mut arguments, logits) = Arguments::new("logits", all)?;
    let compute = read_losses(&mut arguments)?;
    // The counts alone do not restore the tape, and the forward pass is one read of the logits.
    arguments.object("counts")?;
    let (grad, wanted) = (arguments.tensor("grad")?, arguments.wanted()?);
    arguments.run(|| {
        let gradient = cast(&compute(&logits)?.backward(&grad)?, logits.dtype())?;
        wanted.pick(vec![("logits", Some(gradient))])
    })
}
