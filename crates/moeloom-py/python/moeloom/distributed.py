"""Expert parallelism over a `torch.distributed` group.

Each rank has its own tokens, possibly none, and the experts `experts_of(num_experts)`. Every rank
of the group must make the same calls in the same order, backward passes included.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import Unpack

from moeloom import _native
from moeloom._layer import ROUTED_NAMES, Routing, route, routed_rows
from moeloom._library import needs_gradient, with_gradients
from moeloom._options import (
    ExpertOptions,
    SigmoidRouting,
    as_rows,
    autocast,
    expert_arguments,
    unflatten,
)

__all__ = ["experts", "experts_of", "moe"]

_NAMES = *ROUTED_NAMES, "num_experts", "rank", "ranks", "all_to_all"


def _place(group: dist.ProcessGroup | None) -> tuple[int, int]:
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("`group` does not hold this process")
    return rank, dist.get_world_size(group)


def _all_to_all(
    group: dist.ProcessGroup | None,
    sent: Tensor,
    sent_offsets: list[int],
    received: Tensor,
    received_offsets: list[int],
) -> None:
    sizes = ([end - start for start, end in pairwise(x)] for x in (received_offsets, sent_offsets))
    dist.all_to_all_single(received[received_offsets[0] :], sent[sent_offsets[0] :], *sizes, group)


def _readable(name: str, argument: Any) -> Any:
    """What the dispatcher would pass to an operator, since these functions are not operators."""
    if not isinstance(argument, Tensor):
        return argument
    if not (argument.is_cpu or argument.is_cuda):
        raise ValueError(f"`{name}` is on {argument.device}, expected a CPU or CUDA device")
    return argument.resolve_neg()


def _backward(*arguments: Any) -> list[Tensor]:
    if torch.is_grad_enabled():
        raise NotImplementedError("moeloom.distributed has no second derivatives")
    return _native.parallel_experts_backward(*(_readable("grad", x) for x in arguments))


_training = with_gradients(
    "moeloom_parallel_experts", _NAMES, _native.parallel_experts_training, _backward
)


def experts_of(num_experts: int, group: dist.ProcessGroup | None = None) -> range:
    """This rank's experts, of `num_experts` in all. The ranks' shares differ by at most one."""
    return range(*_native.experts_of(num_experts, *_place(group)))


@torch.compiler.disable
def experts(
    hidden: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    num_experts: int,
    *,
    group: dist.ProcessGroup | None = None,
    **options: Unpack[ExpertOptions],
) -> Tensor:
    """`moeloom.experts` for this rank's tokens, whose ids count over all `num_experts`.

    `gate_up`, `down` and any biases and scales are those of this rank's experts. Every gradient is
    complete: that of an expert is the sum over all ranks' tokens, and must not be all-reduced.
    """
    routed = routed_rows(hidden, expert_ids, expert_weights)
    given = autocast(ROUTED_NAMES, routed + expert_arguments(gate_up, down, **options))
    place = num_experts, *_place(group), partial(_all_to_all, group)
    arguments = *map(_readable, ROUTED_NAMES, given), *place
    run = _training if needs_gradient(*arguments) else _native.parallel_experts
    return unflatten(run(*arguments)[0], hidden)


def moe(
    hidden: Tensor,
    router: Tensor,
    gate_up: Tensor,
    down: Tensor,
    top_k: int,
    *,
    group: dist.ProcessGroup | None = None,
    renormalize: bool = True,
    sigmoid: SigmoidRouting | None = None,
    expert_ids: Tensor | None = None,
    return_routing: bool = False,
    **options: Unpack[ExpertOptions],
) -> Any:
    """`moeloom.moe` for this rank's tokens, with a copy of the whole `router [E,H]` on each rank.

    The gradient of `router` covers this rank's tokens only, so **all-reduce it** (a sum).
    """
    width = as_rows("hidden", hidden).size(1)
    if router.ndim != 2 or router.size(1) != width:
        raise ValueError(f"`router` has shape {list(router.shape)}, expected [E, {width}]")
    if router.device != hidden.device:
        raise ValueError(f"`router` is on {router.device}, expected {hidden.device}")
    with torch.autocast(hidden.device.type, enabled=False):
        logits = hidden.float() @ router.float().T
    ids, weights = route(
        logits, top_k, renormalize=renormalize, sigmoid=sigmoid, expert_ids=expert_ids
    )
    output = experts(hidden, ids, weights, gate_up, down, router.size(0), group=group, **options)
    return (output, Routing(logits, ids)) if return_routing else output
