//! Reading GGUF files: their tokenizers, their parts, and every kind of damage.

use std::{env, fs, path::Path};

use moeloom_models::{Checkpoint, Model, Result, Sequence, Tokenizer};
use proptest::{collection::vec, prelude::*, sample::select};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{assert_fails, converted, gguf_writer::GgufFile};
use crate::support::{BF16, Device, for_all};

fn open(bytes: &[u8]) -> Result<Checkpoint> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("model.gguf"), bytes).unwrap();
    Checkpoint::open(folder.path().join("model.gguf"))
}

/// Uses everything in a file.
fn run(bytes: &[u8]) -> Result<u32> {
    let checkpoint = &mut open(bytes)?;
    let model = Model::load(checkpoint, BF16, &Device::cpu(), &mut |_, _| {})?;
    let mut sequence = Sequence::new(&model, 8)?;
    sequence.extend(&[1])?;
    checkpoint.end_tokens()?;
    sequence.extend(&Tokenizer::read(checkpoint)?.encode_chat("b")?)?;
    sequence.next_token()
}

fn with_setting(key: &str, value: Value) -> Vec<u8> {
    let mut file = GgufFile::counting_model();
    file.metadata[key] = value;
    file.bytes()
}

#[test]
fn the_tokenizer_follows_the_metadata() {
    let tokenizer =
        |key, value| Tokenizer::read(&open(&with_setting(key, value)).unwrap()).unwrap();
    let text = "<u>ab  11e\u{301}<t>";
    for (name, ids) in [
        ("refact", &[0, 4, 8, 8, 13, 10][..]),
        // Qwen takes digits one by one, and composes accents.
        ("qwen2", &[0, 4, 8, 8, 7, 7, 2, 3, 10]),
        ("qwen35", &[0, 4, 8, 8, 7, 7, 2, 3, 10]),
    ] {
        assert_eq!(
            tokenizer("tokenizer.ggml.pre", json!(name)).encode(text).unwrap(),
            ids,
            "{name}"
        );
    }
    let tokenizer = tokenizer("tokenizer.ggml.add_bos_token", json!(true));
    assert_eq!(tokenizer.encode("ab").unwrap(), [0, 4]);
    assert_eq!(tokenizer.encode_chat("<u>").unwrap(), [0, 11, 12, 5, 1]);
    assert_eq!(tokenizer.decode(&[0, 2, 3, 10, 5]).unwrap(), "é<t>");
    assert_eq!(tokenizer.end_token(), Some(5));
}

#[test]
fn settings_that_cannot_be_honoured_are_named() {
    for (key, value, words) in [
        ("general.architecture", json!("llama"), "is \"llama\", expected one of granitemoe"),
        ("general.alignment", json!(0), "`general.alignment`"),
        ("granitemoe.context_length", Value::Null, "`context_length` is missing"),
        ("granitemoe.attention.head_count", json!([2, 2]), "an array of 2"),
        ("granitemoe.rope.scaling.type", json!("yarn"), "RoPE scaling (`yarn`)"),
        ("granitemoe.rope.dimension_count", json!(8), "turning 8 of a head's 16"),
        ("granitemoe.block_count", json!(2), "has no tensor `blk.1.attn_norm.weight`"),
        (
            "granitemoe.expert_count",
            json!(5),
            "has shape [4, 32], but the metadata implies [5, 32]",
        ),
        ("tokenizer.ggml.pre", json!("tekken"), "the pre-tokenizer is \"tekken\""),
        ("tokenizer.ggml.model", json!("llama"), "the tokenizer is \"llama\""),
        ("tokenizer.ggml.merges", json!(["a a"]), "the merge \"a a\""),
        ("tokenizer.ggml.eos_token_id", json!(14), "is not in the vocabulary"),
    ] {
        assert_fails(run(&with_setting(key, value)), words);
    }
}

