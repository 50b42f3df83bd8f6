//! Whole models: checkpoints, or real architectures with seeded random weights.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use moeloom_models::{Model, ModelConfig, Sequence};
use serde_json::{Value, json};

use super::{
    Operator,
    harness::{Bench, Step},
};
use crate::hub::{load_model, open_checkpoint};

pub(super) const OPERATORS: &[Operator] = &[("model", time_models)];

/// Enough for the tallest tensor of each architecture.
const NOISE: usize = 1 << 23;
const PREFILLS: usize = 3;
const DECODED: usize = 64;

fn architecture(name: &str) -> Result<Value> {
    Ok(match name {
        "qwen3.5-35b" => json!({
            "model_type": "qwen3_5_moe_text", "vocab_size": 248_320, "max_position_embeddings": 262_144,
            "hidden_size": 2048, "num_hidden_layers": 40, "full_attention_interval": 4, "rope_theta": 1e7,
            "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "linear_conv_kernel_dim": 4,
            "linear_num_key_heads": 16, "linear_key_head_dim": 128,
            "linear_num_value_heads": 32, "linear_value_head_dim": 128,
            "num_experts": 256, "num_experts_per_tok": 8,
            "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        }),
        "qwen3-30b" => json!({
            "model_type": "qwen3_moe", "vocab_size": 151_936, "max_position_embeddings": 40_960,
            "hidden_size": 2048, "num_hidden_layers": 48, "rope_theta": 1e6,
            "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
            "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true,
        }),
        "granite-1b" => json!({
            "model_type": "granitemoe", "vocab_size": 49_155, "max_position_embeddings": 131_072,
            "hidden_size": 1024, "num_hidden_layers": 24, "rope_theta": 1.5e6, "tie_word_embeddings": true,
            "num_attention_heads": 16, "num_key_value_heads": 8,
            "num_local_experts": 32, "num_experts_per_tok": 8, "intermediate_size": 512,
            "attention_multiplier": 0.015625, "embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 6,
        }),
        _ => bail!(
            "--shape {name} does not suit model: expected qwen3.5-35b, qwen3-30b or granite-1b"
        ),
    })
}

fn time_models(bench: &mut Bench) -> Result<()> {
    let (name, counts): (_, &[usize]) =
        if bench.device.is_cpu() { ("granite-1b", &[512]) } else { ("qwen3.5-35b", &[1024, 8192]) };
    let counts = bench.tokens(counts);
    ensure!(!counts.contains(&0), "model takes at least 1 token");
    if let Some(path) = bench.model() {
        let longest = counts.iter().max().map_or(0, |&tokens| capacity(tokens));
        let model = load_model(&mut open_checkpoint(&path)?, bench.dtype, &bench.device, longest)?;
        let label = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy();
        return counts.iter().try_for_each(|&tokens| time_model(bench, &model, &label, tokens));
    }
    for name in bench.shapes::<String>(&[name])? {
        let mut config = ModelConfig::from_json(&architecture(&name)?)?;
        config.quantization = bench.quantization();
        let model = Model::seeded(&config, &bench.random.normal(&[NOISE], bench.dtype, 1.0)?)?;
        let label = format!("seeded {name}");
        counts.iter().try_for_each(|&tokens| time_model(bench, &model, &label, tokens))?;
    }
    Ok(())
}

fn capacity(prompt_tokens: usize) -> usize {
    prompt_tokens.saturating_add(DECODED + 1)
}

/// Times a prefill of `tokens` tokens, and then decoding steps after it.
fn time_model(bench: &mut Bench, model: &Model, label: &str, tokens: usize) -> Result<()> {
    let mut sequence = Sequence::new(model, capacity(tokens))?;
    let prompt: Vec<u32> =
        (0..tokens).map(|index| (index * 104_729 % model.config().vocabulary) as u32).collect();
    let step = |figures| Step { shape: label.into(), tokens, figures, ..Step::default() };

    let mut figures = spread(&sequence.extend_with_expert_loads(&prompt)?);
    let mut prefill = || sequence.clear().and_then(|()| sequence.extend(&prompt));
    let time = median(PREFILLS, &mut prefill)?;
    figures.insert(0, ("tokens_per_s", tokens as f64 / time.as_secs_f64()));
    let mut outcome = Ok(());
    let kernels = bench.kernel_totals(|| {
        outcome = prefill();
        Ok(())
    })?;
    bench.operator = "model-prefill";
    bench.report(&step(figures), outcome.map(|()| time.as_secs_f64() * 1e6)?, &kernels)?;

    sequence.next_token()?;
    let seconds = median(DECODED - 1, &mut || sequence.next_token().map(drop))?.as_secs_f64();
    bench.operator = "model-decode";
    bench.report(&step(vec![("tokens_per_s", seconds.recip())]), seconds * 1e6, &Vec::new())
}

/// On the host's clock. Each step ends by reading a result back.
fn median(
    repeats: usize,
    step: &mut dyn FnMut() -> moeloom_models::Result<()>,
) -> Result<Duration> {
    let mut times = Vec::new();
    for _ in 0..repeats {
        let start = Instant::now();
        step()?;
        times.push(start.elapsed());
    }
    times.sort_unstable();
    Ok(times[repeats / 2])
}

/// How evenly the worst layer routes. Tokens that crowd onto few experts would flatter the speed.
fn spread(loads: &[Vec<usize>]) -> Vec<(&'static str, f64)> {
    if loads.is_empty() {
        return Vec::new();
    }
    let busiest = |loads: &Vec<usize>| {
        (loads.iter().max().unwrap_or(&0) * loads.len()) as f64 / loads.iter().sum::<usize>() as f64
    };
    let used = |loads: &Vec<usize>| {
        loads.iter().filter(|&&load| load > 0).count() as f64 / loads.len() as f64
    };
    vec![
        ("busiest_over_mean", loads.iter().map(busiest).fold(0.0, f64::max)),
        ("share_of_experts_used", loads.iter().map(used).fold(1.0, f64::min)),
    ]
}
