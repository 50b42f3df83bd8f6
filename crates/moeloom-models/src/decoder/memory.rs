//! Whether a model fits a device.

use moeloom_ops::{DType, Device};

use super::{Model, ModelConfig, seeded::Shapes};
use crate::{
    Checkpoint, Error, Result,
    checkpoint::Store,
    loader::{Loader, Source},
};

/// Checks every tensor's name and shape. Returns the bytes that the model takes.
pub(super) fn survey(config: &ModelConfig, source: &mut dyn Source, dtype: DType) -> Result<u128> {
    let mut total = 0;
    Model::assemble(
        config,
        &mut Loader { source, dtype, device: None, made: &mut |bytes| total += bytes as u128 },
    )?;
    Ok(total)
}

impl Checkpoint {
    /// Like [`ModelConfig::check_fits`], with a GGUF file's tensors at their stored sizes.
    ///
    /// It fetches no weights.
    pub fn check_fits(&mut self, dtype: DType, device: &Device, tokens: usize) -> Result<()> {
        let config = self.model_config()?;
        let Store::Gguf(file) = &mut self.store else {
            return config.check_fits(dtype, device, tokens);
        };
        config.check_room(survey(&config, file, dtype)?, dtype, device, tokens)
    }
}

impl ModelConfig {
    /// Checks that the weights and one sequence of `tokens` tokens fit the device's free memory.
    pub fn check_fits(&self, dtype: DType, device: &Device, tokens: usize) -> Result<()> {
        let weights = survey(self, &mut Shapes(self.quantization), dtype)?;
        self.check_room(weights, dtype, device, tokens)
    }

    pub(super) fn check_room(
        &self,
        weights: u128,
        dtype: DType,
        device: &Device,
        tokens: usize,
    ) -> Result<()> {
        let states = self.state_shapes(dtype, tokens).into_iter().flatten();
        let bytes = |(shape, dtype): (Vec<usize>, DType)| {
            shape.iter().fold(dtype.size() as u128, |bytes, &extent| bytes * extent as u128)
        };
        let needed = weights + states.map(bytes).sum::<u128>();
        match free_memory(device)? {
            Some(free) if needed > free as u128 => {
                Err(Error::TooLarge { needed, free, device: device.to_string() })
            }
            _ => Ok(()),
        }
    }

    /// What each layer remembers of a sequence: a KV cache, or the convolution's and the delta rule's states.
    pub(super) fn state_shapes(
        &self,
        dtype: DType,
        tokens: usize,
    ) -> Vec<Vec<(Vec<usize>, DType)>> {
        let (attention, delta) = (self.attention, self.delta);
        let of_layer = |&is_recurrent: &bool| match is_recurrent {
            false => vec![(vec![tokens, 2 * attention.kv_heads * attention.width], dtype)],
            true => vec![
                (vec![delta.channels(), delta.taps - 1], DType::F32),
                (vec![delta.value_heads, delta.value_width, delta.key_width], DType::F32),
            ],
        };
        self.is_recurrent.iter().map(of_layer).collect()
    }
}

/// The bytes that can still be allocated, where the system tells.
#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
fn free_memory(device: &Device) -> Result<Option<usize>> {
    #[cfg(feature = "cuda")]
    if let Some(cuda) = device.as_cuda() {
        return Ok(Some(cuda.memory()?.0));
    }
    let report = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let kilobytes =
        report.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.strip_suffix("kB"));
    Ok(kilobytes.and_then(|count| count.trim().parse::<usize>().ok()).map(|count| count * 1024))
}
