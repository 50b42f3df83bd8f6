//! The backward pass through the experts, which needs none of their outputs.

use moeloom_core::{DType, Error, Result, Tensor, WeightsRef};
use moeloom_kernels::{
    activation::{self, ActivateBackward, BiasGradient},
    gemm::{self, Operand, SwiGluBackward},
    packing::Packing,
    rows,
};

use super::{SwiGluExperts, forward::project};
use crate::{
    WeightGradient, check,
    layout::{aligned_rows, allocate, dense_rows, empty_like},
};

/// What [`SwiGluExperts::forward_training`] saves. It can run any number of backward passes.
#[derive(Clone, Debug)]
pub struct ExpertsTape {
    pub(super) experts: SwiGluExperts,
    pub(super) tokens: Tensor,
    pub(super) packing: Packing,
    pub(super) weights: Tensor,
    pub(super) pre_activations: Tensor,
}

/// The gradients that [`ExpertsTape::backward`] computes. The default is all of them.
#[derive(Clone, Copy, Debug)]
pub struct ExpertsRequest<'a> {
    /// Whether to compute the gradient of the tokens.
    pub tokens: bool,
    /// Whether to compute the gradient of the routing weights.
    pub routing_weights: bool,
    /// The gradient `[E,2I,H]` of `gate` and `up`: gate rows first, unless they are interleaved.
    pub gate_up: WeightGradient<'a>,
    /// The gradient `[E,H,I]` of `down`.
    pub down: WeightGradient<'a>,
    /// The gradient `[E,2I]` of the bias after `gate_up`, if there is one.
    pub gate_up_bias: WeightGradient<'a>,
    /// The gradient `[E,H]` of the bias after `down`, if there is one.
    pub down_bias: WeightGradient<'a>,
}

impl ExpertsRequest<'_> {
    /// The gradients of the tokens and the routing weights alone, as quantised experts allow.
    pub fn frozen_experts() -> Self {
        let frozen = WeightGradient::Frozen;
        Self {
            gate_up: frozen,
            down: frozen,
            gate_up_bias: frozen,
            down_bias: frozen,
            ..Self::default()
        }
    }
}

impl Default for ExpertsRequest<'_> {
    fn default() -> Self {
        let new = WeightGradient::New;
        Self {
            tokens: true,
            routing_weights: true,
            gate_up: new,
            down: new,
            gate_up_bias: new,
            down_bias: new,
        }
    }
}

/// The new tensors that an [`ExpertsRequest`] asked for. An expert with no tokens gets exactly 0.
///
/// The gradient of a transposed weight is transposed in memory too.
#[derive(Clone, Debug, Default)]
pub struct ExpertsGradients {
    /// The gradient of the tokens, still to be summed.
    pub tokens: Option<SlotGradients>,
    /// f32 `[T,k]`, with 0 for a slot that has no expert.
    pub routing_weights: Option<Tensor>,
    /// `[E,2I,H]`.
    pub gate_up: Option<Tensor>,
    /// `[E,H,I]`.
    pub down: Option<Tensor>,
    /// `[E,2I]`.
    pub gate_up_bias: Option<Tensor>,
    /// `[E,H]`.
    pub down_bias: Option<Tensor>,
}

/// Each slot's share of its token's gradient, kept apart so that the router's can join the sum.
#[derive(Clone, Debug)]
pub struct SlotGradients {
    packing: Packing,
    rows: Tensor,
}

impl SlotGradients {
    /// The matrix `rows`, whose rows are in the order of `packing`.
    #[doc(hidden)]
    pub fn from_packed(packing: Packing, rows: Tensor) -> Self {
        Self { packing, rows }
    }

    /// The gradient `[T,H]` of the tokens, plus `addend [T,H]`, in one pass and rounded once.
    pub fn sum(&self, addend: Option<&Tensor>) -> Result<Tensor> {
        let shape = [self.packing.tokens(), self.rows.shape()[1]];
        addend.map(|addend| check::like("addend", addend, &self.rows, &shape)).transpose()?;
        let (addend, output) =
            (addend.map(dense_rows).transpose()?, empty_like(&self.rows, &shape)?);
        rows::sum_slots(&self.packing, &self.rows, None, addend.as_ref(), &output).map(|()| output)
    }
}

/// What the pass back through `down` and the activation writes for the later products.
struct Intermediates {
    grad_pre_activations: Tensor,
    weighted_activations: Option<Tensor>,
    routing_weights: Option<Tensor>,
}

