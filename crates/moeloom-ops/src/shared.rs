//! The shared expert, which every token passes through.

use moeloom_core::{DType, Error, Result, Tensor};

use crate::{
    ExpertsRequest, ExpertsTape, GroupScore, GroupedRoutingOptions, Router, RouterTape,
    RoutingOptions, RoutingPlan, SwiGluExperts, WeightGradient, route,
};

/// One expert for all tokens, times the sigmoid of a gate if it has one.
///
/// It is a layer of one expert whose router is the gate, so it has the layer's options and its
/// batch invariance. Beside an expert-parallel layer, each rank runs it on its own tokens.
#[derive(Clone, Debug)]
pub struct SharedExpert {
    expert: SwiGluExperts,
    gate: Option<Router>,
}

/// What [`SharedExpert::forward`] saves.
#[derive(Clone, Debug)]
pub struct SharedTape {
    gate: Option<RouterTape>,
    expert: ExpertsTape,
}

/// The tensors that [`SharedExpert::restore_tape`] rebuilds a tape from.
#[derive(Clone, Debug)]
pub struct SavedShared {
    /// f32 `[T,1]`, if there is a gate.
    pub logits: Option<Tensor>,
    /// `[T,2I]`.
    pub pre_activations: Tensor,
}

/// The gradients of a shared expert's weights to compute. The default is all, in new tensors.
#[derive(Clone, Copy, Debug, Default)]
pub struct SharedRequest<'a> {
    /// The gate `[1,H]`, if there is one.
    pub gate: WeightGradient<'a>,
    /// `[1,2I,H]`.
    pub gate_up: WeightGradient<'a>,
    /// `[1,H,I]`.
    pub down: WeightGradient<'a>,
    /// `[1,2I]`, if the expert has this bias.
    pub gate_up_bias: WeightGradient<'a>,
    /// `[1,H]`, if the expert has this bias.
    pub down_bias: WeightGradient<'a>,
}

/// The new tensors that a [`SharedRequest`] asked for.
#[derive(Clone, Debug, Default)]
pub struct SharedGradients {
    /// `[1,H]`.
    pub gate: Option<Tensor>,
    /// `[1,2I,H]`.
    pub gate_up: Option<Tensor>,
    /// `[1,H,I]`.
    pub down: Option<Tensor>,
    /// `[1,2I]`.
    pub gate_up_bias: Option<Tensor>,
    /// `[1,H]`.
    pub down_bias: Option<Tensor>,
}

impl SharedRequest<'_> {
    /// No gradient at all.
    pub fn frozen() -> Self {
        let frozen = WeightGradient::Frozen;
        Self {
            gate: frozen,
            gate_up: frozen,
            down: frozen,
            gate_up_bias: frozen,
            down_bias: frozen,
        }
    }

    /// Refuses buffers, for a layer that has no shared expert to add to them.
    pub fn check_unused(self) -> Result<()> {
        let all = [self.gate, self.gate_up, self.down, self.gate_up_bias, self.down_bias];
        if all.iter().any(|target| matches!(target, WeightGradient::Accumulate(_))) {
            return Err(Error::invalid("shared", "no buffer, as there is no shared expert", "one"));
        }
        Ok(())
    }
}

impl SharedExpert {
    /// From a stack of one expert, and the weight `gate [1,H]` of each token's logit.
    pub fn new(expert: SwiGluExperts, gate: Option<Tensor>) -> Result<Self> {
        if expert.count() != 1 {
            return Err(Error::invalid(
                "expert",
                "a stack of one",
                format!("one of {}", expert.count()),
            ));
        }
        let sigmoid = GroupedRoutingOptions {
            top_k: 1,
            groups: 1,
            top_groups: 1,
            group_score: GroupScore::Best,
            bias: None,
            renormalize: false,
            scale: 1.0,
        };
        let as_router = |gate: Tensor| {
            expert.check_matrix("gate", &gate, [1, expert.hidden()])?;
            Router::new(gate, sigmoid)
        };
        Ok(Self { gate: gate.map(as_router).transpose()?, expert })
    }

    /// The stack of one expert.
    pub fn expert(&self) -> &SwiGluExperts {
        &self.expert
    }

    /// The gate, as the router of that stack.
    pub fn gate(&self) -> Option<&Router> {
        self.gate.as_ref()
    }

    /// Checks that it has the device, the dtype and the token width of `experts`.
    pub fn check_fits(&self, experts: &SwiGluExperts) -> Result<()> {
        fn key(experts: &SwiGluExperts) -> (usize, DType, &moeloom_core::Device) {
            (experts.hidden(), experts.dtype(), experts.device())
        }
        if key(&self.expert) == key(experts) {
            return Ok(());
        }
        let [actual, expected] = [&self.expert, experts].map(key).map(|(hidden, dtype, device)| {
            format!("for {dtype} tokens of width {hidden} on {device}")
        });
        Err(Error::invalid("shared", format!("an expert {expected}"), actual))
    }

