//! The two operations on bytes that each instruction set does in its own way.

use fearless_simd::{Simd, prelude::*};

use crate::cpu::isa::BaselineSimd;

/// The most lanes in a vector of words.
pub(super) const MOST_LANES: usize = 16;

/// A row of stored bytes for each lane.
#[derive(Clone, Copy)]
pub(super) struct Strip<'a> {
    /// Each is `length` bytes long.
    rows: [&'a [u8]; MOST_LANES],
    length: usize,
}

impl<'a> Strip<'a> {
    /// The lanes of `S`, which read the equally long `row(0)`, `row(1)` and so on.
    #[inline(always)]
    pub(super) fn new<S: Simd>(row: impl Fn(usize) -> &'a [u8]) -> Self {
        let mut rows = [row(0); MOST_LANES];
        let length = rows[0].len();
        for lane in 1..S::u32s::LEN {
            rows[lane] = &row(lane)[..length];
        }
        Self { rows, length }
    }

    /// The `N` bytes at `offset` of one lane's row.
    #[inline(always)]
    fn piece<const N: usize>(&self, lane: usize, offset: usize) -> &'a [u8; N] {
        assert!(offset < self.length.saturating_sub(N - 1));
        // SAFETY: every row has `length` bytes. One check serves all the lanes.
        unsafe { &*self.rows[lane].as_ptr().add(offset).cast() }
    }
}

/// Vectors whose 32-bit lanes hold four bytes each. The provided methods serve 128-bit vectors.
pub(super) trait ByteSimd: Simd {
    /// Whether [`ByteSimd::dot`] sums into 32-bit lanes, and takes only unsigned weights.
    const WIDE_SUMS: bool = false;
    /// The vectors of columns in a tile, which fill the registers together with six rows.
    const TILE_VECTORS: usize = 1;

    /// The four words at `offset` of each lane's row.
    #[inline(always)]
    fn words(self, strip: &Strip<'_>, offset: usize) -> [Self::u32s; 4] {
        let mut rows = [Self::u32s::splat(self, 0); 4];
        for lane in 0..4 {
            rows[lane] = Self::u8s::from_slice(self, strip.piece::<16>(lane, offset)).bitcast();
        }
        let (even, odd) = (rows[0].interleave(rows[2]), rows[1].interleave(rows[3]));
        let (low, high) = (even.0.interleave(odd.0), even.1.interleave(odd.1));
        [low.0, low.1, high.0, high.1]
    }

    /// The eight words at `offset` of each lane's row.
    #[inline(always)]
    fn eight_words(self, strip: &Strip<'_>, offset: usize) -> [Self::u32s; 8] {
        let ([a, b, c, d], [e, f, g, h]) =
            (self.words(strip, offset), self.words(strip, offset + 16));
        [a, b, c, d, e, f, g, h]
    }

    /// Adds the products of `weights` and the signed bytes of `x` to `sums`, whose lanes have 16
    /// bits unless [`ByteSimd::WIDE_SUMS`]. Weights that are not `signed` are then below 128.
    #[inline(always)]
    fn dot(
        self,
        sums: Self::i32s,
        weights: Self::u32s,
        x: Self::u32s,
        _signed: bool,
    ) -> Self::i32s {
        let products =
            weights.bitcast::<Self::i8s>().pairwise_dot_product(x.bitcast::<Self::i8s>());
        (sums.bitcast::<Self::i16s>() + products).bitcast()
    }
}

