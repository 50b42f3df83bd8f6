//! Prefetching operands while earlier ones are packed and multiplied.
//!
//! The hardware's prefetcher does not keep memory busy here: packing reads 16 lines abreast or
//! gathers them, and multiplying reads only what has been packed.

use crate::cpu::isa::prefetch;

/// The cache lines that are prefetched together.
pub(super) const BURST: usize = 4;

/// A cursor over runs of bytes of one length.
#[derive(Clone, Copy, Default)]
pub(super) struct Lookahead<'a> {
    runs: &'a [&'a [u8]],
    offset: usize,
}

impl<'a> Lookahead<'a> {
    pub(super) fn new(runs: &'a [&'a [u8]]) -> Self {
        Self { runs, offset: 0 }
    }

    /// Prefetches the next `bursts` times [`BURST`] cache lines, or as many as there are.
    #[inline(always)]
    pub(super) fn fetch(&mut self, bursts: usize) {
        for _ in 0..bursts {
            let Some((run, later)) = self.runs.split_first() else { return };
            for line in 0..BURST {
                prefetch(run.as_ptr().wrapping_add(self.offset + 64 * line));
            }
            self.offset += 64 * BURST;
            if self.offset >= run.len() {
                *self = Self::new(later);
            }
        }
    }
}
