//! Integer weights times 8-bit activations.
//!
//! A group's dot product is exact, and groups join a row's sum in order. So a row has the same bits
//! whether it meets the weights as they are decoded, or among other rows after they are stored.

use std::marker::PhantomData;

use fearless_simd::prelude::*;

use super::{
    Part,
    activations::ByteGroup,
    formats::{Decoder, GROUP, Group, STEPS, Sink, with_decoder},
    stream::Stream,
    vectors::ByteSimd,
};
use crate::cpu::{Isa, gemm::lanes::TILE_ROWS, vectorized};

/// The groups of depth that are decoded at a time. They fill half of a first-level cache.
const PANEL_GROUPS: usize = 16;
/// The most of [`ByteSimd::TILE_VECTORS`].
const VECTORS: usize = 2;

/// Multiplies `rows` by weights in an integer format.
pub(crate) fn multiply(isa: Isa, rows: &[&[ByteGroup]], part: Part<'_>) {
    with_decoder!(part.weights.format, D => match rows {
        [row] => vectorized!(isa, simd => part.one_row::<_, D>(simd, row)),
        _ => vectorized!(isa, simd => part.many_rows::<_, D>(simd, rows)),
    })
}

impl Part<'_> {
    #[inline(always)]
    fn one_row<S: ByteSimd, D: Decoder>(self, simd: S, row: &[ByteGroup]) {
        let lanes = S::u32s::LEN;
        let mut stream = Stream::new(&self.weights, &self.columns, lanes);
        for first in self.columns.clone().step_by(lanes) {
            let total = [[S::f32s::splat(simd, 0.0); VECTORS]];
            let mut sink = Dot { simd, row, total, stream, decoder: PhantomData::<D> };
            D::range(simd, &self.strip::<S>(first), (0, self.weights.width), &mut sink);
            sink.total[0][0].store_slice(&mut self.sums[first - self.columns.start..][..lanes]);
            stream = sink.stream;
        }
    }

    #[inline(always)]
    fn many_rows<S: ByteSimd, D: Decoder>(self, simd: S, rows: &[&[ByteGroup]]) {
        let (lanes, groups) = (S::u32s::LEN, self.weights.width / GROUP);
        let mut stream = Stream::new(&self.weights, &self.columns, S::TILE_VECTORS * lanes);
        let mut panel = [[Group::zero(simd); PANEL_GROUPS]; VECTORS];
        for first in self.columns.clone().step_by(S::TILE_VECTORS * lanes) {
            for start in (0..groups).step_by(PANEL_GROUPS) {
                let count = PANEL_GROUPS.min(groups - start);
                for (vector, places) in panel[..S::TILE_VECTORS].iter_mut().enumerate() {
                    let mut sink =
                        Keep { places: places.iter_mut(), stream, decoder: PhantomData::<D> };
                    let strip = &self.strip::<S>(first + vector * lanes);
                    D::range(simd, strip, (start * GROUP, count * GROUP), &mut sink);
                    stream = sink.stream;
                }
                for (index, rows) in rows.chunks(TILE_ROWS).enumerate() {
                    let corner = index * TILE_ROWS * self.pitch + first - self.columns.start;
                    let (sums, pitch) = (&mut self.sums[corner..], self.pitch);
                    let tile = Tile { simd, rows, panel: &panel, start, count, sums, pitch };
                    match rows.len() {
                        1 => tile.run::<D, 1>(),
                        2 => tile.run::<D, 2>(),
                        3 => tile.run::<D, 3>(),
                        4 => tile.run::<D, 4>(),
                        5 => tile.run::<D, 5>(),
                        _ => tile.run::<D, TILE_ROWS>(),
                    }
                }
            }
        }
    }
}

/// Prefetches as many bytes as one group of each lane takes.
#[inline(always)]
fn keep_pace<S: ByteSimd, D: Decoder>(stream: &mut Stream) {
    stream.advance(S::u32s::LEN * GROUP * D::FORMAT.block_bytes() / D::FORMAT.block_elements());
}

/// A group as [`add_group`] takes it: signed values move up by 128 where only unsigned ones multiply.
#[inline(always)]
fn multipliable<S: ByteSimd, D: Decoder>(mut group: Group<S>) -> Group<S> {
    if D::SIGNED && S::WIDE_SUMS {
        for step in 0..STEPS {
            group.values[step] ^= 0x8080_8080;
        }
    }
    group
}

/// Multiplies each group by one row at once.
struct Dot<'a, S: ByteSimd, D> {
    simd: S,
    row: &'a [ByteGroup],
    total: [[S::f32s; VECTORS]; 1],
    stream: Stream,
    decoder: PhantomData<D>,
}

impl<S: ByteSimd, D: Decoder> Sink<S> for Dot<'_, S, D> {
    #[inline(always)]
    fn take(&mut self, group: &Group<S>) {
        keep_pace::<S, D>(&mut self.stream);
        let weights = [&multipliable::<S, D>(*group)];
        add_group::<S, D, 1>(self.simd, &weights, [&self.row[0]], &mut self.total);
        self.row = &self.row[1..];
    }
}

