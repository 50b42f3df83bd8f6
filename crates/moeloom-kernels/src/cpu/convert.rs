//! Branch-free conversions between `f32` and the bits of the 16-bit types, which vectorise.

use fearless_simd::{Simd, prelude::*};

/// A floating-point format, as stored.
pub(crate) trait Format {
    type Bits: bytemuck::Pod;
    fn widen(bits: Self::Bits) -> f32;
    /// The nearest value, ties to even.
    fn narrow(value: f32) -> Self::Bits;

    /// The first vector of values in `bytes`, widened.
    #[inline(always)]
    fn widen_vector<S: Simd>(simd: S, bytes: &[u8]) -> S::f32s {
        widen_each::<S, Self>(simd, bytes)
    }
}

#[inline(always)]
fn widen_each<S: Simd, F: Format + ?Sized>(simd: S, bytes: &[u8]) -> S::f32s {
    let (mut values, size) = ([0.0; 16], size_of::<F::Bits>());
    for (value, bits) in values.iter_mut().zip(bytes[..size * S::f32s::LEN].chunks_exact(size)) {
        *value = F::widen(bytemuck::pod_read_unaligned(bits));
    }
    S::f32s::from_slice(simd, &values[..S::f32s::LEN])
}

impl Format for f32 {
    type Bits = f32;

    #[inline(always)]
    fn widen(bits: f32) -> f32 {
        bits
    }

    #[inline(always)]
    fn narrow(value: f32) -> f32 {
        value
    }
}

impl Format for half::bf16 {
    type Bits = u16;

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        f32::from_bits(u32::from(bits) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> u16 {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7FFF).wrapping_add((bits >> 16) & 1);
        ((if value.is_nan() { bits | 0x40_0000 } else { rounded }) >> 16) as u16
    }
}

/// The difference between the exponent biases of `f32` and `f16`, in place in an `f32`.
const REBIAS: u32 = (127 - 15) << 23;

impl Format for half::f16 {
    type Bits = u16;

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        let magnitude = u32::from(bits & 0x7FFF);
        let widened = match magnitude {
            ..0x400 => (magnitude as i32 as f32 / (1 << 24) as f32).to_bits(),
            0x7C00.. => (magnitude << 13) | 0x7F80_0000,
            _ => (magnitude << 13).wrapping_add(REBIAS),
        };
        f32::from_bits(widened | (u32::from(bits & 0x8000) << 16))
    }

    #[inline(always)]
    fn narrow(value: f32) -> u16 {
        let magnitude = value.abs();
        let bits = magnitude.to_bits();
        let rounded = bits.wrapping_sub(REBIAS - 0xFFF).wrapping_add((bits >> 13) & 1) >> 13;
        // Next to 0.5 the spacing of `f32` is that of subnormal `f16`, so the addition rounds.
        let subnormal = (magnitude + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
        let finite =
            if magnitude < 1.0 / (1 << 14) as f32 { subnormal } else { rounded.min(0x7C00) };
        let narrowed = if value.is_nan() { 0x7E00 } else { finite };
        (narrowed | ((value.to_bits() >> 16) & 0x8000)) as u16
    }

    /// The portable vectors have no `f16`, and x86 converts it in one instruction.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn widen_vector<S: Simd>(simd: S, bytes: &[u8]) -> S::f32s {
        use std::{arch::x86_64::*, mem::transmute};
        let source = bytes[..2 * S::f32s::LEN].as_ptr();
        // SAFETY: `source` has a whole vector. Only AVX-512's token has 16 lanes and only AVX2's,
        // which proves F16C too, has 8.
        unsafe {
            match S::f32s::LEN {
                16 => S::f32s::from_slice(
                    simd,
                    &transmute::<__m512, [f32; 16]>(_mm512_cvtph_ps(_mm256_loadu_si256(
                        source.cast(),
                    ))),
                ),
                8 => S::f32s::from_slice(
                    simd,
                    &transmute::<__m256, [f32; 8]>(_mm256_cvtph_ps(_mm_loadu_si128(source.cast()))),
                ),
                _ => widen_each::<S, Self>(simd, bytes),
            }
        }
    }
}

/// Widens `source` into `values`, which is no longer.
#[inline(always)]
pub(crate) fn widen_slice<S: Simd, F: Format>(simd: S, source: &[F::Bits], values: &mut [f32]) {
    let mut sources = source[..values.len()].chunks_exact(S::f32s::LEN);
    let mut targets = values.chunks_exact_mut(S::f32s::LEN);
    for (target, source) in targets.by_ref().zip(sources.by_ref()) {
        F::widen_vector(simd, bytemuck::cast_slice(source)).store_slice(target);
    }
    for (value, &bits) in targets.into_remainder().iter_mut().zip(sources.remainder()) {
        *value = F::widen(bits);
    }
}

/// Evaluates `$body` with `$F` standing for the [`Format`] of the floating-point `$dtype`.
macro_rules! with_format {
    ($dtype:expr, $F:ident => $body:expr) => {
        match $dtype {
            moeloom_core::DType::BF16 => {
                type $F = half::bf16;
                $body
            }
            moeloom_core::DType::F16 => {
                type $F = half::f16;
                $body
            }
            other => {
                assert_eq!(other, moeloom_core::DType::F32, "a floating-point tensor");
                type $F = f32;
                $body
            }
        }
    };
}
pub(crate) use with_format;

#[cfg(test)]
mod tests {
    use moeloom_core::Real;

    use super::*;

    fn agrees_with_half<F: Format<Bits = u16> + Real>() {
        let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
        for bits in 0..=u16::MAX {
            let exact = Real::widen(bytemuck::cast::<u16, F>(bits));
            assert!(same(<F as Format>::widen(bits), exact), "widening {bits:#x}");
            // Every tie of both formats, with its neighbours.
            for low in (0..=0x10000).step_by(0x1000).flat_map(|low| [low - 1, low, low + 1]) {
                let value = f32::from_bits((u32::from(bits) << 16).wrapping_add_signed(low));
                let narrowed = <F as Format>::widen(F::narrow(value));
                assert!(same(narrowed, Real::widen(F::round_from(value))), "narrowing {value:e}");
            }
        }
    }

    #[test]
    fn conversions_agree_with_the_half_crate() {
        agrees_with_half::<half::f16>();
        agrees_with_half::<half::bf16>();
    }
}
