//! The ways in which experts store their first layer.

use moeloom_core::{FP8_SCALE_BLOCK, Quantization, Result, Weights, WeightsRef};
use moeloom_kernels::gemm::is_dense_along;

use crate::layout::{dense_rows, dense_weights, relay_plain};

#[derive(Clone, Debug)]
pub(super) enum GateUp {
    /// `gate` and `up`, each `[E,I,H]`.
    Separate(Weights, Weights),
    /// `[E,2I,H]`, gate rows first.
    Fused(Weights),
    /// `[E,2I,H]`, with gate rows at the even places.
    Interleaved(Weights),
    /// `up [E,I,H]` alone.
    Ungated(Weights),
}

impl GateUp {
    /// The weights whose products lie side by side in the pre-activations.
    pub(super) fn parts(&self) -> (WeightsRef<'_>, Option<WeightsRef<'_>>) {
        match self {
            Self::Separate(gate, up) => (gate.into(), Some(up.into())),
            Self::Fused(whole) | Self::Interleaved(whole) | Self::Ungated(whole) => {
                (whole.into(), None)
            }
        }
    }

    /// Whether `gate` and `up` can each be viewed alone.
    pub(super) fn has_halves(&self) -> bool {
        match self {
            Self::Separate(..) => true,
            // The two must not share a block of scales.
            Self::Fused(whole) if whole.format() == Some(Quantization::Fp8) => {
                whole.shape()[1].is_multiple_of(2 * FP8_SCALE_BLOCK)
            }
            Self::Fused(_) => true,
            Self::Interleaved(_) | Self::Ungated(_) => false,
        }
    }

    /// `gate` and `up`, if [`has_halves`](Self::has_halves).
    pub(super) fn halves(&self) -> Result<Option<[Weights; 2]>> {
        Ok(match self {
            Self::Separate(gate, up) => Some([gate.clone(), up.clone()]),
            Self::Fused(whole) if self.has_halves() => {
                let width = whole.shape()[1] / 2;
                Some([whole.narrow(1, 0, width)?, whole.narrow(1, width, width)?])
            }
            _ => None,
        })
    }

    /// The same weights in a layout that kernels read, copied only if they need it.
    pub(super) fn readable(&self) -> Result<Self> {
        let alone = |weights: &Weights| relay_plain(weights.into(), dense_weights);
        Ok(match self {
            Self::Separate(gate, up) => {
                let (gate, up) = (gate.as_ref(), up.as_ref());
                if (1..3).any(|axis| is_dense_along(gate, axis) && is_dense_along(up, axis)) {
                    return Ok(self.clone());
                }
                Self::Separate(relay_plain(gate, dense_rows)?, relay_plain(up, dense_rows)?)
            }
            Self::Fused(whole) => Self::Fused(alone(whole)?),
            Self::Interleaved(whole) => Self::Interleaved(alone(whole)?),
            Self::Ungated(up) => Self::Ungated(alone(up)?),
        })
    }
}
