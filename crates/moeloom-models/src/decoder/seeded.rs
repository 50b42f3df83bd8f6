//! Weights that come from no file: seeded ones for timing, and bare shapes for sizing.

use moeloom_ops::{DType, Tensor, scale_add_into};

use crate::{
    Result,
    loader::{Source, placeholder},
};

/// Every tensor that is asked for, as a placeholder. It claims no optional one.
pub(super) struct Shapes;

impl Source for Shapes {
    fn contains(&mut self, _: &str) -> Result<bool> {
        Ok(false)
    }

    fn tensor(&mut self, _: &str, shape: &[usize]) -> Result<Tensor> {
        placeholder(shape, DType::F32)
    }
}

/// Tensors whose rows are overlapping windows of one vector of noise, so they are made at the speed
/// of a copy on its device.
pub(super) struct Seeded<'a> {
    pub noise: &'a Tensor,
    pub made: usize,
}

/// The distance between the windows of neighbouring rows, which keeps them aligned.
const SHIFT: usize = 8;

impl Source for Seeded<'_> {
    fn contains(&mut self, _: &str) -> Result<bool> {
        Ok(false)
    }

    fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let (width, elements) = (shape[shape.len() - 1], shape.iter().product::<usize>());
        if name.ends_with("norm.weight") {
            return Ok(Tensor::from_f32(
                &vec![1.0; width],
                shape,
                self.noise.dtype(),
                self.noise.device(),
            )?);
        }
        // Layers add little to the embedding, as at the start of training, so that tokens stay
        // distinct and spread over the experts.
        let joins_residual = ["o_proj", "out_proj", "down_proj", "output_linear"]
            .iter()
            .any(|part| name.contains(part));
        let gain = if joins_residual { 0.05 } else { 1.0 };
        let deviation =
            if name.contains("embed_tokens") { 1.0 } else { gain / (width as f32).sqrt() };

        let rows = elements / width;
        let room = self.noise.elements().saturating_sub(rows * SHIFT + width) / SHIFT;
        self.made += 1;
        let start = self.made * 104_729 % (room + 1) * SHIFT;
        let windows = self.noise.as_strided(&[rows, width], &[SHIFT, 1], start)?;
        let scaled = Tensor::empty(&[rows, width], windows.dtype(), windows.device())?;
        scale_add_into(&windows, deviation, None, &scaled)?;
        Ok(scaled.reshape(shape)?)
    }
}
