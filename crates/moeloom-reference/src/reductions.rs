//! Argmax, and the reductions whose order is defined.

use crate::math::{dot, row};

/// The first maximum of `values` and its index. NaN never wins, and with nothing above −∞ it is (−∞, 0).
pub fn argmax(values: &[f64]) -> (f64, usize) {
    let mut best = (f64::NEG_INFINITY, 0);
    for (index, &value) in values.iter().enumerate() {
        if value > best.0 {
            best = (value, index);
        }
    }
    best
}

/// `weights [rows, x.len()]` times `x`.
pub fn matvec(weights: &[f64], x: &[f64], rows: usize) -> Vec<f64> {
    (0..rows).map(|index| dot(row(weights, index, x.len()), x)).collect()
}

/// `x / √(mean x² + eps) · weight`, for each row of `x [rows, weight.len()]`.
pub fn rms_norm(x: &[f64], weight: &[f64], eps: f64) -> Vec<f64> {
    let mut output = Vec::new();
    for row in x.chunks(weight.len().max(1)) {
        let root_mean_square = (dot(row, row) / row.len() as f64 + eps).sqrt();
        output.extend(row.iter().zip(weight).map(|(x, weight)| x / root_mean_square * weight));
    }
    output
}

/// A dot product in `f32`, in the order that gives `matvec` and `rms_norm` their bits.
///
/// Lane j of 256 takes elements j, j + 256, … by fused multiply-add, from 0. Then lane j adds lane
/// j + s, for s = 128, 64, … 1.
pub fn exact_dot(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0f32; 256];
    for (index, (a, &b)) in a.iter().zip(b).enumerate() {
        lanes[index % 256] = a.mul_add(b, lanes[index % 256]);
    }
    for s in [128, 64, 32, 16, 8, 4, 2, 1] {
        for j in 0..s {
            lanes[j] += lanes[j + s];
        }
    }
    lanes[0]
}

/// [`rms_norm`] in `f32`, with the bits of the CPU kernel. A GPU's square root is approximate.
pub fn exact_rms_norm(x: &[f32], weight: &[f32], eps: f32) -> Vec<f32> {
    let mut output = Vec::new();
    for row in x.chunks(weight.len().max(1)) {
        let scale = 1.0 / (exact_dot(row, row) / row.len() as f32 + eps).sqrt();
        output.extend(row.iter().zip(weight).map(|(x, weight)| (x * scale) * weight));
    }
    output
}
