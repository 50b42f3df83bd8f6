//! Every layout gives the same weights, and every kind of damage gives a message that names it.

use std::{collections::HashMap, fs, path::Path};

use moeloom_core::{DType, Device, Tensor};
use moeloom_models::{Checkpoint, MoeWeights, Result, write_tensors};
use serde_json::{Value, json};
use tempfile::TempDir;

type Tensors = Vec<(String, Tensor)>;

/// Router, gate_up and down for H = 4, I = 2 and E = 3, with values that every dtype holds.
fn weights() -> [Tensor; 3] {
    [(0, &[3, 4][..]), (20, &[3, 4, 4]), (100, &[3, 4, 2])].map(|(first, shape)| {
        let values: Vec<f32> =
            (first..).take(shape.iter().product()).map(|value| value as f32).collect();
        Tensor::from_f32(&values, shape, DType::BF16, &Device::cpu()).unwrap()
    })
}

fn config(model_type: &str) -> Value {
    let granite = model_type == "granitemoe";
    json!({
        "model_type": model_type, "num_hidden_layers": 2, "hidden_size": 4, "num_experts_per_tok": 2,
        "intermediate_size": if granite { 2 } else { 99 }, "moe_intermediate_size": 2,
        if granite { "num_local_experts" } else { "num_experts" }: 3,
    })
}

fn fused(prefix: &str, names: [&str; 3]) -> Tensors {
    names.iter().map(|name| format!("{prefix}{name}")).zip(weights()).collect()
}

fn granite() -> Tensors {
    fused(
        "model.layers.1.block_sparse_moe.",
        ["router.layer.weight", "input_linear.weight", "output_linear.weight"],
    )
}

fn one_by_one(prefix: &str) -> Tensors {
    let [router, gate_up, down] = weights();
    let mut tensors = vec![(format!("{prefix}gate.weight"), router)];
    for expert in 0..3 {
        let half = |start| gate_up.select(0, expert).unwrap().narrow(0, start, 2).unwrap();
        let parts = [("gate", half(0)), ("up", half(2)), ("down", down.select(0, expert).unwrap())];
        tensors.extend(parts.map(|(part, matrix)| {
            (format!("{prefix}experts.{expert}.{part}_proj.weight"), matrix)
        }));
    }
    tensors
}

fn save(config: &Value, tensors: &Tensors, shards: usize) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let mut places = HashMap::new();
    for shard in 0..shards {
        let file = if shards == 1 {
            "model.safetensors".into()
        } else {
            format!("part-{shard}.safetensors")
        };
        let own = tensors.iter().skip(shard).step_by(shards);
        places.extend(own.clone().map(|(name, _)| (name, file.clone())));
        write_tensors(folder.path().join(file), own.map(|(name, tensor)| (&name[..], tensor)))
            .unwrap();
    }
    if shards > 1 {
        fs::write(
            folder.path().join("model.safetensors.index.json"),
            json!({"weight_map": places}).to_string(),
        )
        .unwrap();
    }
    folder
}

fn load(folder: &Path, layer: usize, dtype: DType) -> Result<MoeWeights> {
    Checkpoint::open(folder)?.moe_weights(layer, dtype, &Device::cpu())
}

