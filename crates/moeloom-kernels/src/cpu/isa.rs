//! The run-time choice of instruction set.

use fearless_simd::Level;
use moeloom_core::{CpuIsa, Tuning};

/// An instruction set that this processor is known to have.
#[derive(Clone, Copy)]
pub(crate) enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512 {
        simd: fearless_simd::Avx512,
        bf16: bool,
    },
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    Baseline(BaselineSimd),
}

#[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
pub(crate) type BaselineSimd = fearless_simd::Sse2;
#[cfg(target_arch = "aarch64")]
pub(crate) type BaselineSimd = fearless_simd::Neon;
#[cfg(not(any(target_arch = "x86", target_arch = "x86_64", target_arch = "aarch64")))]
pub(crate) type BaselineSimd = fearless_simd::Fallback;

impl Isa {
    /// The best that the processor has and `tuning` allows.
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub(crate) fn new(tuning: Tuning) -> Self {
        let limit = tuning.cpu_isa.unwrap_or(CpuIsa::Avx512Bf16);
        let level = Level::new();
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = level.as_avx512().filter(|_| limit >= CpuIsa::Avx512) {
            let bf16 = limit == CpuIsa::Avx512Bf16 && is_x86_feature_detected!("avx512bf16");
            return Self::Avx512 { simd, bf16 };
        } else if let Some(simd) = level.as_avx2().filter(|_| limit >= CpuIsa::Avx2) {
            return Self::Avx2(simd);
        }
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        return Self::Baseline(level.as_sse2().expect("Rust's x86 targets have SSE2"));
        #[cfg(target_arch = "aarch64")]
        return Self::Baseline(level.as_neon().expect("Rust's aarch64 targets have NEON"));
        #[cfg(not(any(target_arch = "x86", target_arch = "x86_64", target_arch = "aarch64")))]
        Self::Baseline(BaselineSimd::new())
    }

    /// Whether pairs of `bf16` can be multiplied without widening them.
    pub(crate) fn multiplies_bf16(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return matches!(self, Self::Avx512 { bf16: true, .. });
        #[cfg(not(target_arch = "x86_64"))]
        false
    }
}

/// Compiles `$body` once for each instruction set and runs the one for `$isa`.
///
/// Plain loops in it are vectorised by the compiler, and `$simd` is the token for explicit
/// vectors. The functions it calls must be `#[inline(always)]` to share its instruction set.
macro_rules! vectorized {
    ($isa:expr, $simd:ident => $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::Isa::Avx512 { simd: $simd, .. } => {
                fearless_simd::Simd::vectorize($simd, #[inline(always)] || $body)
            }
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::Isa::Avx2($simd) => {
                fearless_simd::Simd::vectorize($simd, #[inline(always)] || $body)
            }
            $crate::cpu::Isa::Baseline($simd) => {
                fearless_simd::Simd::vectorize($simd, #[inline(always)] || $body)
            }
        }
    };
    ($isa:expr, $body:expr) => {
        $crate::cpu::vectorized!($isa, _simd => $body)
    };
}
pub(crate) use vectorized;

/// Asks for the cache line at `address`, which need not be valid, to be brought into the cache.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
}
