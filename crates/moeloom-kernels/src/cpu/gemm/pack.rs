//! Copies blocks of operands into the layouts of the multiply loop.
//!
//! Both layouts hold 32-bit *words*: an `f32`, or two `bf16` that are neighbours in depth. The
//! left side is rows of words. The right side is *strips* of 16 columns, a cache line for each word
//! of depth. Either can be made from memory that is dense in depth or dense across it.

use std::ops::Range;

use super::{
    lanes::{Lanes, Singles},
    lookahead::Lookahead,
};
use crate::cpu::{Isa, isa::prefetch, lines::Line, vectorized};

/// The words in a cache line.
pub(super) const STRIP: usize = 16;
/// The most columns in a tile. Packed blocks and their sums are padded to a multiple of it.
pub(super) const PANEL: usize = 4 * STRIP;
/// The most words of depth in a block.
pub(super) const BLOCK_STEPS: usize = 512;
/// The odd line keeps neighbouring rows out of each other's cache sets.
pub(super) const LEFT_PITCH: usize = BLOCK_STEPS + STRIP;
/// How far ahead lines that run across the depth are prefetched.
const LINES_AHEAD: usize = 16;

/// One side of a product. Its *outer* index is the output's row or column.
#[derive(Clone, Copy)]
pub(crate) struct Factor<'a> {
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

    /// The words that `columns` columns take as strips.
    pub(super) fn strip_words(&self, columns: usize) -> usize {
        columns.next_multiple_of(PANEL) / STRIP * self.strip_pitch()
    }

    /// This block of a line that runs along the depth.
    pub(super) fn run<'f>(&self, factor: Factor<'f>, outer: usize) -> &'f [u8] {
        (factor.at)(outer, self.depth.start).dense_bytes(self.depth.len())
    }

    /// Whether a [`Packer::run`] is whole cache lines of words as it lies.
    pub(super) fn is_words(&self, run: &[u8]) -> bool {
        run.len() == 4 * self.steps().next_multiple_of(STRIP)
            && (self.paired || run.len() == 4 * self.depth.len())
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
        self.spread(factor, rows.clone(), spare);
        let strips = spare.chunks(self.strip_pitch()).take(rows.len().div_ceil(STRIP));
        for (strip, target) in strips.zip(target.chunks_mut(STRIP * LEFT_PITCH)) {
            let squares = bytemuck::cast_slice::<u32, [u8; 64]>(strip).as_chunks::<STRIP>().0;
            vectorized!(self.isa, simd => for (index, square) in squares.iter().enumerate() {
                transpose(Singles(simd), |line| &square[line], &mut target[index * STRIP..], LEFT_PITCH);
            })
        }
    }

    /// Strips from lines that run along the depth. It prefetches `bursts` for each square of words.
    pub(super) fn transpose(
        &mut self,
        factor: Factor<'_>,
        columns: Range<usize>,
        target: &mut [u32],
        (lookahead, bursts): (&mut Lookahead<'_>, usize),
    ) {
        let squares = self.steps().div_ceil(STRIP);
        for (first, strip) in
            columns.clone().step_by(STRIP).zip(target.chunks_mut(self.strip_pitch()))
        {
            let column = |index: usize| (first + index).min(columns.end - 1);
            let runs: [&[u8]; STRIP] = if self.is_words(self.run(factor, first)) {
                std::array::from_fn(|index| self.run(factor, column(index)))
            } else {
                let staging = std::mem::take(&mut self.staging);
                for (column, target) in
                    (first..columns.end).zip(staging.chunks_mut(LEFT_PITCH).take(STRIP))
                {
                    self.words((factor.at)(column, self.depth.start), target);
                }
                self.staging = staging;
                std::array::from_fn(|index| {
                    bytemuck::cast_slice(&self.staging[index * LEFT_PITCH..])
                })
            };
            *lookahead = vectorized!(self.isa, simd => {
                let (lines, mut ahead) = (runs.map(|run| &run.as_chunks().0[..squares]), *lookahead);
                for square in 0..squares {
                    ahead.fetch(bursts);
                    transpose(Singles(simd), |line| &lines[line][square], &mut strip[square * STRIP * STRIP..], STRIP);
                }
                ahead
            });
        }
    }

    /// Strips from lines that run across the depth.
    pub(super) fn spread(&mut self, factor: Factor<'_>, columns: Range<usize>, target: &mut [u32]) {
        let (pitch, width, end) = (self.strip_pitch(), columns.len(), self.depth.end);
        let line = |depth: usize| (factor.at)(columns.start, depth);
        let fetched = |depth: usize| {
            let ahead = line((depth + LINES_AHEAD).min(end - 1)).dense_bytes(width);
            ahead.iter().step_by(64).for_each(|byte| prefetch(byte));
            line(depth)
        };
        for step in 0..self.steps() {
            let words = &mut self.staging[..width.next_multiple_of(STRIP)];
            if self.paired {
                let depth = self.depth.start + 2 * step;
                let halves =
                    |depth| bytemuck::cast_slice::<u8, u16>(fetched(depth).dense_bytes(width));
                let has_partner = depth + 1 < end;
                let (low, high) = (halves(depth), halves(depth + usize::from(has_partner)));
                let mask = if has_partner { u32::MAX } else { 0 };
                vectorized!(
                    self.isa,
                    for ((word, &low), &high) in words.iter_mut().zip(low).zip(high) {
                        *word = u32::from(low) | ((u32::from(high) << 16) & mask);
                    }
                )
            } else {
                fetched(self.depth.start + step)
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
}

/// Transposes a square of 16 cache lines into rows of `target` that are `pitch` words apart.
#[inline(always)]
fn transpose<'a, L: Lanes>(
    lanes: L,
    line: impl Fn(usize) -> &'a [u8; 64],
    target: &mut [u32],
    pitch: usize,
) {
    let target = bytemuck::cast_slice_mut(&mut target[..(STRIP - 1) * pitch + STRIP]);
    for top in (0..STRIP / L::COUNT).map(|block| block * L::COUNT) {
        for left in (0..STRIP / L::COUNT).map(|block| block * L::COUNT) {
            let vectors = lanes.transposed(
                #[inline(always)]
                |lane| lanes.load(&line(top + lane)[4 * left..]),
            );
            for (lane, &vector) in vectors[..L::COUNT].iter().enumerate() {
                lanes.store(vector, &mut target[(left + lane) * pitch + top..]);
            }
        }
    }
}
