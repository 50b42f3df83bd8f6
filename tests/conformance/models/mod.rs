//! Whole decoders, against the logits that `scripts/record_models.py` recorded from transformers.

mod gguf;
mod gguf_writer;
mod quantized;

use std::{collections::BTreeMap, fs};

use moeloom_models::{Checkpoint, Model, ModelConfig, Sequence, write_tensors};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

on_each_device![
    logits_match_transformers,
    files_from_the_gguf_converter_match_transformers,
    any_chunking_gives_the_same_logits,
    decoding_agrees_with_prefill,
    refused_calls_change_nothing,
    unusable_checkpoints_are_refused_before_loading
];

const VOCABULARY: usize = 24;

#[derive(serde::Deserialize)]
struct Recording {
    config: Value,
    /// Each tensor's shape and seed.
    tensors: BTreeMap<String, (Vec<usize>, usize)>,
    prompt: Vec<u32>,
    logits: Vec<f64>,
}

fn recordings() -> impl Iterator<Item = Recording> {
    include_str!("recordings.jsonl").lines().map(|line| serde_json::from_str(line).unwrap())
}

fn weights(shape: &[usize], seed: usize) -> Tensor {
    let hashed = |index: usize| ((index + seed) * (index + 7) % 65_521).pow(2) % 65_521;
    let value =
        |index| ((hashed(index) % 129) as f32 - 64.0) / if shape.len() == 1 { 64.0 } else { 256.0 };
    Tensor::from_f32(
        &(0..shape.iter().product()).map(value).collect::<Vec<_>>(),
        shape,
        BF16,
        &Device::cpu(),
    )
    .unwrap()
}

impl Recording {
    /// As a checkpoint in two shards.
    fn save(&self) -> TempDir {
        let (folder, shard) =
            (TempDir::new().unwrap(), |index: usize| format!("{}.safetensors", index % 2));
        let tensors: Vec<_> = self
            .tensors
            .iter()
            .map(|(name, (shape, seed))| (&name[..], weights(shape, *seed)))
            .collect();
        for first in 0..2 {
            let own = tensors.iter().skip(first).step_by(2).map(|(name, tensor)| (*name, tensor));
            write_tensors(folder.path().join(shard(first)), own).unwrap();
        }
        let places: BTreeMap<_, _> = self.tensors.keys().zip((0..).map(shard)).collect();
        fs::write(
            folder.path().join("model.safetensors.index.json"),
            json!({"weight_map": places}).to_string(),
        )
        .unwrap();
        fs::write(folder.path().join("config.json"), self.config.to_string()).unwrap();
        folder
    }

    fn load(&self, dtype: DType, device: &Device) -> Model {
        Model::load(
            &mut Checkpoint::open(self.save().path()).unwrap(),
            dtype,
            device,
            &mut |_, _| {},
        )
        .unwrap()
    }

    /// Rounding errors add up over the layers, so a model's bound is a multiple of an operator's.
    #[track_caller]
    fn assert_logits(&self, logits: &Tensor, first_token: usize, dtype: DType) {
        let what = format!("{} in {dtype}", self.config["architectures"]);
        assert_within(
            &what,
            logits,
            &self.logits[first_token * VOCABULARY..][..logits.elements()],
            5.0 * tolerance(dtype),
        );
    }
}

#[track_caller]
fn assert_fails<T>(outcome: moeloom_models::Result<T>, words: &str) {
    let message = outcome.err().expect(words).to_string();
    assert!(message.contains(words), "{message} lacks {words:?}");
}

fn logits_match_transformers(device: &Device) -> Result<()> {
    for recording in recordings() {
        for dtype in DType::FLOATS {
            let model = recording.load(dtype, device);
            let logits =
                Sequence::new(&model, 20).unwrap().extend_with_logits(&recording.prompt).unwrap();
            recording.assert_logits(&logits, 0, dtype);
        }
    }
    Ok(())
}

