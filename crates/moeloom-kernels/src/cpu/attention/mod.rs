//! Causal attention, as two matrix products for each block of rows and keys.
//!
//! A *row* is one query head of one token. The rows that share a KV head are numbered by token and
//! then by head, so that a block packs its keys once for all of its heads.

mod few_rows;

use std::ops::Range;

use moeloom_core::{DType, Device, Result, Tensor, Tuning};

use super::{
    Isa,
    gemm::{
        block::{Arithmetic, Block},
        pack::Factor,
    },
    lines::{Input, Output},
    math::{exp, maximum, reduce},
    parallel::{for_each_part, share, threads_for},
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
#[derive(Clone)]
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

/// Turns a row's scores into its weights, which are 0 past the first `seen`. Returns its
/// [`Partial::scales`].
#[inline(always)]
fn exponentiate(scores: &mut [f32], seen: usize, width: usize) -> (f32, f32) {
    scores[seen..].fill(f32::NEG_INFINITY);
    let scale = (width as f32).sqrt().recip();
    let largest = maximum(scores) * scale;
    let shift = shift_for(largest);
    for score in scores.iter_mut() {
        *score = exp(*score * scale - shift);
    }
    (largest, reduce(scores, scores, 0.0, |weight, _| weight, |a, b| a + b))
}

impl Partial {
    fn nothing(rows: usize, width: usize) -> Self {
        Self { scales: vec![(f32::NEG_INFINITY, 0.0); rows], sums: vec![0.0; rows * width] }
    }

    fn merge(mut self, other: Self, isa: Isa) -> Self {
        let width = self.sums.len() / self.scales.len();
        let own = self.scales.iter_mut().zip(self.sums.chunks_mut(width));
        let rows = own.zip(other.scales.iter().zip(other.sums.chunks(width)));
        vectorized!(
            isa,
            for ((scale, sums), (more_scale, more)) in rows {
                let largest = scale.0.max(more_scale.0);
                let shift = shift_for(largest);
                let (old, new) = (exp(scale.0 - shift), exp(more_scale.0 - shift));
                *scale = (largest, old * scale.1 + new * more_scale.1);
                for (sum, more) in sums.iter_mut().zip(more) {
                    *sum = old * *sum + new * more;
                }
            }
        );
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

    /// How many of `keys` a row sees.
    fn seen(&self, row: usize, keys: &Range<usize>) -> usize {
        self.visible(row).clamp(keys.start, keys.end) - keys.start
    }

    /// Normalises the rows of `partial`, whose KV heads and numbers are `places`, into `output`.
    ///
    /// # Safety
    ///
    /// No other thread may write these rows of `output` meanwhile.
    unsafe fn store(
        &self,
        partial: Partial,
        places: impl Iterator<Item = (usize, usize)>,
        output: &Output<'_>,
    ) {
        let (Partial { scales, mut sums }, sizes) = (partial, self.sizes);
        let pitch = sums.len() / scales.len();
        for (((kv_head, row), (_, total)), sums) in places.zip(scales).zip(sums.chunks_mut(pitch)) {
            let normalizer = if total == 0.0 { 0.0 } else { total.recip() };
            sums.iter_mut().for_each(|sum| *sum *= normalizer);
            let [token, head] = self.place(kv_head, row);
            let index = token * sizes.kv_heads * sizes.group + head;
            // SAFETY: the caller keeps threads apart, and this one holds a line at a time.
            unsafe { output.part(index, 0, sizes.width) }
                .store(self.arithmetic.isa, &sums[..sizes.width]);
        }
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
        let isa = self.arithmetic.isa;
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
            let seen = self.seen(rows.start + row, keys);
            scales[row] = vectorized!(isa, exponentiate(scores, seen, self.sizes.width));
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
        let nothing = Partial::nothing(rows.len(), self.sizes.width);
        let merge =
            |merged: Partial, next: Result<Partial>| Ok(merged.merge(next?, self.arithmetic.isa));
        let blocks = 0..end.div_ceil(BLOCK_KEYS);
        if in_parallel {
            let mut partials: Vec<_> = blocks.clone().map(|_| None).collect();
            for_each_part(blocks.zip(&mut partials), |(index, place)| *place = Some(block(index)));
            partials.into_iter().flatten().try_fold(nothing, merge)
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
    if (1..=few_rows::MOST_ROWS).contains(&sizes.rows()) && sizes.width > 0 {
        few_rows::attend(&problem, &output);
        return Ok(());
    }
    let splits_context = tiles * sizes.kv_heads < 2 * rayon::current_num_threads();
    let attend = |task: usize| {
        // Later rows see more keys, so they go first.
        let (kv_head, first) =
            (task % sizes.kv_heads, (tiles - 1 - task / sizes.kv_heads) * BLOCK_ROWS);
        let rows = first..sizes.rows().min(first + BLOCK_ROWS);
        let partial = problem.attend_all(kv_head, &rows, splits_context)?;
        // SAFETY: each token and head belongs to one task.
        unsafe { problem.store(partial, rows.map(|row| (kv_head, row)), &output) };
        Ok(())
    };
    let (tasks, failure) = (tiles * sizes.kv_heads, std::sync::OnceLock::new());
    let cost =
        (sizes.rows().min(BLOCK_ROWS) + 16).saturating_mul(problem.context * sizes.width) / 8;
    let threads = threads_for(tasks.saturating_mul(cost));
    share(threads, tasks, &|task| drop(attend(task).map_err(|error| failure.set(error))));
    failure.into_inner().map_or(Ok(()), Err)
}
