//! `moeloom._native`: the implementations of the `torch.ops.moeloom` operators.
//!
//! Each function borrows its PyTorch tensors, runs on PyTorch's current stream and returns tensors
//! from PyTorch's allocator. Autograd and fake tensors are in the Python package.

mod arguments;
mod call;
mod distributed;
mod experts;
mod layer;
mod operators;
mod routing;
mod threads;
mod torch;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::{
        distributed::{
            experts_of, parallel_experts, parallel_experts_backward, parallel_experts_training,
        },
        experts::{experts, experts_backward, experts_training},
        layer::{moe, moe_backward, moe_training},
        operators::{argmax, argmax_into, argmax_pair, gated_delta_rule, rms_norm},
        routing::{route, route_backward, router_losses, router_losses_backward},
        torch::is_direct,
    };

    #[pymodule_init]
    fn init(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::torch::Torch::get(module.py()).map(|_| crate::threads::prepare())
    }
}
