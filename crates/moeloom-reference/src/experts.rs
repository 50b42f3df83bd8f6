//! Grouped products and experts.

use crate::math::{add_scaled, dot, row, row_mut};
use crate::{Activation, NO_ROW};

/// Row `m` of `input [M, k]` times the transpose of `weights[groups[m]]`, from `[G, n, k]`.
/// The group [`NO_ROW`] gives zeros.
pub fn grouped_matmul_nt(
    input: &[f64],
    weights: &[f64],
    groups: &[u32],
    n: usize,
    k: usize,
) -> Vec<f64> {
    let mut output = vec![0.0; groups.len() * n];
    for (m, &group) in groups.iter().enumerate().filter(|&(_, &group)| group != NO_ROW) {
        for column in 0..n {
            let weights = row(weights, group as usize * n + column, k);
            output[m * n + column] = dot(weights, row(input, m, k));
        }
    }
    output
}

/// A stack of experts, each computing `down · activation(gate · x, up · x)`.
///
/// Weights stay in their own type, so that a real layer needs no `f64` copy.
#[derive(Clone, Copy, Debug)]
pub struct Experts<'a, T = f64> {
    /// The token width H.
    pub hidden: usize,
    /// The expert width I.
    pub intermediate: usize,
    /// `[E, 2I, H]`, gate rows first; with no gate, `[E, I, H]`.
    pub gate_up: &'a [T],
    /// `[E, H, I]`.
    pub down: &'a [T],
    /// The activation and the biases.
    pub variant: Variant<'a>,
}

/// How experts differ from the default, which is SwiGLU with no biases.
#[derive(Clone, Copy, Debug, Default)]
pub struct Variant<'a> {
    /// The function between the two products.
    pub activation: Activation,
    /// A value for each row of `gate_up`.
    pub gate_up_bias: Option<&'a [f64]>,
    /// `[E, H]`.
    pub down_bias: Option<&'a [f64]>,
}

/// The gradients of [`Experts::forward`].
#[derive(Clone, Debug, PartialEq)]
pub struct ExpertGradients {
    /// `[rows, H]`.
    pub rows: Vec<f64>,
    /// `[E, 2I, H]`.
    pub gate_up: Vec<f64>,
    /// `[E, H, I]`.
    pub down: Vec<f64>,
    /// `[E, 2I]`.
    pub gate_up_bias: Vec<f64>,
    /// `[E, H]`.
    pub down_bias: Vec<f64>,
}

/// The weight gradients of one of an expert's I hidden units, each `[H]`.
#[derive(Clone, Debug, PartialEq)]
pub struct UnitGradients {
    /// The unit's row of `gate`.
    pub gate: Vec<f64>,
    /// The unit's row of `up`.
    pub up: Vec<f64>,
    /// The unit's column of `down`.
    pub down: Vec<f64>,
    /// The unit's biases after `gate` and after `up`.
    pub biases: [f64; 2],
}

/// One hidden unit's part in the backward pass of one row.
struct UnitBackward {
    activation: f64,
    grad_gate: f64,
    grad_up: f64,
}

