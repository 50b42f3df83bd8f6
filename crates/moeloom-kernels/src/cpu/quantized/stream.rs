//! Prefetching rows of weights ahead of their decoder.
//!
//! A decoder reads many rows abreast, which the hardware's prefetcher does not follow, so the next
//! rows are fetched in the order of their addresses.

use std::ops::Range;

use super::Matrix;
use crate::cpu::isa::prefetch;

/// About the bytes that are decoded while one cache line is on its way from memory.
const LATENCY_BYTES: usize = 4096;

/// The weights that are yet to be prefetched.
#[derive(Clone, Copy)]
pub(super) struct Stream {
    next: *const u8,
    end: *const u8,
}

impl Stream {
    /// Starts to fetch the first `lead` of `rows`, and returns the rest.
    #[inline(always)]
    pub(super) fn new(matrix: &Matrix<'_>, rows: &Range<usize>, lead: usize) -> Self {
        let (first, last) = (matrix.row(rows.start), matrix.row(rows.end - 1));
        let mut stream = Self { next: first.as_ptr(), end: last.as_ptr_range().end };
        stream.advance((lead * first.len() + LATENCY_BYTES).min(rows.len() * first.len()));
        stream
    }

    /// A branch here would let the compiler gather a whole block's prefetches into one burst.
    #[inline(always)]
    pub(super) fn advance(&mut self, bytes: usize) {
        for line in 0..bytes.div_ceil(64) {
            prefetch(self.next.wrapping_add(64 * line));
        }
        self.next = self.next.wrapping_add(bytes).min(self.end);
    }
}
