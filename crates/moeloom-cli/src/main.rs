//! The `moeloom` command.

mod bench;
mod options;
mod random;
mod shape;

use std::process::ExitCode;

use clap::Parser;

/// Mixture-of-experts kernels for CPUs and NVIDIA GPUs.
#[derive(Parser)]
#[command(name = "moeloom", version)]
enum Command {
    Bench(bench::Args),
}

fn main() -> ExitCode {
    let result: anyhow::Result<()> = match Command::parse() {
        Command::Bench(args) => bench::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