impl<T: Copy + Into<f64>> Experts<'_, T> {
    /// Applies expert `row_experts[r]` to row `r` of `rows`. Padding rows give zeros.
    pub fn forward(&self, rows: &[f64], row_experts: &[u32]) -> Vec<f64> {
        let mut output = vec![0.0; rows.len()];
        for (index, expert) in real_rows(row_experts) {
            let x = row(rows, index, self.hidden);
            let activations: Vec<f64> =
                (0..self.intermediate).map(|unit| self.unit(expert, unit, x)[0]).collect();
            for (channel, output) in row_mut(&mut output, index, self.hidden).iter_mut().enumerate()
            {
                let bias =
                    self.variant.down_bias.map_or(0.0, |bias| bias[expert * self.hidden + channel]);
                *output = dot(self.down_row(expert, channel), &activations) + bias;
            }
        }
        output
    }

    /// All gradients of [`forward`](Self::forward), given the gradient of its output.
    pub fn backward(&self, rows: &[f64], row_experts: &[u32], grad: &[f64]) -> ExpertGradients {
        let (hidden, width) = (self.hidden, self.intermediate);
        let mut gate_up = vec![0.0; self.gate_up.len()];
        let mut down = vec![0.0; self.down.len()];
        let mut gate_up_bias = vec![0.0; gate_up.len() / hidden.max(1)];
        let mut down_bias = vec![0.0; down.len() / width.max(1)];
        for (index, expert) in real_rows(row_experts).filter(|_| width > 0) {
            add_scaled(row_mut(&mut down_bias, expert, hidden), 1.0, row(grad, index, hidden));
        }
        for expert in 0..self.down.len() / (hidden * width).max(1) {
            for unit in 0..width {
                let gradients = self.unit_gradients(rows, row_experts, grad, expert, unit);
                let both = [&gradients.gate, &gradients.up].into_iter().zip(gradients.biases);
                for (place, (weights, bias)) in self.unit_rows(expert, unit).into_iter().zip(both) {
                    add_scaled(row_mut(&mut gate_up, place, hidden), 1.0, weights);
                    gate_up_bias[place] += bias;
                }
                for (channel, &value) in gradients.down.iter().enumerate() {
                    down[(expert * hidden + channel) * width + unit] = value;
                }
            }
        }
        let rows = self.row_gradients(rows, row_experts, grad);
        ExpertGradients { rows, gate_up, down, gate_up_bias, down_bias }
    }

    /// The gradient of the input rows alone.
    pub fn row_gradients(&self, rows: &[f64], row_experts: &[u32], grad: &[f64]) -> Vec<f64> {
        let mut result = vec![0.0; rows.len()];
        for (index, expert) in real_rows(row_experts) {
            let mut grad_activations = vec![0.0; self.intermediate];
            for (channel, &grad) in row(grad, index, self.hidden).iter().enumerate() {
                add_scaled(&mut grad_activations, grad, self.down_row(expert, channel));
            }
            let result = row_mut(&mut result, index, self.hidden);
            for (unit, &grad) in grad_activations.iter().enumerate() {
                let backward =
                    self.unit_backward(expert, unit, row(rows, index, self.hidden), grad);
                let [gate, up] =
                    self.unit_rows(expert, unit).map(|place| row(self.gate_up, place, self.hidden));
                add_scaled(result, backward.grad_gate, gate);
                add_scaled(result, backward.grad_up, up);
            }
        }
        result
    }

    /// The weight gradients of one hidden unit of one expert.
    pub fn unit_gradients(
        &self,
        rows: &[f64],
        row_experts: &[u32],
        grad: &[f64],
        expert: usize,
        unit: usize,
    ) -> UnitGradients {
        let zeros = vec![0.0; self.hidden];
        let mut result =
            UnitGradients { gate: zeros.clone(), up: zeros.clone(), down: zeros, biases: [0.0; 2] };
        let down_column: Vec<T> =
            (0..self.hidden).map(|channel| self.down_row(expert, channel)[unit]).collect();
        for (index, _) in real_rows(row_experts).filter(|&(_, owner)| owner == expert) {
            let (x, grad) = (row(rows, index, self.hidden), row(grad, index, self.hidden));
            let backward = self.unit_backward(expert, unit, x, dot(&down_column, grad));
            add_scaled(&mut result.gate, backward.grad_gate, x);
            add_scaled(&mut result.up, backward.grad_up, x);
            add_scaled(&mut result.down, backward.activation, grad);
            result.biases[0] += backward.grad_gate;
            result.biases[1] += backward.grad_up;
        }
        result
    }

    fn unit_backward(&self, expert: usize, unit: usize, x: &[f64], grad: f64) -> UnitBackward {
        let [activation, by_gate, by_up] = self.unit(expert, unit, x);
        UnitBackward { activation, grad_gate: grad * by_gate, grad_up: grad * by_up }
    }

    /// A unit's activation, and its derivatives by the two pre-activations.
    fn unit(&self, expert: usize, unit: usize, x: &[f64]) -> [f64; 3] {
        let [gate, up] = self.unit_rows(expert, unit).map(|place| {
            dot(row(self.gate_up, place, self.hidden), x)
                + self.variant.gate_up_bias.map_or(0.0, |bias| bias[place])
        });
        self.variant.activation.at(gate, up)
    }

    /// A unit's rows of `gate` and `up` among all of `gate_up`. With no gate, both are that of `up`.
    fn unit_rows(&self, expert: usize, unit: usize) -> [usize; 2] {
        let parts = match self.variant.activation {
            Activation::ReluSquared => [expert; 2],
            _ => [2 * expert, 2 * expert + 1],
        };
        parts.map(|part| part * self.intermediate + unit)
    }

    fn down_row(&self, expert: usize, channel: usize) -> &[T] {
        row(self.down, expert * self.hidden + channel, self.intermediate)
    }
}

/// Each row that is not padding, with its expert.
fn real_rows(row_experts: &[u32]) -> impl Iterator<Item = (usize, usize)> {
    (0..row_experts.len())
        .filter(|&r| row_experts[r] != NO_ROW)
        .map(|r| (r, row_experts[r] as usize))
}
