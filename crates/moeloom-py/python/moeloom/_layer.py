"""Routing, the experts and the whole layer."""

from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor
from torch.compiler import is_compiling
from typing_extensions import Unpack

from moeloom import _layer_ops as ops
from moeloom import _native
from moeloom._library import names_in, needs_gradient
from moeloom._options import (
    ExpertOptions,
    SharedExpert,
    SigmoidRouting,
    as_rows,
    autocast,
    expert_arguments,
    routing_arguments,
    shared_arguments,
    unflatten,
)

ROUTED_NAMES, _LAYER_NAMES = names_in(ops.ROUTED), names_in(ops.LAYER)


class Routing(NamedTuple):
    """What a router did: its differentiable f32 `logits [...,E]` and int64 `expert_ids [...,k]`."""

    logits: Tensor
    expert_ids: Tensor


class RouterLosses(NamedTuple):
    """Two differentiable f32 scalars, and the int64 count `[E]` of the choices of each expert."""

    load_balancing: Tensor
    z_loss: Tensor
    tokens_per_expert: Tensor


def route(
    logits: Tensor,
    top_k: int,
    *,
    renormalize: bool = True,
    sigmoid: SigmoidRouting | None = None,
    expert_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The top k of a softmax over `logits [...,E]`: int64 ids and f32 weights, both `[...,k]`.

    Choices are in descending order, with ties going to the lower id. The weights are
    differentiable.

    Args:
        renormalize: divides a token's weights by their sum.
        sigmoid: scores by sigmoids in place of the softmax.
        expert_ids: recorded ids `[...,k]` to replay. Their weights still come from `logits`.
    """
    routing = routing_arguments(top_k, renormalize, expert_ids, sigmoid)
    weights, ids = ops.route(as_rows("logits", logits), *routing)
    return unflatten(ids.long(), logits), unflatten(weights, logits)


def router_losses(
    logits: Tensor, expert_ids: Tensor, *, mask: Tensor | None = None, sigmoid: bool = False
) -> RouterLosses:
    """The auxiliary losses of `logits [...,E]`, whose tokens chose `expert_ids [...,k]`.

    Over the N real tokens, the load-balancing loss is `E * sum(tokens_per_expert / N * mean
    probability)`, which is k when the load is even. The z-loss is the mean of
    `logsumexp(logits)**2`.

    Args:
        mask: a value for each token, with 0 or False for padding, which counts for nothing.
        sigmoid: takes a token's sigmoids over their sum as its probabilities, not its softmax.
    """
    rows = as_rows("logits", logits), as_rows("expert_ids", expert_ids)
    if mask is not None:
        mask = as_rows("mask", mask).flatten().bool().to(torch.uint8)
    values, counts = ops.router_losses(*rows, mask, sigmoid)
    return RouterLosses(values[0], values[1], counts.long())


def routed_rows(hidden: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return as_rows("hidden", hidden), as_rows("expert_ids", ids), as_rows("expert_weights", weights)


def experts(
    hidden: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    **options: Unpack[ExpertOptions],
) -> Tensor:
    """Each token's weighted sum of its experts, with the shape of `hidden [...,H]`.

    Args:
        expert_ids: int32 or int64 `[...,k]`. An id of -1 or E adds nothing, and any other id out of
            range makes its token's output NaN.
        expert_weights: `[...,k]`, of any floating-point dtype.
        gate_up: `[E,2I,H]`, gate rows first.
        down: `[E,H,I]`. Pass weights that are stored transposed as `weight.mT`: they are read in
            place, and their gradients are made in their own layout.
        options: biases, other activations and FP8 scales. See `ExpertOptions`.
    """
    arguments = routed_rows(hidden, expert_ids, expert_weights) + expert_arguments(
        gate_up, down, **options
    )
    if not is_compiling() and _native.is_direct(arguments):
        return unflatten(_native.experts(*arguments)[0], hidden)
    arguments = autocast(ROUTED_NAMES, arguments)
    if needs_gradient(*arguments):
        return unflatten(ops.experts_training(*arguments)[0], hidden)
    return unflatten(ops.experts(*arguments), hidden)


@overload
def moe(
    hidden: Tensor,
    router: Tensor,
    gate_up: Tensor,
    down: Tensor,
    top_k: int,
    *,
    return_routing: Literal[True],
    **options: Any,
) -> tuple[Tensor, Routing]: ...


@overload
def moe(
    hidden: Tensor,
    router: Tensor,
    gate_up: Tensor,
    down: Tensor,
    top_k: int,
    *,
    renormalize: bool = True,
    sigmoid: SigmoidRouting | None = None,
    expert_ids: Tensor | None = None,
    shared: SharedExpert | None = None,
    return_routing: Literal[False] = False,
    **options: Unpack[ExpertOptions],
) -> Tensor: ...


def moe(
    hidden: Tensor,
    router: Tensor,
    gate_up: Tensor,
    down: Tensor,
    top_k: int,
    *,
    renormalize: bool = True,
    sigmoid: SigmoidRouting | None = None,
    expert_ids: Tensor | None = None,
    shared: SharedExpert | None = None,
    return_routing: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Routing]:
    """The whole layer: `route` on the f32 logits from `router [E,H]`, then `experts`.

    It has the options of both. A token's output has the same bits alone, in any batch and in
    training.

    Args:
        shared: an expert whose output is added to every token's.
        return_routing: also returns the `Routing`, for `router_losses` or a later replay.
    """
    arguments = (
        (as_rows("hidden", hidden), router)
        + routing_arguments(top_k, renormalize, expert_ids, sigmoid)
        + expert_arguments(gate_up, down, **options)
        + shared_arguments(shared)
    )
    if not return_routing and not is_compiling() and _native.is_direct(arguments):
        return unflatten(_native.moe(*arguments)[0], hidden)
    arguments = autocast(_LAYER_NAMES, arguments)
    if not return_routing and not needs_gradient(*arguments):
        return unflatten(ops.moe(*arguments), hidden)
    output, logits, ids, *_ = ops.moe_training(*arguments)
    output = unflatten(output, hidden)
    if return_routing:
        return output, Routing(unflatten(logits, hidden), unflatten(ids.long(), hidden))
    return output
