//! Launches `packing/sort.cu`.

use moeloom_core::{
    Result, Tensor,
    cuda::{Access, Image, Launch},
};

use super::Gpu;
use crate::packing::PackingBuffers;

static IMAGE: Image = image!("packing/sort");

/// The most shared-memory words of a block: 96 KB, which every supported card has.
const SHARED_WORDS: usize = 24 * 1024;
/// Every block reads all blocks' counts, so their number is kept small.
const MAX_COUNTS: usize = 64 * 1024;
const MAX_BLOCKS: usize = 128;
/// Up to this many slots, counting them all in every block is faster than a second launch.
const MOST_RECOUNTED: usize = 8192;

#[repr(C)]
struct Params {
    ids: u64,
    block_counts: u64,
    offsets: u64,
    slot_rows: u64,
    row_slots: u64,
    row_tokens: u64,
    row_experts: u64,
    slots: u32,
    experts: u32,
    top_k: u32,
    warp_slots: u32,
}

/// How the slots are shared out.
struct Split {
    blocks: usize,
    warps: usize,
    warp_slots: usize,
}

impl Split {
    fn new(slots: usize, experts: usize) -> Self {
        let slots = slots.max(1);
        let recounts = slots <= MOST_RECOUNTED;
        let warps = (SHARED_WORDS / experts - 2).min(if slots <= 2048 { 8 } else { 16 });
        let most_blocks = MAX_BLOCKS.min(MAX_COUNTS / experts.next_multiple_of(4));
        let warp_slots =
            if recounts { 32 } else { slots.div_ceil(most_blocks * warps).next_multiple_of(32) };
        Self { blocks: slots.div_ceil(warps * warp_slots), warps, warp_slots }
    }
}

/// An upper bound that grows with `slots`, so that a workspace also serves smaller batches.
pub(crate) fn scratch_words(_gpu: Gpu<'_>, slots: usize, experts: usize) -> usize {
    if slots <= MOST_RECOUNTED {
        0
    } else {
        MAX_COUNTS.min(MAX_BLOCKS * experts.next_multiple_of(4))
    }
}

pub(crate) fn sort(gpu: Gpu<'_>, ids: &Tensor, buffers: &PackingBuffers) -> Result<()> {
    let (slots, experts) = (ids.elements(), buffers.experts);
    let Split { blocks, warps, warp_slots } = Split::new(slots, experts);
    let counts_first = slots > MOST_RECOUNTED;
    let mut access = Access::new(&gpu);
    let params = Params {
        ids: access.read(ids)?,
        block_counts: access.write_optional(counts_first.then_some(&buffers.scratch))?,
        offsets: access.write(&buffers.offsets)?,
        slot_rows: access.write(&buffers.slot_rows)?,
        row_slots: access.write(&buffers.row_slots)?,
        row_tokens: access.write(&buffers.row_tokens)?,
        row_experts: access.write(&buffers.row_experts)?,
        slots: slots as u32,
        experts: experts as u32,
        top_k: buffers.top_k as u32,
        warp_slots: warp_slots as u32,
    };
    let launch = |name: &str, shared_words: usize| {
        let launch = Launch { shared_memory: 4 * shared_words, ..Launch::new(blocks, 32 * warps) };
        // SAFETY: `Params` mirrors `SortParams`, the buffers were carved for these counts, and the
        // lease on `ids` keeps them the same for both kernels.
        unsafe { gpu.launch(&IMAGE, name, launch, &params) }
    };
    if counts_first {
        launch("count_slots", experts.next_multiple_of(4))?;
    }
    launch("place_slots", (warps + 2) * experts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_split_covers_its_slots_within_the_limits() {
        for experts in [1, 8, 40, 256, 513, 1000, 4096] {
            for slots in [0, 1, 33, 512, 513, 8192, 8193, 131_072, 1_049_600, u32::MAX as usize] {
                let Split { blocks, warps, warp_slots } = Split::new(slots, experts);
                assert!(blocks * warps * warp_slots >= slots && warp_slots.is_multiple_of(32));
                assert!((1..=16).contains(&warps) && (warps + 2) * experts <= SHARED_WORDS);
                let counts = blocks * experts.next_multiple_of(4);
                assert!(slots <= MOST_RECOUNTED || (blocks <= MAX_BLOCKS && counts <= MAX_COUNTS));
            }
        }
    }
}
