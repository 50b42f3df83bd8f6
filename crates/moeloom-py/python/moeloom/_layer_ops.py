"""The layer's operators: their schemas, fake implementations and backward passes."""

from typing import Any

import torch
from torch import Tensor

from moeloom._library import differentiate, operator, refuse_gradients, scatter

_EXPERTS = "Tensor hidden, Tensor expert_ids, Tensor expert_weights, Tensor gate_up, Tensor down"
_LAYER = "Tensor hidden, Tensor router, Tensor gate_up, Tensor down"
_OPTIONS = "int top_k, bool renormalize"


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _wanted_like(tensors: tuple[Tensor, ...], wanted: list[bool]) -> list[Tensor]:
    return [_like(tensor) for tensor, is_wanted in zip(tensors, wanted) if is_wanted]


@operator(f"route(Tensor logits, {_OPTIONS}) -> (Tensor, Tensor)")
def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    ids = logits.new_empty(logits.size(0), top_k, dtype=torch.int32)
    return torch.empty_like(ids, dtype=torch.float32), ids


@operator("route_backward(Tensor grad, Tensor logits, Tensor ids, bool renormalize) -> Tensor")
def route_backward(grad: Tensor, logits: Tensor, ids: Tensor, renormalize: bool) -> Tensor:
    return _like(logits)


@operator(f"experts({_EXPERTS}) -> Tensor")
def experts(hidden: Tensor, *_: Tensor) -> Tensor:
    return _like(hidden)


@operator(f"experts_training({_EXPERTS}) -> (Tensor, Tensor)")
def experts_training(
    hidden: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> tuple[Tensor, Tensor]:
    return _like(hidden), hidden.new_empty(ids.numel(), gate_up.size(1))


@operator(
    f"experts_backward(Tensor grad, {_EXPERTS}, Tensor pre_activations, bool[] wanted) -> Tensor[]"
)
def experts_backward(*arguments: Any) -> list[Tensor]:
    _, hidden, _, weights, gate_up, down, _, wanted = arguments
    return _wanted_like((hidden, weights, gate_up, down), wanted)


@operator(f"moe({_LAYER}, {_OPTIONS}) -> Tensor")
def moe(hidden: Tensor, *_: object) -> Tensor:
    return _like(hidden)


@operator(f"moe_training({_LAYER}, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)")
def moe_training(
    hidden: Tensor, router: Tensor, gate_up: Tensor, down: Tensor, top_k: int, renormalize: bool
) -> tuple[Tensor, ...]:
    tokens = hidden.size(0)
    logits = hidden.new_empty(tokens, router.size(0), dtype=torch.float32)
    ids = hidden.new_empty(tokens, top_k, dtype=torch.int32)
    return _like(hidden), logits, ids, hidden.new_empty(tokens * top_k, gate_up.size(1))


@operator(
    f"moe_backward(Tensor grad, {_LAYER}, Tensor logits, Tensor ids, Tensor pre_activations, "
    f"{_OPTIONS}, bool[] wanted) -> Tensor[]"
)
def moe_backward(grad: Tensor, *arguments: Any) -> list[Tensor]:
    return _wanted_like(arguments[:4], arguments[-1])


def _save_routing(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.renormalize = inputs[2]


def _route_gradient(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
    return route_backward(grad, *ctx.saved_tensors, ctx.renormalize), None, None


def _save_forward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    """Keeps the inputs, and the outputs after the first, which exist only for this."""
    ctx.save_for_backward(*(x for x in inputs if isinstance(x, Tensor)), *output[1:])
    ctx.options = [x for x in inputs if not isinstance(x, Tensor)]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _experts_gradients(ctx: Any, grad: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    wanted = [grad is not None and needed for needed in ctx.needs_input_grad]
    differentiable = [wanted[0], *wanted[2:]]
    computed = experts_backward(grad, *ctx.saved_tensors, differentiable) if any(wanted) else []
    return tuple(scatter(computed, wanted))


def _moe_gradients(ctx: Any, grad: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    wanted = [grad is not None and needed for needed in ctx.needs_input_grad]
    computed = (
        moe_backward(grad, *ctx.saved_tensors, *ctx.options, wanted[:4]) if any(wanted) else []
    )
    return tuple(scatter(computed, wanted))


differentiate(route, _route_gradient, _save_routing)
differentiate(experts_training, _experts_gradients, _save_forward)
differentiate(moe_training, _moe_gradients, _save_forward)
for _op in (route_backward, experts_backward, moe_backward):
    refuse_gradients(_op)
