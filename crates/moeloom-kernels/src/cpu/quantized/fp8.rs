//! FP8 weights as 16-bit values. A block has one scale, so a table holds all its rounded weights.

use std::ops::Range;

use fearless_simd::{Simd, prelude::*, u8x64};
use moeloom_core::{DType, FP8_SCALE_BLOCK};

use super::{Matrix, floats::e4m3};
use crate::cpu::{Isa, convert::Format, isa::prefetch, vectorized};

/// How many rows ahead the weights are prefetched.
const ROWS_AHEAD: usize = 4;

/// The low and the high byte of each positive e4m3 value, times a block's scale and rounded.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(super) struct Table([[u8; 128]; 2]);

impl Table {
    #[inline(always)]
    fn new<F: Format<Bits = u16>>(scale: f32) -> Self {
        let mut planes = [[0; 128]; 2];
        for index in 0..128 {
            let bits = F::narrow(e4m3(index as u8) * scale);
            (planes[0][index], planes[1][index]) = (bits as u8, (bits >> 8) as u8);
        }
        Self(planes)
    }

    /// The low and the high bytes of 64 weights.
    #[inline(always)]
    pub(super) fn look_up<S: Simd>(&self, simd: S, weights: u8x64<S>) -> [u8x64<S>; 2] {
        let (mut planes, indices) = ([weights; 2], weights & 0x7F);
        for plane in 0..2 {
            let (first, second) = self.0[plane].split_at(64);
            planes[plane] = u8x64::from_slice(simd, first)
                .concat_swizzle_dyn(u8x64::from_slice(simd, second), indices);
        }
        [planes[0], planes[1] ^ (weights & 0x80)]
    }
}

/// The tables of the blocks that one row crosses in some columns.
pub(super) struct Tables<'a> {
    matrix: Matrix<'a>,
    dtype: DType,
    blocks: Range<usize>,
    /// The row of blocks that `tables` are for.
    band: Option<usize>,
    tables: Vec<Table>,
}

impl<'a> Tables<'a> {
    /// `dtype` is f16 or bf16.
    pub(super) fn new(matrix: Matrix<'a>, dtype: DType, columns: &Range<usize>) -> Self {
        let blocks = columns.start / FP8_SCALE_BLOCK..columns.end.div_ceil(FP8_SCALE_BLOCK);
        Self { matrix, dtype, tables: Vec::with_capacity(blocks.len()), blocks, band: None }
    }

    #[inline(always)]
    pub(super) fn of_row(&mut self, row: usize) -> &[Table] {
        if self.band.replace(row / FP8_SCALE_BLOCK) != self.band {
            self.tables.clear();
            for &scale in &self.matrix.scales(row)[self.blocks.clone()] {
                self.tables.push(match self.dtype {
                    DType::BF16 => Table::new::<half::bf16>(scale),
                    _ => Table::new::<half::f16>(scale),
                });
            }
        }
        &self.tables
    }
}

/// Rounds `rows` and `columns` to the 16-bit `dtype`, into rows of `target` that are `pitch` apart.
///
/// The columns start on a block of scales.
pub(crate) fn decode_halves(
    (isa, dtype): (Isa, DType),
    matrix: Matrix<'_>,
    (rows, columns): (Range<usize>, Range<usize>),
    (target, pitch): (&mut [u16], usize),
) {
    let mut tables = Tables::new(matrix, dtype, &columns);
    vectorized!(isa, simd => for (row, target) in rows.clone().zip(target.chunks_mut(pitch)) {
        let (tables, later) = (tables.of_row(row), matrix.row((row + ROWS_AHEAD).min(rows.end - 1)));
        let (whole, rest) = matrix.row(row)[columns.clone()].as_chunks::<64>();
        let (targets, rest_target) = target[..columns.len()].as_chunks_mut::<64>();
        for (index, (&weights, target)) in whole.iter().zip(targets).enumerate() {
            prefetch(later.as_ptr().wrapping_add(columns.start + 64 * index));
            *target = halves(simd, &tables[index / 2], weights);
        }
        if !rest.is_empty() {
            let mut weights = [0; 64];
            weights[..rest.len()].copy_from_slice(rest);
            rest_target.copy_from_slice(&halves(simd, &tables[whole.len() / 2], weights)[..rest.len()]);
        }
    })
}

#[inline(always)]
fn halves<S: Simd>(simd: S, table: &Table, weights: [u8; 64]) -> [u16; 64] {
    let [low, high] = table.look_up(simd, u8x64::simd_from(simd, weights));
    let (first, second) = low.interleave(high);
    bytemuck::cast([*first, *second])
}
