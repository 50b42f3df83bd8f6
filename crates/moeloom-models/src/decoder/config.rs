//! What `config.json` says about a whole decoder.

use moeloom_ops::{HeadOrder, Quantization, RopeOptions};
use serde_json::Value;

use crate::{
    Error, MoeConfig, Result,
    config::{field, quantization, required, size, text_config},
};

const MODEL_TYPES: [&str; 6] =
    ["granitemoe", "qwen3_moe", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"];
/// Settings that change the computation in ways that the decoder does not implement.
const UNSUPPORTED: [&str; 5] = [
    "attention_bias",
    "mlp_bias",
    "use_sliding_window",
    "attn_logit_softcapping",
    "final_logit_softcapping",
];
const MOST_LAYERS: usize = 4096;

/// A decoder's architecture.
#[derive(Clone, Debug)]
pub struct ModelConfig {
    /// The number of token ids.
    pub vocabulary: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    /// The experts, unless every layer is dense.
    pub moe: Option<MoeConfig>,
    /// The format of the layers' large matrices, by `config.json`. A GGUF file has one for each tensor.
    pub quantization: Option<Quantization>,
    pub(super) hidden: usize,
    /// For each layer, whether it mixes tokens by the delta rule and not by attention.
    pub(super) is_recurrent: Vec<bool>,
    pub(super) attention: AttentionConfig,
    pub(super) delta: DeltaConfig,
    /// The width of a dense layer's MLP, or 0 if there is none.
    pub(super) dense_width: usize,
    pub(super) eps: f32,
    /// Turns a stored norm weight into a factor.
    pub(super) norm_factor: fn(f32) -> f32,
    /// Turns the stored `A_log` into the delta rule's rate of decay.
    pub(super) decay_rate: fn(f32) -> f32,
    pub(super) head_order: HeadOrder,
    pub(super) ties_head: bool,
    /// Granite's factors on embeddings, on what joins the residual, and on logits.
    pub(super) multipliers: [f32; 3],
}

#[derive(Clone, Copy, Debug)]
pub(super) struct AttentionConfig {
    pub heads: usize,
    pub kv_heads: usize,
    pub width: usize,
    pub rope: RopeOptions,
    pub has_norms: bool,
    pub has_gate: bool,
    /// The factor on queries, beyond the usual 1/√width.
    pub query_scale: f32,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct DeltaConfig {
    pub key_heads: usize,
    pub key_width: usize,
    pub value_heads: usize,
    pub value_width: usize,
    pub taps: usize,
}

impl ModelConfig {
    /// Reads the contents of a `config.json`.
    pub fn from_json(config: &Value) -> Result<Self> {
        Self::parse(config).map_err(|problem| Error::file("config.json".as_ref(), problem))
    }

    pub(crate) fn parse(outer: &Value) -> Result<Self, String> {
        let model_type: String = required(outer, "model_type")?;
        if !MODEL_TYPES.contains(&model_type.as_str()) {
            return Err(format!(
                "the model type is `{model_type}`, expected one of {}",
                MODEL_TYPES.join(", ")
            ));
        }
        let (config, is_hybrid, is_granite) =
            (text_config(outer)?, model_type.starts_with("qwen3_5"), model_type == "granitemoe");
        if let Some(key) = UNSUPPORTED
            .iter()
            .find(|&&key| !matches!(config[key], Value::Null | Value::Bool(false)))
        {
            return Err(format!("`{key}` is {}, which is not implemented", config[key]));
        }
        let moe = model_type.contains("moe").then(|| MoeConfig::parse(outer)).transpose()?;
        let is_recurrent = layer_kinds(config, is_hybrid)?;
        let has_dense = (0..is_recurrent.len())
            .any(|layer| moe.as_ref().is_none_or(|moe| moe.check_layer(layer).is_err()));
        let multiplier = |key| if is_granite { positive(config, key, Some(1.0)) } else { Ok(1.0) };
        Ok(Self {
            vocabulary: size(config, "vocab_size")?,
            context: size(config, "max_position_embeddings")?,
            hidden: size(config, "hidden_size")?,
            attention: AttentionConfig::parse(config, is_hybrid, is_granite)?,
            delta: if is_recurrent.contains(&true) {
                DeltaConfig::parse(config)?
            } else {
                DeltaConfig::default()
            },
            dense_width: if has_dense { size(config, "intermediate_size")? } else { 0 },
            eps: positive(config, "rms_norm_eps", Some(1e-6))? as f32,
            norm_factor: if is_hybrid { |weight| 1.0 + weight } else { |weight| weight },
            decay_rate: |a_log| -a_log.exp(),
            head_order: HeadOrder::Grouped,
            quantization: quantization(outer)?,
            ties_head: field(outer, "tie_word_embeddings")?
                .or(field(config, "tie_word_embeddings")?)
                .unwrap_or(false),
            multipliers: [
                multiplier("embedding_multiplier")?,
                multiplier("residual_multiplier")?,
                multiplier("logits_scaling")?.recip(),
            ]
            .map(|factor| factor as f32),
            is_recurrent,
            moe,
        })
    }

    /// llama.cpp's converter stores the factors themselves, and reorders the value heads.
    pub(crate) fn as_in_gguf(&self) -> Self {
        let stored: fn(f32) -> f32 = |value| value;
        Self {
            norm_factor: stored,
            decay_rate: stored,
            head_order: HeadOrder::Tiled,
            ..self.clone()
        }
    }

    /// Checks that every id is in the vocabulary, and that they fit the context.
    pub fn check_tokens(&self, ids: &[u32]) -> Result<()> {
        match ids.iter().find(|&&id| id as usize >= self.vocabulary) {
            Some(&id) => Err(Error::TokenOutOfRange { id, vocabulary: self.vocabulary }),
            None if ids.is_empty() => Err(Error::EmptyPrompt),
            None if ids.len() > self.context => {
                Err(Error::TooLong { tokens: ids.len(), limit: self.context })
            }
            None => Ok(()),
        }
    }
}

impl AttentionConfig {
    fn parse(config: &Value, is_hybrid: bool, is_granite: bool) -> Result<Self, String> {
        let heads = size(config, "num_attention_heads")?;
        let or = |key: &str, default: usize| {
            if config[key].is_null() { Ok(default) } else { size(config, key) }
        };
        let (kv_heads, width) = (
            or("num_key_value_heads", heads)?,
            or("head_dim", size(config, "hidden_size")? / heads)?,
        );
        check_multiple(heads, kv_heads, "num_attention_heads", "num_key_value_heads")?;
        if is_hybrid && field(config, "attn_output_gate")? == Some(false) {
            return Err("`attn_output_gate` is false, which is not implemented".into());
        }

        // Older configurations have `rope_scaling`, with theta beside it and not inside.
        let rope = ["rope_scaling", "rope_parameters"]
            .iter()
            .map(|&key| &config[key])
            .find(|rope| rope.is_object())
            .unwrap_or(config);
        if let Some(kind) = field::<String>(rope, "rope_type")?
            .or(field(rope, "type")?)
            .filter(|kind| kind != "default")
        {
            return Err(format!("RoPE scaling (`{kind}`) is not implemented"));
        }
        let setting = |key: &str, default| {
            positive(if rope[key].is_null() { config } else { rope }, key, default)
        };
        let fraction = setting("partial_rotary_factor", Some(if is_hybrid { 0.25 } else { 1.0 }))?;
        let n_rot = (width as f64 * fraction) as usize;
        if (fraction != 1.0 && !is_hybrid)
            || n_rot > width
            || !n_rot.is_multiple_of(2)
            || n_rot == 0
        {
            return Err(format!(
                "turning {n_rot} of a head's {width} channels is not implemented for this model type"
            ));
        }
        let scale = if is_granite {
            positive(config, "attention_multiplier", Some(1.0))? * (width as f64).sqrt()
        } else {
            1.0
        };
        let rope = RopeOptions { n_rot, theta: setting("rope_theta", None)? };
        Ok(Self {
            heads,
            kv_heads,
            width,
            rope,
            has_norms: !is_granite,
            has_gate: is_hybrid,
            query_scale: scale as f32,
        })
    }
}

impl DeltaConfig {
    fn parse(config: &Value) -> Result<Self, String> {
        let (key_heads, value_heads) =
            (size(config, "linear_num_key_heads")?, size(config, "linear_num_value_heads")?);
        check_multiple(value_heads, key_heads, "linear_num_value_heads", "linear_num_key_heads")?;
        Ok(Self {
            key_heads,
            value_heads,
            key_width: size(config, "linear_key_head_dim")?,
            value_width: size(config, "linear_value_head_dim")?,
            taps: size(config, "linear_conv_kernel_dim")?,
        })
    }

    /// The channels of the convolution: queries, keys and values.
    pub(super) fn channels(&self) -> usize {
        2 * self.key_heads * self.key_width + self.value_heads * self.value_width
    }
}

fn layer_kinds(config: &Value, is_hybrid: bool) -> Result<Vec<bool>, String> {
    let layers = size(config, "num_hidden_layers")?;
    if layers > MOST_LAYERS {
        return Err(format!("`num_hidden_layers` is {layers}, over the limit of {MOST_LAYERS}"));
    }
    let Some(kinds) = field::<Vec<String>>(config, "layer_types")? else {
        let interval = field(config, "full_attention_interval")?.unwrap_or(4);
        return Ok((1..=layers)
            .map(|count| is_hybrid && !count.is_multiple_of(interval))
            .collect());
    };
    if kinds.len() != layers {
        return Err(format!("`layer_types` has {} entries for {layers} layers", kinds.len()));
    }
    let is_recurrent = |kind: &String| match kind.as_str() {
        "full_attention" => Ok(false),
        "linear_attention" if is_hybrid => Ok(true),
        _ => Err(format!("the layer type `{kind}` is not implemented")),
    };
    kinds.iter().map(is_recurrent).collect()
}

fn positive(config: &Value, key: &str, default: Option<f64>) -> Result<f64, String> {
    match field(config, key)?.or(default) {
        Some(value) if value > 0.0 => Ok(value),
        Some(value) => Err(format!("`{key}` is {value}, expected a positive number")),
        None => Err(format!("`{key}` is missing")),
    }
}

fn check_multiple(
    count: usize,
    divisor: usize,
    name: &str,
    divisor_name: &str,
) -> Result<(), String> {
    if count.is_multiple_of(divisor) {
        return Ok(());
    }
    Err(format!("`{name}` is {count}, which is not a multiple of `{divisor_name}`, {divisor}"))
}
