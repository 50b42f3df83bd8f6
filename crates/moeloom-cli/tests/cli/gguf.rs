//! Every command on a quantised GGUF file.

#[path = "../../../../tests/conformance/models/gguf_writer.rs"]
mod writer;

use std::fs;

use moeloom_models::TensorFile;
use serde_json::{Value, json};

use self::writer::GgufFile;
use crate::sandbox::Sandbox;

fn with_file(file: &GgufFile) -> Sandbox {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("m.gguf"), file.bytes()).unwrap();
    sandbox
}

#[test]
fn generate_takes_the_template_and_the_end_token_from_the_file() {
    let (mut file, command) = (GgufFile::counting_model(), "generate --device cpu --model m.gguf");
    let sandbox = with_file(&file);
    assert_eq!(sandbox.succeeds(&format!("{command} --prompt b")), "éab\n");
    sandbox.fails(&format!("{command} --prompt b --logits m.gguf"), "would replace the input");
    sandbox.fails("generate --model absent/m.gguf --prompt b", "there is no file absent/m.gguf");

    file.metadata["tokenizer.ggml.model"] = json!("none");
    let sandbox = with_file(&file);
    assert_eq!(sandbox.succeeds(&format!("{command} --prompt-ids 2")), "3,4\n");
    sandbox.fails(&format!("{command} --prompt b"), "has no tokenizer");
}

#[test]
fn layer_leaves_quantised_experts_frozen() {
    let sandbox = with_file(&GgufFile::counting_model());
    for options in ["--dtype bf16", "--dtype f32", "--ranks 2"] {
        let command = "layer --device cpu --model m.gguf --layer 0 --tokens 40 --output out";
        let report = sandbox.succeeds(&format!("{command} {options}"));
        assert!(
            report.contains("stored as Q8_0") && report.matches("  ok  ").count() == 5,
            "{report}"
        );
        let mut names = TensorFile::open(sandbox.path("out")).unwrap().names();
        names.sort();
        assert_eq!(names, ["expert_ids", "expert_weights", "grad_hidden", "grad_router", "output"]);
    }
}

#[test]
fn bench_times_the_file() {
    let mut file = GgufFile::counting_model();
    file.metadata["granitemoe.context_length"] = json!(100);
    let sandbox = with_file(&file);
    let lines = sandbox.succeeds("bench --device cpu --model m.gguf --tokens 8 --json");
    let lines: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let labels: Vec<_> = lines.iter().map(|line| [&line["op"], &line["shape"]]).collect();
    assert_eq!(json!(labels), json!([["model-prefill", "m.gguf"], ["model-decode", "m.gguf"]]));
    sandbox.fails("bench moe-infer --model m.gguf", "--model");
}

#[test]
fn bench_times_the_layer_on_quantized_experts() {
    let (sandbox, bench) =
        (Sandbox::new(), "bench --device cpu --tokens 1 --json --quantization q4_k");
    let lines = sandbox.succeeds(&format!("{bench} --shape 256,256,2,2"));
    let lines: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let labels: Vec<_> = lines.iter().map(|line| [&line["op"], &line["quantization"]]).collect();
    assert_eq!(json!(labels), json!([["moe-infer", "Q4_K"], ["moe-train", "Q4_K"]]));
    // Three matrices of both experts, and the router in bf16.
    assert_eq!(lines[0]["bytes"], 2 * 3 * 256 * 144 + 2 * 256 * 2);
    sandbox.fails(&format!("{bench} --shape 256,96,2,2"), "a multiple of 256");
}
