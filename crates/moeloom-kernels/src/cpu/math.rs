//! Branch-free scalar functions that the compiler turns into vector code.
//!
//! Every rounding is spelt out, so each gives the same bits on every instruction set, and in the
//! tail of a loop as in its body.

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
    let shifted = clamped.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let n = ROUNDER - shifted;
    let r = n.mul_add(LN_2[1], n.mul_add(LN_2[0], clamped));
    // The series is doubled here, to make up for the halved power below.
    let series = polynomial(
        r,
        [1.0, 1.0, 2.0, 6.0, 24.0, 120.0, 720.0, 5040.0].map(|factorial| 2.0 / factorial),
    );
    // 2^n itself would overflow at n = 128, where the result can still be finite.
    let half_power = f32::from_bits(shifted.to_bits().wrapping_add(126) << 23);
    if x < SMALLEST { 0.0 } else { series * half_power }
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(crate) fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

/// The standard normal distribution's integral up to `x`, within 3e-7, and its density there.
#[inline(always)]
pub(crate) fn normal_distribution(x: f32) -> (f32, f32) {
    // Abramowitz and Stegun, 26.2.17.
    let (density, t) = (0.398_942_3 * exp(-0.5 * x * x), 1.0 / x.abs().mul_add(0.231_641_9, 1.0));
    let series =
        polynomial(t, [0.319_381_53, -0.356_563_78, 1.781_477_9, -1.821_255_9, 1.330_274_5]);
    let tail = density * t * series;
    (if x < 0.0 { tail } else { 1.0 - tail }, density)
}

/// `ln(1 + e^x)`, without overflow.
#[inline(always)]
pub(crate) fn softplus(x: f32) -> f32 {
    // ln(1 + t) = 2·atanh(t / (2 + t)), whose argument is at most a third.
    let tail = exp(-x.abs());
    let s = tail / (2.0 + tail);
    let series = polynomial(s * s, [1.0, 3.0, 5.0, 7.0, 9.0, 11.0, 13.0].map(f32::recip));
    (if x > 0.0 { x } else { 0.0 }) + 2.0 * s * series
}

/// The cosine and sine of an angle that is given in turns, from 0 to 2^48.
#[inline(always)]
pub(crate) fn cosine_and_sine(turns: f64) -> (f32, f32) {
    /// Adding it rounds to a whole number, which lands in the low bits.
    const ROUNDER: f64 = (3u64 << 51) as f64;
    let shifted = 4.0 * turns + ROUNDER;
    let angle = ((4.0 * turns - (shifted - ROUNDER)) * std::f64::consts::FRAC_PI_2) as f32;
    let cosine = polynomial(angle * angle, [1.0, -2.0, 24.0, -720.0, 40320.0].map(f32::recip));
    let sine =
        angle * polynomial(angle * angle, [1.0, -6.0, 120.0, -5040.0, 362880.0].map(f32::recip));
    let quarters = shifted.to_bits() as u32;
    let (cosine, sine) = if quarters & 1 == 0 { (cosine, sine) } else { (-sine, cosine) };
    if quarters & 2 == 0 { (cosine, sine) } else { (-cosine, -sine) }
}

/// The polynomial with these coefficients, the constant first.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    coefficients[..N - 1]
        .iter()
        .rfold(coefficients[N - 1], |sum, coefficient| sum.mul_add(x, *coefficient))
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
    let larger = |best, a| if a > best { a } else { best };
    // Folding the lanes would take longer than so few values do.
    if values.len() <= LANES / 2 {
        return values.iter().copied().fold(f32::NEG_INFINITY, larger);
    }
    reduce(values, values, f32::NEG_INFINITY, |a, _| a, larger)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn softplus_and_turns_are_accurate() {
        for x in (-8000..8000).map(|step| step as f32 / 100.0) {
            let error = f64::from(softplus(x)) / f64::from(x).exp().ln_1p() - 1.0;
            assert!(error.abs() < 4e-7, "softplus({x}) is off by {error}");
            let turns = f64::from(x.abs()) * 517.3;
            let ((cosine, sine), exact) =
                (cosine_and_sine(turns), (turns * std::f64::consts::TAU).sin_cos());
            assert!(
                (f64::from(sine) - exact.0).hypot(f64::from(cosine) - exact.1) < 2e-7,
                "{turns} turns"
            );
        }
        assert_eq!([-1e30, 1e30].map(softplus), [0.0, 1e30]);
    }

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
