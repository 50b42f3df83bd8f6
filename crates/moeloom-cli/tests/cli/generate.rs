//! `moeloom generate`, on a model that always answers a token with the next in its vocabulary.

use std::{fs, io};

use moeloom_core::{DType, Device, Tensor};
use moeloom_models::{TensorFile, write_tensors};
use serde_json::{Value, json};

use crate::sandbox::Sandbox;

/// In the byte-level alphabet, where `Ã` and `©` are the two bytes of `é`.
const TOKENS: [&str; 8] = ["<u>", "a", "Ã", "©", "b", "<e>", "<", "u"];
const COMMAND: &str = "generate --device cpu --model model";

fn counting_model() -> Sandbox {
    let sandbox = Sandbox::new();
    let write = |name: &str, contents: Value| {
        fs::write(sandbox.path("model").join(name), contents.to_string()).unwrap()
    };
    write(
        "config.json",
        json!({
            "model_type": "granitemoe", "num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8,
            "num_local_experts": 2, "num_experts_per_tok": 1, "num_attention_heads": 1,
            "vocab_size": 8, "max_position_embeddings": 12, "rope_theta": 10.0,
        }),
    );
    let special = |id: usize| json!({"id": id, "content": TOKENS[id], "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let vocabulary: serde_json::Map<_, _> =
        TOKENS.iter().zip(0..).map(|(&token, id)| (token.into(), json!(id))).collect();
    write(
        "tokenizer.json",
        json!({
            "added_tokens": [special(0), special(5)], "pre_tokenizer": bytes, "decoder": bytes,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        }),
    );
    let template = "<u>{{ messages[0].content.strip() }}\n  {%- if add_generation_prompt %}{{ eos_token }}a{% endif %}";
    write(
        "tokenizer_config.json",
        json!({"eos_token": {"content": "<e>"}, "chat_template": template}),
    );

    let filled = |shape: &[usize], value: fn(usize) -> bool| {
        let values: Vec<f32> =
            (0..shape.iter().product()).map(|index| value(index).into()).collect();
        Tensor::from_f32(&values, shape, DType::BF16, &Device::cpu()).unwrap()
    };
    let mut tensors = vec![
        ("model.embed_tokens.weight".to_owned(), filled(&[8, 8], |index| index / 8 == index % 8)),
        ("lm_head.weight".into(), filled(&[8, 8], |index| index / 8 == (index + 1) % 8)),
        ("model.norm.weight".into(), filled(&[8], |_| true)),
    ];
    let idle: [(&[&str], &[usize]); 5] = [
        (&["input_layernorm", "post_attention_layernorm"], &[8]),
        (
            &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"],
            &[8, 8],
        ),
        (&["block_sparse_moe.router.layer"], &[2, 8]),
        (&["block_sparse_moe.input_linear"], &[2, 16, 8]),
        (&["block_sparse_moe.output_linear"], &[2, 8, 8]),
    ];
    for (names, shape) in idle {
        tensors.extend(
            names
                .iter()
                .map(|name| (format!("model.layers.0.{name}.weight"), filled(shape, |_| false))),
        );
    }
    write_tensors(
        sandbox.path("model/model.safetensors"),
        tensors.iter().map(|(name, tensor)| (&name[..], tensor)),
    )
    .unwrap();
    sandbox
}

#[track_caller]
fn report(sandbox: &Sandbox, arguments: &str) -> Value {
    serde_json::from_str(&sandbox.succeeds(&format!("{COMMAND} --json {arguments}"))).unwrap()
}

#[test]
fn text_streams_as_whole_characters_until_the_end_token() {
    let sandbox = counting_model();
    assert_eq!(sandbox.succeeds(&format!("{COMMAND} --prompt b")), "éb\n");
    assert_eq!(sandbox.succeeds(&format!("{COMMAND} --prompt b --max-tokens 1")), "\u{FFFD}\n");
    let report = report(&sandbox, "--prompt b");
    assert_eq!(
        (&report["prompt_ids"], &report["ids"]),
        (&json!([0, 4, 5, 1]), &json!([2, 3, 4, 5]))
    );
    assert_eq!((&report["text"], &report["stop"]), (&json!("éb"), &json!("end_token")));
    assert!(report["decode_tokens_per_s"].as_f64() > Some(0.0));
}

#[test]
fn only_a_raw_prompt_can_hold_special_tokens() {
    let sandbox = counting_model();
    assert_eq!(report(&sandbox, "--prompt <u>b --raw")["prompt_ids"], json!([0, 4]));
    // The vocabulary has no `>`, so spelt out the token is `<` and `u`.
    assert_eq!(report(&sandbox, "--prompt <u>b")["prompt_ids"], json!([0, 6, 7, 4, 5, 1]));
    fs::write(sandbox.path("model/chat_template.jinja"), "{{ messages[0].content }}b").unwrap();
    assert_eq!(report(&sandbox, "--prompt a")["prompt_ids"], json!([1, 4]));
}

#[test]
fn ids_need_no_tokenizer() {
    let sandbox = counting_model();
    fs::remove_file(sandbox.path("model/tokenizer.json")).unwrap();
    assert_eq!(
        sandbox.succeeds(&format!("{COMMAND} --prompt-ids 1,4 --max-tokens 3 --logits out")),
        "5,6,7\n"
    );
    let logits = TensorFile::open(sandbox.path("out")).unwrap().tensor("logits").unwrap();
    assert_eq!(moeloom_ops::argmax(&logits).unwrap().to_vec::<i64>().unwrap(), [2, 5]);

    let full = report(&sandbox, "--prompt-ids 1,4");
    assert_eq!((full["ids"].as_array().unwrap().len(), &full["stop"]), (10, &json!("context")));
    fs::write(sandbox.path("model/generation_config.json"), r#"{"eos_token_id": [0, 6]}"#).unwrap();
    assert_eq!(report(&sandbox, "--prompt-ids 4")["ids"], json!([5, 6]));
    sandbox.fails(&format!("{COMMAND} --prompt a"), "has no tokenizer.json");
}

#[test]
fn bad_prompts_are_refused_before_the_weights_are_read() {
    let sandbox = counting_model();
    fs::remove_file(sandbox.path("model/model.safetensors")).unwrap();
    for (arguments, expected) in [
        ("--prompt-ids 1,8", "token id 8 is out of range: the vocabulary has 8"),
        ("--prompt aaaaaaaaaaaaa --raw", "13 tokens do not fit the context of 12"),
        ("--prompt= --raw", "the prompt has no tokens"),
        ("--prompt a --prompt-ids 1", "cannot be used with"),
        ("--prompt a --logits absent/out", "does not exist"),
    ] {
        sandbox.fails(&format!("{COMMAND} {arguments}"), expected);
    }
    fs::write(sandbox.path("model/chat_template.jinja"), "{{ raise_exception('no users') }}")
        .unwrap();
    sandbox.fails(&format!("{COMMAND} --prompt a"), "no users");
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let output =
        counting_model().command(&format!("{COMMAND} --prompt a")).stdout(writer).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}
