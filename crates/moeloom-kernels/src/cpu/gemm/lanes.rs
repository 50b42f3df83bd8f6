//! Vectors of 32-bit words, which hold one `f32` or two `bf16` each.

use fearless_simd::{Simd, prelude::*};

use super::pack::STRIP;
use crate::cpu::{Isa, convert::Format, vectorized};

/// A vector of words, and the product that they take part in.
pub(crate) trait Lanes: Copy {
    type Vector: Copy;
    const COUNT: usize;
    fn splat(self, word: u32) -> Self::Vector;
    fn load(self, bytes: &[u8]) -> Self::Vector;
    /// A word for each of the first values, stored as `F`. Only single words take any but `f32`.
    #[inline(always)]
    fn load_as<F: Format>(self, bytes: &[u8]) -> Self::Vector {
        self.load(bytes)
    }
    fn store(self, vector: Self::Vector, target: &mut [f32]);
    fn interleave(self, first: Self::Vector, second: Self::Vector) -> (Self::Vector, Self::Vector);
    fn add(self, first: Self::Vector, second: Self::Vector) -> Self::Vector;
    fn multiply_add(
        self,
        left: Self::Vector,
        right: Self::Vector,
        sums: Self::Vector,
    ) -> Self::Vector;

    /// The transpose of the square whose rows are `line(0)`, `line(1)` and so on, in the
    /// first [`Lanes::COUNT`] vectors.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    fn transposed(self, line: impl Fn(usize) -> Self::Vector) -> [Self::Vector; STRIP] {
        let mut vectors = [self.splat(0); STRIP];
        for lane in 0..Self::COUNT {
            vectors[lane] = line(lane);
        }
        // Each perfect shuffle rotates the bits of (row, column) by one.
        for _ in 0..Self::COUNT.ilog2() {
            let before = vectors;
            for pair in 0..Self::COUNT / 2 {
                (vectors[2 * pair], vectors[2 * pair + 1]) =
                    self.interleave(before[pair], before[pair + Self::COUNT / 2]);
            }
        }
        vectors
    }
}

/// A loop that is generic over the vectors and over a small number of rows.
pub(super) trait Kernel: Sized {
    /// The rows that remain, of which the kernel takes at most [`TILE_ROWS`].
    fn rows(&self) -> usize;

    fn run_with<L: Lanes, const ROWS: usize>(self, lanes: L);

    /// With `paired`, each word holds two `bf16`.
    fn run(self, isa: Isa, paired: bool) {
        if paired {
            assert!(isa.multiplies_bf16());
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the processor has just been shown to have AVX-512 with BF16.
            return unsafe { pairs::run(self) };
        }
        vectorized!(isa, simd => run_rows(self, Singles(simd)))
    }
}

/// With four vectors of columns, or two where there are 16 registers, this many rows fill them.
pub(crate) const TILE_ROWS: usize = 6;

#[inline(always)]
fn run_rows<L: Lanes>(kernel: impl Kernel, lanes: L) {
    match kernel.rows() {
        1 => kernel.run_with::<L, 1>(lanes),
        2 => kernel.run_with::<L, 2>(lanes),
        3 => kernel.run_with::<L, 3>(lanes),
        4 => kernel.run_with::<L, 4>(lanes),
        5 => kernel.run_with::<L, 5>(lanes),
        _ => kernel.run_with::<L, TILE_ROWS>(lanes),
    }
}

/// Words that are one `f32` each.
#[derive(Clone, Copy)]
pub(crate) struct Singles<S>(pub S);

impl<S: Simd> Lanes for Singles<S> {
    type Vector = S::f32s;
    const COUNT: usize = S::f32s::LEN;

    #[inline(always)]
    fn splat(self, word: u32) -> S::f32s {
        S::f32s::splat(self.0, f32::from_bits(word))
    }

    #[inline(always)]
    fn load(self, bytes: &[u8]) -> S::f32s {
        S::u8s::from_slice(self.0, &bytes[..4 * Self::COUNT]).bitcast()
    }

    #[inline(always)]
    fn load_as<F: Format>(self, bytes: &[u8]) -> S::f32s {
        F::widen_vector(self.0, bytes)
    }

    #[inline(always)]
    fn store(self, vector: S::f32s, target: &mut [f32]) {
        vector.store_slice(&mut target[..Self::COUNT]);
    }

    #[inline(always)]
    fn interleave(self, first: S::f32s, second: S::f32s) -> (S::f32s, S::f32s) {
        first.interleave(second)
    }

    #[inline(always)]
    fn add(self, first: S::f32s, second: S::f32s) -> S::f32s {
        first + second
    }

    #[inline(always)]
    fn multiply_add(self, left: S::f32s, right: S::f32s, sums: S::f32s) -> S::f32s {
        left.mul_add(right, sums)
    }
}

/// Words that are two `bf16` each, which the portable vectors cannot multiply.
#[cfg(target_arch = "x86_64")]
mod pairs {
    use std::{arch::x86_64::*, mem::transmute};

    use super::{Kernel, Lanes, run_rows};

    /// Made only by [`run`], so it proves that the processor has AVX-512 with BF16.
    #[derive(Clone, Copy)]
    struct Pairs;

    #[target_feature(enable = "avx512f,avx512bf16")]
    pub(super) fn run(kernel: impl Kernel) {
        run_rows(kernel, Pairs);
    }

    impl Lanes for Pairs {
        type Vector = __m512;
        const COUNT: usize = 16;

        #[inline(always)]
        fn splat(self, word: u32) -> __m512 {
            // SAFETY: `self` proves the instruction set.
            unsafe { _mm512_set1_ps(f32::from_bits(word)) }
        }

        #[inline(always)]
        fn load(self, bytes: &[u8]) -> __m512 {
            // SAFETY: `self` proves the instruction set, and the slice has a whole vector.
            unsafe { _mm512_loadu_ps(bytes[..64].as_ptr().cast()) }
        }

        #[inline(always)]
        fn store(self, vector: __m512, target: &mut [f32]) {
            // SAFETY: `self` proves the instruction set, and the slice has a whole vector.
            unsafe { _mm512_storeu_ps(target[..16].as_mut_ptr(), vector) }
        }

        #[inline(always)]
        fn interleave(self, first: __m512, second: __m512) -> (__m512, __m512) {
            // SAFETY: `self` proves the instruction set.
            unsafe {
                let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
                let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
                (
                    _mm512_permutex2var_ps(first, low, second),
                    _mm512_permutex2var_ps(first, high, second),
                )
            }
        }

        #[inline(always)]
        fn add(self, first: __m512, second: __m512) -> __m512 {
            // SAFETY: `self` proves the instruction set.
            unsafe { _mm512_add_ps(first, second) }
        }

        #[inline(always)]
        fn multiply_add(self, left: __m512, right: __m512, sums: __m512) -> __m512 {
            // SAFETY: `self` proves the instruction set, and any bits are a valid vector.
            unsafe {
                let [left, right] = transmute::<[__m512; 2], [__m512bh; 2]>([left, right]);
                _mm512_dpbf16_ps(sums, left, right)
            }
        }
    }
}
