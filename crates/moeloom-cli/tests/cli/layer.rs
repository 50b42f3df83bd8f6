//! `moeloom layer` on local files.

use std::fs;

use moeloom_core::{Device, Tensor};
use moeloom_models::TensorFile;
use moeloom_reference::{Experts, Layer, WeightOptions, relative_error};

use crate::sandbox::{HIDDEN, Sandbox, WIDTH, noise, weights};

const FROM_FILES: &str = "layer --device cpu --model model --layer 0 --input in --output out";

fn widen(tensor: &Tensor) -> Vec<f64> {
    tensor.to_f32().unwrap().into_iter().map(f64::from).collect()
}

#[test]
fn seeded_runs_pass_their_check_and_repeat_their_bits() {
    let sandbox = Sandbox::new();
    for dtype in ["bf16", "f16", "f32"] {
        let run = |seed| {
            let report = sandbox.succeeds(&format!(
                "layer --shape 64,40,10,3 --tokens 50 --dtype {dtype} --seed {seed} --output out"
            ));
            assert_eq!(report.matches("  ok  ").count(), 7, "{report}");
            assert!(
                report.contains("TFLOP/s") && report.contains("mean 15.0") && report.contains('█'),
                "{report}"
            );
            fs::read(sandbox.path("out")).unwrap()
        };
        assert!(run(1) == run(1) && run(1) != run(2));
    }
}

#[test]
fn ranks_pass_the_same_check() {
    let sandbox = Sandbox::new();
    for (ranks, tokens) in [(1, 50), (3, 50), (8, 5)] {
        let report = sandbox.succeeds(&format!(
            "layer --device cpu --shape 64,40,10,3 --tokens {tokens} --ranks {ranks} --output out"
        ));
        assert_eq!(report.matches("  ok  ").count(), 7, "{report}");
        let file = TensorFile::open(sandbox.path("out")).unwrap();
        assert_eq!(file.tensor("grad_down").unwrap().shape()[..], [10, 64, 40]);
    }
    for ranks in [0, 11] {
        sandbox.fails(&format!("layer --shape 64,40,10,3 --ranks {ranks}"), "1 to the 10 experts");
    }
}

#[test]
fn the_output_file_holds_the_layers_results() {
    let sandbox = Sandbox::new();
    let (hidden, grad) = (noise(&[2, 5, HIDDEN], 1.0), noise(&[2, 5, HIDDEN], 0.7));
    sandbox.write_input(&[("hidden", hidden.clone()), ("grad_output", grad.clone())]);
    sandbox.succeeds(&format!("{FROM_FILES} --dtype f32"));
    let file = TensorFile::open(sandbox.path("out")).unwrap();
    assert_eq!(file.tensor("output").unwrap().shape(), hidden.shape());

    let ([router, gate_up, down], hidden) = (weights().each_ref().map(widen), widen(&hidden));
    let experts = Experts {
        hidden: HIDDEN,
        intermediate: WIDTH,
        gate_up: &gate_up,
        down: &down,
        variant: Default::default(),
    };
    let layer = Layer { router: &router, experts, top_k: 3, options: WeightOptions::softmax(true) };
    let (ids, expert_weights) = moeloom_reference::route(&layer.logits(&hidden), 6, 3, true);
    assert_eq!(file.tensor("expert_ids").unwrap().to_vec::<i64>().unwrap(), ids);
    let gradients = layer.backward(&hidden, &ids, &widen(&grad));
    for (name, expected) in [
        ("output", layer.forward(&hidden, &ids)),
        ("expert_weights", expert_weights),
        ("grad_hidden", gradients.tokens),
        ("grad_router", gradients.router),
        ("grad_gate_up", gradients.gate_up),
        ("grad_down", gradients.down),
    ] {
        let error = relative_error(&widen(&file.tensor(name).unwrap()), &expected);
        assert!(error < 1e-5, "{name} is off by {error}");
    }
}

#[test]
fn with_no_gradient_only_the_forward_pass_runs() {
    let sandbox = Sandbox::new();
    for tokens in [0, 1] {
        sandbox.write_input(&[("hidden", noise(&[tokens, HIDDEN], 1.0))]);
        assert!(!sandbox.succeeds(FROM_FILES).contains("backward"));
        let file = TensorFile::open(sandbox.path("out")).unwrap();
        assert_eq!(file.names().len(), 3);
        assert_eq!(file.tensor("expert_ids").unwrap().shape()[..], [tokens, 3]);
    }
}

#[test]
fn a_bad_input_is_named_and_leaves_the_output_as_it_was() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("out"), "earlier results").unwrap();
    let good = || ("hidden", noise(&[4, HIDDEN], 1.0));
    let integers = Tensor::from_slice(&[1i64], &[1, 1], &Device::cpu()).unwrap();
    for (tensors, expected) in [
        (
            vec![("hidden", noise(&[4, 7], 1.0))],
            "`hidden` has shape [4, 7], but the layer takes [T, 48]",
        ),
        (vec![("hidden_states", good().1)], "no tensor `hidden`, but there is `hidden_states`"),
        (
            vec![good(), ("grad_output", noise(&[3, HIDDEN], 1.0))],
            "`grad_output` has shape [3, 48]",
        ),
        (vec![("hidden", integers)], "`hidden` is stored as i64"),
        (vec![("hidden", noise(&[4, HIDDEN], 1e6))], "`hidden` is not finite in f16 at token 0"),
        (vec![("hidden", noise(&[4, HIDDEN], 1e4))], "`output` is NaN from the reference"),
    ] {
        sandbox.write_input(&tensors);
        sandbox.fails(&format!("{FROM_FILES} --dtype f16"), expected);
    }
    sandbox.write_input(&[good()]);
    let checkpoint = sandbox.path("model/model.safetensors");
    fs::File::options().write(true).open(checkpoint).unwrap().set_len(5000).unwrap();
    sandbox.fails(FROM_FILES, "model.safetensors: truncated");
    assert_eq!(fs::read_to_string(sandbox.path("out")).unwrap(), "earlier results");
}

#[test]
fn bad_arguments_are_named() {
    let sandbox = Sandbox::new();
    sandbox.write_input(&[("hidden", noise(&[4, HIDDEN], 1.0))]);
    for (arguments, expected) in [
        ("--model model --layer 1", "layer 1 is out of range: the model's layers are 0 to 0"),
        ("--model model", "--layer"),
        ("--model ./absent --layer 0", "neither a folder nor a hub id"),
        ("--model in --layer 0", "not a folder"),
        ("--input absent", "absent: No such file"),
        ("--input in --output in", "would replace the input"),
        ("--output model", "not a regular file"),
        ("--output absent/out", "does not exist"),
        ("--shape 8,8,4", "four positive numbers"),
        ("--shape 8,8,4,5", "cannot choose 5 of 4"),
        ("--shape 8,8,5000,2", "over the limit of 4096"),
        ("--shape 8,8,4,2 --tokens 3000000000", "tokens × top_k is 6000000000"),
        ("--shape 4096,2000000000,4096,1 --dtype f32", "out of memory on cpu"),
        ("--device cuda:999", "CUDA"),
        ("--device tpu", "expected auto, cpu, cuda or cuda:N"),
        ("--dtype f64", "expected bf16, f16 or f32"),
    ] {
        sandbox.fails(&format!("layer {arguments}"), expected);
    }
}
