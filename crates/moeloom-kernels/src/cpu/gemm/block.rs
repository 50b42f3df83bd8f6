//! One thread's share of a product: packs it, multiplies it, and hands over each row of sums.

use std::{cell::RefCell, marker::PhantomData, ops::Range};

use moeloom_core::DType;

use super::{
    lanes::{Kernel, TILE_ROWS},
    lookahead::{BURST, Lookahead},
    pack::{BLOCK_STEPS, Factor, LEFT_PITCH, PANEL, Packer, STRIP, Strips},
    tile::{Runs, Tile},
};
use crate::cpu::{Isa, convert::with_format};

/// Rows of a left side that is transposed while it is packed: whole tiles and whole cache lines.
pub(super) const TRANSPOSED_ROWS: usize = 96;

/// Rows that are multiplied by each panel of weights as it is packed, while the next is fetched.
pub(super) const LEADING_ROWS: usize = 6 * TILE_ROWS;

/// How a dtype is multiplied.
#[derive(Clone, Copy)]
pub(crate) struct Arithmetic {
    pub isa: Isa,
    /// Whether words hold two `bf16`.
    pub paired: bool,
}

impl Arithmetic {
    pub(crate) fn new(isa: Isa, dtype: DType) -> Self {
        Self { isa, paired: dtype == DType::BF16 && isa.multiplies_bf16() }
    }

    /// The depth that is summed from 0 before it joins the total. It is fixed, as bits depend on it.
    pub(super) fn block_depth(self) -> usize {
        BLOCK_STEPS << usize::from(self.paired)
    }
}

/// `left · right` over some rows and columns and the whole depth.
pub(crate) struct Block<'a> {
    pub left: Factor<'a>,
    /// One right side, or two that an epilogue needs together. Lines along the depth are evenly spaced.
    pub right: &'a [Factor<'a>],
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    /// The depth, in pieces that no line along it crosses.
    pub depth: &'a [Range<usize>],
}

#[derive(Default)]
struct Buffers {
    left: Vec<u32>,
    right: Vec<u32>,
    spare: Vec<u32>,
    staging: Vec<u32>,
    sums: Vec<u32>,
}

thread_local! {
    /// A few megabytes at most. Allocating them for each block would cost more than small products.
    static BUFFERS: RefCell<Buffers> = RefCell::default();
}

/// `length` words that start on a cache line, with unspecified contents.
pub(super) fn aligned(buffer: &mut Vec<u32>, length: usize) -> &mut [u32] {
    if buffer.len() < length + STRIP {
        *buffer = vec![0; length + STRIP];
    }
    let start = buffer.as_ptr().addr().wrapping_neg() % 64 / 4;
    &mut buffer[start..][..length]
}

impl Block<'_> {
    /// Calls `epilogue` with each row and its sums. Each right side takes an equal part of the
    /// sums, and its columns start that part.
    pub(crate) fn multiply(
        &self,
        arithmetic: Arithmetic,
        epilogue: &mut dyn FnMut(usize, &mut [f32]),
    ) {
        let step = arithmetic.block_depth();
        let blocks = self.depth.iter().flat_map(|piece| {
            piece.clone().step_by(step).map(move |start| start..piece.end.min(start + step))
        });
        let count = blocks.clone().count();
        BUFFERS.with_borrow_mut(|buffers| {
            for (index, depth) in blocks.enumerate() {
                let columns = self.padded_columns();
                // Sums that need no later block go to the epilogue from the first-level cache.
                let kept_rows = if count == 1 { LEADING_ROWS } else { self.rows.len() };
                let staging = aligned(&mut buffers.staging, columns.max(STRIP * LEFT_PITCH));
                let packer =
                    Packer { isa: arithmetic.isa, paired: arithmetic.paired, depth, staging };
                let pass = Pass {
                    block: self,
                    left: aligned(&mut buffers.left, TRANSPOSED_ROWS * LEFT_PITCH),
                    right: aligned(&mut buffers.right, packer.strip_words(columns)),
                    spare: aligned(&mut buffers.spare, packer.strip_words(TRANSPOSED_ROWS)),
                    sums: bytemuck::cast_slice_mut(aligned(&mut buffers.sums, kept_rows * columns)),
                    packer,
                    first: index == 0,
                    last: index + 1 == count,
                };
                pass.run(epilogue);
            }
            if count == 0 {
                let sums =
                    bytemuck::cast_slice_mut(aligned(&mut buffers.sums, self.padded_columns()));
                for row in self.rows.clone() {
                    sums.fill(0.0);
                    epilogue(row, sums);
                }
            }
        });
    }

    fn padded_columns(&self) -> usize {
        self.right.len() * self.columns.len().next_multiple_of(PANEL)
    }
}

/// A block's work on one block of depth.
struct Pass<'a, 'b> {
    block: &'a Block<'b>,
    packer: Packer<'a>,
    left: &'a mut [u32],
    right: &'a mut [u32],
    spare: &'a mut [u32],
    sums: &'a mut [f32],
    first: bool,
    last: bool,
}