#[test]
fn tensors_that_cannot_be_used_are_named() {
    let cases: [(fn(&mut GgufFile), _); 6] = [
        (|file| file.tensors[3].kind = 23, "`blk.0.ffn_gate_exps.weight`: its type is IQ4_XS"),
        (|file| file.tensors[3].kind = 999, "its type is number 999"),
        (|file| file.tensors[3].kind = 12, "a multiple of 256"),
        (|file| file.tensors[3].shape[..2].fill(1 << 62), "passes the end"),
        (|file| file.tensors[1].name = "token_embd.weight".into(), "appears twice"),
        (
            |file| file.tensors[1].name = "blk.0.attn_q.bias".into(),
            "`blk.0.attn_q.bias`, whose use",
        ),
    ];
    for (change, words) in cases {
        let mut file = GgufFile::counting_model();
        change(&mut file);
        assert_fails(open(&file.bytes()), words);
    }
}

#[test]
fn counts_past_the_end_and_truncations_are_refused() {
    let whole = GgufFile::counting_model().bytes();
    assert_eq!(run(&whole).unwrap(), 2);
    let after =
        |text: &[u8]| whole.windows(text.len()).position(|at| at == text).unwrap() + text.len();
    // The counts of tensors and of entries, a key's length, an array's, and a tensor's offset.
    for place in [8, 16, 24, after(b"ggml.tokens") + 8, after(b"token_embd.weight") + 24] {
        for count in [whole.len() as u64, 1 << 40, u64::MAX] {
            let mut bytes = whole.clone();
            bytes[place..][..8].copy_from_slice(&count.to_le_bytes());
            assert_fails(open(&bytes), "passes the end");
        }
    }
    for length in (0..2000).step_by(7).chain([whole.len() / 2, whole.len() - 1]) {
        assert_fails(open(&whole[..length]), "truncated");
    }
    assert_fails(open(b"GGUF\0\0\0\x03"), "big-endian");
    assert_fails(open(b"{\"model_type\": 1}"), "not a GGUF file");
}

#[test]
fn a_split_model_opens_from_any_part_and_needs_them_all() {
    let folder = converted();
    let part = |index| folder.path().join(format!("qwen35moe-0000{index}-of-00002.gguf"));
    let router = |path: &Path| {
        Ok(Checkpoint::open(path)?.moe_weights(1, BF16, &Device::cpu())?.router.to_bytes()?)
    };
    assert_eq!(router(&part(1)).unwrap(), router(&part(2)).unwrap());
    let renamed = folder.path().join("renamed.gguf");
    fs::rename(part(2), &renamed).unwrap();
    assert_fails(router(&part(1)), "qwen35moe-00002-of-00002.gguf: ");
    assert_fails(router(&renamed), "must end in -00002-of-00002.gguf");
    fs::copy(part(1), part(2)).unwrap();
    assert_fails(router(&part(1)), "not the part that its name says");
}

/// Set `GGUF_FUZZ_CASES` for a longer run.
#[test]
fn a_damaged_header_never_panics() {
    let cases = env::var("GGUF_FUZZ_CASES").map_or(400, |cases| cases.parse().unwrap());
    let folder = converted();
    let read = |name: &str| fs::read(folder.path().join(name)).unwrap();
    let files = [GgufFile::counting_model().bytes(), read("qwen3moe.gguf"), read("qwen35.gguf")];
    let extremes = select(vec![0, 1, 2, 3, 8, 9, 32, 1 << 26, u32::MAX.into(), 1 << 63, u64::MAX]);
    let edit = (0..2800usize, prop_oneof![any::<u64>(), extremes], select(vec![1, 1, 4, 8]));
    for_all(cases, (0..files.len(), vec(edit, 1..4)), |(file, edits)| {
        let mut bytes = files[file].clone();
        for (place, value, length) in edits {
            bytes[place..][..length].copy_from_slice(&value.to_le_bytes()[..length]);
        }
        match run(&bytes) {
            Ok(token) => assert!(token < 32),
            Err(error) => assert!(error.to_string().len() < 2000, "{error}"),
        }
        Ok(())
    });
}
