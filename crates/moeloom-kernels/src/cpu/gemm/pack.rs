//! Copies blocks of operands into the layouts of the multiply loop.
//!
//! Both layouts hold 32-bit *words*: an `f32`, or two `bf16` that are neighbours in depth. The
//! left side is rows of words. The right side is *strips* of 16 columns, a cache line for each word
//! of depth. Either can be made from memory that is dense in depth or dense across it.

use std::ops::Range;

use fearless_simd::{Simd, prelude::*};

use super::tile::PANEL;
use crate::cpu::{Isa, isa::prefetch, lines::Line, vectorized};

/// The words in a cache line.
pub(super) const STRIP: usize = 16;
/// The most words of depth in a block.
pub(super) const BLOCK_STEPS: usize = 512;
/// The odd line keeps neighbouring rows out of each other's cache sets.
pub(super) const LEFT_PITCH: usize = BLOCK_STEPS + STRIP;

/// One side of a product. Its *outer* index is the output's row or column.
#[derive(Clone, Copy)]
pub(super) struct Factor<'a> {
    /// Whether its lines run along the depth, and not along the outer index.
    pub along_depth: bool,
    /// The dense line that starts at an outer index and a depth.
    pub at: &'a dyn Fn(usize, usize) -> Line<'a>,
}

/// A packed right side.
#[derive(Clone, Copy)]
pub(super) struct Strips<'a> {
    pub words: &'a [u32],
    /// A multiple of [`PANEL`]. Those past the operand's own hold leftovers.
    pub columns: usize,
    pub steps: usize,
    /// The words from one strip to the next.
    pub pitch: usize,
}

/// Packs one block of depth.
pub(super) struct Packer<'a> {
    pub isa: Isa,
    /// Whether a word holds two `bf16`.
    pub paired: bool,
    pub depth: Range<usize>,
    /// At least [`STRIP`] rows of [`LEFT_PITCH`] words, and at least a word for each column.
    pub staging: &'a mut [u32],
}

impl Packer<'_> {
    pub(super) fn steps(&self) -> usize {
        self.depth.len().div_ceil(if self.paired { 2 } else { 1 })
    }

    /// Whole squares of words, and an odd line against cache conflicts.
    pub(super) fn strip_pitch(&self) -> usize {
        (self.steps().next_multiple_of(STRIP) + 1) * STRIP
    }

    /// The words that [`Packer::strips`] needs for `columns` columns.
    pub(super) fn strip_words(&self, columns: usize) -> usize {
        columns.next_multiple_of(PANEL) / STRIP * self.strip_pitch()
    }

    /// Packs `rows` of a left side. `spare` has room for them as strips.
    pub(super) fn rows(
        &mut self,
        factor: Factor<'_>,
        rows: Range<usize>,
        spare: &mut [u32],
        target: &mut [u32],
    ) {
        if factor.along_depth {
            for (row, target) in rows.zip(target.chunks_mut(LEFT_PITCH)) {
                self.words((factor.at)(row, self.depth.start), target);
            }
            return;
        }
        self.strips(factor, rows.clone(), spare);
        let strips = spare.chunks(self.strip_pitch()).take(rows.len().div_ceil(STRIP));
        for (strip, target) in strips.zip(target.chunks_mut(STRIP * LEFT_PITCH)) {
            let squares = strip.as_chunks::<{ STRIP * STRIP }>().0;
            vectorized!(self.isa, simd => for (index, square) in squares.iter().enumerate() {
                let line = |line: usize| bytemuck::cast_ref(&square.as_chunks::<STRIP>().0[line]);
                transpose(simd, line, &mut target[index * STRIP..], LEFT_PITCH);
            })
        }
    }

    /// Packs `columns` of a right side.
    pub(super) fn strips(&mut self, factor: Factor<'_>, columns: Range<usize>, target: &mut [u32]) {
        if !factor.along_depth {
            return self.spread(factor, columns, target);
        }
        for (first, strip) in
            columns.clone().step_by(STRIP).zip(target.chunks_mut(self.strip_pitch()))
        {
            self.transpose_strip(factor, first..columns.end.min(first + STRIP), strip);
        }
    }

    /// The words of a line that runs along the depth.
    fn words(&self, line: Line<'_>, target: &mut [u32]) {
        let target = &mut target[..self.steps()];
        if self.paired {
            target[target.len() - 1] = 0;
            let bytes = line.dense_bytes(self.depth.len());
            bytemuck::cast_slice_mut(target)[..bytes.len()].copy_from_slice(bytes);
        } else {
            line.load(self.isa, bytemuck::cast_slice_mut(target));
        }
    }

    /// One strip from lines that run along the depth.
    fn transpose_strip(&mut self, factor: Factor<'_>, columns: Range<usize>, strip: &mut [u32]) {
        let (squares, length) = (self.steps().div_ceil(STRIP), self.depth.len());
        let line = |index: usize| {
            (factor.at)((columns.start + index).min(columns.end - 1), self.depth.start)
        };
        // Lines that are whole squares of words already are read where they lie.
        let [first, second] = [0, 1].map(|index| line(index).dense_bytes(length));
        let in_place = first.len() == squares * 64 && (self.paired || first.len() == 4 * length);
        let lines: [&[[u8; 64]]; STRIP] = if in_place {
            std::array::from_fn(|index| line(index).dense_bytes(length).as_chunks().0)
        } else {
            let staging = std::mem::take(&mut self.staging);
            for (index, target) in staging.chunks_mut(LEFT_PITCH).take(columns.len()).enumerate() {
                self.words(line(index), target);
            }
            self.staging = staging;
            std::array::from_fn(|index| {
                bytemuck::cast_slice(&self.staging[index * LEFT_PITCH..][..squares * STRIP])
            })
        };
        // Reading 16 lines abreast defeats the hardware's prefetcher, so the next 16 are fetched in order.
        let line_pitch = second.as_ptr().addr().wrapping_sub(first.as_ptr().addr());
        let mut ahead = Lookahead::new(
            first.as_ptr().wrapping_add(line_pitch.wrapping_mul(STRIP)),
            first.len(),
            line_pitch,
        );
        let per_square = (first.len() / squares).div_ceil(64) * STRIP;
        vectorized!(self.isa, simd => for square in 0..squares {
            ahead.fetch(per_square);
            transpose(simd, |line| &lines[line][square], &mut strip[square * STRIP * STRIP..], STRIP);
        })
    }

    /// Strips from lines that run across the depth.
    fn spread(&mut self, factor: Factor<'_>, columns: Range<usize>, target: &mut [u32]) {
        let (pitch, width) = (self.strip_pitch(), columns.len());
        let line = |depth: usize| (factor.at)(columns.start, depth);
        for step in 0..self.steps() {
            let words = &mut self.staging[..width.next_multiple_of(STRIP)];
            if self.paired {
                let depth = self.depth.start + 2 * step;
                let halves =
                    |depth| bytemuck::cast_slice::<u8, u16>(line(depth).dense_bytes(width));
                let has_partner = depth + 1 < self.depth.end;
                let (low, high) = (halves(depth), halves(depth + usize::from(has_partner)));
                let mask = if has_partner { u32::MAX } else { 0 };
                vectorized!(
                    self.isa,
                    for ((word, &low), &high) in words.iter_mut().zip(low).zip(high) {
                        *word = u32::from(low) | ((u32::from(high) << 16) & mask);
                    }
                )
            } else {
                line(self.depth.start + step)
                    .load(self.isa, bytemuck::cast_slice_mut(&mut words[..width]));
            }
            vectorized!(
                self.isa,
                for (strip, words) in words.as_chunks::<STRIP>().0.iter().enumerate() {
                    target[strip * pitch + step * STRIP..][..STRIP].copy_from_slice(words);
                }
            )
        }
    }
}

