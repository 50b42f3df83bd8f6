//! Finding one layer's router and experts among the ways in which checkpoints name them.

use moeloom_ops::{DType, Device, Tensor, Weights};

use crate::{
    Checkpoint, ExpertWeights, MoeConfig, Result,
    loader::{Loader, PREFIXES, Source, divides_at},
};

/// The weights of one layer's router and routed experts. A shared expert is not among them.
#[derive(Clone, Debug)]
pub struct MoeWeights {
    /// `[E,H]`.
    pub router: Tensor,
    /// Quantised ones are in their stored form.
    pub experts: ExpertWeights,
}

/// The names inside a layer of the router, and of the fused `gate_up` and `down`.
const NAMINGS: [[&str; 3]; 3] = [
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
    ["mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
];
/// The namings before this one are granite's alone.
const COMMON_NAMING: usize = 2;

impl Checkpoint {
    /// The weights of `layer` on `device`, in `dtype` unless they are quantised.
    ///
    /// On the CPU, stacked experts that need no rounding are read-only views of the mapped file.
    pub fn moe_weights(
        &mut self,
        layer: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<MoeWeights> {
        let config = self.moe_config()?;
        config.check_layer(layer)?;
        let source = self.source();
        let names = MoeNames::find(source, &config, layer)?;
        let loader = &mut Loader { source, dtype, device: Some(device), made: &mut |_| {} };
        Ok(MoeWeights {
            router: loader.plain(&names.router(), &[config.experts, config.hidden])?,
            experts: names.experts(loader)?,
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
        let namings = &NAMINGS[if config.model_type == "granitemoe" { 0 } else { COMMON_NAMING }..];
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

    pub(crate) fn router(&self) -> String {
        format!("{}{}", self.prefix, self.names[0])
    }

    pub(crate) fn experts(&self, loader: &mut Loader<'_>) -> Result<ExpertWeights> {
        let (&MoeConfig { hidden, intermediate, experts, .. }, prefix) =
            (self.config, &self.prefix);
        let name = |part: &str| format!("{prefix}mlp.experts.{part}");
        if loader.source.contains(&name("0.gate_proj.weight"))? {
            return self.one_by_one(loader);
        }
        let is_separate = loader.source.contains(&name("gate_proj"))?
            || loader.source.contains(&name("up_proj"))?;
        let mut stack = |name: String, rows, width| loader.whole(&name, &[experts, rows, width]);
        let [gate_up, down] = [1, 2].map(|index| format!("{prefix}{}", self.names[index]));
        Ok(if is_separate {
            ExpertWeights::Separate {
                gate: stack(name("gate_proj"), intermediate, hidden)?,
                up: stack(name("up_proj"), intermediate, hidden)?,
                down: stack(down, hidden, intermediate)?,
            }
        } else {
            ExpertWeights::Fused {
                gate_up: stack(gate_up, 2 * intermediate, hidden)?,
                down: stack(down, hidden, intermediate)?,
            }
        })
    }

    /// Stacks experts that each have their own tensors.
    fn one_by_one(&self, loader: &mut Loader<'_>) -> Result<ExpertWeights> {
        let &MoeConfig { hidden, intermediate, experts, .. } = self.config;
        let mut read = |part: &str, shape: [usize; 2]| -> Result<Vec<Weights>> {
            let name = |expert| format!("{}mlp.experts.{expert}.{part}_proj.weight", self.prefix);
            (0..experts).map(|expert| loader.source.weights(&name(expert), &shape)).collect()
        };
        let (gate, up) =
            (read("gate", [intermediate, hidden])?, read("up", [intermediate, hidden])?);
        let down = read("down", [hidden, intermediate])?;
        let down = loader.joined(&down, &[experts, hidden, intermediate])?;
        if gate[0].format() == up[0].format() && divides_at(&gate[0], intermediate) {
            let both: Vec<_> = gate.into_iter().zip(up).flat_map(<[_; 2]>::from).collect();
            let gate_up = loader.joined(&both, &[experts, 2 * intermediate, hidden])?;
            return Ok(ExpertWeights::Fused { gate_up, down });
        }
        let shape = &[experts, intermediate, hidden];
        let (gate, up) = (loader.joined(&gate, shape)?, loader.joined(&up, shape)?);
        Ok(ExpertWeights::Separate { gate, up, down })
    }
}
