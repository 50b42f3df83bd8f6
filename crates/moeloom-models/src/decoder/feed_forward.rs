//! The half of a layer that treats each token alone: experts, or a dense MLP.

use moeloom_ops::{
    DType, RoutingOptions, SwiGluExperts, Tensor, linear, linear_add_into, linear_into, route,
    swiglu_into,
};

use super::{Columns, ModelConfig, Pass};
use crate::{MoeConfig, Result, loader::Loader, moe_weights::MoeNames};

#[allow(clippy::large_enum_variant, reason = "there is one for each layer, and it never moves")]
pub(super) enum FeedForward {
    Dense { gate: Tensor, up: Tensor, down: Tensor },
    Sparse(Sparse),
}

pub(super) struct Sparse {
    /// The router, then any shared expert's gate, up and one logit: all that reads every token.
    projection: Tensor,
    experts: SwiGluExperts,
    routing: RoutingOptions,
    shared_down: Option<Tensor>,
}

impl FeedForward {
    pub(super) fn load(
        loader: &mut Loader<'_>,
        model: &ModelConfig,
        layer: &str,
        index: usize,
    ) -> Result<Self> {
        if let Some(moe) = model.moe.as_ref().filter(|moe| moe.check_layer(index).is_ok()) {
            return Ok(Self::Sparse(Sparse::load(loader, moe, layer, index)?));
        }
        let (hidden, width) = (model.hidden, model.dense_width);
        let mut matrix = |part: &str, shape: [usize; 2]| {
            loader.whole(&format!("{layer}mlp.{part}_proj.weight"), &shape)
        };
        Ok(Self::Dense {
            gate: matrix("gate", [width, hidden])?,
            up: matrix("up", [width, hidden])?,
            down: matrix("down", [hidden, width])?,
        })
    }

    pub(super) fn forward(&self, x: &Tensor, pass: &mut Pass<'_>) -> moeloom_ops::Result<Tensor> {
        match self {
            Self::Sparse(sparse) => sparse.forward(x, pass),
            Self::Dense { gate, up, down } => {
                let activations = linear(x, gate)?;
                swiglu_into(&activations, &linear(x, up)?, None, &activations)?;
                linear(&activations, down)
            }
        }
    }
}

impl Sparse {
    fn load(
        loader: &mut Loader<'_>,
        config: &MoeConfig,
        layer: &str,
        index: usize,
    ) -> Result<Self> {
        let (names, hidden) = (MoeNames::find(loader.source, config, index)?, config.hidden);
        let name = |part: &str| format!("{layer}mlp.shared_expert{part}.weight");
        let (mut parts, mut shared_down) = (vec![names.router(loader.source)?], None);
        if let Some(width) = config.shared_width {
            for (part, rows) in [(".gate_proj", width), (".up_proj", width), ("_gate", 1)] {
                parts.push(loader.source.tensor(&name(part), &[rows, hidden])?);
            }
            shared_down = Some(loader.whole(&name(".down_proj"), &[hidden, width])?);
        }
        let [gate_up, down] = names.experts(loader)?;
        Ok(Self {
            projection: loader
                .joined(&parts, &[parts.iter().map(|part| part.shape()[0]).sum(), hidden])?,
            experts: SwiGluExperts::from_fused(gate_up, down)?,
            routing: RoutingOptions { top_k: config.top_k, renormalize: config.renormalize },
            shared_down,
        })
    }

    fn forward(&self, x: &Tensor, pass: &mut Pass<'_>) -> moeloom_ops::Result<Tensor> {
        let (tokens, width) = (x.shape()[0], self.projection.shape()[0]);
        // Logits stay in f32, in rows that are aligned for the fastest kernels.
        let projected =
            Tensor::empty(&[tokens, width.next_multiple_of(8)], DType::F32, x.device())?
                .narrow(1, 0, width)?;
        linear_into(x, &self.projection, &projected)?;
        let mut columns = Columns::new(&projected);
        let logits = columns.take(self.experts.count())?;
        if let Some(chosen) = &mut pass.chosen_experts {
            chosen.push(route(&logits, self.routing)?.expert_indices().clone());
        }
        let Some(down) = &self.shared_down else {
            return self.experts.forward(x, &logits, self.routing);
        };

        let width = down.shape()[1];
        let activations = Tensor::empty(&[tokens, width], x.dtype(), x.device())?;
        let (gate, up, logit) = (columns.take(width)?, columns.take(width)?, columns.take(1)?);
        swiglu_into(&gate, &up, Some(&logit), &activations)?;
        let output = self.experts.forward(x, &logits, self.routing)?;
        linear_add_into(&activations, down, &output).map(|()| output)
    }
}
