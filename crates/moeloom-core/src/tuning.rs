//! Overrides of the automatic kernel choice.

/// A CPU instruction set. Later x86 levels include the earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum CpuIsa {
    /// What the compilation target guarantees: NEON on aarch64, SSE2 on x86-64.
    Baseline,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// AVX-512 with BF16 dot products.
    Avx512Bf16,
}

/// Which GPU kernels multiply 16-bit matrices. All give the same forward bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GemmPath {
    /// The fastest for the card and the shape.
    #[default]
    Auto,
    /// The kernels for cards other than Hopper, built on `mma.sync`.
    Portable,
    /// The Hopper kernel with the given tile, where the operands' alignment allows it.
    Hopper {
        /// Weight rows in a tile: 128 or 256.
        features: u16,
        /// The most token rows in a tile, cut to what `features` allows.
        rows: u16,
    },
}

/// Overrides for tests and benchmarks, set by [`Device::with_tuning`](crate::Device::with_tuning).
///
/// An operator follows the tuning of its first input's device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tuning {
    /// The highest CPU instruction set to use. One that the processor lacks is never used.
    pub cpu_isa: Option<CpuIsa>,
    /// The GPU matrix kernels to use.
    pub gemm_path: GemmPath,
    /// The most multiprocessors that persistent GPU kernels occupy, leaving room for other work.
    pub sm_budget: Option<u16>,
    /// Fills fresh tensors and workspaces with `0xFF` bytes (NaN), so that stale reads show.
    pub poison: bool,
}
