//! A layer's experts as a checkpoint stores them.

use moeloom_ops::{DType, Result, SwiGluExperts, Weights};

/// The weights of a layer's routed experts, plain or quantised.
#[derive(Clone, Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "there is one for each layer, and only while it loads"
)]
pub enum ExpertWeights {
    /// Gate and up in one tensor.
    Fused {
        /// `[E,2I,H]`, gate rows first.
        gate_up: Weights,
        /// `[E,H,I]`.
        down: Weights,
    },
    /// Gate and up apart, as in most GGUF files.
    Separate {
        /// `[E,I,H]`.
        gate: Weights,
        /// `[E,I,H]`.
        up: Weights,
        /// `[E,H,I]`.
        down: Weights,
    },
}

impl ExpertWeights {
    /// The two or three tensors, in the order of the fields.
    pub fn tensors(&self) -> Vec<&Weights> {
        match self {
            Self::Fused { gate_up, down } => vec![gate_up, down],
            Self::Separate { gate, up, down } => vec![gate, up, down],
        }
    }

    /// The same layout with each tensor changed, such as moved to a device.
    pub fn map(&self, change: impl Fn(&Weights) -> Result<Weights>) -> Result<Self> {
        Ok(match self {
            Self::Fused { gate_up, down } => {
                Self::Fused { gate_up: change(gate_up)?, down: change(down)? }
            }
            Self::Separate { gate, up, down } => {
                Self::Separate { gate: change(gate)?, up: change(up)?, down: change(down)? }
            }
        })
    }

    /// Experts that share these weights, for tokens of `dtype`.
    pub fn into_experts(self, dtype: DType) -> Result<SwiGluExperts> {
        match self {
            Self::Fused { gate_up, down } => {
                SwiGluExperts::from_fused_weights(gate_up, down, dtype)
            }
            Self::Separate { gate, up, down } => SwiGluExperts::from_weights(gate, up, down, dtype),
        }
    }
}
