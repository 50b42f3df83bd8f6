//! The router: a projection from tokens to f32 logits, and the routing that follows it.

use moeloom_core::{DType, Result, Tensor, WeightsRef};
use moeloom_kernels::gemm::{self, Operand, Projection};

use crate::{
    RouterLosses, Routing, RoutingPlan, RoutingTape, SwiGluExperts, WeightGradient, check,
    layout::{aligned_rows, allocate, dense_rows, dense_weights, relay_plain},
    router_losses, scale_add_into,
};

/// A router's weight `[E,H]` and its rule for choosing experts. Cheap to clone.
///
/// Its logits are f32 whatever the weight's dtype, since rounding them would reroute tokens.
#[derive(Clone, Debug)]
pub struct Router {
    weight: Tensor,
    routing: Routing,
}

/// What [`Router::forward_training`] saves: the tokens, the logits and the plan.
#[derive(Clone, Debug)]
pub struct RouterTape {
    weight: Tensor,
    tokens: Tensor,
    routing: RoutingTape,
}

/// The new tensors that [`RouterTape::backward`] was asked for.
#[derive(Clone, Debug, Default)]
pub struct RouterGradients {
    /// `[T,H]`.
    pub tokens: Option<Tensor>,
    /// `[E,H]`.
    pub weight: Option<Tensor>,
}

/// `output = input · weightᵀ`.
pub(crate) fn project(input: &Tensor, weight: WeightsRef<'_>, output: &Tensor) -> Result<()> {
    gemm::project(Projection {
        packing: None,
        input: Operand::in_order(input),
        weights: relay_plain(weight.unsqueeze(0)?.as_ref(), dense_weights)?.as_ref(),
        more_weights: None,
        transposed: false,
        output,
        output_by_slot: false,
    })
}

impl Router {
    /// A router that shares `weight [E,H]`.
    pub fn new(weight: Tensor, routing: impl Into<Routing>) -> Result<Self> {
        let (routing, [experts, _]) = (routing.into(), check::float("router", &weight)?);
        routing.check(experts, weight.device())?;
        Ok(Self { weight, routing })
    }

    /// `[E,H]`.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// How it chooses experts.
    pub fn routing(&self) -> &Routing {
        &self.routing
    }

    /// The f32 logits `[T,E]` of `tokens [T,H]`.
    pub fn logits(&self, tokens: &Tensor) -> Result<Tensor> {
        let count = check::tokens(tokens, &self.weight, self.weight.shape()[1])?;
        let logits = Tensor::empty(&[count, self.weight.shape()[0]], DType::F32, tokens.device())?;
        self.write_logits(&dense_rows(tokens)?, &logits).map(|()| logits)
    }

    /// Routes `tokens [T,H]`.
    pub fn route(&self, tokens: &Tensor) -> Result<RoutingPlan> {
        RoutingPlan::choose(&self.logits(tokens)?, &self.routing)
    }

    /// Like [`route`](Self::route), for a backward pass. The tape shares `tokens` and the weight.
    pub fn forward_training(&self, tokens: &Tensor) -> Result<RouterTape> {
        self.record(tokens, |logits| RoutingPlan::choose(logits, &self.routing))
    }

    /// Like [`forward_training`](Self::forward_training), with recorded `ids [T,k]` as its choice.
    pub fn replay_training(&self, tokens: &Tensor, ids: &Tensor) -> Result<RouterTape> {
        let options = self.routing.weight_options();
        self.record(tokens, |logits| RoutingPlan::from_logits(ids, logits, options))
    }

    /// The tape of an earlier training pass over `tokens`, from its logits and its ids.
    pub fn restore_tape(
        &self,
        tokens: &Tensor,
        logits: &Tensor,
        ids: &Tensor,
    ) -> Result<RouterTape> {
        let [experts, hidden] = self.weight.dims("router")?;
        let shape = [check::tokens(tokens, &self.weight, hidden)?, experts];
        check::exactly("logits", logits, tokens.device(), DType::F32, &shape)?;
        let plan = RoutingPlan::from_logits(ids, logits, self.routing.weight_options())?;
        Ok(self.tape(tokens, logits.clone(), plan))
    }

