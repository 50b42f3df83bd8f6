//! Attention of a few rows, as in decoding, which is bound by reading the cache.
//!
//! Packing would cost more than multiplying, so keys and values are used as they are read. A task
//! takes every head of its keys, because a position's heads are neighbours in memory.
#![allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use std::{ops::Range, sync::OnceLock};

use fearless_simd::{Simd, f32x16, prelude::*};

use super::{Partial, Problem, exponentiate};
use crate::cpu::{
    convert::{Format, with_format},
    isa::prefetch,
    lines::{Input, Output},
    parallel::{share, threads_for},
    vectorized,
};

/// The most rows for each KV head. More repay packing.
pub(super) const MOST_ROWS: usize = 4;
/// Keys that are multiplied together, and what widths are padded to: whole vectors on any processor.
const TILE: usize = 16;
/// The context alone fixes the blocks of keys, so threads change no bit.
const LEAST_KEYS: usize = 8 * TILE;
const MOST_BLOCKS: usize = 16;
/// Long contexts have more blocks, of this many keys.
const MOST_KEYS: usize = 1024;

pub(super) fn attend(problem: &Problem<'_>, output: &Output<'_>) {
    let (isa, sizes, context) = (problem.arithmetic.isa, problem.sizes, problem.context);
    let (rows, pitch) = (sizes.rows(), sizes.width.next_multiple_of(TILE));
    let mut queries = vec![0.0; sizes.kv_heads * rows * pitch];
    for (index, query) in queries.chunks_mut(pitch).enumerate() {
        let [token, head] = problem.place(index / rows, index % rows);
        problem.q.line([token, head, 0], 2).load(isa, &mut query[..sizes.width]);
    }

    let length = context.div_ceil(MOST_BLOCKS).next_multiple_of(TILE).clamp(LEAST_KEYS, MOST_KEYS);
    let partials = vec![OnceLock::new(); context.div_ceil(length)];
    let threads = threads_for(context.saturating_mul(queries.len()));
    share(threads, partials.len(), &|index| {
        let keys = index * length..context.min((index + 1) * length);
        let block = KeyBlock {
            problem,
            keys,
            pitch,
            tile: vec![Square([[0.0; TILE]; TILE]); pitch / TILE],
        };
        let run = || with_format!(problem.dtype, F => vectorized!(isa, simd => block.attend::<_, F>(simd, &queries)));
        partials[index].get_or_init(run);
    });

    let partials = partials.into_iter().filter_map(OnceLock::into_inner);
    let merged = partials.reduce(|merged, next| merged.merge(next, isa));
    let merged = merged.unwrap_or_else(|| Partial::nothing(sizes.kv_heads * rows, pitch));
    let places = (0..sizes.kv_heads).flat_map(|kv_head| (0..rows).map(move |row| (kv_head, row)));
    // SAFETY: the tasks have ended, and this thread alone writes.
    unsafe { problem.store(merged, places, output) };
}

/// [`TILE`] channels of each of as many positions.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Square([[f32; TILE]; TILE]);

struct KeyBlock<'a> {
    problem: &'a Problem<'a>,
    keys: Range<usize>,
    /// The width of a head, in whole tiles.
    pitch: usize,
    /// One head's keys or values at [`TILE`] positions, padded with zeros.
    tile: Vec<Square>,
}

