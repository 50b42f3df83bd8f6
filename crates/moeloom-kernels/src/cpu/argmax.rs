//! Each row's first maximum: the best chunk by vector maxima, then a search of that chunk alone.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use moeloom_core::{DType, Result, Tensor, Tuning};

use super::{
    Isa,
    lines::{Input, Line, Output},
    math::maximum,
    parallel::{for_each_range, for_each_row},
    selection::rank,
    vectorized,
};

const CHUNK: usize = 1024;

pub(crate) fn argmax(tuning: Tuning, logits: &Tensor, output: &Tensor) -> Result<()> {
    let (isa, [rows, width], input) =
        (Isa::new(tuning), logits.dims("logits")?, Input::new(logits)?);
    // With few rows the threads share each row, and otherwise they share the rows.
    let (row_cost, chunk_cost) =
        if rows < rayon::current_num_threads() { (0, CHUNK) } else { (width + 64, 0) };
    for_each_row([Output::new(output)?], row_cost, 0, |row, [mut answer], _| {
        let (value, index) = first_maximum(isa, input.row(row), width, chunk_cost);
        match output.dtype() {
            DType::I32 => answer.as_slice()[0] = index as i32,
            DType::I64 => answer.as_slice()[0] = index as i64,
            _ => answer.as_slice().copy_from_slice(&[value + 0.0, index as f32]),
        }
    });
    Ok(())
}

fn first_maximum(isa: Isa, row: Line<'_>, width: usize, chunk_cost: usize) -> (f32, usize) {
    let length = |chunk: usize| CHUNK.min(width - chunk * CHUNK);
    // A chunk's maximum in the upper half and its complement in the lower, so that the first wins a tie.
    let best = AtomicU64::new(0);
    for_each_range(width.div_ceil(CHUNK), chunk_cost, &|chunks| {
        let mut buffer = [0.0; CHUNK];
        let keys = chunks.map(|chunk| {
            let values = row.skip(chunk * CHUNK).widened(isa, &mut buffer[..length(chunk)]);
            let order =
                rank(vectorized!(isa, maximum(values))).wrapping_sub(i32::MIN).cast_unsigned();
            u64::from(order) << 32 | u64::from(!(chunk as u32))
        });
        best.fetch_max(keys.max().unwrap_or(0), Relaxed);
    });
    let (chunk, mut buffer) = (!(best.into_inner() as u32) as usize, [0.0; CHUNK]);
    let values = row.skip(chunk * CHUNK).widened(isa, &mut buffer[..length(chunk)]);
    let largest = vectorized!(isa, maximum(values));
    let place = values.iter().position(|&value| value == largest && value > f32::NEG_INFINITY);
    (largest, chunk * CHUNK + place.unwrap_or(0))
}
