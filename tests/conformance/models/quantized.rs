//! A Qwen3.5-MoE decoder with quantised weights, against the same weights dequantised.

use std::{fs, path::Path};

use moeloom_models::{Checkpoint, Model, ModelConfig, Sequence};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    assert_fails,
    gguf_writer::{F32_TYPE, GgufFile, GgufTensor},
};
use crate::support::{Quantization::*, *};

on_each_device![
    fp8_checkpoints_match_their_values,
    gguf_files_of_mixed_formats_match_their_values,
    seeded_models_run_in_every_format
];

const PROMPT: [u32; 9] = [3, 1, 4, 1, 5, 9, 2, 6, 5];
const HIDDEN: usize = 256;

/// Every token takes every expert, so that no rounding can change the routing.
fn config(head: usize, width: usize) -> Value {
    json!({
        "model_type": "qwen3_5_moe_text", "vocab_size": 24, "max_position_embeddings": 16,
        "hidden_size": HIDDEN, "num_hidden_layers": 2, "full_attention_interval": 2, "rope_theta": 100.0,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": head, "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 2, "linear_key_head_dim": 32,
        "linear_num_value_heads": 4, "linear_value_head_dim": 64, "num_experts": 3,
        "num_experts_per_tok": 3, "moe_intermediate_size": width, "shared_expert_intermediate_size": width,
    })
}

