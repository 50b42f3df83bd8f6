//! Spreading work over the rayon pool, when there is enough of it.

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use rayon::prelude::*;

use super::lines::{LineMut, Output};

/// The elements that take about as long to stream as a sleeping thread takes to wake.
pub(crate) const WORTH_A_THREAD: usize = 1 << 17;
/// Several pieces for each thread even out threads that start late or run slowly.
const PIECES_PER_THREAD: usize = 16;

/// How long the caller polls for its helpers' last tasks before it sleeps.
const POLLING: Duration = Duration::from_micros(200);

/// Runs `task` on each of `0..tasks`, taken in order by the calling thread and `threads - 1` helpers.
///
/// The caller works too, since waking one thread and then being woken would double a short call.
pub(crate) fn share(threads: usize, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
    let helpers = threads.min(tasks).saturating_sub(1);
    if helpers == 0 {
        return (0..tasks).for_each(task);
    }
    let (next, busy) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let work = || {
        busy.fetch_add(1, Relaxed);
        std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
            .take_while(|&index| index < tasks)
            .for_each(task);
        busy.fetch_sub(1, Relaxed);
    };
    rayon::in_place_scope(|scope| {
        (0..helpers).for_each(|_| scope.spawn(|_| work()));
        work();
        let start = Instant::now();
        while busy.load(Relaxed) > 0 && start.elapsed() < POLLING {
            std::hint::spin_loop();
        }
    });
}

/// Runs `task` on ranges that cover `0..items` once. An item is worth `cost` streamed elements.
pub(crate) fn for_each_range(items: usize, cost: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
    let worthwhile = items.saturating_mul(cost) / WORTH_A_THREAD;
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
    let chunks =
        values.par_chunks_mut(length).enumerate().with_min_len(WORTH_A_THREAD.div_ceil(length));
    chunks.for_each(|(index, chunk)| task(index, chunk));
}
