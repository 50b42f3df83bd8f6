//! Owned CPU allocations.

use std::alloc::{self, Layout};

use crate::{Error, Result};

const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

/// Zeroed bytes that start on a cache line.
pub(crate) struct HostMemory {
    block: usize,
    layout: Layout,
    address: usize,
}

impl HostMemory {
    pub(crate) fn zeroed(bytes: usize) -> Result<Self> {
        let out_of_memory = || Error::OutOfMemory { device: "cpu".into(), bytes };
        let alignment = if bytes >= 2 * HUGE_PAGE { HUGE_PAGE } else { CACHE_LINE };
        // Aligning by hand keeps the allocator on `calloc`, whose fresh pages need no clearing.
        let padded = bytes.checked_add(alignment).ok_or_else(out_of_memory)?;
        let layout = Layout::array::<u8>(padded).map_err(|_| out_of_memory())?;
        // SAFETY: the padding makes the layout non-empty.
        let block = unsafe { alloc::alloc_zeroed(layout) }.expose_provenance();
        if block == 0 {
            return Err(out_of_memory());
        }
        let address = block.next_multiple_of(alignment);
        #[cfg(target_os = "linux")]
        if alignment == HUGE_PAGE {
            // Faulting in 4 KiB pages costs more than the kernels that fill them.
            // SAFETY: the range is inside the block, and the advice changes no contents.
            unsafe { libc::madvise(address as *mut _, bytes, libc::MADV_HUGEPAGE) };
        }
        Ok(Self { block, layout, address })
    }

    pub(crate) fn address(&self) -> usize {
        self.address
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: `zeroed` allocated this block with this layout.
        unsafe { alloc::dealloc(self.block as *mut u8, self.layout) }
    }
}
