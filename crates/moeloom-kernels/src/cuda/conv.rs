//! Launches `qwen/conv.cu`.

use moeloom_core::{
    Result,
    cuda::{Access, Image, Launch},
};

use super::{Gpu, heads::Heads, operands::Parameters};
use crate::{
    conv::Conv,
    sequences::{DeviceSequences, Sequences},
};

static IMAGE: Image = image!("qwen/conv");

const THREADS: usize = 128;
const CHUNK_TOKENS: usize = 16;
const VECTOR_BYTES: usize = 8;

#[repr(C)]
struct Params {
    input: Heads,
    output: Heads,
    weight: Parameters,
    states: u64,
    sequences: DeviceSequences,
    channels: u32,
    taps: u32,
    opening_blocks: u32,
    blocks_across: u32,
}

pub(crate) fn conv<'a>(gpu: Gpu<'_>, job: Conv<'a>, sequences: Sequences<'a>) -> Result<()> {
    let ([channels, taps], dtype) = (job.weight.dims("weight")?, job.input.dtype());
    let mut access = Access::new(&gpu);
    let (input, output) =
        (Heads::read(&mut access, job.input)?, Heads::write(&mut access, job.output)?);
    let weight = Parameters::read(&mut access, job.weight)?;
    let widest = VECTOR_BYTES / dtype.size();
    let aligned = channels.is_multiple_of(widest)
        && weight.is_aligned()
        && [input, output].iter().all(|rows| rows.is_aligned(widest, dtype.size()));
    let (kernel, vector) = match taps {
        2..=4 if aligned => (format!("conv_{taps}_{dtype}"), widest),
        _ => (format!("conv_any_{dtype}"), 1),
    };
    let opening_blocks = (sequences.count * channels).div_ceil(THREADS);
    let blocks_across = (channels / vector).div_ceil(THREADS);
    // In a decoding step every token is part of an opening.
    let only_openings = sequences.cu_seqlens.is_none() && sequences.tokens < taps * sequences.count;
    let chunks = if only_openings { 0 } else { sequences.tokens.div_ceil(CHUNK_TOKENS) };
    let params = Params {
        input,
        output,
        weight,
        states: access.write(job.states)?,
        sequences: sequences.on_gpu(&mut access)?,
        channels: channels as u32,
        taps: taps as u32,
        opening_blocks: opening_blocks as u32,
        blocks_across: blocks_across as u32,
    };
    // SAFETY: `Params` mirrors `ConvParams`, the entry point checked the shapes, the kernel checks
    // the sequences' bounds, and vectors are used only where they are aligned.
    unsafe {
        gpu.launch(
            &IMAGE,
            &kernel,
            Launch::new(opening_blocks + chunks * blocks_across, THREADS),
            &params,
        )
    }
}
