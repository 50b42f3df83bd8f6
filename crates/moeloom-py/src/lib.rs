//! `moeloom._native`: the implementations of the `torch.ops.moeloom` operators.
//!
//! Each function borrows its PyTorch tensors, runs on PyTorch's current stream and returns tensors
//! from PyTorch's allocator. Autograd and fake tensors are in the Python package.

mod call;
mod layer;
mod operators;
mod torch;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::{
        layer::{
            experts, experts_backward, experts_training, moe, moe_backward, moe_training, route,
            route_backward,
        },
        operators::{argmax, argmax_into, argmax_pair, gated_delta_rule, rms_norm},
    };
}
