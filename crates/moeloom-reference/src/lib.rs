//! Plain scalar versions of moeloom's operators: the oracle for its tests, and its maths in a
//! form that is easy to read.
//!
//! Matrices are row-major slices and arithmetic is `f64`. Nothing here is shared with the
//! kernels, and nothing is checked: a slice of the wrong length panics.
//!
//! ```
//! let logits = [1.0f64, 2.0, 4.0, 8.0].map(f64::ln);
//! let (ids, weights) = moeloom_reference::route(&logits, 4, 2, true);
//! assert_eq!(ids, [3, 2]);
//! assert!((weights[0] - 8.0 / 12.0).abs() < 1e-12);
//! ```

mod activation;
mod attention;
mod delta_rule;
mod dispatch;
mod experts;
mod layer;
mod losses;
mod math;
mod quantized;
mod qwen;
mod reductions;
mod routing;

pub use activation::Activation;
pub use attention::causal_gqa;
pub use delta_rule::{DeltaRule, gated_delta_rule};
pub use dispatch::{Dispatch, NO_ROW};
pub use experts::{ExpertGradients, Experts, UnitGradients, Variant, grouped_matmul_nt};
pub use layer::{Layer, LayerGradients, RouterGradients};
pub use losses::{RouterLosses, router_losses};
pub use math::{relative_error, sigmoid, silu};
pub use quantized::{BlockFormat, calibrate_fp8, dequantize_fp8};
pub use qwen::{
    causal_conv1d_silu, gated_delta_controls, head_rms_norm, rms_norm_gated, sigmoid_gate,
    sigmoid_gate_elements, softmax_topk, split_q_gate, text_rope,
};
pub use reductions::{argmax, exact_dot, exact_rms_norm, matvec, rms_norm};
pub use routing::{
    GroupScore, Grouping, Scoring, WeightOptions, route, route_grouped, selected_router_backward,
    selected_router_weights,
};
