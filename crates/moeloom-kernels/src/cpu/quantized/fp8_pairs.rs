//! FP8 weights times a few rows of `bf16`, on processors that multiply pairs of those.
//!
//! The weights are decoded in registers. Each sum has the order, and so the bits, of the plain kernels.

use std::{arch::x86_64::*, mem::transmute};

use fearless_simd::{Avx512, f32x16, prelude::*, u8x64};
use moeloom_core::{DType, FP8_SCALE_BLOCK};

use super::{
    Part,
    formats::{GROUP, STEPS},
    fp8::Tables,
    stream::Stream,
    vectors::{ByteSimd, MOST_LANES},
};
use crate::cpu::{Isa, gemm::lanes::TILE_ROWS};

/// For each pair in a word of four weights, where its two `bf16` are among their low bytes, which
/// come first, and their high bytes.
const PAIRS: [[u8; 64]; 2] = {
    let (mut places, mut byte) = ([[0; 64]; 2], 0);
    while byte < 64 {
        places[0][byte] = (byte / 4 * 4 + byte % 4 / 2 + byte % 2 * 64) as u8;
        places[1][byte] = places[0][byte] + 2;
        byte += 1;
    }
    places
};

/// Multiplies at most [`TILE_ROWS`] `rows` by weights whose width is a multiple of 32.
///
/// Each `block_depth`, which is whole blocks of scales, is summed from 0 before it joins the total.
pub(crate) fn multiply(isa: Isa, rows: &[&[u8]], block_depth: usize, part: Part<'_>) {
    let Isa::Avx512 { simd, bf16: true } = isa else { unreachable!("pairs need AVX-512 BF16") };
    let kernel = match rows.len() {
        1 => multiply_rows::<1>,
        2 => multiply_rows::<2>,
        3 => multiply_rows::<3>,
        4 => multiply_rows::<4>,
        5 => multiply_rows::<5>,
        _ => multiply_rows::<TILE_ROWS>,
    };
    // SAFETY: `isa` proves these instruction sets.
    unsafe { kernel(simd, rows, block_depth, part) }
}

// The methods of `simd` inline only into a function that has every feature of its level.
#[target_feature(enable = "avx512bf16,avx512bitalg,avx512cd,avx512dq,avx512ifma,avx512vbmi")]
#[target_feature(enable = "avx512vbmi2,avx512vl,avx512vnni,avx512vpopcntdq,gfni,vaes,vpclmulqdq")]
#[target_feature(enable = "adx,bmi1,bmi2,cmpxchg16b,fxsr,lzcnt,movbe,popcnt,rdrand,rdseed,sha")]
#[target_feature(enable = "xsavec,xsaveopt,xsaves")]
fn multiply_rows<const ROWS: usize>(
    simd: Avx512,
    rows: &[&[u8]],
    block_depth: usize,
    part: Part<'_>,
) {
    let (depth, places) = (part.weights.width, PAIRS.map(|places| u8x64::simd_from(simd, places)));
    let rows: [&[[[u8; 4]; GROUP / 2]]; ROWS] =
        std::array::from_fn(|row| bytemuck::cast_slice(rows[row]));
    let mut tables = Tables::new(part.weights, DType::BF16, &(0..depth));
    let mut stream = Stream::new(&part.weights, &part.columns, MOST_LANES);
    for first in part.columns.clone().step_by(MOST_LANES) {
        let (strip, tables) = (part.strip::<Avx512>(first), tables.of_row(first));
        let mut totals = [f32x16::splat(simd, -0.0); ROWS];
        for start in (0..depth).step_by(block_depth) {
            let mut sums = [_mm512_setzero_ps(); ROWS];
            for group in start / GROUP..depth.min(start + block_depth) / GROUP {
                stream.advance(MOST_LANES * GROUP);
                let table = &tables[group * GROUP / FP8_SCALE_BLOCK];
                let words = simd.eight_words(&strip, group * GROUP);
                for step in 0..STEPS {
                    let [low, high] = table.look_up(simd, words[step].bitcast());
                    for pair in 0..2 {
                        let right = low.concat_swizzle_dyn(high, places[pair]).into();
                        for row in 0..ROWS {
                            let left = i32::from_ne_bytes(rows[row][group][2 * step + pair]);
                            sums[row] = add_pairs(sums[row], left, right);
                        }
                    }
                }
            }
            for row in 0..ROWS {
                totals[row] += f32x16::simd_from(simd, sums[row]);
            }
        }
        for (total, sums) in totals.iter().zip(part.sums.chunks_mut(part.pitch)) {
            total.store_slice(&mut sums[first - part.columns.start..][..MOST_LANES]);
        }
    }
}

#[inline]
#[target_feature(enable = "avx512f,avx512bf16")]
fn add_pairs(sums: __m512, left: i32, right: __m512i) -> __m512 {
    // SAFETY: any bits are a valid vector.
    let [left, right] =
        unsafe { transmute::<[__m512i; 2], [__m512bh; 2]>([_mm512_set1_epi32(left), right]) };
    _mm512_dpbf16_ps(sums, left, right)
}
