//! `moeloom layer`: runs one layer forward and backward, checks it, and times it.

mod batch;
mod check;
mod ranks;
mod report;

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use moeloom_autograd::{
    DType, Device, GradientRequest, MoeGradients, MoeLayer, Quantization, RoutingOptions, Tensor,
};
use moeloom_models::{ExpertWeights, MoeWeights};

use self::batch::Batch;
use crate::{hub::open_checkpoint, options::Target, random::Random, shape::LayerShape};

/// Steps are repeated for about this long, and the median is reported.
const TIMING: Duration = Duration::from_millis(500);

/// Run one layer forward and backward, check it against the f64 reference, and time it
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Take the weights from a checkpoint: a folder, a GGUF file, or a Hugging Face id
    #[arg(long, value_name = "DIR|FILE|HUB_ID", requires = "layer", conflicts_with = "shape")]
    model: Option<PathBuf>,
    /// Which of the checkpoint's layers, from 0
    #[arg(long, value_name = "N", requires = "model")]
    layer: Option<usize>,
    /// Make seeded weights of this shape: a name or H,I,E,K
    #[arg(long, default_value = "granite-1b")]
    shape: LayerShape,
    /// Read `hidden` [T,H] from a safetensors file, and `grad_output` for a backward pass
    #[arg(long, value_name = "FILE", conflicts_with = "tokens")]
    input: Option<PathBuf>,
    /// Make this many seeded tokens
    #[arg(long, value_name = "T", default_value_t = 2048)]
    tokens: usize,
    /// Write the output, the routing and any gradients to a safetensors file
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Spread the experts and the tokens over this many ranks: threads on the CPU, a GPU each if
    /// there are enough, and otherwise one shared GPU
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    /// The seed of whatever is made
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

/// A layer's weights on the CPU, where the reference reads them.
struct Weights {
    /// Where they came from.
    origin: String,
    shape: LayerShape,
    renormalize: bool,
    router: Tensor,
    experts: ExpertWeights,
}

/// What one step gives.
struct Results {
    output: Tensor,
    ids: Tensor,
    weights: Tensor,
    gradients: Option<Gradients>,
}

struct Gradients {
    tokens: Tensor,
    router: Tensor,
    /// `gate_up` and `down`, unless the experts are quantised.
    experts: Option<(Tensor, Tensor)>,
}

impl Gradients {
    fn new(computed: MoeGradients<Option<Tensor>>) -> Result<Self> {
        let MoeGradients { tokens, router, gate_up, down, .. } = computed;
        let (tokens, router) = tokens.zip(router).context("a requested gradient is missing")?;
        Ok(Self { tokens, router, experts: gate_up.zip(down) })
    }
}

/// Runs the command.
pub fn run(args: &Args) -> Result<()> {
    let (device, dtype) = (args.target.device()?, args.target.dtype);
    if let Some(output) = &args.output {
        crate::options::check_destination("--output", output, args.input.as_deref())?;
        crate::options::check_destination("--output", output, args.model.as_deref())?;
    }
    let given = args.input.as_deref().map(|path| Batch::read(path, dtype)).transpose()?;
    let mut random = Random::new(args.seed, &Device::cpu());
    let weights = match args.model.as_deref().zip(args.layer) {
        Some((model, layer)) => Weights::read(model, layer, dtype)?,
        None => Weights::seeded(args.shape, dtype, &mut random)?,
    };
    let batch =
        given.map_or_else(|| Batch::seeded(args.tokens, weights.shape, dtype, &mut random), Ok)?;
    batch.check_width(weights.shape.hidden)?;

    let out = &mut io::stdout();
    report::heading(out, &device, &weights, &batch)?;
    let layer = weights.layer_on(&device)?;
    let (results, time) = match args.ranks {
        Some(count) => ranks::time_steps(out, &weights, &batch, &device, count)?,
        None => time_steps(&layer, &batch.to_device(&device)?, weights.request())?,
    };
    report::speed(out, &weights, &batch, time)?;
    let ids = results.ids.to_vec::<u32>()?;
    let errors = check::against_reference(&weights, &layer, &batch, &results, &ids)?;
    let bound = weights.bound(&device);
    report::errors(out, &errors, bound)?;
    report::expert_load(out, &ids, weights.shape.experts)?;
    for error in &errors {
        ensure!(
            !error.fails(bound),
            "`{}` is {:.1e} from the reference, over the bound for {dtype}; values may be outside its range",
            error.name,
            error.value
        );
    }
    if let Some(path) = &args.output {
        batch.write_results(path, &results)?;
        writeln!(out, "\nwrote {}", path.display())?;
    }
    Ok(())
}

