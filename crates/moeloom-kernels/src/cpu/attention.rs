//! Causal attention, as two matrix products for each block of rows and keys.
//!
//! A *row* is one query head of one token. The rows that share a KV head are numbered by token and
//! then by head, so that a block packs its keys once for all of its heads.

use std::ops::Range;

use moeloom_core::{DType, Device, Result, Tensor, Tuning};
use rayon::prelude::*;

use super::{
    Isa,
    gemm::{
        block::{Arithmetic, Block},
        pack::Factor,
    },
    lines::{Input, Output},
    math::{exp, maximum, reduce},
    parallel::{share, threads_for},
    vectorized,
};
use crate::attention::{AttentionSizes, CausalAttention};

/// Enough rows to repay packing the keys, and few enough for their weights to stay in cache.
const BLOCK_ROWS: usize = 384;
const BLOCK_KEYS: usize = 512;

pub(crate) fn scratch_floats(_tuning: Tuning, _sizes: AttentionSizes) -> usize {
    0
}

/// Some rows' attention over some keys, before it is normalised.
struct Partial {
    /// Each row's largest score, and the sum of its weights `exp(score − largest)`.
    scales: Vec<(f32, f32)>,
    /// Each row's weighted sum of values.
    sums: Vec<f32>,
}

/// What is subtracted from scores. A row that has seen no key has a maximum of −∞.
fn shift_for(largest: f32) -> f32 {
    if largest == f32::NEG_INFINITY { 0.0 } else { largest }
}

impl Partial {
    fn merge(mut self, other: Self, isa: Isa) -> Self {
        let width = self.sums.len() / self.scales.len();
        let own = self.scales.iter_mut().zip(self.sums.chunks_mut(width));
        for ((scale, sums), (more_scale, more)) in
            own.zip(other.scales.iter().zip(other.sums.chunks(width)))
        {
            let largest = scale.0.max(more_scale.0);
            let [old, new] = [scale.0, more_scale.0].map(|own| exp(own - shift_for(largest)));
            *scale = (largest, old * scale.1 + new * more_scale.1);
            vectorized!(
                isa,
                for (sum, more) in sums.iter_mut().zip(more) {
                    *sum = old * *sum + new * more;
                }
            );
        }
        self
    }
}

struct Problem<'a> {
    arithmetic: Arithmetic,
    sizes: AttentionSizes,
    context: usize,
    dtype: DType,
    q: Input<'a>,
    k: Input<'a>,
    v: Input<'a>,
}

