//! Activations in 8 bits, with a scale for each group of 32.

use bytemuck::{Pod, Zeroable};
use fearless_simd::{Simd, f32x16, i32x16, prelude::*};
use moeloom_core::{DType, Device, HostSlice, Result, Tensor};

use super::formats::{GROUP, STEPS};
use crate::cpu::{
    Isa,
    lines::{Input, Output},
    parallel::for_each_row,
    vectorized,
};

/// [`GROUP`] activations, each `scale` times a byte in ±127.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ByteGroup {
    pub(super) values: [u32; STEPS],
    pub(super) scale: f32,
    /// The sum of the activations, which multiplies the weights' bias.
    pub(super) sum: f32,
    /// −32 times the sum of each half's bytes, and −128 times the sum of all. A dot product with
    /// weights that are stored above such a zero starts from these.
    pub(super) corrections: [i32; 3],
}

/// Rows of [`ByteGroup`]s, borrowed from what [`quantize`] gives.
pub(crate) struct ByteRows<'a> {
    words: HostSlice<'a, u32>,
    width: usize,
}

impl<'a> ByteRows<'a> {
    pub(crate) fn new(groups: &'a Tensor) -> Result<Self> {
        Ok(Self { words: groups.host()?, width: groups.shape()[1] })
    }

    pub(crate) fn row(&self, row: usize) -> &[ByteGroup] {
        bytemuck::cast_slice(&self.words[row * self.width..][..self.width])
    }
}

/// The first `rows` rows of `values [·,K]` as rows of [`ByteGroup`]s. K is whole groups.
pub(crate) fn quantize(isa: Isa, values: &Tensor, rows: usize) -> Result<Tensor> {
    let (input, width) = (Input::new(values)?, values.shape()[1]);
    let words = width / GROUP * size_of::<ByteGroup>() / 4;
    let groups = Tensor::empty(&[rows, words], DType::U32, &Device::cpu())?;
    for_each_row([Output::new(&groups)?], 2 * width, width, |row, [mut line], scratch| {
        let values = input.row(row).widened(isa, scratch).as_chunks().0;
        let groups: &mut [ByteGroup] = bytemuck::cast_slice_mut(line.as_slice::<u32>());
        vectorized!(isa, simd => for (group, values) in groups.iter_mut().zip(values) {
            *group = quantize_group(simd, values);
        })
    });
    Ok(groups)
}

/// A NaN or an infinity gives a scale that makes every product NaN.
#[inline(always)]
fn quantize_group<S: Simd>(simd: S, values: &[f32; GROUP]) -> ByteGroup {
    /// Adding it rounds to a whole number, which lands in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    /// Below this the inverse of the scale would overflow, so the group counts as 0.
    const SMALLEST: f32 = 1e-35;
    let halves = [f32x16::from_slice(simd, &values[..16]), f32x16::from_slice(simd, &values[16..])];
    // As integers, NaN is the largest magnitude of all.
    let magnitudes = [halves[0].abs().bitcast::<i32x16<S>>(), halves[1].abs().bitcast()];
    let largest = f32::from_bits(magnitudes[0].max(magnitudes[1]).reduce_max() as u32);
    let (scale, inverse) =
        if largest < SMALLEST { (0.0, 0.0) } else { (largest / 127.0, 127.0 / largest) };
    let (mut bytes, mut sums) = ([0u8; GROUP], [0i32; 2]);
    for half in 0..2 {
        let rounded = (halves[half] * inverse + ROUNDER).bitcast::<i32x16<S>>();
        let whole = (rounded << 24) >> 24;
        sums[half] = whole.reduce_sum();
        for lane in 0..16 {
            bytes[16 * half + lane] = whole[lane] as u8;
        }
    }
    let (scale, sum) = (if scale.is_finite() { scale } else { f32::NAN }, sums[0] + sums[1]);
    let corrections = [-32 * sums[0], -32 * sums[1], -128 * sum];
    ByteGroup { values: bytemuck::cast(bytes), scale, sum: scale * sum as f32, corrections }
}
