//! Seeded quantised weights, with the values that the reference gives them.

use super::*;

/// The limit on a product whose activations are rounded to 8 bits.
const BYTE_TOLERANCE: f64 = 2.5e-2;

/// Whether a forward product on weights in `format` rounds its activations to 8 bits.
pub fn rounds_to_bytes(format: Option<Quantization>, dtype: DType, device: &Device) -> bool {
    device.is_cpu() && dtype != F32 && format.is_some_and(|format| format != Quantization::Fp8)
}

/// The accuracy rule for results that depend on forward products in these `formats`.
pub fn quantized_tolerance(formats: &[Option<Quantization>], dtype: DType, device: &Device) -> f64 {
    let any_bytes = formats.iter().any(|&format| rounds_to_bytes(format, dtype, device));
    if any_bytes { BYTE_TOLERANCE } else { tolerance(dtype) }
}

impl Rng {
    pub fn bytes(&mut self, count: usize) -> Vec<u8> {
        (0..count).map(|_| self.bits() as u8).collect()
    }

    /// Weights `[.., N, K]` around 0 with about the given standard deviation.
    pub fn quantized(
        &mut self,
        format: Quantization,
        shape: &[usize],
        deviation: f32,
        device: &Device,
    ) -> Result<QuantizedTensor> {
        let [leading @ .., height, width] = shape else { panic!("{shape:?} is not matrices") };
        let stored = [leading, &[*height, format.row_bytes(*width)?]].concat();
        let mut bytes = self.bytes(stored.iter().product());
        if let Some(blocks) = reference::BlockFormat::named(format.name()) {
            blocks.calibrate(&mut bytes, deviation);
            return QuantizedTensor::from_blocks(
                format,
                Tensor::from_slice(&bytes, &stored, device)?,
            );
        }
        let scale = reference::calibrate_fp8(&mut bytes, deviation);
        let blocks =
            [leading, &[height, width].map(|side| side.div_ceil(FP8_SCALE_BLOCK))].concat();
        let spreads = self.values(blocks.iter().product(), 0.3);
        let scales: Vec<f32> = spreads.iter().map(|spread| scale * (1.0 + spread)).collect();
        QuantizedTensor::from_fp8(
            Tensor::from_slice(&bytes, &stored, device)?,
            Tensor::from_slice(&scales, &blocks, device)?,
        )
    }
}

/// The reference's values of quantised weights.
pub fn decoded(weights: &QuantizedTensor) -> Result<Vec<f32>> {
    let (bytes, [height, width]) =
        (weights.data().to_bytes()?, *weights.shape().last_chunk().unwrap());
    if let Some(blocks) = reference::BlockFormat::named(weights.format().name()) {
        return Ok(blocks.dequantize(&bytes));
    }
    let scales = weights.scales().unwrap().to_f32()?;
    let blocks = height.div_ceil(FP8_SCALE_BLOCK) * width.div_ceil(FP8_SCALE_BLOCK);
    let matrices = bytes.chunks((height * width).max(1)).zip(scales.chunks(blocks.max(1)));
    Ok(matrices
        .flat_map(|(bytes, scales)| reference::dequantize_fp8(bytes, scales, width))
        .collect())
}

/// The same weights at an odd address, with gaps between their rows.
pub fn with_gaps(weights: &QuantizedTensor) -> Result<QuantizedTensor> {
    let spread = |tensor: &Tensor| {
        let (mut shape, last) = (tensor.shape().to_vec(), tensor.shape().len() - 1);
        shape[last] += 3;
        let wide = Tensor::empty(&shape, tensor.dtype(), tensor.device())?;
        let view = wide.narrow(last, 1, shape[last] - 3)?;
        copy(tensor, &view).map(|()| view)
    };
    match weights.scales() {
        Some(scales) => QuantizedTensor::from_fp8(spread(weights.data())?, spread(scales)?),
        None => QuantizedTensor::from_blocks(weights.format(), spread(weights.data())?),
    }
}
