//! Seeded tensors, which are the same on every machine.

use moeloom_core::{DType, Device, Real, Result, Tensor, with_real};
use rayon::prelude::*;

use crate::shape::LayerShape;

/// A source of tensors whose values are close to normally distributed.
pub struct Random {
    seed: u64,
    device: Device,
}

impl Random {
    /// A source that puts its tensors on `device`.
    pub fn new(seed: u64, device: &Device) -> Self {
        Self { seed, device: device.clone() }
    }

    /// The next tensor, with a mean of 0.
    pub fn normal(&mut self, shape: &[usize], dtype: DType, deviation: f32) -> Result<Tensor> {
        const CHUNK: usize = 1 << 16;
        self.seed = mix(self.seed, 1);
        let (seed, tensor) = (self.seed, Tensor::empty(shape, dtype, &Device::cpu())?);
        with_real!("dtype", dtype, T => {
            tensor.host_mut::<T>()?.par_chunks_mut(CHUNK).enumerate().for_each(|(chunk, values)| {
                for (index, value) in (chunk * CHUNK..).zip(values) {
                    *value = T::round_from(bell(mix(seed, index as u64)) * deviation);
                }
            });
            tensor.to_device(&self.device)
        })
    }

    /// A layer's `router`, `gate_up` and `down`, scaled so that each keeps values near 1.
    pub fn layer_weights(&mut self, shape: LayerShape, dtype: DType) -> Result<[Tensor; 3]> {
        let LayerShape { hidden, intermediate, experts, .. } = shape;
        let deviation = |fan_in: usize| (fan_in as f32).sqrt().recip();
        Ok([
            self.normal(&[experts, hidden], dtype, deviation(hidden))?,
            self.normal(
                &[experts, intermediate.saturating_mul(2), hidden],
                dtype,
                deviation(hidden),
            )?,
            self.normal(&[experts, hidden, intermediate], dtype, deviation(intermediate))?,
        ])
    }
}

/// Output number `index` of the SplitMix64 generator.
fn mix(seed: u64, index: u64) -> u64 {
    let state = seed.wrapping_add(index.wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let state = (state ^ (state >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let state = (state ^ (state >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    state ^ (state >> 31)
}

/// The sum of four uniform values, scaled to a variance of 1.
fn bell(bits: u64) -> f32 {
    let sum: i32 = [0, 16, 32, 48].iter().map(|shift| i32::from((bits >> shift) as i16)).sum();
    (sum + 2) as f32 * (3f32.sqrt() / 65536.0)
}
