//! `moeloom bench`: times operators.

mod harness;
mod layer;
mod mixers;
mod model;
mod parallel;
mod skew;
mod small;
mod steps;

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use moeloom_core::{GemmPath, Quantization, Tuning};

use self::harness::Bench;
use crate::options::Target;

/// An operator's name, and the function that times it on every shape and token count asked for.
type Operator = (&'static str, fn(&mut Bench) -> Result<()>);

const OPERATORS: &[&[Operator]] = &[
    layer::OPERATORS,
    steps::OPERATORS,
    small::OPERATORS,
    mixers::OPERATORS,
    parallel::OPERATORS,
    model::OPERATORS,
];
const DEFAULT_OPERATORS: [&str; 2] = ["moe-infer", "moe-train"];
/// The operators that follow `--quantization`.
const QUANTIZED_OPERATORS: &[&str] = &["moe-infer", "moe-train", "model"];

/// Time operators
#[derive(clap::Args)]
pub struct Args {
    /// The operators to time [default: moe-infer moe-train]
    #[arg(value_name = "OP", value_parser = operators().map(|(name, _)| name).collect::<Vec<_>>())]
    operators: Vec<String>,
    #[command(flatten)]
    target: Target,
    /// The sizes: for the layer's operators a name or H,I,E,K. May be repeated
    #[arg(long = "shape", value_name = "SHAPE")]
    shapes: Vec<String>,
    /// Time this checkpoint as a whole model: a folder, a GGUF file, or a Hugging Face id
    #[arg(long, value_name = "DIR|FILE|HUB_ID", conflicts_with_all = ["shapes", "quantization"])]
    model: Option<PathBuf>,
    /// Make the seeded weights quantised: fp8, q8_0, q4_k, q5_k or q6_k
    #[arg(long, value_name = "FORMAT")]
    quantization: Option<Quantization>,
    /// The token counts, such as 1,64,2048
    #[arg(long, value_delimiter = ',')]
    tokens: Vec<usize>,
    /// Route unevenly: the busiest expert gets 4 times the mean load, and some get nothing
    #[arg(long)]
    skewed: bool,
    /// Give the layer gpt-oss's experts: transposed, interleaved, clamped and with biases
    #[arg(long, conflicts_with = "quantization")]
    gpt_oss: bool,
    /// Give the layer a gated shared expert of this width
    #[arg(long, value_name = "WIDTH", conflicts_with = "quantization")]
    shared: Option<usize>,
    /// Use the GPU kernels for cards other than Hopper
    #[arg(long)]
    portable: bool,
    /// Also time each GPU kernel of a step on its own
    #[arg(long)]
    kernels: bool,
    /// Print a JSON object on each line
    #[arg(long)]
    json: bool,
}

fn operators() -> impl Iterator<Item = Operator> {
    OPERATORS.iter().copied().flatten().copied()
}

/// Runs the command.
pub fn run(args: Args) -> Result<()> {
    let gemm_path = if args.portable { GemmPath::Portable } else { GemmPath::Auto };
    let device = args.target.device()?.with_tuning(Tuning { gemm_path, ..Tuning::default() });
    if device.is_cpu() && (args.portable || args.kernels) {
        bail!("--portable and --kernels need a GPU, and the device is the CPU");
    }
    let names = match &args.operators[..] {
        [] if args.model.is_some() => vec!["model".into()],
        [] => DEFAULT_OPERATORS.map(String::from).into(),
        names => names.to_vec(),
    };
    for name in &names {
        ensure!(args.model.is_none() || name == "model", "--model does not apply to {name}");
        ensure!(
            args.quantization.is_none() || QUANTIZED_OPERATORS.contains(&name.as_str()),
            "--quantization does not apply to {name}"
        );
        ensure!(
            !(args.gpt_oss || args.shared.is_some()) || DEFAULT_OPERATORS.contains(&name.as_str()),
            "--gpt-oss and --shared do not apply to {name}"
        );
    }
    let mut bench = Bench::new(args, device);
    for name in names {
        if let Some((name, time)) = operators().find(|operator| operator.0 == name) {
            bench.operator = name;
            time(&mut bench)?;
        }
    }
    Ok(())
}
