//! Causal attention with grouped query heads.

use crate::math::{add_scaled, dot, row, row_mut};

/// `softmax(q·kᵀ/√width)·v` over the positions up to each token's own.
///
/// `q` is `[T, query_heads, width]`, and holds the last T tokens of `k` and `v`, which are
/// `[S, kv_heads, width]`. Query head h reads KV head `h div (query_heads / kv_heads)`.
pub fn causal_gqa(
    q: &[f64],
    k: &[f64],
    v: &[f64],
    [query_heads, kv_heads, width]: [usize; 3],
) -> Vec<f64> {
    let earlier = k.len() / (kv_heads * width) - q.len() / (query_heads * width);
    let mut output = vec![0.0; q.len()];
    for (index, query) in q.chunks(width).enumerate() {
        let (token, kv_head) =
            (index / query_heads, index % query_heads / (query_heads / kv_heads));
        let seen = (0..=earlier + token).map(|position| position * kv_heads + kv_head);
        let score = |key| dot(query, row(k, key, width)) / (width as f64).sqrt();
        let weights = crate::routing::softmax(&seen.clone().map(score).collect::<Vec<_>>());
        for (key, weight) in seen.zip(weights) {
            add_scaled(row_mut(&mut output, index, width), weight, row(v, key, width));
        }
    }
    output
}
