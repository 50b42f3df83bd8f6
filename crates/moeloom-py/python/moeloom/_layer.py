"""Routing, the experts and the whole layer."""

import torch
from torch import Tensor, nn

from moeloom import _layer_ops as ops
from moeloom._library import needs_gradient


def _autocast(hidden: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    """Under autocast, the arguments in its dtype, as for `torch.nn.functional.linear`."""
    device = "cuda" if hidden.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return hidden, *weights
    dtype = torch.get_autocast_dtype(device)
    return tuple(x.to(dtype) if x.is_floating_point() else x for x in (hidden, *weights))


def _rows(tensor: Tensor) -> Tensor:
    """All leading dimensions as one."""
    if tensor.dim() == 2:
        return tensor
    return tensor.flatten(0, -2) if tensor.dim() > 2 else tensor.unsqueeze(0)


def _unflatten(output: Tensor, model: Tensor) -> Tensor:
    return output if model.dim() == 2 else output.view(*model.shape[:-1], output.size(1))


def route(logits: Tensor, top_k: int, *, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    """The top k of a softmax over `logits [...,E]`: int64 ids and f32 weights, both `[...,k]`.

    Choices are in descending order, with ties going to the lower id. With `renormalize`, each
    token's weights add up to 1. The weights are differentiable.
    """
    weights, ids = ops.route(_rows(logits), top_k, renormalize)
    return _unflatten(ids.long(), logits), _unflatten(weights, logits)


def experts(
    hidden: Tensor, expert_ids: Tensor, expert_weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    """Each token's weighted sum of its SwiGLU experts, with the shape of `hidden [...,H]`.

    Args:
        expert_ids: int32 or int64 `[...,k]`. An id of -1 or E adds nothing, and any other id out of
            range makes its token's output NaN.
        expert_weights: `[...,k]`, of any floating-point dtype.
        gate_up: `[E,2I,H]`, gate rows first.
        down: `[E,H,I]`.
    """
    tokens, gate_up, down = _autocast(_rows(hidden), gate_up, down)
    arguments = tokens, _rows(expert_ids), _rows(expert_weights), gate_up, down
    if needs_gradient(*arguments):
        return _unflatten(ops.experts_training(*arguments)[0], hidden)
    return _unflatten(ops.experts(*arguments), hidden)


def moe(
    hidden: Tensor,
    router: Tensor,
    gate_up: Tensor,
    down: Tensor,
    top_k: int,
    *,
    renormalize: bool = True,
) -> Tensor:
    """The whole layer: `route` on the f32 logits from `router [E,H]`, then `experts`.

    A token's output has the same bits alone, in any batch and in training.
    """
    tensors = _autocast(_rows(hidden), router, gate_up, down)
    if needs_gradient(*tensors):
        return _unflatten(ops.moe_training(*tensors, top_k, renormalize)[0], hidden)
    return _unflatten(ops.moe(*tensors, top_k, renormalize), hidden)


class MoE(nn.Module):
    """`moe` with its parameters `router`, `gate_up` and `down`, initialised as `nn.Linear` is."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        renormalize: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"`top_k` is {top_k}, expected 1 to {num_experts}")

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.top_k, self.renormalize = top_k, renormalize
        self.router = parameter(num_experts, hidden_size)
        self.gate_up = parameter(num_experts, 2 * intermediate_size, hidden_size)
        self.down = parameter(num_experts, hidden_size, intermediate_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.router, self.gate_up, self.down):
            bound = max(weight.size(-1), 1) ** -0.5
            nn.init.uniform_(weight, -bound, bound)

    def forward(self, hidden: Tensor) -> Tensor:
        weights = self.router, self.gate_up, self.down
        return moe(hidden, *weights, self.top_k, renormalize=self.renormalize)

    def extra_repr(self) -> str:
        count, hidden, intermediate = self.down.shape
        return f"{hidden}, {intermediate}, num_experts={count}, top_k={self.top_k}"
