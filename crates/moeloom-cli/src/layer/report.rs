//! What `moeloom layer` prints.

use std::{
    io::{Result, Write},
    time::Duration,
};

use moeloom_core::Device;

use super::{Batch, Weights, check::SampleError};
use crate::shape::LayerShape;

const CHART_WIDTH: usize = 64;
/// The most lines of bars. Each is less tall when there are many experts.
const CHART_HEIGHT: usize = 8;
const EIGHTHS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub(super) fn heading(
    out: &mut dyn Write,
    device: &Device,
    weights: &Weights,
    batch: &Batch,
) -> Result<()> {
    let LayerShape { hidden, intermediate, experts, top_k } = weights.shape;
    writeln!(out, "device  {} ({device})", device.hardware())?;
    writeln!(out, "layer   {}", weights.origin)?;
    writeln!(
        out,
        "        {top_k} of {experts} experts, {intermediate} wide, on tokens {hidden} wide"
    )?;
    if weights.is_quantized() {
        let stored = weights.experts.tensors().into_iter();
        let mut formats: Vec<_> = stored
            .map(|weights| {
                weights.format().map_or(batch.hidden.dtype().name(), |format| format.name())
            })
            .collect();
        formats.dedup();
        writeln!(out, "        stored as {}", formats.join(" and "))?;
    }
    writeln!(out, "tokens  {} in {}", batch.tokens(), batch.hidden.dtype())
}

pub(super) fn speed(
    out: &mut dyn Write,
    weights: &Weights,
    batch: &Batch,
    time: Duration,
) -> Result<()> {
    let (passes, products) = match batch.grad_output {
        None => ("forward", 1.0),
        Some(_) if weights.is_quantized() => ("forward and backward, with frozen experts", 2.0),
        Some(_) => ("forward and backward", 3.0),
    };
    let tflops = products * weights.shape.forward_flops(batch.tokens())
        / time.as_secs_f64().max(1e-9)
        / 1e12;
    writeln!(out, "time    {time:.2?} {passes}, {tflops:.3} TFLOP/s")
}

pub(super) fn errors(out: &mut dyn Write, errors: &[SampleError], bound: f64) -> Result<()> {
    if !errors.is_empty() {
        writeln!(out, "\nrelative error against the f64 reference (bound {bound:e})")?;
    }
    for error @ SampleError { name, value, sample, .. } in errors {
        let verdict = match (error.fails(bound), *value > bound) {
            (true, _) => "FAILED",
            (false, true) => "over, but too small a sample to judge",
            (false, false) => "ok",
        };
        writeln!(out, "  {name:<15} {value:>7.1e}  {verdict}  ({sample})")?;
    }
    Ok(())
}

/// A bar for each expert, whose height is the number of tokens that chose it.
pub(super) fn expert_load(out: &mut dyn Write, ids: &[u32], experts: usize) -> Result<()> {
    let mut loads = vec![0usize; experts];
    ids.iter().for_each(|&id| loads[id as usize] += 1);
    let (least, most) = loads
        .iter()
        .fold((usize::MAX, 0), |(least, most), &load| (least.min(load), most.max(load)));
    let mean = ids.len() as f64 / experts as f64;
    writeln!(out, "\ntokens for each expert: least {least}, mean {mean:.1}, most {most}")?;
    let height = (CHART_HEIGHT / experts.div_ceil(CHART_WIDTH)).max(1);
    let gap = if 2 * experts <= CHART_WIDTH { " " } else { "" };
    for (index, loads) in loads.chunks(CHART_WIDTH).enumerate() {
        for level in (0..height).rev() {
            let cell = |&load: &usize| {
                let eighths = (8 * height * load).div_ceil(most.max(1));
                EIGHTHS[eighths.saturating_sub(8 * level).min(8)].to_string()
            };
            let bars = loads.iter().map(cell).collect::<Vec<_>>().join(gap);
            let first = index * CHART_WIDTH;
            let label = if level == 0 {
                format!("{first}-{}", first + loads.len() - 1)
            } else {
                String::new()
            };
            writeln!(out, "{}", format!("{label:>9} {bars}").trim_end())?;
        }
    }
    Ok(())
}
