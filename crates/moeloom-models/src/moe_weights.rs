//! Finding one layer's router and experts among the ways in which checkpoints name them.

use moeloom_ops::{DType, Device, Tensor, cast, copy};

use crate::{Checkpoint, MoeConfig, Result};

/// The weights of one layer's router and routed experts. A shared expert is not among them.
#[derive(Clone, Debug)]
pub struct MoeWeights {
    /// `[E,H]`.
    pub router: Tensor,
    /// `[E,2I,H]`, gate rows first.
    pub gate_up: Tensor,
    /// `[E,H,I]`.
    pub down: Tensor,
}

/// The names inside a layer of the router, and of the fused `gate_up` and `down`.
const GRANITE: [[&str; 3]; 2] = [
    [
        "block_sparse_moe.router.layer.weight",
        "block_sparse_moe.input_linear.weight",
        "block_sparse_moe.output_linear.weight",
    ],
    [
        "block_sparse_moe.router.weight",
        "block_sparse_moe.experts.gate_up_proj",
        "block_sparse_moe.experts.down_proj",
    ],
];
const QWEN: [[&str; 3]; 1] =
    [["mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"]];

/// What stands before `layers`: in a text model, in a multimodal one, and in one with no head.
const PREFIXES: [&str; 4] = ["model.", "model.language_model.", "language_model.", ""];

impl Checkpoint {
    /// The weights of `layer`, in `dtype` on `device`.
    ///
    /// On the CPU, fused weights that are stored in `dtype` are read-only views of the mapped file.
    pub fn moe_weights(
        &mut self,
        layer: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<MoeWeights> {
        self.config().check_layer(layer)?;
        let MoeConfig { hidden, intermediate, experts, .. } = *self.config();
        let (prefix, [router, gate_up, down]) = self.find_names(layer)?;
        let router = self.tensor(&format!("{prefix}{router}"), &[experts, hidden])?;
        let [gate_up, down] =
            if self.contains(&format!("{prefix}mlp.experts.0.gate_proj.weight"))? {
                [
                    self.stack(&prefix, &["gate_proj", "up_proj"], [intermediate, hidden], dtype)?,
                    self.stack(&prefix, &["down_proj"], [hidden, intermediate], dtype)?,
                ]
            } else {
                [
                    self.tensor(
                        &format!("{prefix}{gate_up}"),
                        &[experts, intermediate.saturating_mul(2), hidden],
                    )?,
                    self.tensor(&format!("{prefix}{down}"), &[experts, hidden, intermediate])?,
                ]
            };
        let place =
            |tensor: &Tensor| -> Result<Tensor> { Ok(cast(tensor, dtype)?.to_device(device)?) };
        Ok(MoeWeights { router: place(&router)?, gate_up: place(&gate_up)?, down: place(&down)? })
    }

    /// The layer's prefix and naming. With none of them there it is the usual one, to be reported missing.
    fn find_names(&mut self, layer: usize) -> Result<(String, [&'static str; 3])> {
        let namings: &[_] = if self.config().model_type == "granitemoe" { &GRANITE } else { &QWEN };
        let prefixes = PREFIXES.map(|model| format!("{model}layers.{layer}."));
        for prefix in &prefixes {
            for &names in namings {
                for name in names {
                    if self.contains(&format!("{prefix}{name}"))? {
                        return Ok((prefix.clone(), names));
                    }
                }
            }
        }
        Ok((prefixes[0].clone(), namings[0]))
    }

    /// Joins matrices that are stored one by one: for each expert, the rows of each of `parts`.
    fn stack(
        &mut self,
        prefix: &str,
        parts: &[&str],
        [rows, width]: [usize; 2],
        dtype: DType,
    ) -> Result<Tensor> {
        let experts = self.config().experts;
        let names = (0..experts).flat_map(|expert| {
            parts.iter().map(move |part| format!("{prefix}mlp.experts.{expert}.{part}.weight"))
        });
        let matrices =
            names.map(|name| self.tensor(&name, &[rows, width])).collect::<Result<Vec<_>>>()?;
        let stacked = Tensor::empty(&[matrices.len(), rows, width], dtype, &Device::cpu())?;
        for (index, matrix) in matrices.iter().enumerate() {
            copy(matrix, &stacked.select(0, index)?)?;
        }
        Ok(stacked.reshape(&[experts, parts.len() * rows, width])?)
    }
}
