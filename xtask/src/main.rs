//! Development tasks: `cargo xtask --help`.

mod bundle;
mod images;
mod nvcc;
mod peers;
mod report;

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use clap::Parser;

/// Development tasks for moeloom.
#[derive(Parser)]
enum Task {
    /// Compile the CUDA sources that changed, and print each kernel's registers and spills.
    BuildKernels {
        /// Only the sources whose path contains one of these.
        filters: Vec<String>,
    },
    /// Gather the tests and the CLI in target/gpu-bundle, for a GPU machine without Rust.
    GpuBundle,
    /// Time moeloom beside SonicMoE, vLLM and PyTorch on this GPU, and update docs/performance.md.
    Peers {
        /// Only gather them in target/peers, for a GPU machine without Rust or a network.
        #[arg(long)]
        pack_only: bool,
    },
    /// Update docs/performance.md from the recorded results.
    Report,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::BuildKernels { filters } => images::build(&filters),
        Task::GpuBundle => bundle::gather().map(|folder| {
            println!("Copy {} to the GPU machine and run its run.sh.", folder.display())
        }),
        Task::Peers { pack_only } => peers::compare(pack_only),
        Task::Report => report::write(),
    }
}

/// The workspace's folder.
fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the workspace").into()
}

/// Runs a command, and returns what it printed to standard output and to standard error.
fn run(command: &mut Command) -> Result<(String, String)> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output = command.output().with_context(|| format!("could not start {program}"))?;
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    ensure!(output.status.success(), "{program} failed ({}):\n{stderr}", output.status);
    Ok((stdout, stderr))
}