impl Weights {
    fn seeded(shape: LayerShape, dtype: DType, random: &mut Random) -> Result<Self> {
        let [router, gate_up, down] = random.layer_weights(shape, dtype)?;
        Ok(Self {
            origin: format!("seeded weights of shape {shape}"),
            shape,
            renormalize: true,
            router,
            experts: ExpertWeights::Fused { gate_up: gate_up.into(), down: down.into() },
        })
    }

    fn read(model: &Path, layer: usize, dtype: DType) -> Result<Self> {
        let mut checkpoint = open_checkpoint(model)?;
        let MoeWeights { router, experts } =
            checkpoint.moe_weights(layer, dtype, &Device::cpu())?;
        let config = checkpoint.moe_config()?;
        let remark = if config.shared_width.is_some() { ", without its shared expert" } else { "" };
        Ok(Self {
            origin: format!("{}, layer {layer}{remark}", model.display()),
            shape: LayerShape::new([
                config.hidden,
                config.intermediate,
                config.experts,
                config.top_k,
            ]),
            renormalize: config.renormalize,
            router,
            experts,
        })
    }

    fn layer_on(&self, device: &Device) -> Result<MoeLayer> {
        let experts = self
            .experts
            .map(|weights| weights.to_device(device))?
            .into_experts(self.router.dtype())?;
        let routing = RoutingOptions { top_k: self.shape.top_k, renormalize: self.renormalize };
        Ok(MoeLayer::new(self.router.to_device(device)?, experts, routing)?)
    }

    fn is_quantized(&self) -> bool {
        self.experts.tensors().iter().any(|weights| weights.format().is_some())
    }

    /// The most relative error that a result may have.
    fn bound(&self, device: &Device) -> f64 {
        let mut formats = self.experts.tensors().into_iter().filter_map(|weights| weights.format());
        let has_integers = formats.any(|format| format != Quantization::Fp8);
        match self.router.dtype() {
            DType::F32 => 1e-5,
            // The products round their activations to 8 bits.
            _ if has_integers && device.is_cpu() => 2.5e-2,
            DType::F16 => 2e-3,
            _ => 1e-2,
        }
    }

    /// Every gradient that exists: quantised experts are frozen.
    fn request(&self) -> GradientRequest<'static> {
        if self.is_quantized() {
            GradientRequest::frozen_experts()
        } else {
            GradientRequest::default()
        }
    }
}

/// The last step's results, and the median time of the steps after the first.
fn time_steps(
    layer: &MoeLayer,
    batch: &Batch,
    request: GradientRequest<'_>,
) -> Result<(Results, Duration)> {
    let mut times = Vec::new();
    loop {
        let start = Instant::now();
        let (output, tape) = layer.forward(&batch.hidden)?;
        let gradients = batch
            .grad_output
            .as_ref()
            .map(|grad| Gradients::new(tape.backward_with(grad, request)?))
            .transpose()?;
        output.device().synchronize()?;
        times.push(start.elapsed());
        let warm = &mut times[1..];
        if warm.iter().sum::<Duration>() >= TIMING || warm.len() == 99 {
            let (ids, weights) =
                (tape.routing().expert_indices().clone(), tape.routing().weights().clone());
            warm.sort_unstable();
            return Ok((Results { output, ids, weights, gradients }, warm[warm.len() / 2]));
        }
    }
}
