//! Rows of quantised weights, and their decoders.

use moeloom_core::{FP8_SCALE_BLOCK, Quantization, QuantizedTensor, Result};

use super::{Isa, convert::Format, lines::Input, vectorized};

/// Borrowed quantised weights. Their rows are numbered in row-major order.
pub(crate) struct Stored<'a> {
    tensor: &'a QuantizedTensor,
    data: Input<'a>,
    scales: Option<Input<'a>>,
}

impl<'a> Stored<'a> {
    pub(crate) fn new(tensor: &'a QuantizedTensor) -> Result<Self> {
        let scales = tensor.scales().map(Input::new).transpose()?;
        Ok(Self { tensor, data: Input::new(tensor.data())?, scales })
    }

    pub(crate) fn row(&self, row: usize) -> Row<'_> {
        let shape = self.tensor.data().shape();
        let (height, bytes) = (shape[shape.len() - 2], shape[shape.len() - 1]);
        let scales = self.scales.as_ref().map_or(&[][..], |scales| {
            let row =
                row / height * height.div_ceil(FP8_SCALE_BLOCK) + row % height / FP8_SCALE_BLOCK;
            bytemuck::cast_slice(scales.row(row).dense_bytes(bytes.div_ceil(FP8_SCALE_BLOCK)))
        });
        Row { format: self.tensor.format(), bytes: self.data.row(row).dense_bytes(bytes), scales }
    }
}

/// One row of quantised weights.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    format: Quantization,
    bytes: &'a [u8],
    scales: &'a [f32],
}

impl Row<'_> {
    /// Fills `values` with the weights from `start` on, in whole blocks.
    pub(crate) fn decode(self, isa: Isa, start: usize, values: &mut [f32]) {
        let (format, half) = (self.format, |bytes: &[u8]| {
            <half::f16 as Format>::widen(u16::from_le_bytes([bytes[0], bytes[1]]))
        });
        let (count, size) = (format.block_elements(), format.block_bytes());
        let blocks = self.bytes[start / count * size..].chunks(size).zip(values.chunks_mut(count));
        vectorized!(
            isa,
            for (at, (block, values)) in blocks.enumerate() {
                for (i, value) in values.iter_mut().enumerate() {
                    *value = match format {
                        Quantization::Fp8 => {
                            let bits =
                                u16::from(block[0] & 0x80) << 8 | u16::from(block[0] & 0x7F) << 7;
                            let exact = <half::f16 as Format>::widen(bits) * 256.0;
                            let exact = if block[0] & 0x7F == 0x7F { f32::NAN } else { exact };
                            exact * self.scales[(start + at) / FP8_SCALE_BLOCK]
                        }
                        Quantization::Q8_0 => half(block) * f32::from(block[2 + i] as i8),
                        Quantization::Q4K | Quantization::Q5K => {
                            let (j, s) = (i / 32, &block[4..16]);
                            let (scale, min) = if j < 4 {
                                (s[j] & 63, s[j + 4] & 63)
                            } else {
                                (s[j + 4] & 15 | s[j - 4] >> 6 << 4, s[j + 4] >> 4 | s[j] >> 6 << 4)
                            };
                            let low = block[size - 128 + j / 2 * 32 + i % 32] >> (j % 2 * 4) & 15;
                            let high = if size == 176 { block[16 + i % 32] >> j & 1 } else { 0 };
                            half(block) * f32::from(scale) * f32::from(low | high << 4)
                                - half(&block[2..]) * f32::from(min)
                        }
                        Quantization::Q6K => {
                            let low = block[i / 128 * 64 + i % 64] >> (i / 64 % 2 * 4) & 15;
                            let high = block[128 + i / 128 * 32 + i % 32] >> (i / 32 % 4 * 2) & 3;
                            half(&block[208..])
                                * f32::from(block[192 + i / 16] as i8)
                                * f32::from((low | high << 4) as i8 - 32)
                        }
                    };
                }
            }
        )
    }
}
