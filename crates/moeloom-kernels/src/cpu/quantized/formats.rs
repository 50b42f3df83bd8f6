//! A decoder for each integer format.
//!
//! Every vector has a row of weights in each lane, so unpacking needs only shifts and masks.

use fearless_simd::{Simd, prelude::*};
use moeloom_core::Quantization;

use super::vectors::{ByteSimd, Strip};

/// The weights that share a minimum, and the activations that share a scale.
pub(super) const GROUP: usize = 32;
/// The words of a group, at a byte for each weight.
pub(super) const STEPS: usize = GROUP / 4;

/// [`GROUP`] weights of each lane's row. Each is `scale · (value − ZERO) + bias`.
#[derive(Clone, Copy)]
pub(super) struct Group<S: Simd> {
    pub values: [S::u32s; STEPS],
    /// One for each of [`Decoder::PARTS`].
    pub scales: [S::f32s; 2],
    pub bias: S::f32s,
}

impl<S: Simd> Group<S> {
    #[inline(always)]
    pub(super) fn zero(simd: S) -> Self {
        let zero = S::f32s::splat(simd, 0.0);
        Self { values: [zero.bitcast(); STEPS], scales: [zero; 2], bias: zero }
    }
}

/// What takes the groups of a row, in order.
pub(super) trait Sink<S: Simd> {
    fn take(&mut self, group: &Group<S>);
}

pub(super) trait Decoder {
    const FORMAT: Quantization;
    /// The largest magnitude of a value.
    const LARGEST: usize;
    /// Whether values are signed bytes.
    const SIGNED: bool = false;
    /// The value that stands for 0.
    const ZERO: i32 = 0;
    /// The equal parts of a group that have a scale of their own.
    const PARTS: usize = 1;
    const HAS_BIAS: bool = false;

    /// Decodes the block that starts `at` bytes into each row.
    fn block<S: ByteSimd>(simd: S, strip: &Strip<'_>, at: usize, sink: &mut impl Sink<S>);

    /// Decodes `count` weights from `start` on, both whole blocks.
    #[inline(always)]
    fn range<S: ByteSimd>(
        simd: S,
        strip: &Strip<'_>,
        (start, count): (usize, usize),
        sink: &mut impl Sink<S>,
    ) {
        let elements = Self::FORMAT.block_elements();
        for block in start / elements..(start + count) / elements {
            Self::block(simd, strip, block * Self::FORMAT.block_bytes(), sink);
        }
    }
}

/// Evaluates `$body` with `$D` standing for the [`Decoder`] of the integer `$format`.
macro_rules! with_decoder {
    ($format:expr, $D:ident => $body:expr) => {{
        use moeloom_core::Quantization;
        use $crate::cpu::quantized::formats::{Q6K, Q8, WithMinimum};
        match $format {
            Quantization::Q8_0 => {
                type $D = Q8;
                $body
            }
            Quantization::Q4K => {
                type $D = WithMinimum<4>;
                $body
            }
            Quantization::Q5K => {
                type $D = WithMinimum<5>;
                $body
            }
            Quantization::Q6K => {
                type $D = Q6K;
                $body
            }
            Quantization::Fp8 => unreachable!("FP8 is not an integer format"),
        }
    }};
}
pub(super) use with_decoder;

/// A loop whose body is too long for the compiler to unroll, but whose shifts must be constants.
macro_rules! unrolled {
    ($index:ident in [$($value:literal),*] $body:block) => {
        $({
            let $index: usize = $value;
            $body
        })*
    };
}

/// Q8_0: an f16 scale, then 32 signed bytes.
pub(super) struct Q8;

impl Decoder for Q8 {
    const FORMAT: Quantization = Quantization::Q8_0;
    const LARGEST: usize = 128;
    const SIGNED: bool = true;

    #[inline(always)]
    fn block<S: ByteSimd>(simd: S, strip: &Strip<'_>, at: usize, sink: &mut impl Sink<S>) {
        let scale = half::<S>(simd.words(strip, at)[0]);
        sink.take(&Group {
            values: simd.eight_words(strip, at + 2),
            scales: [scale; 2],
            bias: scale,
        });
    }
}

/// Q4_K and Q5_K: two f16 factors, 12 bytes of 6-bit scales and minimums, for Q5_K 32 bytes with
/// a fifth bit for each group, and then 32 bytes of nibbles for each pair of groups.
pub(super) struct WithMinimum<const BITS: usize>;

impl<const BITS: usize> Decoder for WithMinimum<BITS> {
    const FORMAT: Quantization = if BITS == 4 { Quantization::Q4K } else { Quantization::Q5K };
    const LARGEST: usize = (1 << BITS) - 1;
    const HAS_BIAS: bool = true;