/// Prefetches evenly spaced runs of bytes, a few cache lines at a time.
struct Lookahead {
    run: *const u8,
    offset: usize,
    length: usize,
    pitch: usize,
}

impl Lookahead {
    fn new(run: *const u8, length: usize, pitch: usize) -> Self {
        Self { run, offset: 0, length, pitch }
    }

    #[inline(always)]
    fn fetch(&mut self, cache_lines: usize) {
        for _ in 0..cache_lines {
            prefetch(self.run.wrapping_add(self.offset));
            self.offset += 64;
            if self.offset >= self.length {
                (self.run, self.offset) = (self.run.wrapping_add(self.pitch), 0);
            }
        }
    }
}

/// Transposes a square of 16 cache lines into rows of `target` that are `pitch` words apart.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
fn transpose<'a, S: Simd>(
    simd: S,
    line: impl Fn(usize) -> &'a [u8; 64],
    target: &mut [u32],
    pitch: usize,
) {
    let (lanes, target) = (S::u32s::LEN, &mut target[..(STRIP - 1) * pitch + STRIP]);
    for top in (0..STRIP / lanes).map(|block| block * lanes) {
        for left in (0..STRIP / lanes).map(|block| block * lanes) {
            let mut vectors = [S::u32s::splat(simd, 0); STRIP];
            for lane in 0..lanes {
                vectors[lane] =
                    S::u8s::from_slice(simd, &line(top + lane)[4 * left..][..4 * lanes]).bitcast();
            }
            // Each perfect shuffle rotates the bits of (row, column) by one.
            for _ in 0..lanes.ilog2() {
                let before = vectors;
                for pair in 0..lanes / 2 {
                    (vectors[2 * pair], vectors[2 * pair + 1]) =
                        before[pair].interleave(before[pair + lanes / 2]);
                }
            }
            for lane in 0..lanes {
                vectors[lane].store_slice(&mut target[(left + lane) * pitch + top..][..lanes]);
            }
        }
    }
}
