//! Packing tokens by expert, and summing the packed rows back into tokens.

use crate::math::{add_scaled, dot, row, row_mut};

/// Marks a slot that has no row, and a padding row that has no expert.
pub const NO_ROW: u32 = u32::MAX;

/// Slots (`token · top_k + choice`) sorted by expert, in slot order within each expert.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dispatch {
    /// Where each expert's rows start, `[E + 1]`. The last entry counts the real rows.
    pub offsets: Vec<u32>,
    /// Each row's expert, `[T·k]`, or [`NO_ROW`] for the padding rows at the end.
    pub row_experts: Vec<u32>,
    /// Each slot's row, `[T·k]`, or [`NO_ROW`].
    pub slot_rows: Vec<u32>,
    top_k: usize,
    /// Tokens with an id that is neither an expert nor "no expert".
    invalid_tokens: Vec<usize>,
}

impl Dispatch {
    /// Sorts `ids [T, top_k]`. The ids −1 and `experts` mean "no expert"; any other id out of
    /// range has no row either, and makes its token NaN in [`combine`](Self::combine).
    pub fn new(ids: &[i64], experts: usize, top_k: usize) -> Self {
        let mut offsets = vec![0];
        let mut row_experts = Vec::new();
        let mut slot_rows = vec![NO_ROW; ids.len()];
        for expert in 0..experts {
            for slot in (0..ids.len()).filter(|&slot| ids[slot] == expert as i64) {
                slot_rows[slot] = row_experts.len() as u32;
                row_experts.push(expert as u32);
            }
            offsets.push(row_experts.len() as u32);
        }
        row_experts.resize(ids.len(), NO_ROW);
        let invalid = (0..ids.len()).filter(|&slot| !(-1..=experts as i64).contains(&ids[slot]));
        let invalid_tokens = invalid.map(|slot| slot / top_k).collect();
        Self { offsets, row_experts, slot_rows, top_k, invalid_tokens }
    }

    /// Packs `tokens [T, width]` into `[T·k, width]`. Padding rows are zeros.
    pub fn gather(&self, tokens: &[f64], width: usize) -> Vec<f64> {
        let mut rows = vec![0.0; self.slot_rows.len() * width];
        for (slot, index) in self.real_slots() {
            row_mut(&mut rows, index, width).copy_from_slice(row(tokens, slot / self.top_k, width));
        }
        rows
    }

    /// Each token's weighted sum of its `rows`, `[T, width]`.
    pub fn combine(&self, rows: &[f64], weights: &[f64], width: usize) -> Vec<f64> {
        let mut tokens = self.sum(rows, weights, width);
        for &token in &self.invalid_tokens {
            row_mut(&mut tokens, token, width).fill(f64::NAN);
        }
        tokens
    }

    /// The gradient of [`gather`](Self::gather): each token's unweighted sum of `grad_rows`.
    pub fn dispatch_backward(&self, grad_rows: &[f64], width: usize) -> Vec<f64> {
        self.sum(grad_rows, &vec![1.0; self.slot_rows.len()], width)
    }

    /// The gradients of [`combine`](Self::combine): of the rows `[T·k, width]`, and of the
    /// weights `[T, k]`. Both are 0 where there is no expert.
    pub fn combine_backward(
        &self,
        rows: &[f64],
        weights: &[f64],
        grad: &[f64],
        width: usize,
    ) -> (Vec<f64>, Vec<f64>) {
        let mut grad_rows = vec![0.0; rows.len()];
        let mut grad_weights = vec![0.0; weights.len()];
        for (slot, index) in self.real_slots() {
            let grad = row(grad, slot / self.top_k, width);
            add_scaled(row_mut(&mut grad_rows, index, width), weights[slot], grad);
            grad_weights[slot] = dot(row(rows, index, width), grad);
        }
        (grad_rows, grad_weights)
    }

    fn sum(&self, rows: &[f64], weights: &[f64], width: usize) -> Vec<f64> {
        let mut tokens = vec![0.0; self.slot_rows.len() / self.top_k * width];
        for (slot, index) in self.real_slots() {
            let token = row_mut(&mut tokens, slot / self.top_k, width);
            add_scaled(token, weights[slot], row(rows, index, width));
        }
        tokens
    }

    /// Each slot that has a row, with that row.
    fn real_slots(&self) -> impl Iterator<Item = (usize, usize)> {
        let slots = self.slot_rows.iter().enumerate();
        slots.filter(|&(_, &index)| index != NO_ROW).map(|(slot, &index)| (slot, index as usize))
    }
}
