//! The `moeloom` command.

mod bench;
mod generate;
mod hub;
mod layer;
mod options;
mod random;
mod shape;

use std::{io, process::ExitCode};

use clap::Parser;

/// Mixture-of-experts kernels for CPUs and NVIDIA GPUs.
#[derive(Parser)]
#[command(name = "moeloom", version)]
enum Command {
    Layer(layer::Args),
    Generate(generate::Args),
    Bench(bench::Args),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Layer(args) => layer::run(&args),
        Command::Generate(args) => generate::run(&args),
        Command::Bench(args) => bench::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has all that it wants.
        Err(error)
            if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
