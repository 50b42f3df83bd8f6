//! Quantised weights: their rows, their decoders and what is done with the decoded values.
//!
//! A decoder in [`formats`] reads as many rows at once as a vector has lanes, a row in each lane,
//! and hands groups of 32 weights to a sink. The sinks in [`product`] multiply them as integers by
//! 8-bit [`activations`], and the one in [`floats`] turns them into rows of `f32`. FP8 weights
//! become 16-bit ones through the tables of [`fp8`].
#![allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

pub(super) mod activations;
pub(super) mod floats;
mod formats;
pub(super) mod fp8;
#[cfg(target_arch = "x86_64")]
pub(super) mod fp8_pairs;
pub(super) mod product;
mod stream;
mod vectors;

use std::ops::Range;

use fearless_simd::Simd;
use moeloom_core::{FP8_SCALE_BLOCK, HostSlice, Quantization, QuantizedTensor, Result};

use self::vectors::Strip;
use super::row_layout::RowLayout;

/// Borrowed quantised weights.
pub(crate) struct Stored<'a> {
    tensor: &'a QuantizedTensor,
    bytes: HostSlice<'a, u8>,
    scales: Option<HostSlice<'a, f32>>,
}

impl<'a> Stored<'a> {
    pub(crate) fn new(tensor: &'a QuantizedTensor) -> Result<Self> {
        let scales = tensor.scales().map(|scales| scales.host()).transpose()?;
        Ok(Self { tensor, bytes: tensor.data().host()?, scales })
    }

    pub(crate) fn format(&self) -> Quantization {
        self.tensor.format()
    }

    /// N and K.
    pub(crate) fn extents(&self) -> [usize; 2] {
        *self.tensor.shape().last_chunk().expect("quantised weights are matrices")
    }

    /// One of the matrices, which are numbered in row-major order and must not be empty.
    pub(crate) fn matrix(&self, index: usize) -> Matrix<'_> {
        let (data, [height, width]) = (self.tensor.data(), self.extents());
        let rows = data.shape().len() - 2;
        let (scales, scale_pitch) = match (&self.scales, self.tensor.scales()) {
            (Some(values), Some(scales)) => {
                let first = RowLayout::new(scales).offset(index * scales.shape()[rows]);
                (&values[first..], scales.strides()[rows])
            }
            _ => (&[][..], 0),
        };
        Matrix {
            format: self.format(),
            width,
            bytes: &self.bytes[RowLayout::new(data).offset(index * height)..],
            pitch: data.strides()[rows],
            row_bytes: data.shape()[rows + 1],
            scales,
            scale_pitch,
        }
    }
}

/// One matrix of quantised weights.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub format: Quantization,
    pub width: usize,
    bytes: &'a [u8],
    pitch: usize,
    row_bytes: usize,
    scales: &'a [f32],
    scale_pitch: usize,
}

impl<'a> Matrix<'a> {
    #[inline(always)]
    fn row(&self, row: usize) -> &'a [u8] {
        &self.bytes[row * self.pitch..][..self.row_bytes]
    }

    /// The FP8 scales of a row, from its first on.
    fn scales(&self, row: usize) -> &'a [f32] {
        &self.scales[row / FP8_SCALE_BLOCK * self.scale_pitch..]
    }
}

/// Some columns of a product, and the place for their sums.
pub(crate) struct Part<'a> {
    pub weights: Matrix<'a>,
    /// Rows of the weights, from a multiple of 64 on.
    pub columns: Range<usize>,
    /// A row for each row of the input, `pitch` apart, with room for the columns in multiples of 64.
    pub sums: &'a mut [f32],
    pub pitch: usize,
}

impl<'a> Part<'a> {
    /// The columns from `first` on. Lanes past the last repeat it.
    #[inline(always)]
    fn strip<S: Simd>(&self, first: usize) -> Strip<'a> {
        Strip::new::<S>(|lane| self.weights.row((first + lane).min(self.columns.end - 1)))
    }
}
