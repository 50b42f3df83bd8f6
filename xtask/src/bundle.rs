//! Release builds of the tests and the CLI, for a GPU machine that has no Rust.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{root, run};

/// Builds the bundle and returns its folder.
pub fn gather() -> Result<PathBuf> {
    let folder = root().join("target/gpu-bundle");
    fs::create_dir_all(&folder)?;
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(root()).stderr(Stdio::inherit());
    cargo.args(["build", "--release", "--message-format=json-render-diagnostics"]);
    cargo.args([
        "-p",
        "moeloom-cli",
        "--bin",
        "moeloom",
        "-p",
        "moeloom-tests",
        "--test",
        "conformance",
    ]);
    for line in run(&mut cargo)?.0.lines() {
        let message: Value = serde_json::from_str(line)?;
        if let Some(executable) = message["executable"].as_str() {
            let name = message["target"]["name"].as_str().context("cargo names its targets")?;
            fs::copy(executable, folder.join(name))?;
        }
    }
    fs::copy(root().join("scripts/gpu-suite.sh"), folder.join("run.sh"))?;

    Ok(folder)
}
