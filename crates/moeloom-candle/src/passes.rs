//! The forward and backward passes, which keep only candle's tensors between them.

use candle_core::{Result, Tensor};
use moeloom_autograd::{
    self as loom, GradientRequest, GroupedRoutingOptions, MoeLayer, Routing, RoutingOptions,
    SavedForward, SavedShared, SharedRequest, SwiGluExperts, WeightGradient,
};

use crate::{
    Moe, SigmoidRouting,
    call::{Borrowed, Named, Output, call},
    chain,
};

/// What the forward pass saves, in the order of its outputs after the first.
const SAVED: [&str; 5] =
    ["logits", "ids", "pre_activations", "shared pre_activations", "shared logits"];

impl Moe {
    /// The tensors that can have gradients.
    fn differentiable<'a>(&'a self, tokens: &'a Tensor) -> Vec<Named<'a>> {
        let shared = self.shared.as_ref();
        let all = [
            ("tokens", Some(tokens)),
            ("router", Some(&self.router)),
            ("gate_up", Some(&self.gate_up)),
            ("down", Some(&self.down)),
            ("gate_up_bias", self.gate_up_bias.as_ref()),
            ("down_bias", self.down_bias.as_ref()),
            ("shared.gate_up", shared.map(|shared| &shared.gate_up)),
            ("shared.down", shared.map(|shared| &shared.down)),
            ("shared.gate", shared.and_then(|shared| shared.gate.as_ref())),
        ];
        all.into_iter().filter_map(|(name, tensor)| Some((name, tensor?))).collect()
    }

    fn tracked<'a>(&'a self, tokens: &'a Tensor) -> Vec<Named<'a>> {
        self.differentiable(tokens).into_iter().filter(|(_, tensor)| tensor.track_op()).collect()
    }

    fn inputs<'a>(&'a self, tokens: &'a Tensor) -> Vec<Named<'a>> {
        let bias = self.sigmoid.as_ref().and_then(|sigmoid| sigmoid.bias.as_ref());
        self.differentiable(tokens).into_iter().chain(bias.map(|bias| ("bias", bias))).collect()
    }

    fn routing(&self, given: &Borrowed) -> Routing {
        let Self { top_k, renormalize, .. } = *self;
        let Some(SigmoidRouting { scale, groups, top_groups, group_score, .. }) = self.sigmoid
        else {
            return RoutingOptions { top_k, renormalize }.into();
        };
        let bias = given.optional("bias");
        GroupedRoutingOptions { top_k, groups, top_groups, group_score, bias, renormalize, scale }
            .into()
    }

    fn experts(&self, gate_up: loom::Tensor, down: loom::Tensor) -> loom::Result<SwiGluExperts> {
        let experts = match (self.activation.is_gated(), self.interleaved) {
            (true, false) => SwiGluExperts::from_fused(gate_up, down),
            (true, true) => SwiGluExperts::from_interleaved(gate_up, down),
            (false, false) => SwiGluExperts::ungated(gate_up, down),
            (false, true) => {
                Err(loom::Error::invalid("interleaved", "false, as there is no gate", true))
            }
        };
        experts?.with_activation(self.activation)
    }

    fn layer(&self, given: &Borrowed) -> loom::Result<MoeLayer> {
        let experts = self
            .experts(given.get("gate_up")?, given.get("down")?)?
            .with_biases(given.optional("gate_up_bias"), given.optional("down_bias"))?;
        let layer = MoeLayer::new(given.get("router")?, experts, self.routing(given))?;
        if self.shared.is_none() {
            return Ok(layer);
        }
        let stack = |name| {
            given.get(name).and_then(|matrix| matrix.dims::<2>(name).and(matrix.unsqueeze(0)))
        };
        let expert = self.experts(stack("shared.gate_up")?, stack("shared.down")?);
        let expert = expert.map_err(|error| {
            loom::Error::invalid("shared", "a valid expert", format!("one whose {error}"))
        })?;
        layer.with_shared_expert(loom::SharedExpert::new(expert, given.optional("shared.gate"))?)
    }

    /// The output for `tokens [T,H]`, in candle's graph if any input is.
    pub(crate) fn forward_rows(&self, tokens: &Tensor) -> Result<Tensor> {
        let (inputs, tracked) = (self.inputs(tokens), self.tracked(tokens));
        if tracked.is_empty() {
            let infer =
                |given: &Borrowed| Ok(vec![self.layer(given)?.infer(&given.get("tokens")?)?]);
            return call(&inputs, infer)?.remove(0).into_tensor();
        }
        let mut outputs = call(&inputs, |given| {
            let (output, tape) = self.layer(given)?.forward(&given.get("tokens")?)?;
            let SavedForward { logits, ids, pre_activations, shared } = tape.saved();
            let shared = shared
                .into_iter()
                .flat_map(|saved| [saved.pre_activations].into_iter().chain(saved.logits));
            Ok([output, logits, ids, pre_activations].into_iter().chain(shared).collect())
        })?;
        let saved: Vec<_> = outputs.drain(1..).map(Output::into_tensor).collect::<Result<_>>()?;
        let tracked = tracked.into_iter().map(|(_, tensor)| tensor.clone()).collect();
        let (layer, tokens) = (self.clone(), tokens.clone());
        chain::record(outputs.remove(0), tracked, move |grad| layer.backward(&tokens, &saved, grad))
    }

    /// The gradients of the tracked tensors, in their order.
    fn backward(&self, tokens: &Tensor, saved: &[Tensor], grad: &Tensor) -> Result<Vec<Tensor>> {
        let (mut inputs, tracked) = (self.inputs(tokens), self.tracked(tokens));
        inputs.extend(SAVED.into_iter().zip(saved).chain([("grad", grad)]));
        let is_tracked = |name| tracked.iter().any(|(known, _)| *known == name);
        let weight =
            |name| if is_tracked(name) { WeightGradient::New } else { WeightGradient::Frozen };
        let request = GradientRequest {
            tokens: is_tracked("tokens"),
            router: weight("router"),
            gate_up: weight("gate_up"),
            down: weight("down"),
            gate_up_bias: weight("gate_up_bias"),
            down_bias: weight("down_bias"),
            shared: SharedRequest {
                gate_up: weight("shared.gate_up"),
                down: weight("shared.down"),
                gate: weight("shared.gate"),
                ..SharedRequest::frozen()
            },
            logits: None,
        };
        let gradients = call(&inputs, |given| {
            let [logits, ids, pre_activations, shared, gate] = SAVED;
            let shared = given.optional(shared).map(|pre_activations| SavedShared {
                logits: given.optional(gate),
                pre_activations,
            });
            let saved = SavedForward {
                logits: given.get(logits)?,
                ids: given.get(ids)?,
                pre_activations: given.get(pre_activations)?,
                shared,
            };
            let tape = self.layer(given)?.restore_tape(&given.get("tokens")?, &saved)?;
            let all = tape.backward_with(&given.get("grad")?, request)?;
            let routed =
                [all.tokens, all.router, all.gate_up, all.down, all.gate_up_bias, all.down_bias];
            let shared = [all.shared.gate_up, all.shared.down, all.shared.gate];
            Ok(routed.into_iter().chain(shared).flatten().collect())
        })?;
        let shaped_like = |(gradient, (_, input)): (Output, Named<'_>)| {
            let gradient = gradient.into_tensor()?;
            if gradient.rank() > input.rank() { gradient.squeeze(0) } else { Ok(gradient) }
        };
        gradients.into_iter().zip(tracked).map(shaped_like).collect()
    }
}
