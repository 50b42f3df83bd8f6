//! The whole layer, forward and backward, for a given choice of experts.

use crate::math::{add_scaled, dot, row, row_mut};
use crate::{
    Dispatch, Experts, UnitGradients, WeightOptions, selected_router_backward,
    selected_router_weights,
};

/// A router and its experts.
///
/// The methods take the expert ids `[T, top_k]` as given, because nearly tied logits may select
/// differently in another precision. [`route`](crate::route) on [`logits`](Self::logits) makes them.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a, T = f64> {
    /// `[E, H]`.
    pub router: &'a [T],
    /// The experts.
    pub experts: Experts<'a, T>,
    /// Experts per token.
    pub top_k: usize,
    /// How logits become weights.
    pub options: WeightOptions,
}

/// The gradients of [`Layer::forward`], each with the shape of what it is the gradient of.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerGradients {
    /// `[T, H]`.
    pub tokens: Vec<f64>,
    /// `[E, H]`.
    pub router: Vec<f64>,
    /// `[E, 2I, H]`.
    pub gate_up: Vec<f64>,
    /// `[E, H, I]`.
    pub down: Vec<f64>,
}

/// The two gradients of [`Layer::forward`] that pass through the router.
#[derive(Clone, Debug, PartialEq)]
pub struct RouterGradients {
    /// `[T, H]`, through the router and the experts together.
    pub tokens: Vec<f64>,
    /// `[E, H]`.
    pub router: Vec<f64>,
}

impl<T: Copy + Into<f64>> Layer<'_, T> {
    /// The router's logits `[T, E]` for `tokens [T, H]`.
    pub fn logits(&self, tokens: &[f64]) -> Vec<f64> {
        let hidden = self.experts.hidden;
        let logits =
            tokens.chunks(hidden).flat_map(|x| self.router.chunks(hidden).map(|w| dot(w, x)));
        logits.collect()
    }

    /// The weights `[T, top_k]` of the chosen experts.
    pub fn weights(&self, tokens: &[f64], ids: &[i64]) -> Vec<f64> {
        selected_router_weights(
            &self.logits(tokens),
            self.expert_count(),
            ids,
            self.top_k,
            self.options,
        )
    }

    /// The layer's output `[T, H]`.
    pub fn forward(&self, tokens: &[f64], ids: &[i64]) -> Vec<f64> {
        let (dispatch, rows) = self.dispatch(tokens, ids);
        let outputs = self.experts.forward(&rows, &dispatch.row_experts);
        dispatch.combine(&outputs, &self.weights(tokens, ids), self.experts.hidden)
    }

    /// All four gradients, given the gradient `[T, H]` of the output.
    pub fn backward(&self, tokens: &[f64], ids: &[i64], grad: &[f64]) -> LayerGradients {
        let (dispatch, rows) = self.dispatch(tokens, ids);
        let weights = self.weights(tokens, ids);
        let (grad_outputs, _) =
            dispatch.combine_backward(&rows, &weights, grad, self.experts.hidden);
        let experts = self.experts.backward(&rows, &dispatch.row_experts, &grad_outputs);
        let RouterGradients { tokens, router } = self.router_backward(tokens, ids, grad);
        LayerGradients { tokens, router, gate_up: experts.gate_up, down: experts.down }
    }

    /// The gradients of the tokens and the router alone, which need no expert-sized memory.
    pub fn router_backward(&self, tokens: &[f64], ids: &[i64], grad: &[f64]) -> RouterGradients {
        let (hidden, experts) = (self.experts.hidden, self.expert_count());
        let (dispatch, rows) = self.dispatch(tokens, ids);
        let outputs = self.experts.forward(&rows, &dispatch.row_experts);
        let (grad_outputs, grad_weights) =
            dispatch.combine_backward(&outputs, &self.weights(tokens, ids), grad, hidden);
        let grad_rows = self.experts.row_gradients(&rows, &dispatch.row_experts, &grad_outputs);
        let logits = self.logits(tokens);
        let grad_logits = selected_router_backward(
            &logits,
            experts,
            ids,
            &grad_weights,
            self.top_k,
            self.options,
        );

        let mut result = RouterGradients {
            tokens: dispatch.dispatch_backward(&grad_rows, hidden),
            router: vec![0.0; self.router.len()],
        };
        for (index, &grad) in grad_logits.iter().enumerate() {
            let (token, expert) = (index / experts, index % experts);
            add_scaled(
                row_mut(&mut result.tokens, token, hidden),
                grad,
                row(self.router, expert, hidden),
            );
            add_scaled(
                row_mut(&mut result.router, expert, hidden),
                grad,
                row(tokens, token, hidden),
            );
        }
        result
    }

    /// The weight gradients of some hidden units of one expert: a cheap sample of
    /// [`backward`](Self::backward) over a whole batch.
    pub fn unit_gradients(
        &self,
        tokens: &[f64],
        ids: &[i64],
        grad: &[f64],
        expert: usize,
        units: &[usize],
    ) -> Vec<UnitGradients> {
        let hidden = self.experts.hidden;
        let (mut rows, mut grad_outputs, mut row_experts) = (Vec::new(), Vec::new(), Vec::new());
        for slot in (0..ids.len()).filter(|&slot| ids[slot] == expert as i64) {
            let token = slot / self.top_k;
            let x = row(tokens, token, hidden);
            let weight = self.weights(x, row(ids, token, self.top_k))[slot % self.top_k];
            rows.extend(x);
            grad_outputs.extend(row(grad, token, hidden).iter().map(|grad| weight * grad));
            row_experts.push(expert as u32);
        }
        let of_unit =
            |&unit| self.experts.unit_gradients(&rows, &row_experts, &grad_outputs, expert, unit);
        units.iter().map(of_unit).collect()
    }

    fn dispatch(&self, tokens: &[f64], ids: &[i64]) -> (Dispatch, Vec<f64>) {
        let dispatch = Dispatch::new(ids, self.expert_count(), self.top_k);
        let rows = dispatch.gather(tokens, self.experts.hidden);
        (dispatch, rows)
    }

    fn expert_count(&self) -> usize {
        self.router.len() / self.experts.hidden
    }
}
