//! The whole layer. Its backward pass returns the gradients that are wanted.

use moeloom_autograd::{
    DType, Error, GradientRequest, MoeLayer, MoeTape, Result, SavedForward, SavedShared,
    SharedExpert, SharedRequest, Tensor, WeightGradient,
};
use pyo3::{prelude::*, types::PyTuple};

use crate::{
    arguments::{Arguments, python_names, renamed},
    call::{Tensors, raise},
    experts::{Form, read_experts},
    routing::Choice,
};

const SHARED_NAMES: [(&str, &str); 5] = [
    ("gate_up", "shared.gate_up"),
    ("up", "shared.gate_up"),
    ("down", "shared.down"),
    ("gate", "shared.gate"),
    ("expert", "shared"),
];

/// Reads the `SHARED` group of a schema.
fn read_shared(
    arguments: &mut Arguments<'_, '_>,
    form: Form,
    hidden: &Tensor,
) -> PyResult<Option<SharedExpert>> {
    let gate_up = arguments.weights(["shared.gate_up", "shared.gate_up_scales"])?;
    let down = arguments.weights(["shared.down", "shared.down_scales"])?;
    let shared = match (gate_up, down, arguments.optional("shared.gate")?) {
        (None, None, None) => return Ok(None),
        (Some(gate_up), Some(down), gate) => {
            form.build(gate_up, down, hidden).and_then(|expert| SharedExpert::new(expert, gate))
        }
        _ => Err(Error::invalid("shared", "one with `gate_up` and `down`", "incomplete")),
    };
    shared.map(Some).map_err(|error| raise(renamed(error, &SHARED_NAMES)))
}

/// The arguments that the layer's operators start with.
struct Inputs {
    hidden: Tensor,
    layer: MoeLayer,
    replayed: Option<Tensor>,
    /// Whether the shared expert has a gate, if there is such an expert.
    shared_has_gate: Option<bool>,
}

impl Inputs {
    fn read<'a, 'py>(all: &'a Bound<'py, PyTuple>) -> PyResult<(Arguments<'a, 'py>, Self)> {
        let (mut arguments, hidden) = Arguments::new("hidden", all)?;
        let router = arguments.tensor("router")?;
        let Choice { routing, replayed } = Choice::read(&mut arguments)?;
        let (experts, form) = read_experts(&mut arguments, &hidden)?;
        let shared = read_shared(&mut arguments, form, &hidden)?;
        let shared_has_gate = shared.as_ref().map(|shared| shared.gate().is_some());
        let mut layer = MoeLayer::new(router, experts, routing);
        if let Some(shared) = shared {
            layer = layer.and_then(|layer| layer.with_shared_expert(shared));
        }
        let layer = layer.map_err(|error| raise(python_names(error)))?;
        Ok((arguments, Self { hidden, layer, replayed, shared_has_gate }))
    }

    fn forward(&self) -> Result<(Tensor, MoeTape)> {
        match &self.replayed {
            Some(ids) => self.layer.forward_with_ids(&self.hidden, ids),
            None => self.layer.forward(&self.hidden),
        }
    }
}

#[pyfunction(signature = (*all))]
pub(crate) fn moe(all: &Bound<'_, PyTuple>) -> Tensors {
    let (arguments, inputs) = Inputs::read(all)?;
    arguments.run(|| match inputs.replayed {
        Some(_) => Ok([inputs.forward()?.0]),
        None => Ok([inputs.layer.infer(&inputs.hidden)?]),
    })
}

#[pyfunction(signature = (*all))]
pub(crate) fn moe_training(all: &Bound<'_, PyTuple>) -> Tensors {
    let (arguments, inputs) = Inputs::read(all)?;
    arguments.run(|| {
        let (output, tape) = inputs.forward()?;
        let SavedForward { logits, ids, pre_activations, shared } = tape.saved();
        let (gate, shared) = shared.map(|saved| (saved.logits, saved.pre_activations)).unzip();
        // An operator cannot return `None`.
        let or_empty = |saved: Option<Tensor>| {
            saved.map_or_else(|| Tensor::empty(&[0], DType::F32, output.device()), Ok)
        };
        let (gate, shared) = (or_empty(gate.flatten())?, or_empty(shared)?);
        Ok([output, logits, ids, pre_activations, gate, shared])
    })
}

#[pyfunction(signature = (*all))]
pub(crate) fn moe_backward(all: &Bound<'_, PyTuple>) -> Tensors {
    let (mut arguments, Inputs { hidden, layer, shared_has_gate, .. }) = Inputs::read(all)?;
    let (logits, ids) = (arguments.tensor("logits")?, arguments.tensor("ids")?);
    let pre_activations = arguments.tensor("pre_activations")?;
    let (gate, shared) =
        (arguments.tensor("shared_logits")?, arguments.tensor("shared_pre_activations")?);
    let shared = shared_has_gate
        .map(|has_gate| SavedShared { logits: has_gate.then_some(gate), pre_activations: shared });
    let (grad, grad_logits) = (arguments.tensor("grad")?, arguments.optional("grad_logits")?);
    let wanted = arguments.wanted()?;
    let request = GradientRequest {
        tokens: wanted.has("hidden"),
        router: wanted.weight("router"),
        gate_up: wanted.weight("gate_up"),
        down: wanted.weight("down"),
        gate_up_bias: wanted.weight("gate_up_bias"),
        down_bias: wanted.weight("down_bias"),
        shared: SharedRequest {
            gate: wanted.weight("shared_gate"),
            gate_up: wanted.weight("shared_gate_up"),
            down: wanted.weight("shared_down"),
            gate_up_bias: WeightGradient::Frozen,
            down_bias: WeightGradient::Frozen,
        },
        logits: grad_logits.as_ref(),
    };
    arguments.run(|| {
        let tape =
            layer.restore_tape(&hidden, &SavedForward { logits, ids, pre_activations, shared })?;
        let all = tape.backward_with(&grad, request)?;
        wanted.pick(vec![
            ("hidden", all.tokens),
            ("router", all.router),
            ("gate_up", all.gate_up),
            ("down", all.down),
            ("gate_up_bias", all.gate_up_bias),
            ("down_bias", all.down_bias),
            ("shared_gate", all.shared.gate),
            ("shared_gate_up", all.shared.gate_up),
            ("shared_down", all.shared.down),
        ])
    })
}
