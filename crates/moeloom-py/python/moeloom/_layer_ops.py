"""The layer's operators: their schemas, fake implementations and backward passes."""

from typing import Any

import torch
from torch import Tensor

from moeloom._library import differentiate, operator

# The groups of arguments that `_options.py` builds, and that the native module reads in this order.
ROUTING = (
    "int top_k, bool renormalize, Tensor? expert_ids, bool sigmoid, Tensor? selection_bias, "
    "float scale, int groups, int top_groups, str group_score"
)
EXPERTS = (
    "Tensor gate_up, Tensor? gate_up_scales, Tensor down, Tensor? down_scales, "
    "Tensor? gate_up_bias, Tensor? down_bias, "
    "str activation, float alpha, float limit, bool interleaved"
)
SHARED = (
    "Tensor? shared_gate_up, Tensor? shared_gate_up_scales, Tensor? shared_down, "
    "Tensor? shared_down_scales, Tensor? shared_gate"
)
ROUTED = f"Tensor hidden, Tensor expert_ids, Tensor expert_weights, {EXPERTS}"
LAYER = f"Tensor hidden, Tensor router, {ROUTING}, {EXPERTS}, {SHARED}"
_LOSSES = "Tensor logits, Tensor expert_ids, Tensor? mask, bool sigmoid"


def _output(given: Any) -> Tensor:
    return given.hidden.new_empty(given.hidden.shape)


def _gradient(argument: Tensor) -> Tensor:
    """That of a stack of transposed matrices is transposed too. Any other is contiguous."""
    if argument.dim() == 3 and argument.stride(1) == 1 and argument.stride(2) != 1:
        count, rows, width = argument.shape
        return argument.new_empty_strided(argument.shape, (rows * width, 1, rows))
    return argument.new_empty(argument.shape)


def _gradients(given: Any) -> list[Tensor]:
    return [_gradient(getattr(given, name)) for name in given.wanted.split()]


def _backward_operator(name: str, arguments: str) -> Any:
    return operator(f"{name}_backward({arguments}, str wanted) -> Tensor[]")(_gradients)


@operator(f"route(Tensor logits, {ROUTING}) -> (Tensor, Tensor)")
def route(given: Any) -> tuple[Tensor, Tensor]:
    ids = given.logits.new_empty(given.logits.size(0), given.top_k, dtype=torch.int32)
    return torch.empty_like(ids, dtype=torch.float32), ids


@operator(f"router_losses({_LOSSES}) -> (Tensor, Tensor)")
def router_losses(given: Any) -> tuple[Tensor, Tensor]:
    values = given.logits.new_empty(2, dtype=torch.float32)
    return values, values.new_empty(given.logits.size(1), dtype=torch.int32)


@operator(f"experts_training({ROUTED}) -> (Tensor, Tensor)")
def experts_training(given: Any) -> tuple[Tensor, Tensor]:
    return _output(given), given.hidden.new_empty(given.expert_ids.numel(), given.gate_up.size(1))


@operator(f"moe_training({LAYER}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)")
def moe_training(given: Any) -> tuple[Tensor, ...]:
    hidden, tokens, shared = given.hidden, given.hidden.size(0), given.shared_gate_up
    logits = hidden.new_empty(tokens, given.router.size(0), dtype=torch.float32)
    return (
        _output(given),
        logits,
        hidden.new_empty(tokens, given.top_k, dtype=torch.int32),
        hidden.new_empty(tokens * given.top_k, given.gate_up.size(1)),
        logits.new_empty(0 if given.shared_gate is None else (tokens, 1)),
        logits.new_empty(0) if shared is None else hidden.new_empty(tokens, shared.size(1)),
    )


experts = operator(f"experts({ROUTED}) -> Tensor")(_output)
moe = operator(f"moe({LAYER}) -> Tensor")(_output)

differentiate(
    route, _backward_operator("route", f"Tensor logits, {ROUTING}, Tensor ids, Tensor grad")
)
differentiate(
    router_losses, _backward_operator("router_losses", f"{_LOSSES}, Tensor counts, Tensor grad")
)
differentiate(
    experts_training,
    _backward_operator("experts", f"{ROUTED}, Tensor pre_activations, Tensor grad"),
)
differentiate(
    moe_training,
    _backward_operator(
        "moe",
        f"{LAYER}, Tensor logits, Tensor ids, Tensor pre_activations, Tensor shared_logits, "
        "Tensor shared_pre_activations, Tensor grad, Tensor? grad_logits",
    ),
    differentiable=2,
)
