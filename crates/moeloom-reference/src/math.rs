//! Scalar functions and vector arithmetic shared by the reference operators.

/// `1 / (1 + e^-x)`.
pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// `x · sigmoid(x)`.
pub fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

/// `‖actual − expected‖ / ‖expected‖`, or `‖actual‖` where `expected` is all zeros.
pub fn relative_error(actual: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(actual.len(), expected.len(), "lengths differ");
    let difference: f64 = actual.iter().zip(expected).map(|(a, e)| (a - e).powi(2)).sum();
    let norm = dot(expected, expected);
    if norm == 0.0 { difference.sqrt() } else { (difference / norm).sqrt() }
}

pub(crate) fn silu_derivative(x: f64) -> f64 {
    sigmoid(x) * (1.0 + x * sigmoid(-x))
}

/// `ln(1 + e^x)`, without overflow.
pub(crate) fn softplus(x: f64) -> f64 {
    let tail = (-x.abs()).exp().ln_1p();
    if x > 0.0 { x + tail } else { tail }
}

pub(crate) fn dot<T: Copy + Into<f64>>(a: &[T], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len(), "lengths differ");
    a.iter().zip(b).fold(0.0, |sum, (&a, b)| sum + a.into() * b)
}

/// `target += scale · source`.
pub(crate) fn add_scaled<T: Copy + Into<f64>>(target: &mut [f64], scale: f64, source: &[T]) {
    assert_eq!(target.len(), source.len(), "lengths differ");
    for (target, &source) in target.iter_mut().zip(source) {
        *target += scale * source.into();
    }
}

pub(crate) fn row<T>(matrix: &[T], index: usize, width: usize) -> &[T] {
    &matrix[index * width..][..width]
}

pub(crate) fn row_mut<T>(matrix: &mut [T], index: usize, width: usize) -> &mut [T] {
    &mut matrix[index * width..][..width]
}
