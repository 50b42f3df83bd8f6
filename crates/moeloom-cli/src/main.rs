//! The `moeloom` command.

mod options;
mod random;
mod shape;

use std::process::ExitCode;

use clap::Parser;

/// Mixture-of-experts kernels for CPUs and NVIDIA GPUs.
#[derive(Parser)]
#[command(name = "moeloom", version)]
enum Command {}

fn main() -> ExitCode {
    let result: anyhow::Result<()> = match Command::parse() {};
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
