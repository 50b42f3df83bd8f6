//! The multiply loops: a few rows, whose sums stay in registers, against many columns.
//!
//! Each sum walks the depth in order in one lane, so both loops give the same bits at any shape.
#![allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use std::marker::PhantomData;

use super::{
    lanes::{Kernel, Lanes},
    lookahead::{BURST, Lookahead},
    pack::{LEFT_PITCH, PANEL, STRIP, Strips},
};
use crate::cpu::convert::Format;

/// `sums (+)= left · right` for a few rows.
pub(super) struct Tile<'a, 'b, Right> {
    /// Rows of words, [`LEFT_PITCH`] apart.
    pub left: &'a [u32],
    pub right: Right,
    pub rows: usize,
    /// A row of sums for each row of `left`, `sums_pitch` apart.
    pub sums: &'a mut [f32],
    pub sums_pitch: usize,
    pub accumulate: bool,
    pub ahead: &'a mut Lookahead<'b>,
}

impl<Right> Tile<'_, '_, Right> {
    #[inline(always)]
    fn finish<L: Lanes>(&mut self, lanes: L, row: usize, column: usize, mut sums: L::Vector) {
        let target = &mut self.sums[row * self.sums_pitch + column..];
        if self.accumulate {
            sums = lanes.add(sums, lanes.load(bytemuck::cast_slice(target)));
        }
        lanes.store(sums, target);
    }
}

/// Against packed strips. It prefetches a cache line for each step.
impl Kernel for Tile<'_, '_, Strips<'_>> {
    #[inline(always)]
    fn rows(&self) -> usize {
        self.rows
    }

    #[inline(always)]
    fn run_with<L: Lanes, const ROWS: usize>(mut self, lanes: L) {
        let vectors = if L::COUNT == STRIP || cfg!(target_arch = "aarch64") { 4 } else { 2 };
        let (left, Strips { words, columns, steps, pitch }) = (self.left, self.right);
        assert!(left.len() >= (ROWS - 1) * LEFT_PITCH + steps);
        assert!(
            columns.is_multiple_of(PANEL)
                && words.len() >= columns / STRIP * pitch
                && pitch >= steps * STRIP
        );
        let mut ahead = *self.ahead;
        for first in (0..columns).step_by(vectors * L::COUNT) {
            let mut sums = [[lanes.splat(0); 4]; ROWS];
            for step in 0..steps {
                if step % BURST == 0 {
                    ahead.fetch(1);
                }
                let mut right = [lanes.splat(0); 4];
                for vector in 0..vectors {
                    let column = first + vector * L::COUNT;
                    let start = column / STRIP * pitch + column % STRIP + step * STRIP;
                    // SAFETY: by the assertions, each strip has `steps` whole lines.
                    let words = unsafe { words.get_unchecked(start..start + L::COUNT) };
                    right[vector] = lanes.load(bytemuck::cast_slice(words));
                }
                for row in 0..ROWS {
                    // SAFETY: by the assertions, each row has `steps` words.
                    let left = lanes.splat(unsafe { *left.get_unchecked(row * LEFT_PITCH + step) });
                    for vector in 0..vectors {
                        sums[row][vector] =
                            lanes.multiply_add(left, right[vector], sums[row][vector]);
                    }
                }
            }
            for row in 0..ROWS {
                for vector in 0..vectors {
                    self.finish(lanes, row, first + vector * L::COUNT, sums[row][vector]);
                }
            }
        }
        *self.ahead = ahead;
    }
}

/// Whole strips of columns that lie along the depth, in whole squares. A word is an `F`, or two
/// paired `bf16` in the place of an `f32`.
pub(super) struct Runs<'a, F>(pub &'a [&'a [u8]], pub PhantomData<F>);

/// Weights that one tile alone will use are transposed in registers, since storing them packed
/// would take longer than reading them. It prefetches as much as it reads.
impl<F: Format> Kernel for Tile<'_, '_, Runs<'_, F>> {
    #[inline(always)]
    fn rows(&self) -> usize {
        self.rows
    }

    #[inline(always)]
    fn run_with<L: Lanes, const ROWS: usize>(mut self, lanes: L) {
        let (left, mut ahead, size) = (self.left, *self.ahead, size_of::<F::Bits>());
        for (index, columns) in self.right.0.chunks_exact(L::COUNT).enumerate() {
            let steps = columns.iter().map(|column| column.len()).min().unwrap_or(0) / size;
            let mut sums = [lanes.splat(0); ROWS];
            for step in (0..steps / L::COUNT).map(|square| square * L::COUNT) {
                if (step * L::COUNT * size).is_multiple_of(BURST * 64) {
                    ahead.fetch((L::COUNT * L::COUNT * size).div_ceil(BURST * 64));
                }
                let bytes = size * step..size * (step + L::COUNT);
                let right = lanes.transposed(
                    #[inline(always)]
                    |lane| {
                        // SAFETY: every column has `steps` words.
                        lanes.load_as::<F>(unsafe { columns[lane].get_unchecked(bytes.clone()) })
                    },
                );
                let left = &left[step..][..(ROWS - 1) * LEFT_PITCH + L::COUNT];
                for lane in 0..L::COUNT {
                    for row in 0..ROWS {
                        let left = lanes.splat(left[row * LEFT_PITCH + lane]);
                        sums[row] = lanes.multiply_add(left, right[lane], sums[row]);
                    }
                }
            }
            for row in 0..ROWS {
                self.finish(lanes, row, index * L::COUNT, sums[row]);
            }
        }
        *self.ahead = ahead;
    }
}
