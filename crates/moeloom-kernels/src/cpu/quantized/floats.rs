//! Quantised weights as rows of `f32`, with the bits of their formats' definitions.

use std::{marker::PhantomData, ops::Range};

use fearless_simd::prelude::*;
use moeloom_core::{FP8_SCALE_BLOCK, Quantization};

use super::{
    Matrix,
    formats::{Decoder, GROUP, Group, STEPS, Sink, byte, with_decoder},
    vectors::{ByteSimd, MOST_LANES, Strip},
};
use crate::cpu::{
    Isa,
    gemm::lanes::{Lanes, Singles},
    isa::prefetch,
    vectorized,
};

/// The weights of a row that are decoded at a time: whole blocks of every format.
const PIECE: usize = 256;

/// Takes the number of a row among those asked for, a column, and the values from there on.
pub(crate) type Receiver<'a> = dyn FnMut(usize, usize, &[f32]) + 'a;

/// Decodes `columns`, which are whole blocks, of the rows `row(0)` to `row(count - 1)`.
pub(crate) fn decode(
    isa: Isa,
    matrix: Matrix<'_>,
    (count, row): (usize, &dyn Fn(usize) -> usize),
    columns: Range<usize>,
    receiver: &mut Receiver<'_>,
) {
    let job = Decoding { matrix, count, row, columns, receiver };
    match matrix.format {
        Quantization::Fp8 => vectorized!(isa, job.fp8()),
        format => with_decoder!(format, D => vectorized!(isa, simd => job.integers::<_, D>(simd))),
    }
}

struct Decoding<'a, 'b> {
    matrix: Matrix<'a>,
    count: usize,
    row: &'a dyn Fn(usize) -> usize,
    columns: Range<usize>,
    receiver: &'a mut Receiver<'b>,
}

impl<'a> Decoding<'a, '_> {
    /// The bytes of a row among those asked for, or of the last.
    fn bytes(&self, index: usize) -> &'a [u8] {
        self.matrix.row((self.row)(index.min(self.count - 1)))
    }

    #[inline(always)]
    fn fp8(self) {
        let mut values = [0.0; 4 * PIECE];
        for index in 0..self.count {
            let (bytes, later) = (self.bytes(index), self.bytes(index + 4));
            let scales = self.matrix.scales((self.row)(index));
            for start in self.columns.clone().step_by(values.len()) {
                let end = self.columns.end.min(start + values.len());
                let mut at = start;
                while at < end {
                    let (block, scale) = (at / FP8_SCALE_BLOCK, scales[at / FP8_SCALE_BLOCK]);
                    let stop = end.min((block + 1) * FP8_SCALE_BLOCK);
                    later[at..stop].iter().step_by(64).for_each(|byte| prefetch(byte));
                    for (value, &bits) in values[at - start..].iter_mut().zip(&bytes[at..stop]) {
                        *value = e4m3(bits) * scale;
                    }
                    at = stop;
                }
                (self.receiver)(index, start, &values[..end - start]);
            }
        }
    }

    #[inline(always)]
    fn integers<S: ByteSimd, D: Decoder>(self, simd: S) {
        let (lanes, format) = (S::u32s::LEN, D::FORMAT);
        let offset = |column: usize| column / format.block_elements() * format.block_bytes();
        let rows = &mut [[0.0; PIECE]; MOST_LANES];
        for first in (0..self.count).step_by(lanes) {
            let strip = Strip::new::<S>(|lane| self.bytes(first + lane));
            for start in self.columns.clone().step_by(PIECE) {
                let length = PIECE.min(self.columns.end - start);
                let sink = &mut Transposer { simd, rows, column: 0, decoder: PhantomData::<D> };
                D::range(simd, &strip, (start, length), sink);
                for index in first..self.count.min(first + lanes) {
                    let later = &self.bytes(index + lanes)[offset(start)..offset(start + length)];
                    later.iter().step_by(64).for_each(|byte| prefetch(byte));
                    (self.receiver)(index, start, &rows[index - first][..length]);
                }
            }
        }
    }
}

/// The value of an e4m3 byte, which has no infinities and one NaN of each sign.
#[inline(always)]
pub(super) fn e4m3(bits: u8) -> f32 {
    let magnitude = i32::from(bits & 0x7F);
    let widened = match magnitude {
        ..8 => (magnitude as f32 / 512.0).to_bits(),
        0x7F => f32::NAN.to_bits(),
        _ => ((magnitude + ((127 - 7) << 3)) << 20) as u32,
    };
    f32::from_bits(widened | (u32::from(bits & 0x80) << 24))
}

/// Scales each group, and stores it with a row for each lane.
struct Transposer<'a, S, D> {
    simd: S,
    rows: &'a mut [[f32; PIECE]; MOST_LANES],
    column: usize,
    decoder: PhantomData<D>,
}

impl<S: ByteSimd, D: Decoder> Sink<S> for Transposer<'_, S, D> {
    #[inline(always)]
    fn take(&mut self, group: &Group<S>) {
        let (vectors, lanes) = (Singles(self.simd), S::u32s::LEN);
        let mut columns = [[0.0f32; MOST_LANES]; GROUP];
        for step in 0..STEPS {
            for index in 0..4 {
                let value = byte::<S>(group.values[step], index, D::SIGNED) - D::ZERO as f32;
                let scaled = group.scales[step * D::PARTS / STEPS] * value;
                let weight = if D::HAS_BIAS { scaled + group.bias } else { scaled };
                vectors.store(weight, &mut columns[4 * step + index]);
            }
        }
        for first in (0..GROUP / lanes).map(|square| square * lanes) {
            let rows = vectors.transposed(
                #[inline(always)]
                |lane| vectors.load(bytemuck::cast_slice(&columns[first + lane])),
            );
            for lane in 0..lanes {
                vectors.store(rows[lane], &mut self.rows[lane][self.column + first..]);
            }
        }
        self.column += GROUP;
    }
}
