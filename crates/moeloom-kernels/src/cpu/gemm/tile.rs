//! The one multiply loop: a few rows, held in registers, against packed strips of columns.
//!
//! Each sum walks the depth in order in one lane, so its bits do not depend on the tile's shape.

use fearless_simd::{Simd, prelude::*};

use super::pack::{LEFT_PITCH, STRIP, Strips};
use crate::cpu::{Isa, vectorized};

/// With four vectors of columns, or two where there are 16 registers, this many rows fill them.
pub(super) const TILE_ROWS: usize = 6;
/// The most columns in a tile. Packed blocks and their sums are padded to a multiple of it.
pub(super) const PANEL: usize = 4 * STRIP;

/// `sums (+)= left · right` for up to [`TILE_ROWS`] rows.
pub(super) struct Tile<'a> {
    /// Rows of words, [`LEFT_PITCH`] apart.
    pub left: &'a [u32],
    pub right: &'a Strips<'a>,
    /// One row of `right.columns` sums for each row of the tile.
    pub sums: &'a mut [f32],
    pub accumulate: bool,
}

impl Tile<'_> {
    /// With `paired`, each word holds two `bf16`, and otherwise one `f32`.
    pub(super) fn multiply(self, isa: Isa, paired: bool) {
        if paired {
            assert!(isa.multiplies_bf16());
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the processor has just been shown to have AVX-512 with BF16.
            return unsafe { pairs::multiply(self) };
        }
        vectorized!(isa, simd => self.with(Singles(simd)))
    }

    #[inline(always)]
    fn with<L: Lanes>(self, lanes: L) {
        if L::COUNT == STRIP || cfg!(target_arch = "aarch64") {
            self.with_vectors::<L, 4>(lanes);
        } else {
            self.with_vectors::<L, 2>(lanes);
        }
    }

    #[inline(always)]
    fn with_vectors<L: Lanes, const VECTORS: usize>(self, lanes: L) {
        match self.sums.len() / self.right.columns {
            1 => self.with_shape::<L, 1, VECTORS>(lanes),
            2 => self.with_shape::<L, 2, VECTORS>(lanes),
            3 => self.with_shape::<L, 3, VECTORS>(lanes),
            4 => self.with_shape::<L, 4, VECTORS>(lanes),
            5 => self.with_shape::<L, 5, VECTORS>(lanes),
            _ => self.with_shape::<L, TILE_ROWS, VECTORS>(lanes),
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    fn with_shape<L: Lanes, const ROWS: usize, const VECTORS: usize>(self, lanes: L) {
        let Strips { words, columns, steps, pitch } = *self.right;
        assert!(
            self.left.len() >= (ROWS - 1) * LEFT_PITCH + steps && self.sums.len() == ROWS * columns
        );
        assert!(
            columns.is_multiple_of(PANEL)
                && words.len() >= columns / STRIP * pitch
                && pitch >= steps * STRIP
        );
        for first in (0..columns).step_by(VECTORS * L::COUNT) {
            let starts: [usize; VECTORS] = std::array::from_fn(|vector| {
                let column = first + vector * L::COUNT;
                column / STRIP * pitch + column % STRIP
            });
            let mut sums = [[lanes.splat(0); VECTORS]; ROWS];
            for step in 0..steps {
                let mut right = [lanes.splat(0); VECTORS];
                for vector in 0..VECTORS {
                    let start = starts[vector] + step * STRIP;
                    // SAFETY: by the assertions, each strip has `steps` whole lines.
                    right[vector] =
                        lanes.load(unsafe { words.get_unchecked(start..start + L::COUNT) });
                }
                for row in 0..ROWS {
                    // SAFETY: by the assertions, each row has `steps` words.
                    let left =
                        lanes.splat(unsafe { *self.left.get_unchecked(row * LEFT_PITCH + step) });
                    for vector in 0..VECTORS {
                        sums[row][vector] =
                            lanes.multiply_add(left, right[vector], sums[row][vector]);
                    }
                }
            }
            for row in 0..ROWS {
                let targets = &mut self.sums[row * columns + first..][..VECTORS * L::COUNT];
                for vector in 0..VECTORS {
                    let target = &mut targets[vector * L::COUNT..][..L::COUNT];
                    lanes.finish(sums[row][vector], target, self.accumulate);
                }
            }
        }
    }
}

/// A vector of 32-bit words, and the product that they take part in.
trait Lanes: Copy {
    type Vector: Copy;
    const COUNT: usize;
    fn splat(self, word: u32) -> Self::Vector;
    fn load(self, words: &[u32]) -> Self::Vector;
    fn multiply_add(
        self,
        left: Self::Vector,
        right: Self::Vector,
        sums: Self::Vector,
    ) -> Self::Vector;
    fn finish(self, sums: Self::Vector, target: &mut [f32], accumulate: bool);
}

/// Words that are one `f32` each.
#[derive(Clone, Copy)]
struct Singles<S>(S);

impl<S: Simd> Lanes for Singles<S> {
    type Vector = S::f32s;
    const COUNT: usize = S::f32s::LEN;

    #[inline(always)]
    fn splat(self, word: u32) -> S::f32s {
        S::f32s::splat(self.0, f32::from_bits(word))
    }

    #[inline(always)]
    fn load(self, words: &[u32]) -> S::f32s {
        S::f32s::from_bits(S::u32s::from_slice(self.0, words))
    }

    #[inline(always)]
    fn multiply_add(self, left: S::f32s, right: S::f32s, sums: S::f32s) -> S::f32s {
        left.mul_add(right, sums)
    }

    #[inline(always)]
    fn finish(self, sums: S::f32s, target: &mut [f32], accumulate: bool) {
        let total = if accumulate { sums + S::f32s::from_slice(self.0, target) } else { sums };
        total.store_slice(target);
    }
}

/// Words that are two `bf16` each, which the portable vectors cannot multiply.
#[cfg(target_arch = "x86_64")]
mod pairs {
    use std::{arch::x86_64::*, mem::transmute};

    use super::{Lanes, Tile};

    /// Made only by [`multiply`], so it proves that the processor has AVX-512 with BF16.
    #[derive(Clone, Copy)]
    struct Pairs;

    #[target_feature(enable = "avx512f,avx512bf16")]
    pub(super) fn multiply(tile: Tile<'_>) {
        tile.with_vectors::<Pairs, 4>(Pairs);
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
        fn load(self, words: &[u32]) -> __m512 {
            // SAFETY: `self` proves the instruction set, and the slice has 16 words.
            unsafe { _mm512_loadu_ps(words[..16].as_ptr().cast()) }
        }

        #[inline(always)]
        fn multiply_add(self, left: __m512, right: __m512, sums: __m512) -> __m512 {
            // SAFETY: `self` proves the instruction set, and any bits are a valid vector.
            unsafe {
                _mm512_dpbf16_ps(
                    sums,
                    transmute::<__m512, __m512bh>(left),
                    transmute::<__m512, __m512bh>(right),
                )
            }
        }

        #[inline(always)]
        fn finish(self, sums: __m512, target: &mut [f32], accumulate: bool) {
            let target = target[..16].as_mut_ptr();
            // SAFETY: `self` proves the instruction set, and the target has 16 floats.
            unsafe {
                let total =
                    if accumulate { _mm512_add_ps(sums, _mm512_loadu_ps(target)) } else { sums };
                _mm512_storeu_ps(target, total);
            }
        }
    }
}
