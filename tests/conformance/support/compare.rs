//! Comparisons whose failures say where the fault lies.

use std::fmt::Debug;

use moeloom_autograd::{DType, Result, Tensor};
use moeloom_reference::relative_error;

/// The most relative error, by norm, that a result of `dtype` may have.
pub fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 2e-3,
        DType::BF16 => 1e-2,
        _ => 1e-5,
    }
}

pub fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

#[track_caller]
pub fn f64s(tensor: &Tensor) -> Vec<f64> {
    widen(&tensor.to_f32().unwrap())
}

/// A u32 tensor's values.
#[track_caller]
pub fn u32s(tensor: &Tensor) -> Vec<u32> {
    tensor.to_vec().unwrap()
}

/// A u32 tensor's values, as the reference takes ids.
#[track_caller]
pub fn ids_of(tensor: &Tensor) -> Vec<i64> {
    u32s(tensor).into_iter().map(i64::from).collect()
}

fn coordinates(shape: &[usize], index: usize) -> Vec<usize> {
    let inner = |axis: usize| shape[axis + 1..].iter().product::<usize>();
    (0..shape.len()).map(|axis| index / inner(axis) % shape[axis]).collect()
}

/// Panics if `wrong` has any index, with the box that holds them all and the first few.
#[track_caller]
fn report<T: Debug>(what: &str, tensor: &Tensor, wrong: Vec<usize>, actual: &[T], expected: &[T]) {
    if wrong.is_empty() {
        return;
    }
    let shape = tensor.shape();
    let places: Vec<_> = wrong.iter().map(|&index| coordinates(shape, index)).collect();
    let along = |axis: usize| places.iter().map(move |place| place[axis]);
    let bounds: Vec<_> = (0..shape.len())
        .map(|axis| along(axis).min().unwrap()..=along(axis).max().unwrap())
        .collect();
    let describe = |(&index, place): (&usize, &Vec<usize>)| {
        format!("\n  {place:?}: {:?}, expected {:?}", actual[index], expected[index])
    };
    let first: String = wrong.iter().zip(&places).take(6).map(describe).collect();
    panic!("{what}: {} elements of {tensor:?} are wrong, within {bounds:?}{first}", wrong.len());
}

/// The accuracy rule for `actual`'s dtype: by norm, and with no element far off.
#[track_caller]
pub fn assert_close(what: &str, actual: &Tensor, expected: &[f64]) {
    assert_within(what, actual, expected, tolerance(actual.dtype()));
}

/// Like `assert_close`, with another tolerance. Non-finite values must match in place.
#[track_caller]
pub fn assert_within(what: &str, tensor: &Tensor, expected: &[f64], tolerance: f64) {
    let actual = f64s(tensor);
    assert_eq!(actual.len(), expected.len(), "{what}: the length of {tensor:?}");
    let (finite_actual, finite): (Vec<f64>, Vec<f64>) =
        actual.iter().zip(expected).filter(|pair| pair.1.is_finite()).unzip();
    let nonzero = finite.iter().filter(|&&value| value != 0.0).count();
    let squares: f64 = finite.iter().map(|value| value * value).sum();
    let typical = if nonzero == 0 { 0.1 } else { (squares / nonzero as f64).sqrt() };
    let is_close = |index: usize| match (actual[index], expected[index]) {
        (actual, expected) if expected.is_nan() => actual.is_nan(),
        (actual, expected) if expected.is_infinite() => actual == expected,
        (actual, expected) => {
            (actual - expected).abs() <= 10.0 * tolerance * (typical + expected.abs())
        }
    };
    report(
        what,
        tensor,
        (0..actual.len()).filter(|&index| !is_close(index)).collect(),
        &actual,
        expected,
    );
    let error = relative_error(&finite_actual, &finite);
    assert!(
        error <= tolerance,
        "{what}: {tensor:?} has relative error {error:.3e} > {tolerance:e}"
    );
}

/// Each element is within `bound` of its expected value, or both are NaN.
#[track_caller]
pub fn assert_near(what: &str, tensor: &Tensor, expected: &[f64], bound: f64) {
    let actual = f64s(tensor);
    assert_eq!(actual.len(), expected.len(), "{what}: the length of {tensor:?}");
    let is_near = |a: f64, e: f64| a == e || (a - e).abs() <= bound || (a.is_nan() && e.is_nan());
    let wrong = (0..actual.len()).filter(|&index| !is_near(actual[index], expected[index]));
    report(what, tensor, wrong.collect(), &actual, expected);
}

#[track_caller]
pub fn assert_zeros(what: &str, tensor: &Tensor) {
    assert_near(what, tensor, &vec![0.0; tensor.elements()], 0.0);
}

/// A u32 tensor holds exactly `expected`.
#[track_caller]
pub fn assert_indices(what: &str, tensor: &Tensor, expected: &[u32]) {
    let actual = u32s(tensor);
    assert_eq!(actual.len(), expected.len(), "{what}: the length of {tensor:?}");
    let wrong = (0..actual.len()).filter(|&index| actual[index] != expected[index]);
    report(what, tensor, wrong.collect(), &actual, expected);
}

#[track_caller]
pub fn assert_same_bits(what: &str, actual: &Tensor, expected: &Tensor) {
    assert_eq!((actual.shape(), actual.dtype()), (expected.shape(), expected.dtype()), "{what}");
    let (left, right) = (actual.to_bytes().unwrap(), expected.to_bytes().unwrap());
    if left == right {
        return;
    }
    let size = actual.dtype().size();
    let (left, right): (Vec<_>, Vec<_>) = left.chunks(size).zip(right.chunks(size)).unzip();
    let wrong = (0..left.len()).filter(|&index| left[index] != right[index]).collect();
    if actual.dtype().is_float() {
        report(what, actual, wrong, &f64s(actual), &f64s(expected));
    } else {
        report(what, actual, wrong, &left, &right);
    }
}

/// The call failed, with a message that contains `words`.
#[track_caller]
pub fn assert_refused<T>(outcome: Result<T>, words: &str) {
    match outcome {
        Ok(_) => panic!("expected an error with {words:?}"),
        Err(error) => assert!(error.to_string().contains(words), "{error} lacks {words:?}"),
    }
}
