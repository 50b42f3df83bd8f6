//! Quantised weights as floating-point values.

use moeloom_core::{QuantizedTensor, Result, Tensor, Tuning};

use super::{Isa, lines::Output, parallel::for_each_row, quantized::Stored};

pub(crate) fn dequantize(
    tuning: Tuning,
    weights: &QuantizedTensor,
    indices: Option<&Tensor>,
    output: &Tensor,
) -> Result<()> {
    let (isa, stored, output) = (Isa::new(tuning), Stored::new(weights)?, Output::new(output)?);
    let (width, indices) = (output.width(), indices.map(Tensor::host_bytes).transpose()?);
    for_each_row([output], width, width, |row, [mut line], values| {
        let index = |bytes: &[u8]| u32::from_ne_bytes(bytes.as_chunks().0[row]) as usize;
        match indices.as_deref().map(index) {
            Some(index) if index >= weights.shape()[0] => values.fill(f32::NAN),
            index => stored.row(index.unwrap_or(row)).decode(isa, 0, values),
        }
        line.store(isa, values);
    });
    Ok(())
}