/// Writes the files that `scripts/record_gguf.py` made of some of the recorded models.
fn converted() -> TempDir {
    macro_rules! files {
        ($($name:literal),+) => { [$(($name, &include_bytes!(concat!("converted/", $name))[..])),+] };
    }
    let folder = TempDir::new().unwrap();
    for (name, bytes) in files![
        "granitemoe.gguf",
        "qwen3moe.gguf",
        "qwen35moe-00001-of-00002.gguf",
        "qwen35moe-00002-of-00002.gguf",
        "qwen35.gguf"
    ] {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    folder
}

fn files_from_the_gguf_converter_match_transformers(device: &Device) -> Result<()> {
    let (folder, names) =
        (converted(), ["granitemoe", "qwen3moe", "qwen35moe-00001-of-00002", "qwen35"]);
    for (recording, name) in recordings().step_by(2).zip(names) {
        let checkpoint = &mut Checkpoint::open(folder.path().join(format!("{name}.gguf"))).unwrap();
        for dtype in DType::FLOATS {
            let model = Model::load(checkpoint, dtype, device, &mut |_, _| {}).unwrap();
            let logits =
                Sequence::new(&model, 20).unwrap().extend_with_logits(&recording.prompt).unwrap();
            recording.assert_logits(&logits, 0, dtype);
        }
    }
    Ok(())
}

fn any_chunking_gives_the_same_logits(device: &Device) -> Result<()> {
    for recording in recordings().step_by(2) {
        for dtype in [F32, F16] {
            let model = recording.load(dtype, device);
            let mut sequence = Sequence::new(&model, 64).unwrap();
            for chunk in [1, 3, 11] {
                sequence.clear().unwrap();
                sequence.set_chunk(chunk);
                sequence.extend(&recording.prompt[..2]).unwrap();
                recording.assert_logits(
                    &sequence.extend_with_logits(&recording.prompt[2..]).unwrap(),
                    2,
                    dtype,
                );
            }
        }
    }
    Ok(())
}

/// On a GPU the steps are replays of one graph.
fn decoding_agrees_with_prefill(device: &Device) -> Result<()> {
    for recording in recordings().skip(1).step_by(2) {
        for dtype in [F32, F16] {
            let model = recording.load(dtype, device);
            let (mut sequence, mut ids) =
                (Sequence::new(&model, 40).unwrap(), recording.prompt[..5].to_vec());
            sequence.extend(&ids).unwrap();
            ids.extend((0..12).map(|_| sequence.next_token().unwrap()));
            let continued = sequence.extend_with_logits(&[3, 4]).unwrap();
            ids.extend([3, 4]);
            assert_eq!(sequence.len(), ids.len());

            let logits =
                f64s(&Sequence::new(&model, 40).unwrap().extend_with_logits(&ids).unwrap());
            let slack = 5.0 * tolerance(dtype);
            assert_within("logits after decoding", &continued, &logits[17 * VOCABULARY..], slack);
            for (row, &chosen) in logits.chunks(VOCABULARY).zip(&ids[1..17]).skip(4) {
                let (best, _) = reference::argmax(row);
                assert!(
                    best - row[chosen as usize] <= slack,
                    "{chosen} is not the best of {row:?}"
                );
            }
        }
    }
    Ok(())
}

fn refused_calls_change_nothing(device: &Device) -> Result<()> {
    let recording = recordings().nth(4).unwrap();
    let model = recording.load(F32, device);
    assert_fails(Sequence::new(&model, 65), "65 tokens do not fit the context of 64");
    let mut sequence = Sequence::new(&model, 20).unwrap();
    assert_fails(sequence.next_token(), "no tokens");
    sequence.extend(&recording.prompt[..10]).unwrap();
    assert_fails(sequence.extend(&[1, 24]), "token id 24 is out of range");
    assert_fails(sequence.extend(&[1; 11]), "21 tokens do not fit the context of 20");
    recording.assert_logits(
        &sequence.extend_with_logits(&recording.prompt[10..]).unwrap(),
        10,
        F32,
    );
    assert_fails(sequence.next_token(), "21 tokens do not fit");
    Ok(())
}

fn unusable_checkpoints_are_refused_before_loading(device: &Device) -> Result<()> {
    let load = |folder: &TempDir| {
        Model::load(&mut Checkpoint::open(folder.path())?, BF16, device, &mut |_, _| {
            panic!("loading has begun")
        })
    };
    for (key, value, words) in [
        ("model_type", json!("llama"), "the model type is `llama`"),
        (
            "rope_scaling",
            json!({"rope_type": "yarn", "factor": 4.0}),
            "RoPE scaling (`yarn`) is not implemented",
        ),
        ("attention_bias", json!(true), "`attention_bias` is true, which is not implemented"),
        ("use_sliding_window", json!(true), "`use_sliding_window` is true"),
        (
            "layer_types",
            json!(["full_attention", "sliding_attention"]),
            "`sliding_attention` is not implemented",
        ),
        ("num_key_value_heads", json!(3), "not a multiple of `num_key_value_heads`"),
        ("head_dim", json!(32), "has shape [96, 64], but config.json implies [128, 64]"),
        ("num_hidden_layers", json!(3), "has no tensor `model.layers.2.input_layernorm.weight`"),
    ] {
        let mut recording = recordings().nth(2).unwrap();
        recording.config[key] = value;
        assert_fails(load(&recording.save()), words);
    }
    let mut recording = recordings().nth(2).unwrap();
    let folder = recording.save();
    fs::remove_file(folder.path().join("1.safetensors")).unwrap();
    assert_fails(load(&folder), "has no 1.safetensors");

    if cfg!(target_os = "linux") {
        (recording.config["hidden_size"], recording.config["vocab_size"]) =
            (json!(1 << 24), json!(1 << 24));
        assert_fails(
            ModelConfig::from_json(&recording.config)
                .and_then(|config| config.check_fits(BF16, device, 1)),
            "GB free",
        );
    }
    Ok(())
}
