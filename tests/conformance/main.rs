//! The conformance suite. Each test has one body, which runs on every backend.
//!
//! GPU instances have `cuda` in their names and are ignored by default; asked for with `--ignored`,
//! they fail if there is no GPU. Big cases have `large` in their names.

#[macro_use]
mod support;

mod argmax;
mod attention;
mod concurrency;
mod conv;
mod copies;
mod delta_rule;
mod dense;
mod dispatch;
mod errors;
mod expert_variants;
mod experts;
mod gates_and_norms;
#[cfg(feature = "cuda")]
mod graphs;
mod grouped_matmul;
mod grouped_routing;
mod invariance;
mod large_offsets;
mod layer;
mod losses;
mod models;
#[cfg(feature = "cuda")]
mod nccl;
mod properties;
mod quantized;
mod quantized_experts;
#[cfg(feature = "cuda")]
mod quantized_on_gpus;
mod ranks;
mod records;
mod reductions;
mod routing;
mod selected_routing;
mod shared_expert;
#[cfg(feature = "cuda")]
mod small_operators_at_scale;
mod tour;
