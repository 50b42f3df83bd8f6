//! The gated delta rule, token by token. The rows of a state are independent, so a task takes a
//! slice of them and keeps it in the first-level cache for a whole sequence.

use std::ops::Range;

use fearless_simd::{Simd, f32x16, prelude::*};
use moeloom_core::{Result, Tuning};

use super::{
    Isa,
    isa::prefetch,
    lines::{Input, Output},
    math::dot,
    parallel::for_each_range,
    vectorized,
};
use crate::{
    delta_rule::{DeltaRule, DeltaSizes, HeadOrder},
    sequences::Sequences,
};

const SLICE_ROWS: usize = 64;
const LANES: usize = 16;
/// A decoding step streams its state from memory, in an order that hardware prefetchers miss.
const BYTES_AHEAD: usize = 8192;

pub(crate) fn scratch_shape(_tuning: Tuning, _sizes: DeltaSizes) -> [usize; 3] {
    [0; 3]
}

/// One token of one head. The scales turn `k` and `q` into k̂ and q̂.
struct Token<'a> {
    k: &'a [f32],
    q: &'a [f32],
    key_scale: f32,
    query_scale: f32,
    /// k·q.
    overlap: f32,
    decay: f32,
    beta: f32,
}

impl<'a> Token<'a> {
    #[inline(always)]
    fn new(k: &'a [f32], q: &'a [f32], log_decay: f32, beta: f32) -> Self {
        let key_scale = (dot(k, k) + 1e-6).sqrt().recip();
        let query_scale = ((dot(q, q) + 1e-6) * q.len() as f32).sqrt().recip();
        Self { k, q, key_scale, query_scale, overlap: dot(k, q), decay: log_decay.exp(), beta }
    }

    /// Advances `N` rows of a state, which share each load of the key and the query, and turns
    /// their `values` into outputs.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    fn advance<S: Simd, const N: usize>(&self, simd: S, state: &mut [f32], values: &mut [f32]) {
        let (k, k_tail) = self.k.as_chunks::<LANES>();
        let (q, q_tail) = self.q[..self.k.len()].as_chunks::<LANES>();
        let mut rest = state;
        let rows: [_; N] = std::array::from_fn(|_| {
            rest.split_off_mut(..self.k.len()).expect("a whole row").as_chunks_mut::<LANES>()
        });
        let mut sums = [[f32x16::splat(simd, 0.0); 2]; N];
        for (index, (k, q)) in k.iter().zip(q).enumerate() {
            let (k, q) = (f32x16::from_slice(simd, k), f32x16::from_slice(simd, q));
            for row in 0..N {
                let old = f32x16::from_slice(simd, &rows[row].0[index]);
                sums[row] = [old.mul_add(k, sums[row][0]), old.mul_add(q, sums[row][1])];
            }
        }
        let (values, mut updates) = (&mut values[..N], [0.0; N]);
        for row in 0..N {
            let [mut by_key, mut by_query] = [sums[row][0].reduce_sum(), sums[row][1].reduce_sum()];
            for ((old, k), q) in rows[row].1.iter().zip(k_tail).zip(q_tail) {
                (by_key, by_query) = (by_key + old * k, by_query + old * q);
            }
            // Expanding the new state in S·q spares a third pass.
            let recalled = self.decay * self.key_scale * by_key;
            updates[row] = self.beta * self.key_scale * (values[row] - recalled);
            values[row] = (self.decay * by_query + updates[row] * self.overlap) * self.query_scale;
            for (old, k) in rows[row].1.iter_mut().zip(k_tail) {
                *old = self.decay * *old + updates[row] * k;
            }
        }
        for (index, k) in k.iter().enumerate() {
            let k = f32x16::from_slice(simd, k);
            for row in 0..N {
                let entries = &mut rows[row].0[index];
                prefetch(entries.as_ptr().cast::<u8>().wrapping_add(BYTES_AHEAD));
                let decayed = f32x16::from_slice(simd, entries) * self.decay;
                k.mul_add(updates[row], decayed).store_slice(entries);
            }
        }
    }

    #[inline(always)]
    fn advance_slice<S: Simd>(&self, simd: S, state: &mut [f32], values: &mut [f32]) {
        // As many rows at once as the registers have room for.
        let step = if S::f32s::LEN == LANES { 8 } else { 2 };
        let (width, together) = (self.k.len(), values.len() - values.len() % step);
        for row in (0..together).step_by(step) {
            let (state, values) = (&mut state[row * width..], &mut values[row..]);
            match step {
                8 => self.advance::<S, 8>(simd, state, values),
                _ => self.advance::<S, 2>(simd, state, values),
            }
        }
        for row in together..values.len() {
            self.advance::<S, 1>(simd, &mut state[row * width..], &mut values[row..]);
        }
    }
}

pub(crate) fn delta_rule(
    tuning: Tuning,
    job: DeltaRule<'_>,
    sizes: DeltaSizes,
    sequences: Sequences<'_>,
) -> Result<()> {
    let DeltaSizes { key_heads, value_heads, key_width, value_width, .. } = sizes;
    let (isa, ranges) = (Isa::new(tuning), sequences.ranges()?);
    let (q, k, v) = (Input::new(job.q)?, Input::new(job.k)?, Input::new(job.v)?);
    let (log_decay, beta) = (job.log_decay.host::<f32>()?, job.beta.host::<f32>()?);
    let output = Output::new(job.output)?;
    let whole_states =
        job.states.reshape(&[sizes.sequences * value_heads, value_width * key_width])?;
    let states = Output::new(&whole_states)?;

    let run = |sequence: usize, head: usize, rows: Range<usize>, buffer: &mut [f32]| {
        let key_head = match job.head_order {
            HeadOrder::Grouped => head / (value_heads / key_heads),
            HeadOrder::Tiled => head % key_heads,
        };
        let index = sequence * value_heads + head;
        // SAFETY: each slice of each state belongs to one task.
        let mut state =
            unsafe { states.part(index, rows.start * key_width, rows.len() * key_width) };
        let (key, rest) = buffer.split_at_mut(key_width);
        let (query, values) = rest[..key_width + rows.len()].split_at_mut(key_width);
        for token in ranges[sequence].clone() {
            let key = k.line([token, key_head, 0], 2).widened(isa, key);
            let query = q.line([token, key_head, 0], 2).widened(isa, query);
            v.line([token, head, rows.start], 2).load(isa, values);
            let (index, state) = (token * value_heads + head, state.as_slice::<f32>());
            vectorized!(isa, simd => {
                Token::new(key, query, log_decay[index], beta[index]).advance_slice(simd, state, values)
            });
            // SAFETY: sequences share no token, and a token's channels belong to one slice each.
            unsafe { output.part(index, rows.start, rows.len()) }.store(isa, values);
        }
    };
    let slices = value_width.div_ceil(SLICE_ROWS);
    let cost = sizes.tokens.div_ceil(sizes.sequences) * SLICE_ROWS * key_width;
    for_each_range(sizes.sequences * value_heads * slices, cost, &|tasks| {
        let mut buffer = vec![0.0; 2 * key_width + SLICE_ROWS];
        for task in tasks {
            let (state, first) = (task / slices, task % slices * SLICE_ROWS);
            let rows = first..value_width.min(first + SLICE_ROWS);
            run(state / value_heads, state % value_heads, rows, &mut buffer);
        }
    });
    Ok(())
}
