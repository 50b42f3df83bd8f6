//! The weights of a product as lines of floats: in place if they are plain, and otherwise decoded.

use std::ops::Range;

use moeloom_core::{DType, Result, WeightsRef};

use super::{block::aligned, pack::STRIP};
use crate::cpu::{
    Isa,
    convert::{Format, with_format},
    lines::{Input, Line},
    quantized::{Stored, floats::decode},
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
        let ([height, width], block) = (stored.extents(), stored.format().block_elements());
        let blocks = range.start / block * block..range.end.next_multiple_of(block);
        let (rows, columns) = if axis == 1 { (range, 0..width) } else { (0..height, blocks) };
        // The odd cache line keeps neighbouring rows out of each other's sets.
        let words = (columns.len() * dtype.size()).div_ceil(4).next_multiple_of(STRIP) + STRIP;
        let (target, pitch) = (aligned(buffer, rows.len() * words), 4 * words / dtype.size());
        let corner = [rows.start, columns.start];
        let store = &mut |row: usize, column: usize, values: &[f32]| {
            let start = row * pitch + column - corner[1];
            with_format!(dtype, F => {
                let line = &mut bytemuck::cast_slice_mut(target)[start..][..values.len()];
                vectorized!(isa, for (bits, &value) in line.iter_mut().zip(values) {
                    *bits = F::narrow(value);
                })
            })
        };
        if height > 0 && width > 0 {
            decode(isa, stored.matrix(group), (rows.len(), &|row| corner[0] + row), columns, store);
        }
        Window::Decoded { first: Line::dense(bytemuck::cast_slice(target), dtype), corner, pitch }
    }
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
