//! Finding one layer's router and experts among the ways in which checkpoints name them.

use moeloom_ops::{DType, Device, Tensor};

use crate::{
    Checkpoint, MoeConfig, Result,
    loader::{Loader, PREFIXES, Source},
};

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
        let config = self.moe_config()?;
        config.check_layer(layer)?;
        let names = MoeNames::find(self, &config, layer)?;
        let router = names.router(self)?;
        let loader = &mut Loader { source: self, dtype, device: Some(device), made: &mut |_| {} };
        let [gate_up, down] = names.experts(loader)?;
        Ok(MoeWeights {
            router: loader.joined(std::slice::from_ref(&router), router.shape())?,
            gate_up,
            down,
        })
    }
}

/// How one layer's tensors are named.
pub(crate) struct MoeNames<'a> {
    config: &'a MoeConfig,
    prefix: String,
    names: [&'static str; 3],
}

impl<'a> MoeNames<'a> {
    /// With no naming present it gives the usual one, whose tensors are then reported missing.
    pub(crate) fn find(
        source: &mut dyn Source,
        config: &'a MoeConfig,
        layer: usize,
    ) -> Result<Self> {
        let namings: &[_] = if config.model_type == "granitemoe" { &GRANITE } else { &QWEN };
        let prefixes = PREFIXES.map(|model| format!("{model}layers.{layer}."));
        for prefix in &prefixes {
            for &names in namings {
                for name in names {
                    if source.contains(&format!("{prefix}{name}"))? {
                        return Ok(Self { config, prefix: prefix.clone(), names });
                    }
                }
            }
        }
        Ok(Self { config, prefix: prefixes[0].clone(), names: namings[0] })
    }

    /// The router as it is stored.
    pub(crate) fn router(&self, source: &mut dyn Source) -> Result<Tensor> {
        source.tensor(
            &format!("{}{}", self.prefix, self.names[0]),
            &[self.config.experts, self.config.hidden],
        )
    }

    /// `gate_up` and `down`.
    pub(crate) fn experts(&self, loader: &mut Loader<'_>) -> Result<[Tensor; 2]> {
        let (&MoeConfig { hidden, intermediate, experts, .. }, prefix) =
            (self.config, &self.prefix);
        let one_by_one =
            loader.source.contains(&format!("{prefix}mlp.experts.0.gate_proj.weight"))?;
        let mut load = |fused: &str, parts: &[&str], [rows, width]: [usize; 2]| {
            let shape = [experts, parts.len() * rows, width];
            if !one_by_one {
                return loader.whole(&format!("{prefix}{fused}"), &shape);
            }
            let of_expert = |expert| {
                parts.iter().map(move |part| format!("{prefix}mlp.experts.{expert}.{part}.weight"))
            };
            let matrices = (0..experts)
                .flat_map(of_expert)
                .map(|name| loader.source.tensor(&name, &[rows, width]));
            let matrices = matrices.collect::<Result<Vec<_>>>()?;
            loader.joined(&matrices, &shape)
        };
        Ok([
            load(self.names[1], &["gate_proj", "up_proj"], [intermediate, hidden])?,
            load(self.names[2], &["down_proj"], [hidden, intermediate])?,
        ])
    }
}