    /// The output `[T,H]` for `tokens [T,H]`, and the tape for its backward pass.
    pub fn forward(&self, tokens: &Tensor) -> Result<(Tensor, SharedTape)> {
        let gate = self.gate.as_ref().map(|gate| gate.forward_training(tokens)).transpose()?;
        let (output, expert) =
            self.expert.forward_training(tokens, &plan(gate.as_ref(), tokens)?)?;
        Ok((output, SharedTape { gate, expert }))
    }

    /// The tape of an earlier forward pass over `tokens`, from [`SharedTape::saved`].
    pub fn restore_tape(&self, tokens: &Tensor, saved: &SavedShared) -> Result<SharedTape> {
        let restore = |gate: &Router| {
            let missing =
                || Error::invalid("logits", "those of the shared expert's gate", "missing");
            let ids =
                Tensor::zeros(&[tokens.dims::<2>("tokens")?[0], 1], DType::U32, tokens.device())?;
            gate.restore_tape(tokens, saved.logits.as_ref().ok_or_else(missing)?, &ids)
        };
        let gate = self.gate.as_ref().map(restore).transpose()?;
        let expert = self.expert.restore_tape(
            tokens,
            &plan(gate.as_ref(), tokens)?,
            &saved.pre_activations,
        )?;
        Ok(SharedTape { gate, expert })
    }
}

fn plan(gate: Option<&RouterTape>, tokens: &Tensor) -> Result<RoutingPlan> {
    if let Some(gate) = gate {
        return Ok(gate.routing().clone());
    }
    route(
        &Tensor::zeros(&[tokens.dims::<2>("tokens")?[0], 1], DType::F32, tokens.device())?,
        RoutingOptions::ONLY_EXPERT,
    )
}

impl SharedTape {
    /// What the tape holds, for a framework that keeps only tensors between the passes.
    pub fn saved(&self) -> SavedShared {
        let logits = self.gate.as_ref().map(|gate| gate.logits().clone());
        SavedShared { logits, pre_activations: self.expert.pre_activations().clone() }
    }

    /// The bytes that the tape keeps alive, beyond the tokens and the weights.
    pub fn saved_bytes(&self) -> usize {
        self.gate.as_ref().map_or(0, RouterTape::saved_bytes) + self.expert.saved_bytes()
    }

    /// The gradient of the tokens, if `tokens`, and those requested, given `grad [T,H]` of the output.
    pub fn backward(
        &self,
        grad: &Tensor,
        tokens: bool,
        request: SharedRequest<'_>,
    ) -> Result<(Option<Tensor>, SharedGradients)> {
        let all = self.expert.backward(grad, self.expert_request(grad, tokens, request)?)?;
        let gate = self.gate.as_ref().zip(all.routing_weights.as_ref());
        let gate = gate
            .map(|(gate, grad)| gate.backward(grad, None, tokens, request.gate))
            .transpose()?
            .unwrap_or_default();
        let gradients = SharedGradients {
            gate: gate.weight,
            gate_up: all.gate_up,
            down: all.down,
            gate_up_bias: all.gate_up_bias,
            down_bias: all.down_bias,
        };
        Ok((all.tokens.map(|slots| slots.sum(gate.tokens.as_ref())).transpose()?, gradients))
    }

    /// Checks the arguments as [`backward`](Self::backward) will, before other gradients accumulate.
    pub fn check_request(&self, grad: &Tensor, request: SharedRequest<'_>) -> Result<()> {
        self.expert.check_request(grad, self.expert_request(grad, false, request)?)
    }

    /// Checks the gate's part of `request`, and returns the expert's.
    fn expert_request<'a>(
        &self,
        grad: &Tensor,
        tokens: bool,
        request: SharedRequest<'a>,
    ) -> Result<ExpertsRequest<'a>> {
        let SharedRequest { gate, gate_up, down, gate_up_bias, down_bias } = request;
        match (&self.gate, gate) {
            (Some(tape), _) => {
                gate.check("gate", tape.logits().device(), &[1, grad.dims::<2>("grad")?[1]])?
            }
            (None, WeightGradient::Accumulate(_)) => {
                return Err(Error::invalid(
                    "gate",
                    "no buffer, as the shared expert has no gate",
                    "one",
                ));
            }
            (None, _) => {}
        }
        let routing_weights = self.gate.is_some() && (tokens || gate.is_wanted());
        Ok(ExpertsRequest { tokens, routing_weights, gate_up, down, gate_up_bias, down_bias })
    }
}
