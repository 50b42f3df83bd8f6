//! Seeded inputs.

use moeloom_autograd::{DType, Device, Real, Result, Tensor, bf16, f16};
use proptest::{
    strategy::Strategy,
    test_runner::{Config, RngSeed, TestCaseError, TestRunner},
};

/// A SplitMix64 generator.
pub struct Rng(pub u64);

impl Rng {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.bits() % bound as u64) as usize
    }

    /// Uniform values around 0, with the given standard deviation.
    pub fn values(&mut self, count: usize, deviation: f32) -> Vec<f32> {
        let scale = deviation * 3f32.sqrt();
        (0..count).map(|_| ((self.bits() >> 40) as f32 / (1 << 23) as f32 - 1.0) * scale).collect()
    }

    pub fn tensor(
        &mut self,
        shape: &[usize],
        deviation: f32,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        Tensor::from_f32(&self.values(shape.iter().product(), deviation), shape, dtype, device)
    }

    /// Like `values`, but exact in both 16-bit types, so that one reference serves the two.
    pub fn half_values(&mut self, count: usize, deviation: f32) -> Vec<f32> {
        let exact = |value| f16::round_from(bf16::round_from(value).widen()).widen();
        self.values(count, deviation).into_iter().map(exact).collect()
    }

    /// Ids in `0..experts`, which may repeat.
    pub fn ids(&mut self, count: usize, experts: usize) -> Vec<i64> {
        (0..count).map(|_| self.below(experts) as i64).collect()
    }
}

/// Checks `property` on `cases` seeded values of `strategy`, and shrinks a failure.
///
/// For a stress run, the variable `MOELOOM_STRESS` multiplies the number of cases.
pub fn for_all<S: Strategy>(cases: u32, strategy: S, property: impl Fn(S::Value) -> Result<()>) {
    let factor = std::env::var("MOELOOM_STRESS").map_or(1, |text| text.parse().expect("a number"));
    let config = Config {
        cases: cases.saturating_mul(factor),
        max_shrink_iters: 64,
        failure_persistence: None,
        rng_seed: RngSeed::Fixed(1),
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&strategy, |value| {
        property(value).map_err(|error| TestCaseError::fail(error.to_string()))
    });
    if let Err(failure) = outcome {
        panic!("{failure}");
    }
}
