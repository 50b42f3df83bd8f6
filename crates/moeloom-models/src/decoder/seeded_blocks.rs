//! Random quantised weights of a chosen deviation, made at the speed of a copy.

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use moeloom_ops::{DType, Device, Quantization, Tensor, Weights};
use moeloom_reference::{BlockFormat, calibrate_fp8};

use crate::{Result, loader::quantized};

/// About how many weights go by before they repeat.
const PERIOD: usize = 1 << 22;

/// Makes quantised weights for timing, by repeating one run of random blocks for each deviation.
pub struct SeededBlocks {
    format: Quantization,
    runs: HashMap<u32, (Vec<u8>, f32)>,
    made: usize,
}

impl SeededBlocks {
    /// A source of weights in `format`.
    pub fn new(format: Quantization) -> Self {
        Self { format, runs: HashMap::new(), made: 0 }
    }

    pub(super) fn format(&self) -> Quantization {
        self.format
    }

    /// The next weights `[.., N, K]`, around 0 with about this standard deviation.
    pub fn make(&mut self, shape: &[usize], deviation: f32, device: &Device) -> Result<Weights> {
        let format = self.format;
        let (run, scale) = &*self
            .runs
            .entry(deviation.to_bits())
            .or_insert_with(|| random_blocks(format, deviation));
        // Each tensor starts at a block of its own, so that no two are alike.
        self.made += 1;
        let first = self.made * 104_729 % (run.len() / format.block_bytes()) * format.block_bytes();
        let run = [&run[first..], &run[..first]].concat();
        quantized(format, shape, |shape, dtype| {
            let count = shape.iter().product();
            if dtype == DType::F32 {
                return Ok(Tensor::from_slice(&vec![*scale; count], shape, device)?);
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

/// Random blocks, and the scale that FP8 needs beside them. Their count is odd, so that rows differ.
fn random_blocks(format: Quantization, deviation: f32) -> (Vec<u8>, f32) {
    let length = ((PERIOD / format.block_elements()) | 1) * format.block_bytes();
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    let random = (0u64..).flat_map(|index| hasher.hash_one(index).to_le_bytes());
    let mut bytes: Vec<u8> = random.take(length).collect();
    let scale = match BlockFormat::named(format.name()) {
        Some(blocks) => {
            blocks.calibrate(&mut bytes, deviation);
            1.0
        }
        None => calibrate_fp8(&mut bytes, deviation),
    };
    (bytes, scale)
}
