//! One thread's share of a product: packs it, multiplies it, and hands over each row of sums.

use std::{cell::RefCell, ops::Range};

use moeloom_core::DType;

use super::{
    pack::{BLOCK_STEPS, Factor, LEFT_PITCH, Packer, STRIP, Strips},
    tile::{PANEL, TILE_ROWS, Tile},
};
use crate::cpu::Isa;

/// Rows of a left side that is transposed while it is packed: whole tiles and whole cache lines.
pub(super) const TRANSPOSED_ROWS: usize = 96;

/// How a dtype is multiplied.
#[derive(Clone, Copy)]
pub(super) struct Arithmetic {
    pub isa: Isa,
    paired: bool,
}

impl Arithmetic {
    pub(super) fn new(isa: Isa, dtype: DType) -> Self {
        Self { isa, paired: dtype == DType::BF16 && isa.multiplies_bf16() }
    }

    /// The depth that is summed from 0 before it joins the total. It is fixed, as bits depend on it.
    pub(super) fn block_depth(self) -> usize {
        BLOCK_STEPS << usize::from(self.paired)
    }
}

/// `left · right` over some rows and columns and the whole depth.
pub(super) struct Block<'a> {
    pub left: Factor<'a>,
    /// One right side, or two that an epilogue needs together.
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
fn aligned(buffer: &mut Vec<u32>, length: usize) -> &mut [u32] {
    if buffer.len() < length + STRIP {
        *buffer = vec![0; length + STRIP];
    }
    let start = buffer.as_ptr().addr().wrapping_neg() % 64 / 4;
    &mut buffer[start..][..length]
}

impl Block<'_> {
    /// Calls `epilogue` with each row and its sums. Each right side takes an equal part of the
    /// sums, and its columns start that part.
    pub(super) fn multiply(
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
                self.multiply_depth(
                    arithmetic,
                    buffers,
                    depth,
                    [index == 0, index + 1 == count],
                    epilogue,
                );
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

    fn multiply_depth(
        &self,
        Arithmetic { isa, paired }: Arithmetic,
        buffers: &mut Buffers,
        depth: Range<usize>,
        [first, last]: [bool; 2],
        epilogue: &mut dyn FnMut(usize, &mut [f32]),
    ) {
        let columns = self.padded_columns();
        let staging = aligned(&mut buffers.staging, columns.max(STRIP * LEFT_PITCH));
        let mut packer = Packer { isa, paired, depth, staging };
        let side_words = packer.strip_words(self.columns.len());
        let words = aligned(&mut buffers.right, self.right.len() * side_words);
        for (&side, target) in self.right.iter().zip(words.chunks_mut(side_words)) {
            packer.strips(side, self.columns.clone(), target);
        }
        let right = Strips { words, columns, steps: packer.steps(), pitch: packer.strip_pitch() };

        let height = if self.left.along_depth { TILE_ROWS } else { TRANSPOSED_ROWS };
        let left = aligned(&mut buffers.left, height * LEFT_PITCH);
        let spare = aligned(&mut buffers.spare, packer.strip_words(height));
        // Sums that need no later block go straight to the epilogue, from the first-level cache.
        let kept_rows =
            if first && last { TILE_ROWS } else { self.rows.len().next_multiple_of(TILE_ROWS) };
        let all_sums: &mut [f32] =
            bytemuck::cast_slice_mut(aligned(&mut buffers.sums, kept_rows * columns));
        for top in self.rows.clone().step_by(height) {
            let group = top..self.rows.end.min(top + height);
            packer.rows(self.left, group.clone(), spare, left);
            for row in group.clone().step_by(TILE_ROWS) {
                let sums = &mut all_sums[(row - self.rows.start) % kept_rows * columns..];
                let sums = &mut sums[..TILE_ROWS.min(group.end - row) * columns];
                let left = &left[(row - top) * LEFT_PITCH..];
                Tile { left, right: &right, sums, accumulate: !first }.multiply(isa, paired);
                if last {
                    (row..)
                        .zip(sums.chunks_mut(columns))
                        .for_each(|(row, sums)| epilogue(row, sums));
                }
            }
        }
    }
}
