//! Branch-free scalar functions that the compiler turns into vector code.
//!
//! None uses a fused multiply-add, so each gives the same bits on every instruction set, and in
//! the tail of a loop as in its body.

/// The partial sums of a reduction: a whole number of vectors on every instruction set.
pub(crate) const LANES: usize = 32;

/// `e^x` to about one unit in the last place, with subnormal results flushed to 0.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    /// Adding it rounds to a whole number, which lands in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    /// ln 2 in two parts, the first short enough for its products to be exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const SMALLEST: f32 = -86.9;
    let clamped = x.clamp(SMALLEST, 89.0);
    let shifted = clamped * std::f32::consts::LOG2_E + ROUNDER;
    let n = shifted - ROUNDER;
    let r = clamped - n * LN_2[0] - n * LN_2[1];
    let high = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    let series = 1.0 + (r + r * r * (0.5 + r * (1.0 / 6.0 + r * high)));
    // 2^n itself would overflow at n = 128, where the result can still be finite.
    let half_power = f32::from_bits(shifted.to_bits().wrapping_add(126) << 23);
    if x < SMALLEST { 0.0 } else { series * half_power * 2.0 }
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(crate) fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

/// Folds `term(a[i], b[i])` into [`LANES`] partial results, and those pairwise into one.
#[inline(always)]
pub(crate) fn reduce(
    a: &[f32],
    b: &[f32],
    identity: f32,
    term: impl Fn(f32, f32) -> f32,
    merge: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mut partial = [identity; LANES];
    let ((a_chunks, a_tail), (b_chunks, b_tail)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        for lane in 0..LANES {
            partial[lane] = merge(partial[lane], term(a[lane], b[lane]));
        }
    }
    for ((partial, &a), &b) in partial.iter_mut().zip(a_tail).zip(b_tail) {
        *partial = merge(*partial, term(a, b));
    }
    fold_halves(&mut partial, merge)
}

/// Merges lane `j + s` into lane `j` for `s = N/2, N/4, … 1`, and returns lane 0.
#[inline(always)]
pub(crate) fn fold_halves<const N: usize>(
    lanes: &mut [f32; N],
    merge: impl Fn(f32, f32) -> f32,
) -> f32 {
    for level in (0..N.ilog2()).rev() {
        let (low, high) = lanes.split_at_mut(1 << level);
        for (low, &high) in low.iter_mut().zip(&*high) {
            *low = merge(*low, high);
        }
    }
    lanes[0]
}

#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    reduce(a, b, 0.0, |a, b| a * b, |a, b| a + b)
}

/// The largest value that is not NaN, or −∞.
#[inline(always)]
pub(crate) fn maximum(values: &[f32]) -> f32 {
    reduce(values, values, f32::NEG_INFINITY, |a, _| a, |best, a| if a > best { a } else { best })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_over_its_whole_range() {
        for step in -86_000..88_700 {
            let x = step as f32 / 1000.0;
            let error = (f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs();
            assert!(error < 1.5e-7, "exp({x}) is off by {error}");
        }
        assert_eq!(
            [0.0, f32::NEG_INFINITY, 88.8, f32::INFINITY].map(exp),
            [1.0, 0.0, f32::INFINITY, f32::INFINITY]
        );
        assert!(exp(f32::NAN).is_nan());
    }
}
