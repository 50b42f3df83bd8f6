//! Checked mixture-of-experts operators for CPUs and NVIDIA GPUs.
//!
//! Every operator runs on the device of its first input, in f32, f16 or bf16, with sums in f32. It
//! gives the same bits on every run, and never waits for the GPU, so it can be captured in a graph.
//!
//! Inputs may have any strides; one that a kernel cannot read in place is copied first. Functions
//! ending in `_into` write to the caller's tensors, and allocate nothing unless such a copy, or
//! scratch for quantised weights, is needed. Shapes are written with T tokens, H hidden width,
//! I expert width, E experts and k experts for each token.
//!
//! ```
//! use moeloom_ops::{Device, RoutingOptions, Tensor, route};
//!
//! let device = Device::auto();
//! let tokens = Tensor::from_slice(&[1f32, 2., 3., 4.], &[2, 2], &device)?;
//! let logits = Tensor::from_slice(&[0f32, 1., 1., 5., 0., 5.], &[2, 3], &device)?;
//!
//! let plan = route(&logits, RoutingOptions { top_k: 2, renormalize: true })?;
//! let dispatched = plan.dispatch(&tokens)?;
//! assert_eq!(dispatched.expert_offsets().to_vec::<u32>()?, [0, 1, 2, 4]);
//!
//! // With experts that do nothing, combining gives the tokens back.
//! let output = dispatched.combine(dispatched.values())?;
//! assert_eq!(output.to_vec::<f32>()?, [1., 2., 3., 4.]);
//! # Ok::<(), moeloom_ops::Error>(())
//! ```

mod argmax;
mod attention;
mod check;
mod conv;
mod delta_rule;
mod dense;
mod dequantize;
mod dispatch;
mod experts;
mod gates;
mod gradient;
mod grouped_matmul;
mod indexed;
mod inference;
mod layout;
mod matvec;
mod norm;
mod rope;
mod router;
mod routing;
mod row_maps;
mod shared;

pub use argmax::{argmax, argmax_into, argmax_pair, argmax_pair_into};
pub use attention::{KeyValues, causal_gqa, causal_gqa_into, causal_gqa_workspace_bytes};
pub use conv::{causal_conv1d_silu, causal_conv1d_silu_into};
pub use delta_rule::{
    DeltaRuleInputs, HeadOrder, gated_delta_rule, gated_delta_rule_into,
    gated_delta_rule_workspace_bytes,
};
pub use dense::{linear, linear_add_into, linear_into, scale_add_into, swiglu_into};
pub use dequantize::{dequantize, dequantize_rows};
pub use dispatch::{CombineGradientStrategy, CombineGradients, Dispatched};
pub use experts::{ExpertsGradients, ExpertsRequest, ExpertsTape, SlotGradients, SwiGluExperts};
pub use gates::{
    DeltaControls, gated_delta_controls, gated_delta_controls_into, sigmoid_gate,
    sigmoid_gate_elements, sigmoid_gate_elements_into, sigmoid_gate_into, softmax_topk,
    split_q_gate, split_q_gate_into,
};
pub use gradient::WeightGradient;
pub use grouped_matmul::{
    GroupedMatmulGradients, grouped_matmul_nt, grouped_matmul_nt_backward, grouped_matmul_nt_into,
    grouped_matmul_nt_workspace_bytes,
};
pub use indexed::{increment, put_rows, take_rows};
pub use inference::Inference;
pub use layout::{cast, contiguous, copy};
pub use matvec::{matvec, matvec_into};
pub use moeloom_core::*;
pub use moeloom_kernels::{
    activation::Activation,
    packing::NONE as NO_ROW,
    routing::{MAX_EXPERTS, MAX_TOP_K},
};
pub use norm::{
    add_rms_norm, add_rms_norm_into, head_rms_norm, head_rms_norm_into, rms_norm, rms_norm_gated,
    rms_norm_gated_into, rms_norm_into,
};
pub use rope::{RopeOptions, text_rope};
pub use router::{Router, RouterGradients, RouterTape};
pub use routing::{
    GroupScore, GroupedRoutingOptions, RouterLosses, RouterScoring, RouterWeightOptions, Routing,
    RoutingOptions, RoutingPlan, RoutingTape, route, route_grouped, route_into, router_losses,
    selected_router_backward, selected_router_weights,
};
pub use shared::{SavedShared, SharedExpert, SharedGradients, SharedRequest, SharedTape};
