//! Quantised weights. Their definitions round to `f32`, so these functions do too.

/// The side of the square of FP8 weights that shares a scale.
const SCALE_BLOCK: usize = 128;

/// One of GGUF's integer formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockFormat {
    /// 32 weights in 34 bytes.
    Q8_0,
    /// 256 weights in 144 bytes.
    Q4K,
    /// 256 weights in 176 bytes.
    Q5K,
    /// 256 weights in 210 bytes.
    Q6K,
}

impl BlockFormat {
    /// The format with a GGUF name such as `Q4_K`.
    pub fn named(name: &str) -> Option<Self> {
        let all =
            [("Q8_0", Self::Q8_0), ("Q4_K", Self::Q4K), ("Q5_K", Self::Q5K), ("Q6_K", Self::Q6K)];
        all.into_iter().find(|known| known.0 == name).map(|known| known.1)
    }

    /// The weights and the bytes in a block.
    fn sizes(self) -> (usize, usize) {
        match self {
            Self::Q8_0 => (32, 34),
            Self::Q4K => (256, 144),
            Self::Q5K => (256, 176),
            Self::Q6K => (256, 210),
        }
    }

    /// The weights in whole `blocks`.
    pub fn dequantize(self, blocks: &[u8]) -> Vec<f32> {
        let (weights, bytes) = self.sizes();
        let decode = |block| (0..weights).map(move |index| self.weight(block, index));
        blocks.chunks(bytes).flat_map(decode).collect()
    }

    fn weight(self, block: &[u8], i: usize) -> f32 {
        match self {
            Self::Q8_0 => half(block) * f32::from(block[2 + i] as i8),
            Self::Q4K | Self::Q5K => {
                let (group, packed, nibbles) = (i / 32, &block[4..16], &block[block.len() - 128..]);
                // Scales start at byte 0 and minimums at byte 4. The last four of each are split.
                let six_bits = |start: usize| match group {
                    ..4 => field(packed[start + group], 0, 6),
                    _ => {
                        field(packed[4 + group], start, 4)
                            + 16.0 * field(packed[start + group - 4], 6, 2)
                    }
                };
                let low = field(nibbles[group / 2 * 32 + i % 32], group % 2 * 4, 4);
                let high =
                    if self == Self::Q5K { field(block[16 + i % 32], group, 1) } else { 0.0 };
                half(block) * six_bits(0) * (low + 16.0 * high) - half(&block[2..]) * six_bits(4)
            }
            Self::Q6K => {
                let low = field(block[i / 128 * 64 + i % 64], i % 128 / 64 * 4, 4);
                let high = field(block[128 + i / 128 * 32 + i % 32], i % 128 / 32 * 2, 2);
                let scale = f32::from(block[192 + i / 16] as i8);
                half(&block[208..]) * scale * (low + 16.0 * high - 32.0)
            }
        }
    }

    /// Makes uniformly random `blocks` into weights around 0 with about this standard deviation,
    /// by replacing their f16 factors. For tests and benchmarks.
    pub fn calibrate(self, blocks: &mut [u8], deviation: f32) {
        // Where each factor is, and what it is for a deviation of 1.
        let factors: &[(usize, f32)] = match self {
            Self::Q8_0 => &[(0, 1.0 / 74.0)],
            Self::Q4K => &[(0, 1.0 / 258.0), (2, 7.5 / 258.0)],
            Self::Q5K => &[(0, 1.0 / 527.0), (2, 15.5 / 527.0)],
            Self::Q6K => &[(208, 1.0 / 1366.0)],
        };
        for block in blocks.chunks_mut(self.sizes().1) {
            let spread = deviation * (0.5 + f32::from(block[factors[0].0]) / 256.0);
            for &(at, factor) in factors {
                // Rebiased, an `f32` has the bits of the `f16` at its top, subnormals included.
                let bits = ((spread * factor * 2f32.powi(-112)).to_bits() >> 13) as u16;
                block[at..at + 2].copy_from_slice(&bits.to_le_bytes());
            }
        }
    }
}

/// One matrix of e4m3 `values`, `width` to a row, times the `scales` of its 128×128 blocks.
pub fn dequantize_fp8(values: &[u8], scales: &[f32], width: usize) -> Vec<f32> {
    let weight = |(index, &bits): (usize, &u8)| {
        let (row, column) = (index / width / SCALE_BLOCK, index % width / SCALE_BLOCK);
        let value = if bits & 0x7F == 0x7F { f32::NAN } else { small_float(bits.into(), 4, 3) };
        value * scales[row * width.div_ceil(SCALE_BLOCK) + column]
    };
    values.iter().enumerate().map(weight).collect()
}

/// Takes the NaNs out of uniformly random e4m3 `values`, and returns the scale that gives them
/// about this standard deviation. For tests and benchmarks.
pub fn calibrate_fp8(values: &mut [u8], deviation: f32) -> f32 {
    values.iter_mut().for_each(|bits| *bits -= u8::from(*bits & 0x7F == 0x7F));
    deviation / 107.0
}

/// `count` bits of a byte, from bit `first` on.
fn field(byte: u8, first: usize, count: usize) -> f32 {
    (usize::from(byte >> first) % (1 << count)) as f32
}

/// The little-endian f16 at the start of `bytes`.
fn half(bytes: &[u8]) -> f32 {
    match u16::from_le_bytes([bytes[0], bytes[1]]) {
        0x7C00 => f32::INFINITY,
        0xFC00 => f32::NEG_INFINITY,
        bits if bits & 0x7C00 == 0x7C00 => f32::NAN,
        bits => small_float(bits.into(), 5, 10),
    }
}

/// A finite value from its sign, exponent and mantissa.
fn small_float(bits: i32, exponent_bits: i32, mantissa_bits: i32) -> f32 {
    let (mantissa, exponent) =
        (bits % (1 << mantissa_bits), (bits >> mantissa_bits) % (1 << exponent_bits));
    let significand = if exponent == 0 { mantissa } else { mantissa + (1 << mantissa_bits) };
    let bias = (1 << (exponent_bits - 1)) - 1;
    let magnitude = significand as f32 * 2f32.powi(exponent.max(1) - bias - mantissa_bits);
    if bits >> (exponent_bits + mantissa_bits) == 0 { magnitude } else { -magnitude }
}