    #[inline(always)]
    fn block<S: ByteSimd>(simd: S, strip: &Strip<'_>, at: usize, sink: &mut impl Sink<S>) {
        let [factors, scales, minimums, rest] = simd.words(strip, at);
        let (scale_factor, bias_factor) = (half::<S>(factors), -half::<S>(factors >> 16));
        // The last four of each have their low bits in `rest`, and their high bits above the first four.
        let scales =
            [bits::<S>(scales, 0, 6), bits::<S>(rest, 0, 4) | bits::<S>(scales, 6, 2) << 4];
        let minimums =
            [bits::<S>(minimums, 0, 6), bits::<S>(rest, 4, 4) | bits::<S>(minimums, 6, 2) << 4];
        let mut group = Group::zero(simd);
        let fifth_bits = if BITS == 5 { simd.eight_words(strip, at + 16) } else { group.values };
        for pair in 0..4 {
            let nibbles =
                simd.eight_words(strip, at + Self::FORMAT.block_bytes() - 128 + 32 * pair);
            unrolled!(second in [0, 1] {
                let index = 2 * pair + second;
                for step in 0..STEPS {
                    group.values[step] = bits::<S>(nibbles[step], 4 * second, 4)
                        | bits::<S>(fifth_bits[step], index, 1) << 4;
                }
                group.scales[0] = scale_factor * byte::<S>(scales[pair / 2], index % 4, false);
                group.bias = bias_factor * byte::<S>(minimums[pair / 2], index % 4, false);
                sink.take(&group);
            });
        }
    }
}

/// Q6_K: for each half of the block 64 bytes of nibbles, then for each 32 bytes of the upper two
/// bits, then a signed byte of scale for every 16 weights, and an f16 factor.
pub(super) struct Q6K;

impl Decoder for Q6K {
    const FORMAT: Quantization = Quantization::Q6K;
    const LARGEST: usize = 63;
    const ZERO: i32 = 32;
    const PARTS: usize = 2;

    #[inline(always)]
    fn block<S: ByteSimd>(simd: S, strip: &Strip<'_>, at: usize, sink: &mut impl Sink<S>) {
        let factor = half::<S>(simd.words(strip, at + 194)[3] >> 16);
        let (scales, mut group) = (simd.words(strip, at + 192), Group::zero(simd));
        for side in 0..2 {
            let nibbles = [
                simd.eight_words(strip, at + 64 * side),
                simd.eight_words(strip, at + 64 * side + 32),
            ];
            let upper = simd.eight_words(strip, at + 128 + 32 * side);
            unrolled!(index in [0, 1, 2, 3] {
                for step in 0..STEPS {
                    group.values[step] = bits::<S>(nibbles[index % 2][step], index / 2 * 4, 4)
                        | bits::<S>(upper[step], 2 * index, 2) << 4;
                }
                for part in 0..2 {
                    let scales = scales[2 * side + index / 2];
                    group.scales[part] = factor * byte::<S>(scales, index % 2 * 2 + part, true);
                }
                sink.take(&group);
            });
        }
    }
}

/// `count` bits of every byte, from bit `first` on.
#[inline(always)]
fn bits<S: Simd>(words: S::u32s, first: usize, count: usize) -> S::u32s {
    (words >> first as u32) & (((1 << count) - 1) * 0x0101_0101)
}

/// The byte at `index` of each word.
#[inline(always)]
pub(super) fn byte<S: Simd>(words: S::u32s, index: usize, signed: bool) -> S::f32s {
    S::f32s::float_from(if signed {
        (words << (24 - 8 * index as u32)).bitcast::<S::i32s>() >> 24
    } else {
        ((words >> (8 * index as u32)) & 0xFF).bitcast()
    })
}

/// The f16 in the low half of each word. Scales are often subnormal, so no arithmetic sees one.
#[inline(always)]
fn half<S: Simd>(words: S::u32s) -> S::f32s {
    let magnitude = (words & 0x7FFF).bitcast::<S::i32s>();
    let subnormal = S::f32s::float_from(magnitude) * (1.0 / (1 << 24) as f32);
    let shifted = magnitude << 13;
    let normal = magnitude.simd_lt(0x7C00).select(shifted + (112 << 23), shifted | 0x7F80_0000);
    let widened = magnitude.simd_lt(0x400).select(subnormal.bitcast::<S::i32s>(), normal);
    (widened.bitcast::<S::u32s>() | (words & 0x8000) << 16).bitcast()
}