    fn record(
        &self,
        tokens: &Tensor,
        plan: impl FnOnce(&Tensor) -> Result<RoutingPlan>,
    ) -> Result<RouterTape> {
        let logits = self.logits(tokens)?;
        let plan = plan(&logits)?;
        Ok(self.tape(tokens, logits, plan))
    }

    fn tape(&self, tokens: &Tensor, logits: Tensor, plan: RoutingPlan) -> RouterTape {
        let routing = RoutingTape { plan, logits, options: self.routing.weight_options() };
        RouterTape { weight: self.weight.clone(), tokens: tokens.clone(), routing }
    }

    /// Checks that this router has the device, the dtype and the sizes of `experts`.
    pub fn check_fits(&self, experts: &SwiGluExperts) -> Result<()> {
        experts.check_matrix("router", &self.weight, [experts.count(), experts.hidden()])
    }

    pub(crate) fn write_logits(&self, tokens: &Tensor, logits: &Tensor) -> Result<()> {
        project(tokens, (&self.weight).into(), logits)
    }
}

impl RouterTape {
    /// f32 `[T,E]`, for [`Router::restore_tape`].
    pub fn logits(&self) -> &Tensor {
        &self.routing.logits
    }

    /// The selection and its weights.
    pub fn routing(&self) -> &RoutingPlan {
        self.routing.routing()
    }

    /// The bytes of logits and ids that the tape keeps alive.
    pub fn saved_bytes(&self) -> usize {
        self.routing.logits.bytes() + self.routing().expert_indices().bytes()
    }

    /// The auxiliary losses of these logits and this choice. `mask` is as in [`router_losses`].
    pub fn losses(&self, mask: Option<&Tensor>) -> Result<RouterLosses> {
        router_losses(
            self.logits(),
            self.routing().expert_indices(),
            self.routing.options.scoring,
            mask,
        )
    }

    /// Checks the arguments as [`backward`](Self::backward) will, before other gradients accumulate.
    pub fn check_request(&self, logits: Option<&Tensor>, weight: WeightGradient<'_>) -> Result<()> {
        logits
            .map(|logits| check::like("logits", logits, self.logits(), self.logits().shape()))
            .transpose()?;
        weight.check("router", self.weight.device(), self.weight.shape())
    }

    /// The gradients of the tokens, if `tokens`, and of the weight, given `grad_weights [T,k]`.
    ///
    /// `logits` is a further f32 gradient `[T,E]` of the logits, such as that of their losses.
    pub fn backward(
        &self,
        grad_weights: &Tensor,
        logits: Option<&Tensor>,
        tokens: bool,
        weight: WeightGradient<'_>,
    ) -> Result<RouterGradients> {
        self.check_request(logits, weight)?;
        let (device, dtype) = (self.tokens.device(), self.tokens.dtype());
        let ([count, hidden], experts) = (self.tokens.dims("tokens")?, self.weight.shape()[0]);
        let new_rows =
            |width| allocate(device, |carver| aligned_rows(carver, [count, width], dtype));
        let grad_logits = match logits {
            None => self.routing.backward_into(grad_weights, || new_rows(experts))?,
            Some(addend) => {
                let (own, sum) = (self.routing.backward(grad_weights)?, new_rows(experts)?);
                scale_add_into(&own, 1.0, Some(addend), &sum).map(|()| sum)?
            }
        };
        let weight = weight.produce(&self.tokens, &[experts, hidden], |output, accumulate| {
            let scratch = allocate(device, |carver| {
                gemm::WeightGradient::dense_scratch(carver, count, [experts, hidden])
            })?;
            gemm::weight_gradient(gemm::WeightGradient {
                packing: None,
                left: Operand::in_order(&grad_logits),
                right: Operand::in_order(&dense_rows(&self.tokens)?),
                output: &output.unsqueeze(0)?,
                accumulate,
                scratch: Some(&scratch),
            })
        })?;
        let tokens = tokens.then(|| new_rows(hidden)).transpose()?;
        if let Some(output) = &tokens {
            project(&grad_logits, (&self.weight.transpose(0, 1)?).into(), output)?;
        }
        Ok(RouterGradients { tokens, weight })
    }
}