impl ExpertsTape {
    /// `[T·k,2I]`, for [`SwiGluExperts::restore_tape`].
    pub fn pre_activations(&self) -> &Tensor {
        &self.pre_activations
    }

    /// The bytes of activations and indices that the tape keeps alive, the tokens aside.
    pub fn saved_bytes(&self) -> usize {
        let indices = 4 * self.packing.slot_rows().bytes() + self.packing.offsets().bytes();
        self.pre_activations.bytes() + self.weights.bytes() + indices
    }

    /// The requested gradients, given `grad [T,H]` of the output.
    pub fn backward(&self, grad: &Tensor, request: ExpertsRequest<'_>) -> Result<ExpertsGradients> {
        let (experts, packing, request) =
            (&self.experts, &self.packing, self.check(grad, request)?);
        let grad = &dense_rows(grad)?;
        let by_token = Operand::by_token(grad);
        let mut gradients = ExpertsGradients::default();
        let weights = [request.gate_up, request.down, request.gate_up_bias];
        if request.tokens || request.routing_weights || weights.iter().any(|each| each.is_wanted())
        {
            let row_shape = [packing.rows(), experts.hidden()];
            let new_rows =
                || allocate(grad.device(), |carver| aligned_rows(carver, row_shape, grad.dtype()));
            let grad_rows = request.tokens.then(new_rows).transpose()?;
            let middle = if experts.is_plain_swiglu() {
                self.through_swiglu(grad, request)?
            } else {
                self.through_activation(grad)?
            };
            if let Some(weighted) = &middle.weighted_activations {
                let operands = [by_token, Operand::in_order(weighted)];
                gradients.down =
                    self.weight_gradient(request.down, experts.down.as_ref(), operands)?;
            }
            let grad_pre = Operand::in_order(&middle.grad_pre_activations);
            let operands = [grad_pre, Operand::by_token(&self.tokens)];
            gradients.gate_up =
                self.weight_gradient(request.gate_up, experts.gate_up.parts().0, operands)?;
            gradients.gate_up_bias = self.bias_gradient(request.gate_up_bias, grad_pre, None)?;
            gradients.tokens =
                grad_rows.map(|rows| self.slot_gradients(grad_pre, rows)).transpose()?;
            gradients.routing_weights = middle.routing_weights.filter(|_| request.routing_weights);
        }
        gradients.down_bias =
            self.bias_gradient(request.down_bias, by_token, Some(&self.weights))?;
        Ok(gradients)
    }

    /// Checks the arguments as [`backward`](Self::backward) will, before other gradients accumulate.
    pub fn check_request(&self, grad: &Tensor, request: ExpertsRequest<'_>) -> Result<()> {
        self.check(grad, request).map(drop)
    }

