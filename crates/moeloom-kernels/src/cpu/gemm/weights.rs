//! The weights of a product as lines of floats: in place if they are plain, and otherwise decoded.

use std::ops::Range;

use moeloom_core::{DType, FP8_SCALE_BLOCK, Quantization, Result, WeightsRef};

use super::{block::aligned, pack::STRIP};
use crate::cpu::{
    Isa,
    convert::{Format, with_format},
    lines::{Input, Line},
    quantized::{Matrix, Stored, floats::decode, fp8::decode_halves},
    vectorized,
};

/// Borrowed weights `[G,·,·]`.
pub(super) enum Weights<'a> {
    Plain(Input<'a>),
    Quantized(Stored<'a>),
}

/// Part of one group's matrix, read along its rows or its columns.
pub(super) enum Window<'a> {
    Plain {
        values: &'a Input<'a>,
        group: usize,
    },
    /// Rows that are `pitch` elements apart, from the element at `corner` on.
    Decoded {
        first: Line<'a>,
        corner: [usize; 2],
        pitch: usize,
    },
}

impl<'a> Weights<'a> {
    pub(super) fn new(weights: WeightsRef<'a>) -> Result<Self> {
        match weights {
            WeightsRef::Plain(tensor) => Input::new(tensor).map(Self::Plain),
            WeightsRef::Quantized(tensor) => Stored::new(tensor).map(Self::Quantized),
        }
    }

    pub(super) fn quantized(&self) -> Option<&Stored<'a>> {
        if let Self::Quantized(stored) = self { Some(stored) } else { None }
    }

    /// The indices `range` of `axis`, which is 1 or 2, in one group. Quantised weights are rounded
    /// to `dtype` into `buffer`.
    pub(super) fn window<'b>(
        &'b self,
        (isa, dtype): (Isa, DType),
        group: usize,
        (axis, range): (usize, Range<usize>),
        buffer: &'b mut Vec<u32>,
    ) -> Window<'b> {
        let stored = match self {
            Self::Plain(values) => return Window::Plain { values, group },
            Self::Quantized(stored) => stored,
        };
        let ([height, width], block) = (
            stored.extents(),
            match stored.format() {
                Quantization::Fp8 => FP8_SCALE_BLOCK,
                format => format.block_elements(),
            },
        );
        let blocks = range.start / block * block..range.end.next_multiple_of(block).min(width);
        let (rows, columns) = if axis == 1 { (range, 0..width) } else { (0..height, blocks) };
        // The odd cache line keeps neighbouring rows out of each other's sets.
        let words = (columns.len() * dtype.size()).div_ceil(4).next_multiple_of(STRIP) + STRIP;
        let (target, pitch) = (aligned(buffer, rows.len() * words), 4 * words / dtype.size());
        let corner = [rows.start, columns.start];
        if height > 0 && width > 0 {
            round_into((isa, dtype), stored.matrix(group), (rows, columns), (target, pitch));
        }
        Window::Decoded { first: Line::dense(bytemuck::cast_slice(target), dtype), corner, pitch }
    }
}

/// Rounds `rows` and `columns` to `dtype`, into rows of `target` that are `pitch` elements apart.
fn round_into(
    (isa, dtype): (Isa, DType),
    matrix: Matrix<'_>,
    (rows, columns): (Range<usize>, Range<usize>),
    (target, pitch): (&mut [u32], usize),
) {
    if matrix.format == Quantization::Fp8 && dtype != DType::F32 {
        let target = (bytemuck::cast_slice_mut(target), pitch);
        return decode_halves((isa, dtype), matrix, (rows, columns), target);
    }
    let first = columns.start;
    let store = &mut |row: usize, column: usize, values: &[f32]| {
        with_format!(dtype, F => {
            let line = &mut bytemuck::cast_slice_mut(target)[row * pitch + column - first..][..values.len()];
            vectorized!(isa, for (bits, &value) in line.iter_mut().zip(values) {
                *bits = F::narrow(value);
            })
        })
    };
    decode(isa, matrix, (rows.len(), &|row| rows.start + row), columns, store);
}

impl<'a> Window<'a> {
    /// The elements along `axis` from one on. Decoded weights are read only along axis 2.
    #[inline]
    pub(super) fn line(&self, [row, column]: [usize; 2], axis: usize) -> Line<'a> {
        match *self {
            Self::Plain { values, group } => values.line([group, row, column], axis),
            Self::Decoded { first, corner, pitch } => {
                first.skip((row - corner[0]) * pitch + column - corner[1])
            }
        }
    }
}
