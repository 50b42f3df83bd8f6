//! The backward pass through the experts, which needs none of their outputs.

use moeloom_core::{Carver, DType, Result, Tensor};
use moeloom_kernels::{
    gemm::{self, Operand, Projection, SwiGluBackward},
    packing::Packing,
    rows,
};

use super::SwiGluExperts;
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
    /// The gradient `[E,2I,H]` of `gate` and `up`, gate rows first.
    pub gate_up: WeightGradient<'a>,
    /// The gradient `[E,H,I]` of `down`.
    pub down: WeightGradient<'a>,
}

impl Default for ExpertsRequest<'_> {
    fn default() -> Self {
        let new = WeightGradient::New;
        Self { tokens: true, routing_weights: true, gate_up: new, down: new }
    }
}

/// The new tensors that an [`ExpertsRequest`] asked for. An expert with no tokens gets exactly 0.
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
}

/// Each slot's share of its token's gradient, kept apart so that the router's can join the sum.
#[derive(Clone, Debug)]
pub struct SlotGradients {
    packing: Packing,
    rows: Tensor,
}

impl SlotGradients {
    /// The gradient `[T,H]` of the tokens, plus `addend [T,H]`, in one pass and rounded once.
    pub fn sum(&self, addend: Option<&Tensor>) -> Result<Tensor> {
        let shape = [self.packing.tokens(), self.rows.shape()[1]];
        addend.map(|addend| check::like("addend", addend, &self.rows, &shape)).transpose()?;
        let (addend, output) =
            (addend.map(dense_rows).transpose()?, empty_like(&self.rows, &shape)?);
        rows::sum_slots(&self.packing, &self.rows, None, addend.as_ref(), &output).map(|()| output)
    }
}

/// What the pass back through `down` and SwiGLU writes for the later products.
struct Intermediates {
    grad_pre_activations: Tensor,
    weighted_activations: Option<Tensor>,
    scratch: Tensor,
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
        let (experts, packing) = (&self.experts, &self.packing);
        let gate_up_shape = [experts.count(), 2 * experts.intermediate(), experts.hidden()];
        check::like("grad", grad, &self.tokens, self.tokens.shape())?;
        request.gate_up.check("gate_up", grad.device(), &gate_up_shape)?;
        request.down.check("down", grad.device(), experts.down.shape())?;
        let any_weights = request.gate_up.is_wanted() || request.down.is_wanted();
        if !(request.tokens || request.routing_weights || any_weights) {
            return Ok(ExpertsGradients::default());
        }

        let (grad, device) = (&dense_rows(grad)?, grad.device());
        let middle = allocate(device, |carver| self.carve(carver, request.down.is_wanted()))?;
        let per_slot = || Tensor::empty(self.weights.shape(), DType::F32, device);
        let routing_weights = request.routing_weights.then(per_slot).transpose()?;
        let row_shape = [packing.rows(), experts.hidden()];
        let new_rows = || allocate(device, |carver| aligned_rows(carver, row_shape, grad.dtype()));
        let grad_rows = request.tokens.then(new_rows).transpose()?;

        gemm::swiglu_backward(SwiGluBackward {
            packing,
            grad: Operand::by_token(grad),
            down_transposed: &experts.down.transpose(1, 2)?,
            pre_activations: &self.pre_activations,
            weights: &self.weights,
            grad_pre_activations: &middle.grad_pre_activations,
            weighted_activations: middle.weighted_activations.as_ref(),
            grad_weights: routing_weights.as_ref(),
            scratch: &middle.scratch,
        })?;
        let product = |target: WeightGradient<'_>, shape: &[usize], left, right| {
            target.produce(grad, shape, |output, accumulate| {
                gemm::weight_gradient(gemm::WeightGradient {
                    packing: Some(packing),
                    left,
                    right,
                    output,
                    accumulate,
                    scratch: None,
                })
            })
        };
        let down = match &middle.weighted_activations {
            Some(weighted) => {
                let (left, right) = (Operand::by_token(grad), Operand::in_order(weighted));
                product(request.down, experts.down.shape(), left, right)?
            }
            None => None,
        };
        let grad_pre = Operand::in_order(&middle.grad_pre_activations);
        let gate_up =
            product(request.gate_up, &gate_up_shape, grad_pre, Operand::by_token(&self.tokens))?;
        let tokens = grad_rows.map(|rows| self.slot_gradients(grad_pre, rows)).transpose()?;
        Ok(ExpertsGradients { tokens, routing_weights, gate_up, down })
    }

    fn carve(&self, carver: &mut Carver<'_>, for_down: bool) -> Result<Intermediates> {
        let (rows, width) = (self.packing.rows(), self.experts.intermediate());
        let dtype = self.experts.dtype();
        Ok(Intermediates {
            grad_pre_activations: carver.take(&[rows, 2 * width], dtype)?,
            weighted_activations: for_down
                .then(|| carver.take(&[rows, width], dtype))
                .transpose()?,
            scratch: SwiGluBackward::scratch(carver, rows, width)?,
        })
    }

    fn slot_gradients(&self, grad_pre: Operand<'_>, rows: Tensor) -> Result<SlotGradients> {
        let SwiGluExperts { gate, up, gate_up, .. } = &self.experts;
        let separate_up = gate_up.is_none().then(|| up.transpose(1, 2)).transpose()?;
        gemm::project(Projection {
            packing: Some(&self.packing),
            input: grad_pre,
            weights: &gate_up.as_ref().unwrap_or(gate).transpose(1, 2)?,
            more_weights: separate_up.as_ref(),
            output: &rows,
            output_by_slot: false,
        })?;
        Ok(SlotGradients { packing: self.packing.clone(), rows })
    }
}