    /// Checks the arguments, and drops the requests for biases that the experts lack.
    fn check<'a>(
        &self,
        grad: &Tensor,
        mut request: ExpertsRequest<'a>,
    ) -> Result<ExpertsRequest<'a>> {
        let (experts, device) = (&self.experts, grad.device());
        check::like("grad", grad, &self.tokens, self.tokens.shape())?;
        let (first, second) = experts.gate_up.parts();
        for (name, target, format) in [
            ("gate_up", request.gate_up, first.format().or(second.and_then(WeightsRef::format))),
            ("down", request.down, experts.down.format()),
        ] {
            if let Some(format) = format.filter(|_| target.is_wanted()) {
                let expected =
                    "frozen, as in `frozen_experts()`: quantised weights have no gradient";
                return Err(Error::invalid(
                    name,
                    expected,
                    format!("requested for {format} weights"),
                ));
            }
        }
        request.gate_up.check(
            "gate_up",
            device,
            &[experts.count(), experts.pre_width(), experts.hidden()],
        )?;
        request.down.check("down", device, experts.down.shape())?;
        for (name, target, bias) in [
            ("gate_up_bias", &mut request.gate_up_bias, &experts.gate_up_bias),
            ("down_bias", &mut request.down_bias, &experts.down_bias),
        ] {
            match (bias, *target) {
                (Some(bias), _) => target.check(name, device, bias.shape())?,
                (None, WeightGradient::Accumulate(_)) => {
                    return Err(Error::invalid(
                        name,
                        "no buffer, as the experts lack this bias",
                        "one",
                    ));
                }
                (None, _) => *target = WeightGradient::Frozen,
            }
        }
        Ok(request)
    }

    fn through_swiglu(&self, grad: &Tensor, request: ExpertsRequest<'_>) -> Result<Intermediates> {
        let (rows, width) = (self.packing.rows(), self.experts.intermediate());
        let (grad_pre_activations, weighted_activations, scratch) =
            allocate(grad.device(), |carver| {
                let mut matrix = |width| carver.take(&[rows, width], grad.dtype());
                let (both, weighted) =
                    (matrix(2 * width)?, request.down.is_wanted().then(|| matrix(width)));
                Ok((both, weighted.transpose()?, SwiGluBackward::scratch(carver, rows, width)?))
            })?;
        let routing_weights = request.routing_weights.then(|| self.new_per_slot()).transpose()?;
        gemm::swiglu_backward(SwiGluBackward {
            packing: &self.packing,
            grad: Operand::by_token(grad),
            down: self.experts.down.as_ref(),
            pre_activations: &self.pre_activations,
            weights: &self.weights,
            grad_pre_activations: &grad_pre_activations,
            weighted_activations: weighted_activations.as_ref(),
            grad_weights: routing_weights.as_ref(),
            scratch: &scratch,
        })?;
        Ok(Intermediates { grad_pre_activations, weighted_activations, routing_weights })
    }

    fn through_activation(&self, grad: &Tensor) -> Result<Intermediates> {
        let (experts, packing) = (&self.experts, &self.packing);
        let activations = empty_like(grad, &[packing.rows(), experts.intermediate()])?;
        let grad_pre_activations = empty_like(grad, self.pre_activations.shape())?;
        let grad_weights = self.new_per_slot()?;
        project(
            packing,
            Operand::by_token(grad),
            (experts.down.as_ref(), None),
            true,
            &activations,
        )?;
        activation::activate_backward(ActivateBackward {
            units: experts.units(packing, &self.pre_activations),
            activations: &activations,
            weights: &self.weights,
            output_bias: experts.down_bias.as_ref().map(|bias| [grad, bias]),
            grad_pre_activations: &grad_pre_activations,
            grad_weights: &grad_weights,
        })?;
        let (weighted_activations, routing_weights) = (Some(activations), Some(grad_weights));
        Ok(Intermediates { grad_pre_activations, weighted_activations, routing_weights })
    }

    fn new_per_slot(&self) -> Result<Tensor> {
        Tensor::empty(self.weights.shape(), DType::F32, self.weights.device())
    }

    /// `leftᵀ · right` for each expert. A new tensor is dense along the same dimension as `weight`.
    fn weight_gradient(
        &self,
        target: WeightGradient<'_>,
        weight: WeightsRef<'_>,
        [left, right]: [Operand<'_>; 2],
    ) -> Result<Option<Tensor>> {
        let transposed = matches!(target, WeightGradient::New) && !gemm::is_dense_along(weight, 2);
        let (left, right) = if transposed { (right, left) } else { (left, right) };
        let shape = [self.packing.experts(), left.values.shape()[1], right.values.shape()[1]];
        let gradient = target.produce(&self.tokens, &shape, |output, accumulate| {
            let packing = Some(&self.packing);
            gemm::weight_gradient(gemm::WeightGradient {
                packing,
                left,
                right,
                output,
                accumulate,
                scratch: None,
            })
        })?;
        if transposed {
            gradient.map(|gradient| gradient.transpose(1, 2)).transpose()
        } else {
            Ok(gradient)
        }
    }

    fn bias_gradient(
        &self,
        target: WeightGradient<'_>,
        rows: Operand<'_>,
        weights: Option<&Tensor>,
    ) -> Result<Option<Tensor>> {
        let packing = &self.packing;
        target.produce(
            &self.tokens,
            &[packing.experts(), rows.values.shape()[1]],
            |output, accumulate| {
                activation::bias_gradient(BiasGradient {
                    packing,
                    rows,
                    weights,
                    output,
                    accumulate,
                })
            },
        )
    }

    fn slot_gradients(&self, grad_pre: Operand<'_>, rows: Tensor) -> Result<SlotGradients> {
        project(&self.packing, grad_pre, self.experts.gate_up.parts(), true, &rows)?;
        Ok(SlotGradients { packing: self.packing.clone(), rows })
    }
}
