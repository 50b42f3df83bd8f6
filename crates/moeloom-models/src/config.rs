//! What `config.json` says about a model's experts.

use std::{fs::File, io::BufReader, path::Path};

use moeloom_kernels::routing::check_limits;
use moeloom_ops::{FP8_SCALE_BLOCK, Quantization};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Error, Result};

/// The sizes and routing rule of a model's mixture-of-experts layers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MoeConfig {
    /// Such as `granitemoe`.
    pub model_type: String,
    /// The number of decoder layers.
    pub layers: usize,
    /// H: the width of a token.
    pub hidden: usize,
    /// I: the width of an expert.
    pub intermediate: usize,
    /// E.
    pub experts: usize,
    /// k: experts for each token.
    pub top_k: usize,
    /// Whether the chosen experts' softmax weights are divided by their sum.
    pub renormalize: bool,
    /// The width of an expert that every token also passes through, if there is one.
    pub shared_width: Option<usize>,
    dense_layers: Vec<usize>,
    sparse_step: usize,
}

/// How the model types differ.
struct Family {
    model_type: &'static str,
    width_key: &'static str,
    /// If not, `norm_topk_prob` decides.
    always_renormalizes: bool,
}

const FAMILIES: [Family; 5] = [
    Family { model_type: "granitemoe", width_key: "intermediate_size", always_renormalizes: true },
    Family { model_type: "olmoe", width_key: "intermediate_size", always_renormalizes: false },
    Family {
        model_type: "qwen3_moe",
        width_key: "moe_intermediate_size",
        always_renormalizes: false,
    },
    Family {
        model_type: "qwen3_5_moe",
        width_key: "moe_intermediate_size",
        always_renormalizes: true,
    },
    Family {
        model_type: "qwen3_5_moe_text",
        width_key: "moe_intermediate_size",
        always_renormalizes: true,
    },
];

impl MoeConfig {
    pub(crate) fn parse(outer: &Value) -> Result<Self, String> {
        let model_type: String = required(outer, "model_type")?;
        let family =
            FAMILIES.iter().find(|family| family.model_type == model_type).ok_or_else(|| {
                let known = FAMILIES.map(|family| family.model_type).join(", ");
                format!("the model type is `{model_type}`, expected one of {known}")
            })?;
        let config = text_config(outer)?;
        let size = |key: &str| size(config, key);
        let experts_key = if config.get("num_local_experts").is_some() {
            "num_local_experts"
        } else {
            "num_experts"
        };
        let (experts, top_k) = (size(experts_key)?, size("num_experts_per_tok")?);
        check_limits(experts, top_k).map_err(|error| error.to_string())?;
        if top_k > experts {
            return Err(format!(
                "`num_experts_per_tok` is {top_k}, but there are {experts} experts"
            ));
        }
        Ok(Self {
            layers: size("num_hidden_layers")?,
            hidden: size("hidden_size")?,
            intermediate: size(family.width_key)?,
            experts,
            top_k,
            renormalize: family.always_renormalizes
                || field(config, "norm_topk_prob")?.unwrap_or(false),
            shared_width: field(config, "shared_expert_intermediate_size")?
                .filter(|&width| width > 0),
            dense_layers: field(config, "mlp_only_layers")?.unwrap_or_default(),
            sparse_step: field(config, "decoder_sparse_step")?.unwrap_or(1),
            model_type,
        })
    }

    /// Checks that `layer` exists and has experts.
    pub fn check_layer(&self, layer: usize) -> Result<()> {
        if layer >= self.layers {
            return Err(Error::LayerOutOfRange { layer, layers: self.layers });
        }
        if self.dense_layers.contains(&layer) || !(layer + 1).is_multiple_of(self.sparse_step) {
            return Err(Error::DenseLayer { layer });
        }
        Ok(())
    }
}

/// The language model's part of a configuration, once it is known to ask for nothing exotic.
pub(crate) fn text_config(outer: &Value) -> Result<&Value, String> {
    let config = outer.get("text_config").filter(|inner| inner.is_object()).unwrap_or(outer);
    if let Some(activation) =
        field::<String>(config, "hidden_act")?.filter(|name| name != "silu" && name != "swish")
    {
        return Err(format!("`hidden_act` is `{activation}`, but only `silu` is supported"));
    }
    quantization(outer).map(|_| config)
}

/// The format of a checkpoint's large matrices, if they are quantised.
pub(crate) fn quantization(outer: &Value) -> Result<Option<Quantization>, String> {
    let settings = [outer, &outer["text_config"]].map(|config| &config["quantization_config"]);
    let Some(settings) = settings.into_iter().find(|settings| !settings.is_null()) else {
        return Ok(None);
    };
    let method = settings["quant_method"].as_str().unwrap_or("an unnamed method");
    let problem = match (&settings["weight_block_size"], &settings["fmt"]) {
        _ if method != "fp8" => String::new(),
        (Value::Null, _) => " without `weight_block_size`".into(),
        (blocks, _) if *blocks != json!([FP8_SCALE_BLOCK, FP8_SCALE_BLOCK]) => {
            format!(" in blocks of {blocks}")
        }
        (_, Value::String(format)) if format != "e4m3" => format!(" as {format}"),
        _ => return Ok(Some(Quantization::Fp8)),
    };
    Err(format!(
        "the weights are quantised ({method}){problem}, but only fp8 as e4m3 in 128×128 blocks is supported"
    ))
}

/// A count or a width. The limit keeps products of a few of them from overflowing.
pub(crate) fn size(config: &Value, key: &str) -> Result<usize, String> {
    const LIMIT: usize = 1 << 26;
    match required(config, key)? {
        size @ 1..=LIMIT => Ok(size),
        size => Err(format!("`{key}` is {size}, expected 1 to {LIMIT}")),
    }
}

pub(crate) fn required<T: DeserializeOwned>(config: &Value, key: &str) -> Result<T, String> {
    field(config, key)?.ok_or_else(|| format!("`{key}` is missing"))
}

/// The value of `key`, unless it is absent or null.
pub(crate) fn field<T: DeserializeOwned>(config: &Value, key: &str) -> Result<Option<T>, String> {
    serde_json::from_value(config[key].clone()).map_err(|error| format!("`{key}`: {error}"))
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let file = File::open(path).map_err(|error| Error::file(path, error))?;
    serde_json::from_reader(BufReader::new(file))
        .map_err(|error| Error::file(path, format!("invalid JSON: {error}")))
}