/// Stores each group for many rows.
struct Keep<'a, S: ByteSimd, D> {
    places: std::slice::IterMut<'a, Group<S>>,
    stream: Stream,
    decoder: PhantomData<D>,
}

impl<S: ByteSimd, D: Decoder> Sink<S> for Keep<'_, S, D> {
    #[inline(always)]
    fn take(&mut self, group: &Group<S>) {
        keep_pace::<S, D>(&mut self.stream);
        *self.places.next().expect("a panel is whole blocks") = multipliable::<S, D>(*group);
    }
}

/// A few rows, whose sums stay in registers, against the `count` stored groups from `start` on.
struct Tile<'a, S: ByteSimd> {
    simd: S,
    rows: &'a [&'a [ByteGroup]],
    panel: &'a [[Group<S>; PANEL_GROUPS]; VECTORS],
    start: usize,
    count: usize,
    sums: &'a mut [f32],
    pitch: usize,
}

impl<S: ByteSimd> Tile<'_, S> {
    #[inline(always)]
    fn run<D: Decoder, const ROWS: usize>(self) {
        let Self { simd, panel, start, count, sums, pitch, .. } = self;
        let lanes = S::u32s::LEN;
        let mut totals = [[S::f32s::splat(simd, 0.0); VECTORS]; ROWS];
        let mut rows = [&[][..]; ROWS];
        for row in 0..ROWS {
            rows[row] = &self.rows[row][start..][..count];
            for vector in 0..if start == 0 { 0 } else { S::TILE_VECTORS } {
                let earlier = &sums[row * pitch + vector * lanes..][..lanes];
                totals[row][vector] = S::f32s::from_slice(simd, earlier);
            }
        }
        for group in 0..count {
            let mut inputs = [&rows[0][group]; ROWS];
            for row in 1..ROWS {
                inputs[row] = &rows[row][group];
            }
            let weights = [&panel[0][group], &panel[1][group]];
            add_group::<S, D, ROWS>(simd, &weights[..S::TILE_VECTORS], inputs, &mut totals);
        }
        for row in 0..ROWS {
            for vector in 0..S::TILE_VECTORS {
                totals[row][vector].store_slice(&mut sums[row * pitch + vector * lanes..][..lanes]);
            }
        }
    }
}

/// Adds the product of one group of each row and of each vector of columns to `totals`.
#[inline(always)]
fn add_group<S: ByteSimd, D: Decoder, const ROWS: usize>(
    simd: S,
    weights: &[&Group<S>],
    rows: [&ByteGroup; ROWS],
    totals: &mut [[S::f32s; VECTORS]; ROWS],
) {
    const { assert!(D::ZERO == 0 || (D::ZERO == 32 && D::PARTS == 2), "a zero with corrections") };
    let steps = STEPS / D::PARTS;
    // The steps whose pairs of products fit a 16-bit sum.
    let run = const { 1 << (i16::MAX as usize / (2 * 127 * D::LARGEST)).ilog2() };
    let run = if S::WIDE_SUMS { steps } else { steps.min(run) };
    let zero = S::i32s::splat(simd, 0);
    for part in 0..D::PARTS {
        let mut dots = [[zero; VECTORS]; ROWS];
        for row in 0..ROWS {
            if D::ZERO != 0 || (D::SIGNED && S::WIDE_SUMS) {
                let correction = rows[row].corrections[if D::SIGNED { 2 } else { part }];
                dots[row] = [S::i32s::splat(simd, correction); VECTORS];
            }
        }
        for first in (0..steps / run).map(|index| part * steps + index * run) {
            let mut sums = if S::WIDE_SUMS { dots } else { [[zero; VECTORS]; ROWS] };
            for step in first..first + run {
                for row in 0..ROWS {
                    let x = S::u32s::splat(simd, rows[row].values[step]);
                    for (sums, weights) in sums[row].iter_mut().zip(weights) {
                        *sums = simd.dot(*sums, weights.values[step], x, D::SIGNED);
                    }
                }
            }
            for row in 0..ROWS {
                for vector in 0..weights.len() {
                    let (dot, sums) = (&mut dots[row][vector], sums[row][vector]);
                    let pairs = sums.bitcast::<S::i16s>();
                    *dot = if S::WIDE_SUMS { sums } else { *dot + pairs.pairwise_widening_add() };
                }
            }
        }
        for row in 0..ROWS {
            for (vector, weights) in weights.iter().enumerate() {
                let (total, scale) =
                    (&mut totals[row][vector], weights.scales[part] * rows[row].scale);
                *total = S::f32s::float_from(dots[row][vector]).mul_add(scale, *total);
                if D::HAS_BIAS {
                    *total = weights.bias.mul_add(rows[row].sum, *total);
                }
            }
        }
    }
}
