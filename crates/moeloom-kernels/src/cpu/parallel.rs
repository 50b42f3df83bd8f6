//! Spreading work over the rayon pool, when there is enough of it.
//!
//! Kernels use no parallel iterator: one waits for the pool, which a forked process has lost.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

pub(crate) use super::helpers::share;
use super::{
    helpers,
    lines::{LineMut, Output},
};

/// The elements that take about as long to stream as a sleeping thread takes to wake.
const WORTH_A_THREAD: usize = 1 << 17;
/// Several pieces for each thread even out threads that start late or run slowly.
const PIECES_PER_THREAD: usize = 16;

/// How many threads work worth this many streamed elements could keep busy, pool aside.
fn worthwhile(elements: usize) -> usize {
    // A helper that is awake joins in about a microsecond.
    elements / if helpers::are_awake() { WORTH_A_THREAD / 8 } else { WORTH_A_THREAD }
}

/// How many threads to spend on work that is worth this many streamed elements.
pub(crate) fn threads_for(elements: usize) -> usize {
    worthwhile(elements).clamp(1, rayon::current_num_threads())
}

/// Runs `task` on ranges that cover `0..items` once. An item is worth `cost` streamed elements.
pub(crate) fn for_each_range(items: usize, cost: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
    let worthwhile = worthwhile(items.saturating_mul(cost));
    if items < 2 || worthwhile < 2 {
        return if items > 0 {
            task(0..items)
        };
    }
    let threads = worthwhile.min(rayon::current_num_threads());
    let size = items.div_ceil((4 * worthwhile).min(PIECES_PER_THREAD * threads));
    share(threads, items.div_ceil(size), &|piece| {
        task(piece * size..items.min((piece + 1) * size))
    });
}

/// Calls `task` with each row's number, that row of each output, and `scratch` floats.
///
/// The first output gives the number of rows.
pub(crate) fn for_each_row<const N: usize>(
    outputs: [Output<'_>; N],
    cost: usize,
    scratch: usize,
    task: impl Fn(usize, [LineMut<'_>; N], &mut [f32]) + Sync,
) {
    for_each_range(outputs[0].rows(), cost, &|rows| {
        let mut scratch = vec![0.0; scratch];
        for row in rows {
            // SAFETY: this call owns the outputs, and visits each row once.
            let lines =
                outputs.each_ref().map(|output| unsafe { output.part(row, 0, output.width()) });
            task(row, lines, &mut scratch);
        }
    });
}

/// Calls `task` with the number and the values of each chunk of `length`.
pub(crate) fn for_each_chunk(
    values: &mut [f32],
    length: usize,
    task: impl Fn(usize, &mut [f32]) + Sync,
) {
    let length = length.max(1);
    let together = WORTH_A_THREAD.div_ceil(length);
    for_each_part(values.chunks_mut(together * length).enumerate(), |(part, values)| {
        let chunks = (part * together..).zip(values.chunks_mut(length));
        chunks.for_each(|(index, chunk)| task(index, chunk));
    });
}

/// Calls `task` with each of `parts`, which are each worth a thread.
pub(crate) fn for_each_part<T>(
    parts: impl ExactSizeIterator<Item = T> + Send,
    task: impl Fn(T) + Sync,
) {
    let (count, parts) = (parts.len(), Mutex::new(parts));
    share(rayon::current_num_threads(), count, &|_| {
        let part = parts.lock().unwrap_or_else(PoisonError::into_inner).next();
        task(part.expect("there is a part for each call"));
    });
}