impl Problem<'_> {
    /// How many keys a row sees. The tokens are the context's last.
    fn visible(&self, row: usize) -> usize {
        self.context.saturating_sub(self.sizes.tokens - 1 - row / self.sizes.group)
    }

    /// A row's token and query head.
    fn place(&self, kv_head: usize, row: usize) -> [usize; 2] {
        [row / self.sizes.group, kv_head * self.sizes.group + row % self.sizes.group]
    }

    /// Fills `weights`, and returns each row's [`Partial::scales`].
    fn weigh(
        &self,
        kv_head: usize,
        rows: &Range<usize>,
        keys: &Range<usize>,
        weights: Output<'_>,
    ) -> Vec<(f32, f32)> {
        let (isa, scale) = (self.arithmetic.isa, (self.sizes.width as f32).sqrt().recip());
        let query_at = |row: usize, channel| {
            let [token, head] = self.place(kv_head, rows.start + row);
            self.q.line([token, head, channel], 2)
        };
        let key_at = |key: usize, channel| self.k.line([keys.start + key, kv_head, channel], 2);
        let (mut scales, channels) = (vec![(0.0, 0.0); rows.len()], 0..self.sizes.width);
        let product = Block {
            left: Factor { along_depth: true, at: &query_at },
            right: &[Factor { along_depth: true, at: &key_at }],
            rows: 0..rows.len(),
            columns: 0..keys.len(),
            depth: std::slice::from_ref(&channels),
        };
        product.multiply(self.arithmetic, &mut |row, scores| {
            let scores = &mut scores[..keys.len()];
            let seen = self.visible(rows.start + row).clamp(keys.start, keys.end) - keys.start;
            scores[seen..].fill(f32::NEG_INFINITY);
            scales[row] = vectorized!(isa, {
                let largest = maximum(scores) * scale;
                let shift = shift_for(largest);
                for score in scores.iter_mut() {
                    *score = exp(*score * scale - shift);
                }
                (largest, reduce(scores, scores, 0.0, |weight, _| weight, |a, b| a + b))
            });
            // SAFETY: this call owns `weights`, and holds one of its lines at a time.
            unsafe { weights.part(row, 0, keys.len()) }.store(isa, scores);
        });
        scales
    }

    fn attend(&self, kv_head: usize, rows: &Range<usize>, keys: Range<usize>) -> Result<Partial> {
        let (width, depth) = (self.sizes.width, 0..keys.len());
        let weights = Tensor::empty(&[rows.len(), keys.len()], self.dtype, &Device::cpu())?;
        let scales = self.weigh(kv_head, rows, &keys, Output::new(&weights)?);
        let (weights, mut sums) = (Input::new(&weights)?, vec![0.0; rows.len() * width]);
        let value_at = |channel, key: usize| self.v.line([keys.start + key, kv_head, channel], 2);
        let product = Block {
            left: Factor { along_depth: true, at: &|row, key| weights.line([row, key], 1) },
            right: &[Factor { along_depth: false, at: &value_at }],
            rows: 0..rows.len(),
            columns: 0..width,
            depth: std::slice::from_ref(&depth),
        };
        product.multiply(self.arithmetic, &mut |row, values| {
            sums[row * width..][..width].copy_from_slice(&values[..width]);
        });
        Ok(Partial { scales, sums })
    }

    /// Merges the blocks of keys in order, so that `in_parallel` changes no bit.
    fn attend_all(
        &self,
        kv_head: usize,
        rows: &Range<usize>,
        in_parallel: bool,
    ) -> Result<Partial> {
        let end = self.visible(rows.end - 1);
        let block = |index: usize| {
            self.attend(kv_head, rows, index * BLOCK_KEYS..end.min((index + 1) * BLOCK_KEYS))
        };
        let nothing = Partial {
            scales: vec![(f32::NEG_INFINITY, 0.0); rows.len()],
            sums: vec![0.0; rows.len() * self.sizes.width],
        };
        let merge =
            |merged: Partial, next: Result<Partial>| Ok(merged.merge(next?, self.arithmetic.isa));
        let blocks = 0..end.div_ceil(BLOCK_KEYS);
        if in_parallel {
            blocks
                .into_par_iter()
                .map(block)
                .collect::<Vec<_>>()
                .into_iter()
                .try_fold(nothing, merge)
        } else {
            blocks.map(block).try_fold(nothing, merge)
        }
    }
}

pub(crate) fn causal_attention(
    tuning: Tuning,
    job: CausalAttention<'_>,
    sizes: AttentionSizes,
) -> Result<()> {
    let read =
        |length: &Tensor| Ok(bytemuck::pod_read_unaligned::<u32>(&length.host_bytes()?) as usize);
    let (isa, dtype) = (Isa::new(tuning), job.q.dtype());
    let problem = Problem {
        arithmetic: Arithmetic::new(isa, dtype),
        sizes,
        context: job.length.map_or(Ok(sizes.capacity), read)?.min(sizes.capacity),
        dtype,
        q: Input::new(job.q)?,
        k: Input::new(job.k)?,
        v: Input::new(job.v)?,
    };
    let (output, tiles) = (Output::new(job.output)?, sizes.rows().div_ceil(BLOCK_ROWS));
    let splits_context = tiles * sizes.kv_heads < 2 * rayon::current_num_threads();
    let attend = |task: usize| {
        // Later rows see more keys, so they go first.
        let (kv_head, first) =
            (task % sizes.kv_heads, (tiles - 1 - task / sizes.kv_heads) * BLOCK_ROWS);
        let rows = first..sizes.rows().min(first + BLOCK_ROWS);
        let Partial { scales, mut sums } = problem.attend_all(kv_head, &rows, splits_context)?;
        for ((row, (_, total)), sums) in rows.zip(scales).zip(sums.chunks_mut(sizes.width)) {
            let normalizer = if total == 0.0 { 0.0 } else { total.recip() };
            sums.iter_mut().for_each(|sum| *sum *= normalizer);
            let [token, head] = problem.place(kv_head, row);
            let index = token * sizes.kv_heads * sizes.group + head;
            // SAFETY: each token and head belongs to one task.
            unsafe { output.part(index, 0, sizes.width) }.store(isa, sums);
        }
        Ok(())
    };
    let (tasks, failure) = (tiles * sizes.kv_heads, std::sync::OnceLock::new());
    let cost =
        (sizes.rows().min(BLOCK_ROWS) + 16).saturating_mul(problem.context * sizes.width) / 8;
    let threads = threads_for(tasks.saturating_mul(cost));
    share(threads, tasks, &|task| drop(attend(task).map_err(|error| failure.set(error))));
    failure.into_inner().map_or(Ok(()), Err)
}