impl Pass<'_, '_> {
    fn run(mut self, epilogue: &mut dyn FnMut(usize, &mut [f32])) {
        let (block, width, last) = (self.block, self.block.padded_columns(), self.last);
        let mut finish = |rows: Range<usize>, sums: &mut [f32]| {
            if last {
                rows.zip(sums.chunks_mut(width)).for_each(|(row, sums)| epilogue(row, sums));
            }
        };
        let mut rest = block.rows.clone();
        if block.right[0].along_depth {
            let leading = rest.start..rest.end.min(rest.start + LEADING_ROWS);
            rest.start = leading.end;
            self.packer.rows(block.left, leading.clone(), self.spare, self.left);
            self.stream(leading.len());
            finish(leading, self.sums);
        } else {
            let targets = self.right.chunks_mut(self.packer.strip_words(block.columns.len()));
            for (&side, target) in block.right.iter().zip(targets) {
                self.packer.spread(side, block.columns.clone(), target);
            }
        }

        let Self { mut packer, left, right, spare, sums, first, .. } = self;
        let right = Strips {
            words: right,
            columns: width,
            steps: packer.steps(),
            pitch: packer.strip_pitch(),
        };
        let height = if block.left.along_depth { TILE_ROWS } else { TRANSPOSED_ROWS };
        for top in rest.step_by(height) {
            let end = block.rows.end.min(top + height);
            packer.rows(block.left, top..end, spare, left);
            let next: [&[u8]; TILE_ROWS] = std::array::from_fn(|index| {
                let is_next = block.left.along_depth && end + index < block.rows.end;
                if is_next { packer.run(block.left, end + index) } else { &[] }
            });
            let ahead = &mut Lookahead::new(&next[..next.partition_point(|run| !run.is_empty())]);
            for row in (top..end).step_by(TILE_ROWS) {
                let sums =
                    &mut sums[if first && last { 0 } else { (row - block.rows.start) * width }..];
                let (left, rows) = (&left[(row - top) * LEFT_PITCH..], end - row);
                Tile { left, right, rows, sums, sums_pitch: width, accumulate: !first, ahead }
                    .run(packer.isa, packer.paired);
                finish(row..end.min(row + TILE_ROWS), sums);
            }
        }
    }

    /// Multiplies the leading `rows` by right sides that lie along the depth, and leaves those
    /// packed if there are more rows.
    fn stream(&mut self, rows: usize) {
        let Self { block, packer, left, .. } = self;
        let (sums_pitch, accumulate, columns) =
            (block.padded_columns(), !self.first, &block.columns);
        let (isa, paired, steps, pitch) =
            (packer.isa, packer.paired, packer.steps(), packer.strip_pitch());
        // A run for each column of the sums, up to the last strip that has a real one.
        let side_width = columns.len().next_multiple_of(PANEL);
        let count = sums_pitch - side_width + columns.len().next_multiple_of(STRIP);
        let source =
            |column: usize| (block.right[column / side_width], columns.start + column % side_width);
        let mut runs = Vec::with_capacity(sums_pitch);
        for side in block.right {
            let [first, second] = [0, 1].map(|index| {
                (side.at)((columns.start + index).min(columns.end - 1), packer.depth.start)
            });
            let run = first.dense_runs(second, packer.depth.len());
            runs.extend((0..side_width).map(|index| run(index.min(columns.len() - 1))));
        }
        runs.truncate(count);
        let ahead = &mut Lookahead::new(&runs);
        ahead.fetch(STRIP * runs[0].len().div_ceil(64 * BURST));
        let stored = (block.right[0].at)(columns.start, packer.depth.start).dtype();
        let dtype = if paired { DType::F32 } else { stored };
        if rows <= TILE_ROWS && runs[0].len() == dtype.size() * steps.next_multiple_of(STRIP) {
            let sums = &mut *self.sums;
            return with_format!(dtype, F => {
                let right = Runs::<F>(&runs, PhantomData);
                Tile { left, right, rows, sums, sums_pitch, accumulate, ahead }.run(isa, paired)
            });
        }

        // Each of the first tiles prefetches a quarter of the next panel, and packing does the rest.
        let fetching_tiles = rows.div_ceil(TILE_ROWS).min(STRIP / BURST);
        for column in (0..sums_pitch).step_by(PANEL) {
            // Panels that no later row needs take turns in one place, which stays in the cache.
            let words = &mut self.right
                [if rows == block.rows.len() { 0 } else { column / STRIP * pitch }..];
            let ((side, start), bursts) =
                (source(column), STRIP / BURST - if column == 0 { 0 } else { fetching_tiles });
            packer.transpose(side, start..columns.end.min(start + PANEL), words, (ahead, bursts));
            let right = Strips { words, columns: PANEL, steps, pitch };
            for row in (0..rows).step_by(TILE_ROWS) {
                let (left, sums) =
                    (&left[row * LEFT_PITCH..], &mut self.sums[row * sums_pitch + column..]);
                let ahead = if row / TILE_ROWS < fetching_tiles {
                    &mut *ahead
                } else {
                    &mut Lookahead::default()
                };
                Tile { left, right, rows: rows - row, sums, sums_pitch, accumulate, ahead }
                    .run(isa, paired);
            }
        }
    }
}
