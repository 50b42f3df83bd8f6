//! A counting sort of slots by expert. Threads count and then place their own spans of slots.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use moeloom_core::{Result, Tensor, Tuning};

use super::parallel::for_each_part;
use crate::packing::{NONE, PackingBuffers};

/// The fewest slots in a span, and the most spans.
const SPAN: usize = 1 << 15;
const MOST_SPANS: usize = 64;

fn span_length(slots: usize) -> usize {
    slots.div_ceil(MOST_SPANS).max(SPAN)
}

/// A count for each span and expert.
pub(crate) fn scratch_words(_: Tuning, slots: usize, experts: usize) -> usize {
    slots.div_ceil(span_length(slots)) * experts.max(1)
}

pub(crate) fn sort(_: Tuning, ids: &Tensor, buffers: &PackingBuffers) -> Result<()> {
    let (ids, experts) = (ids.host::<u32>()?, buffers.experts);
    let (span, pitch) = (span_length(ids.len()), experts.max(1));
    let mut counts = buffers.scratch.host_mut::<u32>()?;
    let mut offsets = buffers.offsets.host_mut::<u32>()?;
    let mut slot_rows = buffers.slot_rows.host_mut::<u32>()?;
    let mut row_slots = buffers.row_slots.host_mut::<u32>()?;
    let mut row_tokens = buffers.row_tokens.host_mut::<u32>()?;
    let mut row_experts = buffers.row_experts.host_mut::<u32>()?;

    counts.fill(0);
    for_each_part(counts.chunks_mut(pitch).zip(ids.chunks(span)), |(counts, ids)| {
        for &id in ids.iter().filter(|&&id| (id as usize) < experts) {
            counts[id as usize] += 1;
        }
    });

    // Each count becomes the row at which its span starts to place that expert's slots.
    let mut next_row = 0;
    offsets[0] = 0;
    for expert in 0..experts {
        for count in counts.iter_mut().skip(expert).step_by(pitch) {
            (*count, next_row) = (next_row, next_row + *count);
        }
        offsets[expert + 1] = next_row;
        row_experts[offsets[expert] as usize..next_row as usize].fill(expert as u32);
    }
    for by_row in [&mut row_slots, &mut row_tokens, &mut row_experts] {
        by_row[next_row as usize..].fill(NONE);
    }

    let (row_slots, row_tokens) = (as_atomics(&mut row_slots), as_atomics(&mut row_tokens));
    let spans = counts.chunks_mut(pitch).zip(ids.chunks(span)).zip(slot_rows.chunks_mut(span));
    for_each_part(spans.enumerate(), |(index, ((next_rows, ids), slot_rows))| {
        for (slot, (&id, row)) in (index * span..).zip(ids.iter().zip(slot_rows)) {
            *row = NONE;
            if let Some(next_row) = next_rows[..experts].get_mut(id as usize) {
                (*row, *next_row) = (*next_row, *next_row + 1);
                row_slots[*row as usize].store(slot as u32, Relaxed);
                row_tokens[*row as usize].store(slot as u32 / buffers.top_k as u32, Relaxed);
            }
        }
    });
    Ok(())
}

fn as_atomics(words: &mut [u32]) -> &[AtomicU32] {
    // SAFETY: the two types have one size and alignment, and the borrow is exclusive.
    unsafe { &*(std::ptr::from_mut(words) as *const [AtomicU32]) }
}
