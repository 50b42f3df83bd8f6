//! Quantised weights as floating-point values.

use moeloom_core::{QuantizedTensor, Result, Tensor, Tuning};

use super::{
    Isa,
    lines::Output,
    parallel::for_each_range,
    quantized::{Stored, floats::decode},
};

/// The rows that are decoded together.
const BAND: usize = 64;

pub(crate) fn dequantize(
    tuning: Tuning,
    weights: &QuantizedTensor,
    indices: Option<&Tensor>,
    output: &Tensor,
) -> Result<()> {
    let (isa, stored, output) = (Isa::new(tuning), Stored::new(weights)?, Output::new(output)?);
    let ([height, width], indices) =
        (stored.extents(), indices.map(Tensor::host_bytes).transpose()?);
    if output.rows() == 0 {
        return Ok(());
    }
    let source = |row: usize| match &indices {
        Some(bytes) => u32::from_ne_bytes(bytes.as_chunks().0[row]) as usize,
        None => row,
    };
    // Each matrix gives this many rows of the output.
    let count = if indices.is_some() { output.rows() } else { height };
    let bands = count.div_ceil(BAND);
    for_each_range(output.rows() / count * bands, BAND.min(count) * width, &|tasks| {
        for (matrix, first) in tasks.map(|task| (task / bands, task % bands * BAND)) {
            let (known, unknown): (Vec<_>, Vec<_>) =
                (first..count.min(first + BAND)).partition(|&row| source(row) < height);
            let store = |row: usize, column: usize, values: &[f32]| {
                // SAFETY: each row belongs to one task, which holds one part of it at a time.
                unsafe { output.part(matrix * count + row, column, values.len()) }
                    .store(isa, values);
            };
            unknown.into_iter().for_each(|row| store(row, 0, &vec![f32::NAN; width]));
            if !known.is_empty() {
                let rows = (known.len(), &(|index: usize| source(known[index])) as _);
                let store =
                    &mut |index: usize, column, values: &[f32]| store(known[index], column, values);
                decode(isa, stored.matrix(matrix), rows, 0..width, store);
            }
        }
    });
    Ok(())
}
