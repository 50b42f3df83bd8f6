//! The ways in which experts store their first layer.

use moeloom_core::{Result, Tensor};

use crate::layout::{dense_rows, dense_weights};

#[derive(Clone, Debug)]
pub(super) enum GateUp {
    /// `gate` and `up`, each `[E,I,H]`.
    Separate(Tensor, Tensor),
    /// `[E,2I,H]`, gate rows first.
    Fused(Tensor),
    /// `[E,2I,H]`, with gate rows at the even places.
    Interleaved(Tensor),
    /// `up [E,I,H]` alone.
    Ungated(Tensor),
}

impl GateUp {
    /// The weights whose products lie side by side in the pre-activations.
    pub(super) fn parts(&self) -> (&Tensor, Option<&Tensor>) {
        match self {
            Self::Separate(gate, up) => (gate, Some(up)),
            Self::Fused(whole) | Self::Interleaved(whole) | Self::Ungated(whole) => (whole, None),
        }
    }

    /// `gate` and `up`, if the rows of each are together.
    pub(super) fn halves(&self) -> Result<Option<[Tensor; 2]>> {
        Ok(match self {
            Self::Separate(gate, up) => Some([gate.clone(), up.clone()]),
            Self::Fused(whole) => {
                let width = whole.shape()[1] / 2;
                Some([whole.narrow(1, 0, width)?, whole.narrow(1, width, width)?])
            }
            Self::Interleaved(_) | Self::Ungated(_) => None,
        })
    }

    /// The same weights in a layout that kernels read, copied only if they need it.
    pub(super) fn readable(&self) -> Result<Self> {
        Ok(match self {
            Self::Separate(gate, up) => {
                if (1..3).any(|axis| gate.is_dense_along(axis) && up.is_dense_along(axis)) {
                    return Ok(self.clone());
                }
                Self::Separate(dense_rows(gate)?, dense_rows(up)?)
            }
            Self::Fused(whole) => Self::Fused(dense_weights(whole)?),
            Self::Interleaved(whole) => Self::Interleaved(dense_weights(whole)?),
            Self::Ungated(up) => Self::Ungated(dense_weights(up)?),
        })
    }
}
