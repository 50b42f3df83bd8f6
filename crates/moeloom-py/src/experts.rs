//! The experts under the caller's routing. A backward pass returns the gradients that are wanted.

use moeloom_autograd::{
    Activation, Error, ExpertsGradients, ExpertsRequest, Result, RoutingPlan, SwiGluExperts,
    Tensor, Weights, cast,
};
use pyo3::{exceptions::PyTypeError, prelude::*, types::PyTuple};

use crate::{
    arguments::{Arguments, Wanted, python_names},
    call::{Tensors, raise},
};

/// What a layer's routed and shared experts have in common.
#[derive(Clone, Copy)]
pub(crate) struct Form {
    activation: Activation,
    interleaved: bool,
}

impl Form {
    fn read(arguments: &mut Arguments<'_, '_>) -> PyResult<Self> {
        let name: &str = arguments.value("activation")?;
        let (alpha, limit) = (arguments.value("alpha")?, arguments.value("limit")?);
        let activation = match name {
            "swiglu" => Activation::SwiGlu,
            "clamped_swiglu" => Activation::ClampedSwiGlu { alpha, limit },
            "geglu" => Activation::GeGlu,
            "geglu_tanh" => Activation::GeGluTanh,
            "relu2" => Activation::ReluSquared,
            _ => {
                let known = "'swiglu', 'geglu', 'geglu_tanh', 'relu2' or a `ClampedSwiGLU`";
                return Err(raise(Error::invalid("activation", known, format!("'{name}'"))));
            }
        };
        Ok(Self { activation, interleaved: arguments.value("interleaved")? })
    }

    /// Experts of this form. FP8 ones compute in the dtype of `hidden`.
    pub(crate) fn build(
        self,
        gate_up: Weights,
        down: Weights,
        hidden: &Tensor,
    ) -> Result<SwiGluExperts> {
        let experts = match (gate_up, down, self.activation.is_gated(), self.interleaved) {
            (.., false, true) => {
                return Err(Error::invalid("interleaved", "False, as 'relu2' has no gate", "True"));
            }
            (Weights::Plain(gate_up), Weights::Plain(down), true, false) => {
                SwiGluExperts::from_fused(gate_up, down)
            }
            (Weights::Plain(gate_up), Weights::Plain(down), true, true) => {
                SwiGluExperts::from_interleaved(gate_up, down)
            }
            (Weights::Plain(up), Weights::Plain(down), false, _) => {
                SwiGluExperts::ungated(up, down)
            }
            _ if !hidden.dtype().is_float() => {
                Err(Error::dtype("hidden", "f32, f16 or bf16", hidden.dtype()))
            }
            (gate_up, down, true, false) => {
                SwiGluExperts::from_fused_weights(gate_up, down, hidden.dtype())
            }
            (.., true) => Err(Error::invalid("interleaved", "False with FP8 weights", "True")),
            _ => Err(Error::invalid("activation", "a gated one with FP8 weights", "'relu2'")),
        };
        if self.activation == Activation::SwiGlu {
            experts
        } else {
            experts?.with_activation(self.activation)
        }
    }
}

/// Reads the `EXPERTS` group of a schema.
pub(crate) fn read_experts(
    arguments: &mut Arguments<'_, '_>,
    hidden: &Tensor,
) -> PyResult<(SwiGluExperts, Form)> {
    let mut weights = |names: [&'static str; 2]| {
        let missing = || PyTypeError::new_err(format!("`{}` is None, expected a tensor", names[0]));
        arguments.weights(names)?.ok_or_else(missing)
    };
    let (gate_up, down) =
        (weights(["gate_up", "gate_up_scales"])?, weights(["down", "down_scales"])?);
    let biases = (arguments.optional("gate_up_bias")?, arguments.optional("down_bias")?);
    let form = Form::read(arguments)?;
    let mut experts = form.build(gate_up, down, hidden);
    if biases.0.is_some() || biases.1.is_some() {
        experts = experts.and_then(|experts| experts.with_biases(biases.0, biases.1));
    }
    Ok((experts.map_err(|error| raise(python_names(error)))?, form))
}

