//! Random quantised weights of a chosen deviation, made at the speed of a copy.

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use moeloom_ops::{DType, Device, Quantization, Tensor, Weights};

use crate::{Result, loader::quantized};

/// About how many weights go by before they repeat.
const PERIOD: usize = 1 << 22;

/// Makes weights by repeating one run of random blocks for each deviation.
pub(super) struct SeededBlocks {
    format: Quantization,
    runs: HashMap<u32, Vec<u8>>,
}

impl SeededBlocks {
    pub(super) fn new(format: Quantization) -> Self {
        Self { format, runs: HashMap::new() }
    }

    pub(super) fn format(&self) -> Quantization {
        self.format
    }

    pub(super) fn make(
        &mut self,
        shape: &[usize],
        deviation: f32,
        device: &Device,
    ) -> Result<Weights> {
        let (format, scale) = (self.format, deviation / unscaled_deviation(self.format));
        if !self.runs.contains_key(&scale.to_bits()) {
            self.runs.insert(scale.to_bits(), random_blocks(format, scale)?);
        }
        let run = &self.runs[&scale.to_bits()];
        quantized(format, shape, |shape, dtype| {
            let count = shape.iter().product();
            if dtype == DType::F32 {
                return Ok(Tensor::from_slice(&vec![scale; count], shape, device)?);
            }
            let data = Tensor::empty(shape, dtype, device)?;
            for start in (0..count).step_by(run.len()) {
                let length = run.len().min(count - start);
                data.reinterpret(start, &[length], dtype)?.write_bytes(&run[..length])?;
            }
            Ok(data)
        })
    }
}

/// The deviation of [`random_blocks`] with a scale of 1.
fn unscaled_deviation(format: Quantization) -> f32 {
    match format {
        Quantization::Fp8 => 0.845,
        Quantization::Q8_0 => 73.9,
        Quantization::Q4K => 258.0,
        Quantization::Q5K => 527.0,
        Quantization::Q6K => 1365.0,
    }
}

/// Random bytes, but for each block's f16 factors. Their count is odd, so that rows differ.
fn random_blocks(format: Quantization, scale: f32) -> Result<Vec<u8>> {
    let length = ((PERIOD / format.block_elements()) | 1) * format.block_bytes();
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    let random = (0u64..).flat_map(|index| hasher.hash_one(index).to_le_bytes()).take(length);
    // A second factor scales the minimums, and centres the values.
    let (place, factors): (usize, &[f32]) = match format {
        // Four exponents keep the values from 1/8 to 2.
        Quantization::Fp8 => return Ok(random.map(|byte| byte & 0x9F | 0x20).collect()),
        Quantization::Q8_0 => (0, &[scale]),
        Quantization::Q4K => (0, &[scale, 7.5 * scale]),
        Quantization::Q5K => (0, &[scale, 15.5 * scale]),
        Quantization::Q6K => (208, &[scale]),
    };
    let factors =
        Tensor::from_f32(factors, &[factors.len()], DType::F16, &Device::cpu())?.to_bytes()?;
    let mut bytes: Vec<u8> = random.collect();
    for block in bytes.chunks_exact_mut(format.block_bytes()) {
        block[place..][..factors.len()].copy_from_slice(&factors);
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_format_is_centred_and_has_the_deviation_asked_for() {
        for format in Quantization::ALL {
            let made = SeededBlocks::new(format).make(&[256, 1024], 0.02, &Device::cpu());
            let Ok(Weights::Quantized(weights)) = made else { panic!("{made:?}") };
            let values = moeloom_ops::dequantize(&weights, DType::F32).unwrap().to_f32().unwrap();
            let moment = |power| {
                values.iter().map(|&value| f64::from(value).powi(power)).sum::<f64>()
                    / values.len() as f64
            };
            assert!(moment(1).abs() < 1e-3 && (moment(2).sqrt() - 0.02).abs() < 1e-3, "{format}");
        }
    }
}
