//! A GGUF file's metadata, put the way `config.json` would put it.

use serde_json::{Value, json};

use super::Gguf;

/// Each architecture and its `model_type`.
const ARCHITECTURES: [(&str, &str); 4] = [
    ("granitemoe", "granitemoe"),
    ("qwen3moe", "qwen3_moe"),
    ("qwen35", "qwen3_5_text"),
    ("qwen35moe", "qwen3_5_moe_text"),
];

/// The keys that follow the architecture's name, and their names in `config.json`.
const KEYS: [(&str, &str); 25] = [
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.scale", "attention_multiplier"),
    ("attention.sliding_window", "use_sliding_window"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
    ("rope.freq_base", "rope_theta"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ("full_attention_interval", "full_attention_interval"),
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("ssm.state_size", "linear_key_head_dim"),
    ("ssm.group_count", "linear_num_key_heads"),
    ("ssm.time_step_rank", "linear_num_value_heads"),
];

impl Gguf {
    /// The settings are checked when this is parsed, like any other configuration.
    pub(super) fn read_config(&self) -> Result<Value, String> {
        let architecture = self.value("general.architecture");
        let Some((name, model_type)) = ARCHITECTURES.iter().find(|known| architecture == known.0)
        else {
            let known = ARCHITECTURES.map(|known| known.0).join(", ");
            return Err(format!(
                "`general.architecture` is {architecture}, expected one of {known}"
            ));
        };
        self.check_nothing_is_ignored()?;
        let setting = |key: &str| self.value(&format!("{name}.{key}"));
        let mut config: Value = KEYS.iter().map(|&(key, usual)| (usual, setting(key))).collect();
        config["model_type"] = json!(model_type);
        config["vocab_size"] = json!(self.shape("token_embd.weight").and_then(<[_]>::first));
        // The file says neither: a head is tied by being absent, and llama.cpp always renormalises.
        config["tie_word_embeddings"] = json!(true);
        config["norm_topk_prob"] = json!(setting("expert_weights_norm").as_bool().unwrap_or(true));
        if config["use_sliding_window"] == 0 {
            config["use_sliding_window"].take();
        }
        match setting("rope.scaling.type") {
            kind if kind == "none" => {}
            Value::Null if setting("rope.scaling.factor").as_f64() > Some(1.0) => {
                config["rope_type"] = json!("linear");
            }
            kind => config["rope_type"] = kind,
        }

        let count = |key: &str| setting(key).as_u64();
        let skipped = count("nextn_predict_layers").unwrap_or(0);
        let layers = count("block_count").map(|blocks| blocks.saturating_sub(skipped));
        if let Some(layers) = layers {
            config["num_hidden_layers"] = json!(layers);
            if let Value::Array(recurrent) =
                self.array(&format!("{name}.attention.recurrent_layers"))
            {
                let kind =
                    |is: &Value| if is == true { "linear_attention" } else { "full_attention" };
                config["layer_types"] = recurrent.iter().take(layers as usize).map(kind).collect();
            }
        }
        if let Some((values, heads)) = count("ssm.inner_size").zip(count("ssm.time_step_rank")) {
            config["linear_value_head_dim"] = json!(values.checked_div(heads));
        }
        if let Some((turned, width)) = count("rope.dimension_count").zip(head_width(&config)) {
            // Half a channel more keeps the product from rounding down.
            let fraction = if turned == width { 1.0 } else { (turned as f64 + 0.5) / width as f64 };
            config["partial_rotary_factor"] = json!(fraction);
        }
        Ok(config)
    }

    /// Refuses contents that change the results, and that the decoder would never ask for.
    fn check_nothing_is_ignored(&self) -> Result<(), String> {
        if !self.value("prism.hadamard.version").is_null() {
            return Err(
                "weights that are folded with a Hadamard transform are not supported".into()
            );
        }
        let is_known = |name: &str| {
            [".weight", ".ssm_a", ".ssm_dt.bias"].iter().any(|end| name.ends_with(end))
                && !name.starts_with("rope_")
        };
        match self.tensors.keys().filter(|name| !is_known(name)).min() {
            Some(name) => Err(format!("it has the tensor `{name}`, whose use is not implemented")),
            None => Ok(()),
        }
    }
}

pub(super) fn head_width(config: &Value) -> Option<u64> {
    let count = |key: &str| config[key].as_u64();
    count("head_dim").or_else(|| count("hidden_size")?.checked_div(count("num_attention_heads")?))
}

/// A complaint about the configuration, with the names that the file has for its settings.
pub(crate) fn in_file_terms(problem: String) -> String {
    let derived =
        [("token_embd.weight", "vocab_size"), ("ssm.inner_size", "linear_value_head_dim")];
    KEYS.iter().chain(&derived).fold(problem, |problem, (key, usual)| {
        problem.replace(&format!("`{usual}`"), &format!("`{key}`"))
    })
}