/// The arguments that all operators on routed tokens start with.
pub(crate) struct Routed {
    pub(crate) hidden: Tensor,
    ids: Tensor,
    weights: Tensor,
    pub(crate) experts: SwiGluExperts,
}

impl Routed {
    pub(crate) fn read<'a, 'py>(
        all: &'a Bound<'py, PyTuple>,
    ) -> PyResult<(Arguments<'a, 'py>, Self)> {
        let (mut arguments, hidden) = Arguments::new("hidden", all)?;
        let (ids, weights) = (arguments.tensor("expert_ids")?, arguments.tensor("expert_weights")?);
        let (experts, _) = read_experts(&mut arguments, &hidden)?;
        Ok((arguments, Self { hidden, ids, weights, experts }))
    }

    /// The routing, as a choice among `count` experts.
    pub(crate) fn plan(&self, count: usize) -> Result<RoutingPlan> {
        let ([tokens, _], [routed, _]) = (self.hidden.dims("hidden")?, self.ids.dims("ids")?);
        if routed != tokens {
            return Err(Error::shape(
                "ids",
                format!("a row for each of {tokens} tokens"),
                self.ids.shape(),
            ));
        }
        RoutingPlan::from_weights(&self.ids, &self.weights, count)
    }

    pub(crate) fn pick(&self, wanted: Wanted<'_>, all: ExpertsGradients) -> Result<Vec<Tensor>> {
        let weights = all.routing_weights.map(|grad| cast(&grad, self.weights.dtype()));
        wanted.pick(vec![
            ("hidden", all.tokens.map(|slots| slots.sum(None)).transpose()?),
            ("expert_weights", weights.transpose()?),
            ("gate_up", all.gate_up),
            ("down", all.down),
            ("gate_up_bias", all.gate_up_bias),
            ("down_bias", all.down_bias),
        ])
    }
}

pub(crate) fn request(wanted: Wanted<'_>) -> ExpertsRequest<'static> {
    ExpertsRequest {
        tokens: wanted.has("hidden"),
        routing_weights: wanted.has("expert_weights"),
        gate_up: wanted.weight("gate_up"),
        down: wanted.weight("down"),
        gate_up_bias: wanted.weight("gate_up_bias"),
        down_bias: wanted.weight("down_bias"),
    }
}

#[pyfunction(signature = (*all))]
pub(crate) fn experts(all: &Bound<'_, PyTuple>) -> Tensors {
    let (arguments, routed) = Routed::read(all)?;
    let Routed { hidden, experts, .. } = &routed;
    arguments.run(|| Ok([experts.forward_routed(hidden, &routed.plan(experts.count())?)?]))
}

#[pyfunction(signature = (*all))]
pub(crate) fn experts_training(all: &Bound<'_, PyTuple>) -> Tensors {
    let (arguments, routed) = Routed::read(all)?;
    let Routed { hidden, experts, .. } = &routed;
    arguments.run(|| {
        let (output, tape) = experts.forward_training(hidden, &routed.plan(experts.count())?)?;
        Ok([output, tape.pre_activations().clone()])
    })
}

#[pyfunction(signature = (*all))]
pub(crate) fn experts_backward(all: &Bound<'_, PyTuple>) -> Tensors {
    let (mut arguments, routed) = Routed::read(all)?;
    let Routed { hidden, experts, .. } = &routed;
    let pre_activations = arguments.tensor("pre_activations")?;
    let (grad, wanted) = (arguments.tensor("grad")?, arguments.wanted()?);
    arguments.run(|| {
        let tape =
            experts.restore_tape(hidden, &routed.plan(experts.count())?, &pre_activations)?;
        routed.pick(wanted, tape.backward(&grad, request(wanted))?)
    })
}
