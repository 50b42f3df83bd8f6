//! A gated delta layer: Qwen3.5's recurrent alternative to attention.

use moeloom_ops::{
    DeltaControls, DeltaRuleInputs, HeadOrder, Tensor, Weights, causal_conv1d_silu,
    gated_delta_controls, gated_delta_rule, linear, rms_norm_gated_into,
};

use super::{Columns, ModelConfig, config::DeltaConfig, merge_heads, projection::Projection};
use crate::{Result, loader::Loader};

pub(super) struct Delta {
    config: DeltaConfig,
    eps: f32,
    head_order: HeadOrder,
    /// The convolution's channels, the output gate, and the two controls.
    projection: Projection,
    taps: Tensor,
    ssm_a: Tensor,
    dt_bias: Tensor,
    norm: Tensor,
    output: Weights,
}

impl Delta {
    pub(super) fn load(loader: &mut Loader<'_>, model: &ModelConfig, layer: &str) -> Result<Self> {
        let (config @ DeltaConfig { value_heads, value_width, taps, .. }, hidden) =
            (model.delta, model.hidden);
        let name = |part: &str| format!("{layer}linear_attn.{part}");
        let (channels, values) = (config.channels(), value_heads * value_width);
        let parts = [("qkv", channels), ("z", values), ("a", value_heads), ("b", value_heads)];
        let stored = parts.iter().map(|&(part, rows)| {
            loader.source.weights(&name(&format!("in_proj_{part}.weight")), &[rows, hidden])
        });
        let stored = stored.collect::<Result<Vec<_>>>()?;
        Ok(Self {
            config,
            eps: model.eps,
            head_order: model.head_order,
            projection: Projection::load(loader, &stored)?,
            taps: loader.plain(&name("conv1d.weight"), &[channels, 1, taps])?.select(1, 0)?,
            ssm_a: loader.parameters(&name("A_log"), &[value_heads], model.decay_rate)?,
            dt_bias: loader.parameters(&name("dt_bias"), &[value_heads], |bias| bias)?,
            norm: loader.parameters(&name("norm.weight"), &[value_width], |weight| weight)?,
            output: loader.whole(&name("out_proj.weight"), &[hidden, values])?,
        })
    }

    /// Advances the convolution's state and the delta rule's.
    pub(super) fn forward(
        &self,
        x: &Tensor,
        window: &Tensor,
        state: &Tensor,
    ) -> moeloom_ops::Result<Tensor> {
        let DeltaConfig { key_heads, key_width, value_heads, value_width, .. } = self.config;
        let projected = self.projection.apply(x)?;
        let mut columns = Columns::new(&projected);
        let convolved =
            causal_conv1d_silu(&columns.take(self.config.channels())?, &self.taps, window, None)?;
        let gate = columns.take_heads(value_heads, value_width)?;
        let (a, b) = (columns.take(value_heads)?, columns.take(value_heads)?);
        let DeltaControls { log_decay, beta } =
            &gated_delta_controls(&a, &b, &self.ssm_a, &self.dt_bias)?;

        let mut columns = Columns::new(&convolved);
        let (q, k) = (
            &columns.take_heads(key_heads, key_width)?,
            &columns.take_heads(key_heads, key_width)?,
        );
        let v = &columns.take_heads(value_heads, value_width)?;
        let inputs = DeltaRuleInputs {
            q,
            k,
            v,
            log_decay,
            beta,
            head_order: self.head_order,
            cu_seqlens: None,
        };
        let mixed = gated_delta_rule(inputs, state)?;
        rms_norm_gated_into(&mixed, &gate, &self.norm, self.eps, &mixed)?;
        linear(&merge_heads(&mixed)?, &self.output)
    }
}