/// Each tensor's name in transformers and in GGUF, and its shape.
fn tensors(head: usize, width: usize) -> Vec<(String, String, Vec<usize>)> {
    type Names<'a> = &'a [(&'a str, &'a str, &'a [usize])];
    let outer: Names = &[
        ("model.embed_tokens.weight", "token_embd.weight", &[24, HIDDEN]),
        ("model.norm.weight", "output_norm.weight", &[HIDDEN]),
        ("lm_head.weight", "output.weight", &[24, HIDDEN]),
    ];
    let delta: Names = &[
        ("linear_attn.in_proj_qkv.weight", "attn_qkv.weight", &[384, HIDDEN]),
        ("linear_attn.in_proj_z.weight", "attn_gate.weight", &[256, HIDDEN]),
        ("linear_attn.in_proj_a.weight", "ssm_alpha.weight", &[4, HIDDEN]),
        ("linear_attn.in_proj_b.weight", "ssm_beta.weight", &[4, HIDDEN]),
        ("linear_attn.conv1d.weight", "ssm_conv1d.weight", &[384, 1, 4]),
        ("linear_attn.A_log", "ssm_a", &[4]),
        ("linear_attn.dt_bias", "ssm_dt.bias", &[4]),
        ("linear_attn.norm.weight", "ssm_norm.weight", &[64]),
        ("linear_attn.out_proj.weight", "ssm_out.weight", &[HIDDEN, 256]),
    ];
    let attention: Names = &[
        ("self_attn.q_proj.weight", "attn_q.weight", &[4 * head, HIDDEN]),
        ("self_attn.k_proj.weight", "attn_k.weight", &[head, HIDDEN]),
        ("self_attn.v_proj.weight", "attn_v.weight", &[head, HIDDEN]),
        ("self_attn.o_proj.weight", "attn_output.weight", &[HIDDEN, 2 * head]),
        ("self_attn.q_norm.weight", "attn_q_norm.weight", &[head]),
        ("self_attn.k_norm.weight", "attn_k_norm.weight", &[head]),
    ];
    let both: Names = &[
        ("input_layernorm.weight", "attn_norm.weight", &[HIDDEN]),
        ("post_attention_layernorm.weight", "post_attention_norm.weight", &[HIDDEN]),
        ("mlp.gate.weight", "ffn_gate_inp.weight", &[3, HIDDEN]),
        ("mlp.experts.#.gate_proj.weight", "ffn_gate_exps.weight", &[3, width, HIDDEN]),
        ("mlp.experts.#.up_proj.weight", "ffn_up_exps.weight", &[3, width, HIDDEN]),
        ("mlp.experts.#.down_proj.weight", "ffn_down_exps.weight", &[3, HIDDEN, width]),
        ("mlp.shared_expert.gate_proj.weight", "ffn_gate_shexp.weight", &[width, HIDDEN]),
        ("mlp.shared_expert.up_proj.weight", "ffn_up_shexp.weight", &[width, HIDDEN]),
        ("mlp.shared_expert.down_proj.weight", "ffn_down_shexp.weight", &[HIDDEN, width]),
        ("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight", &[1, HIDDEN]),
    ];
    let mut all: Vec<_> = outer
        .iter()
        .map(|&(usual, gguf, shape)| (usual.into(), gguf.into(), shape.into()))
        .collect();
    for (layer, mixer) in [delta, attention].into_iter().enumerate() {
        all.extend(mixer.iter().chain(both).map(|&(usual, gguf, shape)| {
            (format!("model.layers.{layer}.{usual}"), format!("blk.{layer}.{gguf}"), shape.into())
        }));
    }
    all
}

/// Random weights in `format`, and their values. Vectors are negative, as `ssm_a` must be.
fn random(rng: &mut Rng, shape: &[usize], format: Option<Quantization>) -> Result<[Weights; 2]> {
    let (cpu, deviation) = (&Device::cpu(), (shape[shape.len() - 1] as f32).sqrt().recip());
    if let Some(format) = format {
        let stored = rng.quantized(format, shape, deviation, cpu)?;
        return Ok([stored.clone().into(), dequantize(&stored, F32)?.into()]);
    }
    let mut values = rng.half_values(shape.iter().product(), deviation);
    values.iter_mut().filter(|_| shape.len() == 1).for_each(|value| *value = -0.4 - 0.1 * *value);
    let plain = Weights::from(Tensor::from_slice(&values, shape, cpu)?);
    Ok([plain.clone(), plain])
}

/// Compares a prefill, and tokens that come one at a time. Returns the bytes that `stored` takes.
fn assert_same_logits(stored: &Path, values: &Path, bf16_bound: f64, device: &Device) -> usize {
    let mut bytes = 0;
    let mut logits = |path, dtype, chunk| {
        let checkpoint = &mut Checkpoint::open(path).unwrap();
        let model = Model::load(checkpoint, dtype, device, &mut |done, _| bytes = done).unwrap();
        let mut sequence = Sequence::new(&model, 16).unwrap();
        sequence.set_chunk(chunk);
        let logits = sequence.extend_with_logits(&PROMPT).unwrap();
        (logits, [(); 3].map(|()| sequence.next_token().unwrap()))
    };
    let (expected, continuation) = logits(values, F32, PROMPT.len());
    for (dtype, bound) in [(F32, 5.0 * tolerance(F32)), (BF16, bf16_bound)] {
        for chunk in [1, PROMPT.len()] {
            let (actual, tokens) = logits(stored, dtype, chunk);
            assert_within(&format!("logits in {dtype}"), &actual, &f64s(&expected), bound);
            assert!(dtype != F32 || tokens == continuation, "{tokens:?} for {continuation:?}");
        }
    }
    bytes
}

fn save_fp8(config: &Value, tensors: &[(String, Weights)], scale_dtype: DType) -> Result<TempDir> {
    let (folder, mut header, mut data) = (TempDir::new().unwrap(), json!({}), Vec::new());
    let mut add = |name: String, tensor: &Tensor| -> Result<()> {
        let dtype = if tensor.dtype() == U8 { "F8_E4M3" } else { tensor.dtype().name() };
        let offsets = [data.len(), data.len() + tensor.bytes()];
        header[name] = json!({"dtype": dtype.to_uppercase(), "shape": tensor.shape()[..], "data_offsets": offsets});
        tensor.to_bytes().map(|bytes| data.extend(bytes))
    };
    for (name, weights) in tensors {
        match weights {
            Weights::Plain(tensor) => add(name.clone(), tensor)?,
            Weights::Quantized(tensor) => {
                add(name.clone(), tensor.data())?;
                add(format!("{name}_scale_inv"), &cast(tensor.scales().unwrap(), scale_dtype)?)?;
            }
        }
    }
    let header = header.to_string().into_bytes();
    let file = [(header.len() as u64).to_le_bytes().into(), header, data].concat();
    fs::write(folder.path().join("model.safetensors"), file).unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Ok(folder)
}

fn fp8_checkpoints_match_their_values(device: &Device) -> Result<()> {
    // In the second, neither heads nor experts end where a block of scales does.
    for (head, width, scale_dtype) in [(128, 256, F32), (32, 160, BF16)] {
        let (rng, mut stored, mut values) = (&mut Rng(1), Vec::new(), Vec::new());
        for (name, _, shape) in tensors(head, width) {
            let is_kept =
                ["in_proj_a", "in_proj_b", "1.self_attn.k_proj"].map(|part| name.contains(part));
            let format = (name.contains("_proj") && !is_kept.contains(&true)).then_some(Fp8);
            let stacked = usize::from(name.contains('#'));
            for expert in 0..1 + 2 * stacked {
                let [mut own, mut plain] = random(rng, &shape[stacked..], format)?;
                if let Weights::Quantized(fp8) = &own {
                    let scales = cast(&cast(fp8.scales().unwrap(), scale_dtype)?, F32)?;
                    let rounded = QuantizedTensor::from_fp8(fp8.data().clone(), scales)?;
                    (plain, own) = (dequantize(&rounded, F32)?.into(), rounded.into());
                }
                let name = name.replace('#', &expert.to_string());
                stored.push((name.clone(), own));
                values.push((name, plain));
            }
        }
        let mut config = config(head, width);
        let values = save_fp8(&config, &values, F32)?;
        config["quantization_config"] =
            json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
        let folder = save_fp8(&config, &stored, scale_dtype)?;
        let bytes = assert_same_logits(folder.path(), values.path(), 5.0 * tolerance(BF16), device);
        let count: usize = stored.iter().map(|(_, weights)| weights.shape().elements()).sum();
        assert!(bytes < count + count / 10, "{bytes} bytes for {count} weights");
    }
    Ok(())
}

fn gguf_files_of_mixed_formats_match_their_values(device: &Device) -> Result<()> {
    const FORMATS: [(Quantization, u32); 4] = [(Q8_0, 8), (Q4K, 12), (Q5K, 13), (Q6K, 14)];
    let settings = json!({
        "block_count": 2, "context_length": 16, "embedding_length": HIDDEN, "rope.freq_base": 100.0,
        "attention.head_count": 2, "attention.head_count_kv": 1, "attention.key_length": 128,
        "full_attention_interval": 2, "ssm.conv_kernel": 4, "ssm.state_size": 32, "ssm.group_count": 2,
        "ssm.time_step_rank": 4, "ssm.inner_size": 256, "expert_count": 3, "expert_used_count": 3,
        "expert_feed_forward_length": 256, "expert_shared_feed_forward_length": 256,
    });
    let prefixed = settings.as_object().unwrap().iter();
    let mut metadata: Value =
        prefixed.map(|(key, value)| (format!("qwen35moe.{key}"), value.clone())).collect();
    metadata["general.architecture"] = json!("qwen35moe");

    // Each format serves a run of this many tensors, so that neighbours both agree and differ.
    for run in [1, 5, 100] {
        let mut files =
            [(); 2].map(|()| GgufFile { metadata: metadata.clone(), tensors: Vec::new() });
        let (rng, folder) = (&mut Rng(2), TempDir::new().unwrap());
        for (index, (_, name, shape)) in tensors(128, 256).into_iter().enumerate() {
            let (format, id) = FORMATS[(1 + index / run) % 4];
            let is_matrix = shape.len() > 1 && !name.contains("conv1d") && !name.contains("_inp");
            let both = random(rng, &shape, is_matrix.then_some(format))?;
            for (file, weights) in files.iter_mut().zip(both) {
                let (kind, bytes) = match &weights {
                    Weights::Plain(tensor) => (F32_TYPE, tensor.to_bytes()?),
                    Weights::Quantized(tensor) => (id, tensor.data().to_bytes()?),
                };
                file.tensors.push(GgufTensor {
                    name: name.clone(),
                    shape: shape.clone(),
                    kind,
                    bytes,
                });
            }
        }
        let [stored, values] = [0, 1].map(|index| {
            let path = folder.path().join(format!("{index}.gguf"));
            fs::write(&path, files[index].bytes()).map(|()| path).unwrap()
        });
        let bytes = assert_same_logits(&stored, &values, 5.0 * tolerance(BF16), device);
        let size = files[0].bytes().len();
        assert!(bytes.abs_diff(size) < size / 50, "{bytes} bytes for a file of {size}");
    }
    Ok(())
}

fn seeded_models_run_in_every_format(device: &Device) -> Result<()> {
    let (noise, mut config) = (
        Rng(3).tensor(&[1 << 14], 1.0, BF16, device)?,
        ModelConfig::from_json(&config(128, 256)).unwrap(),
    );
    for format in Quantization::ALL {
        config.quantization = Some(format);
        let model = Model::seeded(&config, &noise).unwrap();
        let logits = f64s(&Sequence::new(&model, 16).unwrap().extend_with_logits(&PROMPT).unwrap());
        let variance = logits.iter().map(|logit| logit * logit).sum::<f64>() / logits.len() as f64;
        // Independent weights would give 4. Those of a random Q4_K or Q5_K block share their
        // minimums, which makes it up to 11 times that.
        assert!((2.0..50.0).contains(&variance), "{format}: {variance}");
    }
    Ok(())
}

#[test]
fn other_quantisations_and_misfit_scales_are_refused() -> Result<()> {
    let load = |folder: TempDir| {
        Checkpoint::open(folder.path())?.weights("w", &[130, 8]).map(|weights| weights.format())
    };
    for (settings, words) in [
        (json!({"quant_method": "gptq"}), "quantised (gptq), but only fp8"),
        (json!({"quant_method": "fp8", "weight_block_size": [1, 32]}), "in blocks of [1,32]"),
        (json!({"quant_method": "fp8", "weight_block_size": [128, 128], "fmt": "e5m2"}), "as e5m2"),
    ] {
        let mut config = config(128, 256);
        config["quantization_config"] = settings;
        assert_fails(ModelConfig::from_json(&config), words);
    }
    let zeros =
        |shape: &[usize], dtype| Tensor::zeros(shape, dtype, &Device::cpu()).map(Weights::from);
    let mut tensors = vec![("w".to_owned(), zeros(&[130, 8], U8)?)];
    assert_fails(load(save_fp8(&json!({}), &tensors, F32)?), "has no tensor `w_scale_inv`");
    tensors.push(("w_scale_inv".into(), zeros(&[1, 1], F32)?));
    assert_fails(
        load(save_fp8(&json!({}), &tensors, F32)?),
        "has shape [1, 1], but config.json implies [2, 1]",
    );
    Ok(())
}