impl KeyBlock<'_> {
    /// The rows of every KV head, one head after another.
    #[inline(always)]
    fn attend<S: Simd, F: Format>(mut self, simd: S, queries: &[f32]) -> Partial {
        let (problem, pitch, keys) = (self.problem, self.pitch, self.keys.clone());
        let (rows, heads) = (problem.sizes.rows(), problem.sizes.kv_heads);
        let span = keys.len().next_multiple_of(TILE);
        let mut scores = vec![0.0; heads * rows * span];
        for first in (0..span).step_by(TILE) {
            for head in 0..heads {
                let last = first + TILE == span;
                self.load::<S, F>(
                    simd,
                    &problem.k,
                    first,
                    head,
                    if last { (&problem.v, 0) } else { (&problem.k, first + TILE) },
                );
                for row in head * rows..(head + 1) * rows {
                    let (query, scores) =
                        (&queries[row * pitch..][..pitch], &mut scores[row * span + first..]);
                    score(simd, query, &self.tile, scores);
                }
            }
        }

        let mut partial = Partial::nothing(heads * rows, pitch);
        for (row, scores) in scores.chunks_mut(span).enumerate() {
            partial.scales[row] =
                exponentiate(scores, problem.seen(row % rows, &keys), problem.sizes.width);
        }
        for first in (0..span).step_by(TILE) {
            for head in 0..heads {
                self.load::<S, F>(simd, &problem.v, first, head, (&problem.v, first + TILE));
                for row in head * rows..(head + 1) * rows {
                    let (weights, sums) =
                        (&scores[row * span + first..], &mut partial.sums[row * pitch..][..pitch]);
                    add_weighted(simd, weights, &self.tile, sums);
                }
            }
        }
        partial
    }

    /// Widens one head at the block's positions from `first` on, and prefetches a `later` tile's.
    #[inline(always)]
    fn load<S: Simd, F: Format>(
        &mut self,
        simd: S,
        source: &Input<'_>,
        first: usize,
        head: usize,
        later: (&Input<'_>, usize),
    ) {
        let (keys, width) = (&self.keys, self.problem.sizes.width);
        let count = TILE.min(keys.len() - first);
        let ((run, _), (later, later_count)) =
            (runs(source, keys, first, head, width), runs(later.0, keys, later.1, head, width));
        for index in 0..TILE {
            if index < later_count {
                later(index).iter().step_by(64).for_each(|byte| prefetch(byte));
            }
            if index >= count {
                self.tile.iter_mut().for_each(|square| square.0[index] = [0.0; TILE]);
                continue;
            }
            let (whole, rest) = bytemuck::cast_slice::<u8, F::Bits>(run(index)).as_chunks::<TILE>();
            for (square, &bits) in self.tile.iter_mut().zip(whole) {
                let mut values = [0.0; TILE];
                for lane in 0..TILE {
                    values[lane] = F::widen(bits[lane]);
                }
                f32x16::simd_from(simd, values).store_slice(&mut square.0[index]);
            }
            for (lane, &bits) in rest.iter().enumerate() {
                self.tile[whole.len()].0[index][lane] = F::widen(bits);
            }
        }
    }
}

/// One head's bytes at each of `keys` from the `first` on, and how many of those there are.
#[inline(always)]
fn runs<'a>(
    source: &'a Input<'_>,
    keys: &Range<usize>,
    first: usize,
    head: usize,
    width: usize,
) -> (impl Fn(usize) -> &'a [u8] + use<'a>, usize) {
    let line = |index: usize| source.line([(keys.start + index).min(keys.end - 1), head, 0], 2);
    (line(first).dense_runs(line(first + 1), width), keys.len().saturating_sub(first))
}

/// The dot product of `query` with each position of `tile`.
#[inline(always)]
fn score<S: Simd>(simd: S, query: &[f32], tile: &[Square], scores: &mut [f32]) {
    /// The sums of neighbouring lanes of `first`, and then those of `second`.
    #[inline(always)]
    fn fold<S: Simd>(first: f32x16<S>, second: f32x16<S>) -> f32x16<S> {
        let (even, odd) = first.deinterleave(second);
        even + odd
    }
    let zero = f32x16::splat(simd, 0.0);
    let mut quarters = [zero; 4];
    for quarter in 0..4 {
        let mut sums = [zero; 4];
        for (query, square) in query.as_chunks::<TILE>().0.iter().zip(tile) {
            let query = f32x16::from_slice(simd, query);
            for key in 0..4 {
                sums[key] = query
                    .mul_add(f32x16::from_slice(simd, &square.0[4 * quarter + key]), sums[key]);
            }
        }
        quarters[quarter] = fold(fold(sums[0], sums[1]), fold(sums[2], sums[3]));
    }
    let [a, b, c, d] = quarters;
    fold(fold(a, b), fold(c, d)).store_slice(&mut scores[..TILE]);
}

/// Adds each position of `tile` times its weight to `sums`.
#[inline(always)]
fn add_weighted<S: Simd>(simd: S, weights: &[f32], tile: &[Square], sums: &mut [f32]) {
    let weights: [f32; TILE] = weights.as_chunks().0[0];
    for (sums, square) in sums.as_chunks_mut::<TILE>().0.iter_mut().zip(tile) {
        // Two chains hide each other's latency.
        let mut totals = [f32x16::from_slice(simd, sums), f32x16::splat(simd, 0.0)];
        for key in 0..TILE {
            totals[key % 2] =
                f32x16::from_slice(simd, &square.0[key]).mul_add(weights[key], totals[key % 2]);
        }
        (totals[0] + totals[1]).store_slice(sums);
    }
}
