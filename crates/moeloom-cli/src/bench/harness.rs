//! How a step is timed and reported.

use std::{
    fmt::Display,
    io::Write,
    path::PathBuf,
    str::FromStr,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use moeloom_core::{DType, Device, Quantization};
use serde_json::json;

use super::Args;
use crate::random::Random;

/// Long enough for a card to settle at the clock that its power limit allows.
const SETTLE: Duration = Duration::from_millis(500);

/// One run of the command.
pub(super) struct Bench {
    pub(super) device: Device,
    pub(super) dtype: DType,
    pub(super) random: Random,
    pub(super) operator: &'static str,
    args: Args,
    has_heading: bool,
}

/// What a timed step is, and how much work it does.
#[derive(Default)]
pub(super) struct Step {
    pub(super) shape: String,
    pub(super) tokens: usize,
    /// The bytes that it must move, or 0 if that is not its limit.
    pub(super) bytes: usize,
    /// Its floating-point operations, or 0 if they are not its limit.
    pub(super) flops: f64,
    /// Times it after half a second of replays, as in a long run, and not in a short burst.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(super) sustained: bool,
    /// The bytes that it keeps for a backward pass.
    pub(super) saved_bytes: Option<usize>,
    /// Further results, by name.
    pub(super) figures: Vec<(&'static str, f64)>,
}

pub(super) type Kernels = Vec<(String, Duration)>;

impl Bench {
    pub(super) fn new(args: Args, device: Device) -> Self {
        let random = Random::new(0, &device);
        Self { device, dtype: args.target.dtype, random, operator: "", args, has_heading: false }
    }

    /// The shapes asked for, or else `defaults`.
    pub(super) fn shapes<T: FromStr<Err: Display>>(&self, defaults: &[&str]) -> Result<Vec<T>> {
        let parse = |text: &str| {
            text.parse()
                .map_err(|error| anyhow!("--shape {text} does not suit {}: {error}", self.operator))
        };
        match &self.args.shapes[..] {
            [] => defaults.iter().map(|text| parse(text)).collect(),
            shapes => shapes.iter().map(|text| parse(text)).collect(),
        }
    }

    /// The token counts asked for, or else `defaults`.
    pub(super) fn tokens(&self, defaults: &[usize]) -> Vec<usize> {
        if self.args.tokens.is_empty() { defaults.to_vec() } else { self.args.tokens.clone() }
    }

    pub(super) fn model(&self) -> Option<PathBuf> {
        self.args.model.clone()
    }

    pub(super) fn quantization(&self) -> Option<Quantization> {
        self.args.quantization
    }

    pub(super) fn is_gpt_oss(&self) -> bool {
        self.args.gpt_oss
    }

    pub(super) fn shared_width(&self) -> Option<usize> {
        self.args.shared
    }

    pub(super) fn is_skewed(&self) -> bool {
        self.args.skewed
    }

    /// How many data sets of this size to rotate through so that caches stay cold, within reason.
    pub(super) fn copies(&self, bytes: usize) -> usize {
        (400_000_000 / bytes.max(1)).clamp(if self.device.is_cpu() { 1 } else { 4 }, 256)
    }

    /// Times `run(0)` to `run(copies - 1)` as one batch, on a GPU as a graph, and reports the
    /// median time for each of them.
    pub(super) fn time(
        &mut self,
        step: Step,
        copies: usize,
        mut run: impl FnMut(usize) -> moeloom_core::Result<()>,
    ) -> Result<()> {
        (0..copies).try_for_each(&mut run)?;
        let (mut times, kernels) = self.measure(&step, copies, &mut run)?;
        times.sort_unstable();
        let micros = times[times.len() / 2].as_secs_f64() * 1e6 / copies as f64;
        self.report(&step, micros, &kernels)
    }

    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    fn measure(
        &self,
        step: &Step,
        copies: usize,
        run: &mut dyn FnMut(usize) -> moeloom_core::Result<()>,
    ) -> Result<(Vec<Duration>, Kernels)> {
        #[cfg(feature = "cuda")]
        if let Some(cuda) = self.device.as_cuda() {
            let (graph, ()) = cuda.capture(|| (0..copies).try_for_each(&mut *run))?;
            let warm = cuda.time_each(3, || graph.replay())?[2].max(Duration::from_micros(10));
            let repeats =
                if step.sustained { (SETTLE.div_duration_f64(warm) as usize).max(10) } else { 20 };
            let settling = if step.sustained { repeats } else { 0 };
            let times = cuda.time_each(settling + repeats, || graph.replay())?.split_off(settling);
            let mut kernels = Kernels::new();
            if self.args.kernels {
                // The replays keep the card at its clock, and the host ahead of it.
                (0..repeats).try_for_each(|_| graph.replay())?;
                kernels = cuda.profile(|| run(0))?;
            }
            return Ok((times, kernels));
        }
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.len() < 5 || start.elapsed() < SETTLE {
            let before = Instant::now();
            (0..copies).try_for_each(&mut *run)?;
            times.push(before.elapsed());
        }
        Ok((times, Kernels::new()))
    }

    /// With `--kernels`, the total time of each kind of kernel that `work` launches, longest first.
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub(super) fn kernel_totals(
        &self,
        work: impl FnOnce() -> moeloom_core::Result<()>,
    ) -> Result<Kernels> {
        #[cfg(feature = "cuda")]
        if let Some(cuda) = self.device.as_cuda().filter(|_| self.args.kernels) {
            let mut totals = std::collections::BTreeMap::<_, Duration>::new();
            for (name, time) in cuda.profile(work)? {
                *totals.entry(name).or_default() += time;
            }
            let mut totals = Kernels::from_iter(totals);
            totals.sort_by_key(|&(_, time)| std::cmp::Reverse(time));
            return Ok(totals);
        }
        Ok(Kernels::new())
    }

    pub(super) fn report(&mut self, step: &Step, micros: f64, kernels: &Kernels) -> Result<()> {
        let Step { shape, tokens, .. } = step;
        let rate = |amount: f64, unit: f64| (amount > 0.0).then(|| round(amount / micros / unit));
        let (tflops, gb_per_s) = (rate(step.flops, 1e6), rate(step.bytes as f64, 1e3));
        let kernels = kernels.iter().map(|(name, time)| (name, round(time.as_secs_f64() * 1e6)));
        let (operator, out) = (self.operator, &mut std::io::stdout().lock());
        if self.args.json {
            let mut line = json!({
                "op": operator, "shape": shape, "tokens": tokens, "dtype": self.dtype.name(),
                "device": self.device.to_string(), "hardware": self.device.hardware(), "us": round(micros),
                "tflops": tflops, "gb_per_s": gb_per_s, "bytes": (step.bytes > 0).then_some(step.bytes),
                "saved_mib": step.saved_bytes.map(|bytes| round(bytes as f64 / f64::from(1 << 20))),
                "quantization": self.args.quantization.map(Quantization::name),
                "gpt_oss": self.args.gpt_oss.then_some(true), "shared": self.args.shared,
                "skewed": self.args.skewed.then_some(true), "portable": self.args.portable.then_some(true),
                "kernels": self.args.kernels.then(|| kernels.collect::<Vec<_>>()),
            });
            step.figures.iter().for_each(|&(name, value)| line[name] = round(value).into());
            line.as_object_mut()
                .into_iter()
                .for_each(|fields| fields.retain(|_, value| !value.is_null()));
            return Ok(writeln!(out, "{line}")?);
        }
        if !std::mem::replace(&mut self.has_heading, true) {
            let weights = self.args.quantization.map(|format| format!(", weights in {format}"));
            let weights = weights.unwrap_or_default();
            writeln!(out, "{} ({}), {}{weights}", self.device.hardware(), self.device, self.dtype)?;
            writeln!(
                out,
                "{:<22} {:<18} {:>7} {:>10} {:>8} {:>8}",
                "op", "shape", "tokens", "µs", "TFLOP/s", "GB/s"
            )?;
        }
        let [tflops, gb_per_s] =
            [tflops, gb_per_s].map(|rate| rate.map(|rate| rate.to_string()).unwrap_or_default());
        writeln!(
            out,
            "{operator:<22} {shape:<18} {tokens:>7} {:>10} {tflops:>8} {gb_per_s:>8}",
            round(micros)
        )?;
        for &(name, value) in &step.figures {
            writeln!(out, "    {name:<45} {:>10}", round(value))?;
        }
        for (name, micros) in kernels {
            writeln!(out, "    {name:<45} {micros:>10}")?;
        }
        Ok(())
    }
}

/// To four significant digits.
fn round(value: f64) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(value)
}
