//! Packing tokens by expert, summing packed rows back into tokens, and both backward passes.

use moeloom_core::{DType, Error, Result, Tensor};
use moeloom_kernels::{
    expect,
    packing::Packing,
    rows::{self, CombineBackward},
};

use crate::{
    RoutingPlan, check,
    layout::{dense_rows, empty_like, write_rows},
};

/// Tokens packed by expert, one row for each slot (`token · k + choice`). Cheap to clone.
///
/// An expert's rows are in slot order. No token is dropped. When some slots have no expert, the
/// rows after the last offset are padding.
#[derive(Clone, Debug)]
pub struct Dispatched {
    pub(crate) packing: Packing,
    weights: Tensor,
    values: Tensor,
}

/// The order in which [`Dispatched::combine_backward_with_strategy`] sums each dot product.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CombineGradientStrategy {
    /// From left to right.
    Serial,
    /// Across a warp or a vector, which is faster.
    #[default]
    Plane,
}

/// The gradients of [`Dispatched::combine`].
#[derive(Clone, Debug)]
pub struct CombineGradients {
    /// `[T·k,W]`: weight·grad for each row, and zeros for padding.
    pub dexpert: Tensor,
    /// f32 `[T,k]`: ⟨row, grad⟩ for each slot, and 0 for one with no expert.
    pub dweights: Tensor,
}

impl RoutingPlan {
    /// Packs `tokens [T,H]` by expert.
    pub fn dispatch(&self, tokens: &Tensor) -> Result<Dispatched> {
        let width = check::float_rows("tokens", tokens, self.device(), self.tokens())?;
        self.dispatch_into(tokens, &empty_like(tokens, &[self.tokens() * self.top_k(), width])?)
    }

    /// Like [`dispatch`](Self::dispatch), into the caller's `values [T·k,H]`.
    ///
    /// It still allocates 16 bytes a slot for the indices, which must be safe from later writes.
    pub fn dispatch_into(&self, tokens: &Tensor, values: &Tensor) -> Result<Dispatched> {
        let width = check::float_rows("tokens", tokens, self.device(), self.tokens())?;
        check::like("values", values, tokens, &[self.tokens() * self.top_k(), width])?;
        let packing = self.pack()?;
        write_rows(values, |values| rows::gather(&packing, &dense_rows(tokens)?, values))?;
        Ok(Dispatched { packing, weights: self.weights().clone(), values: values.clone() })
    }
}

impl Dispatched {
    /// `[T·k,H]`: the packed rows. Padding rows are zeros.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// u32 `[E+1]`: each expert's first row, then the number of real rows.
    pub fn expert_offsets(&self) -> &Tensor {
        self.packing.offsets()
    }

    /// u32 `[T·k]`: each row's expert, or [`NO_ROW`](crate::NO_ROW) for padding.
    pub fn row_experts(&self) -> &Tensor {
        self.packing.row_experts()
    }

    /// u32 `[T,k]`: each slot's row, or [`NO_ROW`](crate::NO_ROW) for one with no expert.
    pub fn slot_rows(&self) -> &Tensor {
        self.packing.slot_rows()
    }

    /// Each token's weighted sum of its `rows [T·k,W]`, in slot order and rounded once.
    pub fn combine(&self, rows: &Tensor) -> Result<Tensor> {
        let output = empty_like(rows, &self.check_rows("rows", rows)?)?;
        self.combine_into(rows, &output).map(|()| output)
    }

    /// Like [`combine`](Self::combine), into `output [T,W]`.
    pub fn combine_into(&self, rows: &Tensor, output: &Tensor) -> Result<()> {
        self.sum("rows", rows, Some(&self.weights), output)
    }

    /// The gradient of the tokens: each one's unweighted sum of its `grad_rows [T·k,W]`.
    pub fn dispatch_backward(&self, grad_rows: &Tensor) -> Result<Tensor> {
        let output = empty_like(grad_rows, &self.check_rows("grad_rows", grad_rows)?)?;
        self.dispatch_backward_into(grad_rows, &output).map(|()| output)
    }

    /// Like [`dispatch_backward`](Self::dispatch_backward), into `output [T,W]`.
    pub fn dispatch_backward_into(&self, grad_rows: &Tensor, output: &Tensor) -> Result<()> {
        self.sum("grad_rows", grad_rows, None, output)
    }

    /// The gradients of [`combine`](Self::combine) on `rows`, given `grad [T,W]`.
    pub fn combine_backward(&self, rows: &Tensor, grad: &Tensor) -> Result<CombineGradients> {
        self.combine_backward_with_strategy(rows, grad, CombineGradientStrategy::default())
    }

    /// Like [`combine_backward`](Self::combine_backward). The strategy affects only `dweights`.
    pub fn combine_backward_with_strategy(
        &self,
        rows: &Tensor,
        grad: &Tensor,
        strategy: CombineGradientStrategy,
    ) -> Result<CombineGradients> {
        self.check_rows("rows", rows)?;
        let dexpert = empty_like(rows, rows.shape())?;
        let dweights = Tensor::empty(self.weights.shape(), DType::F32, rows.device())?;
        let output = CombineGradients { dexpert, dweights };
        self.combine_backward_into(rows, grad, strategy, &output).map(|()| output)
    }

    /// Like [`combine_backward`](Self::combine_backward), into `output`, whose `dweights` must be
    /// contiguous.
    pub fn combine_backward_into(
        &self,
        rows: &Tensor,
        grad: &Tensor,
        strategy: CombineGradientStrategy,
        output: &CombineGradients,
    ) -> Result<()> {
        let shape = self.check_rows("rows", rows)?;
        if shape[1] == 0 {
            return Err(Error::shape("rows", "a width of at least 1", rows.shape()));
        }
        check::like("grad", grad, rows, &shape)?;
        check::like("dexpert", &output.dexpert, rows, rows.shape())?;
        check::on_device("dweights", &output.dweights, rows.device())?;
        expect::contiguous("dweights", &output.dweights, DType::F32, self.weights.shape())?;
        write_rows(&output.dexpert, |grad_packed| {
            rows::combine_backward(CombineBackward {
                packing: &self.packing,
                packed: &dense_rows(rows)?,
                weights: &self.weights,
                grad: &dense_rows(grad)?,
                serial: strategy == CombineGradientStrategy::Serial,
                grad_packed,
                grad_weights: &output.dweights,
            })
        })
    }

    /// Checks packed rows of any width W. Returns `[T,W]`.
    fn check_rows(&self, name: &'static str, rows: &Tensor) -> Result<[usize; 2]> {
        let [_, width] = rows.dims(name)?;
        check::like(name, rows, &self.values, &[self.packing.rows(), width])?;
        Ok([self.packing.tokens(), width])
    }

    fn sum(
        &self,
        name: &'static str,
        rows: &Tensor,
        weights: Option<&Tensor>,
        output: &Tensor,
    ) -> Result<()> {
        check::like("output", output, rows, &self.check_rows(name, rows)?)?;
        let rows = dense_rows(rows)?;
        write_rows(output, |output| rows::sum_slots(&self.packing, &rows, weights, None, output))
    }
}
