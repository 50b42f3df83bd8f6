//! SwiGLU experts: their weights, and the forward and backward passes through them.

mod backward;
mod forward;

pub use backward::{ExpertsGradients, ExpertsRequest, ExpertsTape, SlotGradients};
pub(crate) use forward::RoutedScratch;
use moeloom_core::{DType, Device, Error, Result, Tensor};
use moeloom_kernels::routing::check_limits;

use crate::{
    RoutingPlan, check,
    layout::{dense_rows, dense_weights},
};

/// A stack of experts, each computing `down · (silu(gate · x) ⊙ up · x)`. Cheap to clone.
///
/// It shares the weights that it is given and never repacks them, so updates in place take effect.
/// Transposed views are read in place too.
///
/// ```
/// use moeloom_ops::{Device, RoutingOptions, SwiGluExperts, Tensor};
///
/// let device = Device::auto();
/// let matrices = |values: &[f32]| Tensor::from_slice(values, &[2, 1, 1], &device);
/// let (gate, up, down) = (matrices(&[0., 20.])?, matrices(&[1., 2.])?, matrices(&[1., 3.])?);
/// let experts = SwiGluExperts::new(gate, up, down)?;
///
/// let tokens = Tensor::from_slice(&[1f32], &[1, 1], &device)?;
/// let logits = Tensor::from_slice(&[0f32, 1.], &[1, 2], &device)?;
/// let output = experts.forward(&tokens, &logits, RoutingOptions { top_k: 1, renormalize: true })?;
/// assert!((output.to_vec::<f32>()?[0] - 120.).abs() < 1e-3);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SwiGluExperts {
    gate: Tensor,
    up: Tensor,
    /// The tensor that `gate` and `up` are the halves of, if there is one.
    gate_up: Option<Tensor>,
    down: Tensor,
}

impl SwiGluExperts {
    /// Experts from `gate [E,I,H]`, `up [E,I,H]` and `down [E,H,I]`.
    pub fn new(gate: Tensor, up: Tensor, down: Tensor) -> Result<Self> {
        let [experts, intermediate, hidden] = check::float("gate", &gate)?;
        check_limits(experts, 1)?;
        check::like("up", &up, &gate, gate.shape())?;
        check::like("down", &down, &gate, &[experts, hidden, intermediate])?;
        Ok(Self { gate, up, gate_up: None, down })
    }

    /// Experts from `gate_up [E,2I,H]`, gate rows first, and `down [E,H,I]`.
    pub fn from_fused(gate_up: Tensor, down: Tensor) -> Result<Self> {
        let [_, both, _] = check::float("gate_up", &gate_up)?;
        if !both.is_multiple_of(2) {
            return Err(Error::shape("gate_up", "[E, 2I, H]", gate_up.shape()));
        }
        let half = |index: usize| gate_up.narrow(1, index * both / 2, both / 2);
        let halves = Self::new(half(0)?, half(1)?, down)?;
        Ok(Self { gate_up: Some(gate_up), ..halves })
    }

    /// `[E,I,H]`.
    pub fn gate(&self) -> &Tensor {
        &self.gate
    }

    /// `[E,I,H]`.
    pub fn up(&self) -> &Tensor {
        &self.up
    }

    /// `[E,H,I]`.
    pub fn down(&self) -> &Tensor {
        &self.down
    }

    /// E.
    pub fn count(&self) -> usize {
        self.gate.shape()[0]
    }

    /// I.
    pub fn intermediate(&self) -> usize {
        self.gate.shape()[1]
    }

    /// H.
    pub fn hidden(&self) -> usize {
        self.gate.shape()[2]
    }

    /// The dtype of the weights, and so of tokens and outputs.
    pub fn dtype(&self) -> DType {
        self.gate.dtype()
    }

    /// The device that holds the weights.
    pub fn device(&self) -> &Device {
        self.gate.device()
    }

    /// The same experts in a layout that kernels read, copying only the tensors that need it.
    fn readable(&self) -> Result<Self> {
        let down = dense_weights(&self.down)?;
        let share_dense_axis =
            (1..3).any(|axis| self.gate.is_dense_along(axis) && self.up.is_dense_along(axis));
        if !share_dense_axis {
            return Self::new(dense_rows(&self.gate)?, dense_rows(&self.up)?, down);
        }
        // With I = 1 the halves are dense along I even where the whole is not.
        let whole_is_dense = |whole: &Tensor| (1..3).any(|axis| whole.is_dense_along(axis));
        Ok(Self { down, gate_up: self.gate_up.clone().filter(whole_is_dense), ..self.clone() })
    }

    /// Returns T.
    pub(crate) fn check_tokens(&self, tokens: &Tensor) -> Result<usize> {
        check::tokens(tokens, &self.gate, self.hidden())
    }

    fn check_plan(&self, tokens: &Tensor, plan: &RoutingPlan) -> Result<()> {
        check::like("tokens", tokens, &self.gate, &[plan.tokens(), self.hidden()])?;
        check::on_device("plan", plan.expert_indices(), self.device())?;
        self.check_count("plan", plan.experts())
    }

    pub(crate) fn check_count(&self, name: &'static str, experts: usize) -> Result<()> {
        if experts == self.count() {
            return Ok(());
        }
        let expected = format!("one for {}", self.count());
        Err(Error::invalid(name, expected, format!("for {experts} experts")))
    }
}
