//! A folder to run the binary in, with a small checkpoint and a hub cache of its own.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Output},
};

use moeloom_core::{DType, Device, Tensor};
use moeloom_models::write_tensors;
use tempfile::TempDir;

pub const HIDDEN: usize = 48;
pub const WIDTH: usize = 40;
pub const EXPERTS: usize = 6;

/// Values with no pattern that a layer could cancel.
pub fn noise(shape: &[usize], scale: f64) -> Tensor {
    let count: usize = shape.iter().product();
    let values: Vec<f32> = (0..count)
        .map(|i| (((i * i + count) as f64 * 0.37 * scale).sin() * scale) as f32)
        .collect();
    Tensor::from_f32(&values, shape, DType::F32, &Device::cpu()).unwrap()
}

/// Router, gate_up and down of the checkpoint in `model`.
pub fn weights() -> [Tensor; 3] {
    [
        noise(&[EXPERTS, HIDDEN], 0.2),
        noise(&[EXPERTS, 2 * WIDTH, HIDDEN], 0.25),
        noise(&[EXPERTS, HIDDEN, WIDTH], 0.3),
    ]
}

pub struct Sandbox {
    folder: TempDir,
    /// Set for the binary. Nothing else is.
    pub environment: Vec<(&'static str, String)>,
}

impl Sandbox {
    pub fn new() -> Self {
        let environment = vec![("HF_HOME", "cache".into()), ("HF_HUB_OFFLINE", "1".into())];
        let sandbox = Self { folder: TempDir::new().unwrap(), environment };
        let config = serde_json::json!({
            "model_type": "granitemoe", "num_hidden_layers": 1, "hidden_size": HIDDEN,
            "intermediate_size": WIDTH, "num_local_experts": EXPERTS, "num_experts_per_tok": 3,
        });
        fs::create_dir(sandbox.path("model")).unwrap();
        fs::write(sandbox.path("model/config.json"), config.to_string()).unwrap();
        let names = ["router.layer", "input_linear", "output_linear"]
            .map(|part| format!("model.layers.0.block_sparse_moe.{part}.weight"));
        write_tensors(
            sandbox.path("model/model.safetensors"),
            names.iter().map(String::as_str).zip(&weights()),
        )
        .unwrap();
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write_input(&self, tensors: &[(&str, Tensor)]) {
        write_tensors(self.path("in"), tensors.iter().map(|(name, tensor)| (*name, tensor)))
            .unwrap();
    }

    /// What a command that must succeed prints.
    #[track_caller]
    pub fn succeeds(&self, arguments: &str) -> String {
        let output = self.run(arguments);
        assert!(
            output.status.success(),
            "{arguments}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    /// The command fails, without a panic, and says `expected`.
    #[track_caller]
    pub fn fails(&self, arguments: &str, expected: &str) {
        let output = self.run(arguments);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            matches!(output.status.code(), Some(1 | 2)),
            "{arguments}: {}, {message}",
            output.status
        );
        assert!(
            message.starts_with("error: ") && message.contains(expected),
            "{arguments}: {message}"
        );
    }

    fn run(&self, arguments: &str) -> Output {
        self.command(arguments).output().unwrap()
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_moeloom"));
        command.args(arguments.split(' ')).current_dir(self.folder.path());
        command.env_clear().envs(self.environment.iter().cloned());
        command
    }
}