#[track_caller]
fn assert_refused(folder: &TempDir, layer: usize, expected: &str) {
    let message = load(folder.path(), layer, DType::BF16).unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn every_layout_gives_the_same_weights() {
    let nested = json!({"model_type": "qwen3_5_moe", "text_config": config("qwen3_5_moe_text")});
    let qwen_names = ["gate.weight", "experts.gate_up_proj", "experts.down_proj"];
    let layouts = [
        (config("granitemoe"), granite()),
        (
            config("granitemoe"),
            fused("layers.1.block_sparse_moe.", ["router.weight", qwen_names[1], qwen_names[2]]),
        ),
        (config("qwen3_moe"), one_by_one("model.layers.1.mlp.")),
        (config("qwen3_5_moe_text"), fused("model.layers.1.mlp.", qwen_names)),
        (nested, one_by_one("model.language_model.layers.1.mlp.")),
    ];
    for (config, tensors) in &layouts {
        for (shards, dtype) in [(1, DType::BF16), (3, DType::F16), (2, DType::F32)] {
            let MoeWeights { router, experts } =
                load(save(config, tensors, shards).path(), 1, dtype).unwrap();
            let [gate_up, down] = [0, 1].map(|index| experts.tensors()[index].plain().unwrap());
            for (actual, expected) in [&router, gate_up, down].iter().zip(weights()) {
                assert_eq!((actual.dtype(), actual.shape()), (dtype, expected.shape()), "{config}");
                assert_eq!(actual.to_f32(), expected.to_f32(), "{config}");
            }
        }
    }
}

#[test]
fn renormalisation_follows_the_model_type() {
    let renormalizes = |model_type, setting: Value| {
        let mut config = config(model_type);
        config["norm_topk_prob"] = setting;
        Checkpoint::open(save(&config, &granite(), 1).path())
            .unwrap()
            .moe_config()
            .unwrap()
            .renormalize
    };
    assert!(
        renormalizes("granitemoe", Value::Null) && renormalizes("qwen3_5_moe_text", Value::Null)
    );
    assert!(renormalizes("qwen3_moe", true.into()) && !renormalizes("qwen3_moe", Value::Null));
}

#[test]
fn a_configuration_that_does_not_fit_is_refused() {
    for (key, value, expected) in [
        ("model_type", json!("llama"), "the model type is `llama`, expected one of granitemoe"),
        ("num_hidden_layers", json!(1), "layer 1 is out of range: the model's layers are 0 to 0"),
        ("mlp_only_layers", json!([1]), "layer 1 is dense"),
        ("hidden_size", json!(5), "has shape [3, 4], but config.json implies [3, 5]"),
        ("hidden_size", json!("4"), "`hidden_size`: invalid type"),
        ("hidden_size", Value::Null, "`hidden_size` is missing"),
        ("hidden_act", json!("gelu"), "only `silu` is supported"),
        ("num_experts_per_tok", json!(4), "there are 3 experts"),
        ("num_local_experts", json!(5000), "over the limit of 4096"),
        ("quantization_config", json!({"quant_method": "fp8"}), "quantised (fp8)"),
    ] {
        let mut config = config("granitemoe");
        config[key] = value;
        assert_refused(&save(&config, &granite(), 1), 1, expected);
    }
}

#[test]
fn missing_tensors_and_files_are_named() {
    let mut tensors = one_by_one("model.layers.1.mlp.");
    tensors.remove(5);
    let folder = save(&config("qwen3_moe"), &tensors, 2);
    assert_refused(&folder, 1, "has no tensor `model.layers.1.mlp.experts.1.up_proj.weight`");
    assert_refused(&folder, 0, "has no tensor `model.layers.0.mlp.gate.weight`");
    for (file, expected) in [
        ("part-1.safetensors", "has no part-1.safetensors"),
        (
            "model.safetensors.index.json",
            "has no model.safetensors or model.safetensors.index.json",
        ),
        ("config.json", "has no config.json"),
    ] {
        fs::remove_file(folder.path().join(file)).unwrap();
        assert_refused(&folder, 1, expected);
    }
}

#[test]
fn damaged_and_foreign_files_are_told_apart() {
    let folder = save(&config("granitemoe"), &granite(), 1);
    let path = folder.path().join("model.safetensors");
    let whole = fs::read(&path).unwrap();
    for (bytes, expected) in [
        (&whole[..whole.len() - 1], "truncated"),
        (&whole[..20], "truncated"),
        (&[], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04 a pickle follows", "torch.save"),
        (b"<!doctype html><title>Sign in</title>", "not a valid safetensors file"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_refused(&folder, 1, expected);
    }
}

#[test]
fn shards_stay_inside_the_checkpoint() {
    let folder = save(&config("granitemoe"), &granite(), 2);
    let index = json!({"weight_map": {"a": "../elsewhere.safetensors"}});
    fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    assert_refused(&folder, 1, "is outside the checkpoint");
}
