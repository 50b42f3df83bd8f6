//! An attention layer, with optional norms of queries and keys and an optional output gate.

use moeloom_ops::{
    KeyValues, Tensor, Weights, causal_gqa, head_rms_norm_into, linear, put_rows, scale_add_into,
    sigmoid_gate_elements_into, text_rope,
};

use super::{
    Columns, ModelConfig, Pass, config::AttentionConfig, merge_heads, projection::Projection,
};
use crate::{
    Result,
    loader::{Loader, divides_at},
};

pub(super) struct Attention {
    config: AttentionConfig,
    eps: f32,
    /// Gates if any, queries, keys and values. In that order one call turns the queries and keys,
    /// and one caches the keys and values.
    projection: Projection,
    norms: Option<[Tensor; 2]>,
    output: Weights,
}

impl Attention {
    pub(super) fn load(loader: &mut Loader<'_>, model: &ModelConfig, layer: &str) -> Result<Self> {
        let (config @ AttentionConfig { heads, kv_heads, width, .. }, hidden) =
            (model.attention, model.hidden);
        let name = |part: &str| format!("{layer}self_attn.{part}.weight");
        let halves = 1 + usize::from(config.has_gate);
        let queries = loader.source.weights(&name("q_proj"), &[halves * heads * width, hidden])?;
        let mut parts =
            if config.has_gate { gates_first(loader, queries, config)? } else { vec![queries] };
        for part in ["k_proj", "v_proj"] {
            parts.push(loader.source.weights(&name(part), &[kv_heads * width, hidden])?);
        }
        let mut norm = |part| loader.parameters(&name(part), &[width], model.norm_factor);
        let norms = if config.has_norms { Some([norm("q_norm")?, norm("k_norm")?]) } else { None };
        Ok(Self {
            config,
            eps: model.eps,
            projection: Projection::load(loader, &parts)?,
            norms,
            output: loader.whole(&name("o_proj"), &[hidden, heads * width])?,
        })
    }

    /// `cache` is `[S, 2·kv_heads·width]`: each position's keys, then its values.
    pub(super) fn forward(
        &self,
        x: &Tensor,
        cache: &Tensor,
        pass: &Pass<'_>,
    ) -> moeloom_ops::Result<Tensor> {
        let AttentionConfig { heads, kv_heads, width, rope, has_gate, query_scale, .. } =
            self.config;
        let projected = self.projection.apply(x)?;
        let mut columns = Columns::new(&projected);
        let gate = has_gate.then(|| columns.take_heads(heads, width)).transpose()?;
        let all = columns.take_heads(heads + 2 * kv_heads, width)?;
        let (q, k) = (all.narrow(1, 0, heads)?, all.narrow(1, heads, kv_heads)?);
        for (heads, weight) in [&q, &k].into_iter().zip(self.norms.iter().flatten()) {
            head_rms_norm_into(heads, weight, self.eps, heads)?;
        }
        text_rope(&all.narrow(1, 0, heads + kv_heads)?, pass.positions, rope)?;
        if query_scale != 1.0 {
            let q = merge_heads(&q)?;
            scale_add_into(&q, query_scale, None, &q)?;
        }
        put_rows(cache, pass.positions, &merge_heads(&all.narrow(1, heads, 2 * kv_heads)?)?)?;

        let visible = cache.narrow(0, 0, pass.visible)?;
        let mut cached = Columns::new(&visible);
        let (keys, values) =
            (&cached.take_heads(kv_heads, width)?, &cached.take_heads(kv_heads, width)?);
        let mixed = causal_gqa(&q, KeyValues { keys, values, length: pass.length })?;
        if let Some(gate) = gate {
            sigmoid_gate_elements_into(&mixed, &gate, &mixed)?;
        }
        linear(&merge_heads(&mixed)?, &self.output)
    }
}

/// Every head's gate, then every head's queries. Each stored head has its queries before its gate.
fn gates_first(
    loader: &Loader<'_>,
    stored: Weights,
    AttentionConfig { heads, width, .. }: AttentionConfig,
) -> Result<Vec<Weights>> {
    let stored = if divides_at(&stored, width) { stored } else { loader.decoded(&stored)?.into() };
    let pieces = [1, 0].into_iter().flat_map(|half| (0..heads).map(move |head| 2 * head + half));
    pieces.map(|piece| Ok(stored.narrow(0, piece * width, width)?)).collect()
}
