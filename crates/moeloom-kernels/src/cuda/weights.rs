//! Mirrors `common/weights.cuh`, and tells which kernels can read given quantised weights.

use moeloom_core::{
    DType, Quantization, QuantizedTensor, Result, Tensor, WeightsRef, cuda::Access,
};

/// Keeps byte offsets within a streamed row, and across a few rows, in 32 bits.
pub(super) const MAX_STREAMED_WIDTH: usize = 1 << 20;

/// Matrices with dense rows: the `Weights` or the `Scales` of the kernels. Pitches are in bytes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Matrices {
    pub(super) data: u64,
    pub(super) pitch: u64,
    pub(super) group_pitch: u64,
}

impl Matrices {
    /// Describes a matrix or a stack of them.
    fn read<'a>(access: &mut Access<'a>, tensor: &'a Tensor) -> Result<Self> {
        let [pitch, group_pitch] = pitches(tensor).map(|pitch| pitch as u64);
        Ok(Self { data: access.read(tensor)?, pitch, group_pitch })
    }

    /// The stored values of `weights`, and their scales if those are apart.
    pub(super) fn with_scales<'a>(
        access: &mut Access<'a>,
        weights: WeightsRef<'a>,
    ) -> Result<[Self; 2]> {
        let (values, scales) = match weights {
            WeightsRef::Plain(tensor) => (tensor, None),
            WeightsRef::Quantized(tensor) => (tensor.data(), tensor.scales()),
        };
        let scales = scales.map(|scales| Self::read(access, scales)).transpose()?;
        Ok([Self::read(access, values)?, scales.unwrap_or_default()])
    }
}

/// The bytes between rows and between matrices, or 0 where there is only one.
fn pitches(tensor: &Tensor) -> [usize; 2] {
    [2, 3].map(|from_end| {
        let axis =
            tensor.shape().len().checked_sub(from_end).filter(|&axis| tensor.shape()[axis] > 1);
        axis.map_or(0, |axis| tensor.strides()[axis].wrapping_mul(tensor.dtype().size()))
    })
}

/// Whether every row of a matrix, or of a stack of them, starts on a multiple of `bytes`.
pub(super) fn rows_start_on(tensor: &Tensor, bytes: usize) -> bool {
    let [pitch, group_pitch] = pitches(tensor);
    (tensor.address() | pitch | group_pitch).is_multiple_of(bytes)
}

/// What follows a kernel's name: its format, if it has one, and its dtype.
pub(super) fn suffix(format: Option<Quantization>, dtype: DType) -> String {
    format.map_or_else(|| dtype.to_string(), |format| format!("{format}_{dtype}"))
}

/// Whether the decoder can take eight weights at a time.
pub(super) fn decodes_vectors(weights: &QuantizedTensor) -> bool {
    let alignment = match weights.format() {
        Quantization::Q8_0 | Quantization::Q6K => 2,
        Quantization::Fp8 | Quantization::Q4K | Quantization::Q5K => 8,
    };
    rows_start_on(weights.data(), alignment) && width(weights).is_multiple_of(8)
}

/// Whether `QuantizedLines` of `few_tokens/readers.cuh` can copy the rows.
pub(super) fn can_stream(weights: &QuantizedTensor) -> bool {
    let data = weights.data();
    let is_aligned = match weights.format() {
        // The chunks around each block must lie within the tensor.
        Quantization::Q6K => {
            rows_start_on(data, 2) && (data.address() | data.span_bytes()).is_multiple_of(16)
        }
        _ => rows_start_on(data, 16),
    };
    is_aligned
        && (256..=MAX_STREAMED_WIDTH).contains(&width(weights))
        && width(weights).is_multiple_of(256)
}

/// The size of a stage of `few_tokens/stream.cuh`.
pub(super) fn stage_bytes(format: Option<Quantization>, input_rows: usize) -> usize {
    let chunks_in_line = match format {
        None => return (16 + input_rows) * 256,
        Some(Quantization::Fp8 | Quantization::Q8_0) => 17,
        Some(Quantization::Q4K) => 9,
        Some(Quantization::Q5K) => 11,
        Some(Quantization::Q6K) => 15,
    };
    16 * 16 * chunks_in_line + 512 * input_rows
}

fn width(weights: &QuantizedTensor) -> usize {
    weights.shape()[weights.shape().len() - 1]
}
