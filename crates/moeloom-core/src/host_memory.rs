//! Owned CPU allocations.

use std::{
    alloc::{self, Layout},
    collections::VecDeque,
    sync::{Mutex, MutexGuard, PoisonError},
};

use crate::{Error, Result};

const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;
/// From this size on, the system allocator maps fresh pages for each block.
const LARGE: usize = 2 * HUGE_PAGE;
const MOST_SPARE_BYTES: usize = 1 << 30;

/// Large blocks that were freed, oldest first. Each step of a training loop asks for the same
/// sizes, and faulting their pages in again would take a tenth of its time.
static SPARE: Mutex<VecDeque<Block>> = Mutex::new(VecDeque::new());

fn spare() -> MutexGuard<'static, VecDeque<Block>> {
    SPARE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Initialised bytes that start on a cache line.
pub(crate) struct HostMemory(Option<Block>);

impl HostMemory {
    /// Zeros if `zeroed`, and otherwise perhaps the contents of an earlier tensor.
    pub(crate) fn new(bytes: usize, zeroed: bool) -> Result<Self> {
        if bytes >= LARGE && !zeroed {
            let mut spare = spare();
            if let Some(index) = spare.iter().rposition(|block| block.bytes == bytes) {
                return Ok(Self(spare.remove(index)));
            }
        }
        let block = Block::zeroed(bytes).or_else(|| {
            spare().clear();
            Block::zeroed(bytes)
        });
        block
            .map(|block| Self(Some(block)))
            .ok_or_else(|| Error::OutOfMemory { device: "cpu".into(), bytes })
    }

    pub(crate) fn address(&self) -> usize {
        self.0.as_ref().map_or(0, |block| block.address)
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if let Some(block) =
            self.0.take_if(|block| (LARGE..=MOST_SPARE_BYTES).contains(&block.bytes))
        {
            let mut spare = spare();
            spare.push_back(block);
            while spare.iter().map(|block| block.bytes).sum::<usize>() > MOST_SPARE_BYTES {
                spare.pop_front();
            }
        }
    }
}

/// An allocation, with `bytes` aligned bytes at `address` inside it.
struct Block {
    start: usize,
    layout: Layout,
    address: usize,
    bytes: usize,
}

impl Block {
    fn zeroed(bytes: usize) -> Option<Self> {
        let alignment = if bytes >= LARGE { HUGE_PAGE } else { CACHE_LINE };
        // Aligning by hand keeps the allocator on `calloc`, whose fresh pages need no clearing.
        let layout = Layout::array::<u8>(bytes.checked_add(alignment)?).ok()?;
        // SAFETY: the padding makes the layout non-empty.
        let start = unsafe { alloc::alloc_zeroed(layout) }.expose_provenance();
        if start == 0 {
            return None;
        }
        let address = start.next_multiple_of(alignment);
        #[cfg(target_os = "linux")]
        if alignment == HUGE_PAGE {
            // Faulting in 4 KiB pages costs more than the kernels that fill them.
            // SAFETY: the range is inside the block, and the advice changes no contents.
            unsafe { libc::madvise(address as *mut _, bytes, libc::MADV_HUGEPAGE) };
        }
        Some(Self { start, layout, address, bytes })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `zeroed` allocated this block with this layout.
        unsafe { alloc::dealloc(self.start as *mut u8, self.layout) }
    }
}

#[cfg(test)]
mod tests {
    use crate::{DType, Device, Result, Tensor};

    #[test]
    fn large_blocks_are_reused_but_never_as_zeros() -> Result<()> {
        let (shape, device) = ([super::LARGE + 17], Device::cpu());
        let first = Tensor::empty(&shape, DType::U8, &device)?;
        first.fill_bytes(7)?;
        drop(first);
        assert!(
            Tensor::zeros(&shape, DType::U8, &device)?.host_bytes()?.iter().all(|&byte| byte == 0)
        );
        let again = [(); 2].map(|()| Tensor::empty(&shape, DType::U8, &device).unwrap());
        assert!(again.iter().any(|tensor| tensor.host_bytes().unwrap()[0] == 7));
        Ok(())
    }
}