impl ByteSimd for BaselineSimd {}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use fearless_simd::{Avx2, Avx512, Simd, SimdInto};

    use super::{ByteSimd, Strip};

    /// Defines a function that transposes the 4×4 words in each 128 bits of four vectors.
    macro_rules! transposition {
        ($name:ident, $Simd:ident, $Vector:ty, $low:ident, $high:ident, $low_pairs:ident, $high_pairs:ident) => {
            #[inline(always)]
            fn $name(simd: $Simd, [a, b, c, d]: [$Vector; 4]) -> [<$Simd as Simd>::u32s; 4] {
                // SAFETY: `simd` proves the instruction set.
                unsafe {
                    let (first, second) = (($low(a, b), $low(c, d)), ($high(a, b), $high(c, d)));
                    [
                        $low_pairs(first.0, first.1).simd_into(simd),
                        $high_pairs(first.0, first.1).simd_into(simd),
                        $low_pairs(second.0, second.1).simd_into(simd),
                        $high_pairs(second.0, second.1).simd_into(simd),
                    ]
                }
            }
        };
    }
    transposition! {
        transposed_256, Avx2, __m256i,
        _mm256_unpacklo_epi32, _mm256_unpackhi_epi32, _mm256_unpacklo_epi64, _mm256_unpackhi_epi64
    }
    transposition! {
        transposed_512, Avx512, __m512i,
        _mm512_unpacklo_epi32, _mm512_unpackhi_epi32, _mm512_unpacklo_epi64, _mm512_unpackhi_epi64
    }

    #[inline(always)]
    fn piece(strip: &Strip<'_>, lane: usize, offset: usize) -> __m128i {
        bytemuck::cast(*strip.piece::<16>(lane, offset))
    }

    impl ByteSimd for Avx2 {
        #[inline(always)]
        fn words(self, strip: &Strip<'_>, offset: usize) -> [Self::u32s; 4] {
            // SAFETY: `self` proves the instruction set.
            unsafe {
                let mut rows = [_mm256_setzero_si256(); 4];
                for lane in 0..4 {
                    rows[lane] = _mm256_set_m128i(
                        piece(strip, lane + 4, offset),
                        piece(strip, lane, offset),
                    );
                }
                transposed_256(self, rows)
            }
        }

        #[inline(always)]
        fn dot(
            self,
            sums: Self::i32s,
            weights: Self::u32s,
            x: Self::u32s,
            signed: bool,
        ) -> Self::i32s {
            let (weights, x) = (weights.into(), x.into());
            // SAFETY: `self` proves the instruction set.
            unsafe {
                let products = if signed {
                    _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(x, weights))
                } else {
                    _mm256_maddubs_epi16(weights, x)
                };
                _mm256_add_epi16(sums.into(), products).simd_into(self)
            }
        }
    }

    impl ByteSimd for Avx512 {
        const WIDE_SUMS: bool = true;
        const TILE_VECTORS: usize = 2;

        #[inline(always)]
        fn words(self, strip: &Strip<'_>, offset: usize) -> [Self::u32s; 4] {
            // SAFETY: `self` proves the instruction set.
            unsafe {
                let mut rows = [_mm512_setzero_si512(); 4];
                for lane in 0..4 {
                    let row = _mm512_castsi128_si512(piece(strip, lane, offset));
                    let row = _mm512_inserti32x4::<1>(row, piece(strip, lane + 4, offset));
                    let row = _mm512_inserti32x4::<2>(row, piece(strip, lane + 8, offset));
                    rows[lane] = _mm512_inserti32x4::<3>(row, piece(strip, lane + 12, offset));
                }
                transposed_512(self, rows)
            }
        }

        /// Wider loads halve their number, which is what bounds a single row's product.
        #[inline(always)]
        fn eight_words(self, strip: &Strip<'_>, offset: usize) -> [Self::u32s; 8] {
            // SAFETY: `self` proves the instruction set.
            unsafe {
                let mut halves = [[_mm512_setzero_si512(); 4]; 2];
                for lane in 0..4 {
                    let mut pairs = [_mm512_setzero_si512(); 2];
                    for (pair, lane) in [(0, lane), (1, lane + 8)] {
                        let first = bytemuck::cast(*strip.piece::<32>(lane, offset));
                        let second = bytemuck::cast(*strip.piece::<32>(lane + 4, offset));
                        pairs[pair] =
                            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(first), second);
                    }
                    halves[0][lane] = _mm512_shuffle_i32x4::<0b10_00_10_00>(pairs[0], pairs[1]);
                    halves[1][lane] = _mm512_shuffle_i32x4::<0b11_01_11_01>(pairs[0], pairs[1]);
                }
                let ([a, b, c, d], [e, f, g, h]) =
                    (transposed_512(self, halves[0]), transposed_512(self, halves[1]));
                [a, b, c, d, e, f, g, h]
            }
        }

        #[inline(always)]
        fn dot(self, sums: Self::i32s, weights: Self::u32s, x: Self::u32s, _: bool) -> Self::i32s {
            // SAFETY: `self` proves the instruction set, which includes VNNI.
            unsafe { _mm512_dpbusd_epi32(sums.into(), weights.into(), x.into()).simd_into(self) }
        }
    }
}
