//! The half of a layer that treats each token alone: experts, or a dense MLP.

use moeloom_ops::{
    DType, RoutingOptions, SwiGluExperts, Tensor, Weights, linear, linear_add_into, route,
    swiglu_into,
};

use super::{Columns, ModelConfig, Pass, projection::Projection};
use crate::{MoeConfig, Result, loader::Loader, moe_weights::MoeNames};

#[allow(clippy::large_enum_variant, reason = "there is one for each layer, and it never moves")]
pub(super) enum FeedForward {
    Dense { gate: Weights, up: Weights, down: Weights },
    Sparse(Sparse),
}

pub(super) struct Sparse {
    /// Any shared expert's gate and up, the router, and the shared expert's logit. The last two are
    /// neighbours because quantised checkpoints leave both plain.
    projection: Projection,
    experts: SwiGluExperts,
    routing: RoutingOptions,
    shared_down: Option<Weights>,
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
        let router = loader.source.weights(&names.router(), &[config.experts, hidden])?;
        let (parts, shared_down) = match config.shared_width {
            None => (vec![router], None),
            Some(width) => {
                let mut read = |part, rows| loader.source.weights(&name(part), &[rows, hidden]);
                let (gate, up) = (read(".gate_proj", width)?, read(".up_proj", width)?);
                let parts = vec![gate, up, router, read("_gate", 1)?];
                (parts, Some(loader.whole(&name(".down_proj"), &[hidden, width])?))
            }
        };
        Ok(Self {
            projection: Projection::load(loader, &parts)?,
            experts: names.experts(loader)?.into_experts(loader.dtype)?,
            routing: RoutingOptions { top_k: config.top_k, renormalize: config.renormalize },
            shared_down,
        })
    }

    fn forward(&self, x: &Tensor, pass: &mut Pass<'_>) -> moeloom_ops::Result<Tensor> {
        let (tokens, width) = (x.shape()[0], self.projection.width());
        // Logits stay in f32, in rows that are aligned for the fastest kernels.
        let projected =
            Tensor::empty(&[tokens, width.next_multiple_of(8)], DType::F32, x.device())?
                .narrow(1, 0, width)?;
        self.projection.apply_into(x, &projected)?;
        let mut columns = Columns::new(&projected);
        let width = self.shared_down.as_ref().map_or(0, |down| down.shape()[1]);
        let (gate, up) = (columns.take(width)?, columns.take(width)?);
        let logits = columns.take(self.experts.count())?;
        if let Some(chosen) = &mut pass.chosen_experts {
            chosen.push(route(&logits, self.routing)?.expert_indices().clone());
        }
        let Some(down) = &self.shared_down else {
            return self.experts.forward(x, &logits, self.routing);
        };

        let activations = Tensor::empty(&[tokens, width], x.dtype(), x.device())?;
        swiglu_into(&gate, &up, Some(&columns.take(1)?), &activations)?;
        let output = self.experts.forward(x, &logits, self.routing)?;
        linear_add_into(&activations, down, &output).map(|()| output)
    }
}
