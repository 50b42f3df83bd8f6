//! Weights that come from no file: seeded ones for timing, and bare shapes for sizing.

use moeloom_ops::{DType, Quantization, Tensor, Weights, scale_add_into};

use super::seeded_blocks::SeededBlocks;
use crate::{
    Result,
    loader::{Source, placeholder, quantized_placeholder},
};

/// Whether published checkpoints in `format` quantise the tensor `name`.
fn is_quantized(name: &str, format: Quantization) -> bool {
    let is_any = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    (is_any(&["_proj", "_linear"]) && !is_any(&["in_proj_a", "in_proj_b"]))
        || (is_any(&["embed_tokens", "lm_head"]) && format != Quantization::Fp8)
}

/// Every tensor that is asked for, as a placeholder, for a checkpoint in this format.
pub(super) struct Shapes(pub Option<Quantization>);

impl Source for Shapes {
    /// It claims no optional tensor but a separate gate, which suits FP8 experts of any width.
    fn contains(&mut self, name: &str) -> Result<bool> {
        Ok(name.ends_with("experts.gate_proj"))
    }

    fn weights(&mut self, name: &str, shape: &[usize]) -> Result<Weights> {
        match self.0.filter(|&format| is_quantized(name, format)) {
            Some(format) => quantized_placeholder(shape, format),
            None => placeholder(shape, DType::F32).map(Weights::from),
        }
    }
}

/// Tensors whose rows are overlapping windows of one vector of noise, so they are made at the speed
/// of a copy on its device.
pub(super) struct Seeded<'a> {
    pub noise: &'a Tensor,
    pub made: usize,
    /// Makes the quantised tensors, if there are any.
    pub blocks: Option<SeededBlocks>,
}

/// The distance between the windows of neighbouring rows, which keeps them aligned.
const SHIFT: usize = 8;

impl Source for Seeded<'_> {
    fn contains(&mut self, _: &str) -> Result<bool> {
        Ok(false)
    }

    fn weights(&mut self, name: &str, shape: &[usize]) -> Result<Weights> {
        let (width, elements) = (shape[shape.len() - 1], shape.iter().product::<usize>());
        if name.ends_with("norm.weight") {
            return Ok(Tensor::from_f32(
                &vec![1.0; width],
                shape,
                self.noise.dtype(),
                self.noise.device(),
            )?
            .into());
        }
        // Layers add little to the embedding, as at the start of training, so that tokens stay
        // distinct and spread over the experts.
        let joins_residual = ["o_proj", "out_proj", "down_proj", "output_linear"]
            .iter()
            .any(|part| name.contains(part));
        let gain = if joins_residual { 0.05 } else { 1.0 };
        let deviation =
            if name.contains("embed_tokens") { 1.0 } else { gain / (width as f32).sqrt() };
        if let Some(blocks) =
            self.blocks.as_mut().filter(|blocks| is_quantized(name, blocks.format()))
        {
            return blocks.make(shape, deviation, self.noise.device());
        }

        let rows = elements / width;
        let room = self.noise.elements().saturating_sub(rows * SHIFT + width) / SHIFT;
        self.made += 1;
        let start = self.made * 104_729 % (room + 1) * SHIFT;
        let windows = self.noise.as_strided(&[rows, width], &[SHIFT, 1], start)?;
        let scaled = Tensor::empty(&[rows, width], windows.dtype(), windows.device())?;
        scale_add_into(&windows, deviation, None, &scaled)?;
        Ok(scaled.reshape(shape)?.into())
    }
}
