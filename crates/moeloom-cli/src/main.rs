//! The `moeloom` command.

mod bench;
mod hub;
mod layer;
mod options;
mod random;
mod shape;

use std::process::ExitCode;

use clap::Parser;

/// Mixture-of-experts kernels for CPUs and NVIDIA GPUs.
#[derive(Parser)]
#[command(name = "moeloom", version)]
enum Command {
    Layer(layer::Args),
    Bench(bench::Args),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Layer(args) => layer::run(&args),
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
