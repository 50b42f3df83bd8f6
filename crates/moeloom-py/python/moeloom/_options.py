"""The layer's options, and their flat form as the arguments of operators."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypedDict

import torch
from torch import Tensor

Arguments = tuple[Any, ...]


class ClampedSwiGLU(NamedTuple):
    """As in gpt-oss: `g * sigmoid(alpha * g) * (u + 1)`, with `g` and `|u|` at most `limit`."""

    alpha: float = 1.702
    limit: float = 7.0


Activation = Literal["swiglu", "geglu", "geglu_tanh", "relu2"] | ClampedSwiGLU


class ExpertOptions(TypedDict, total=False):
    """The keyword arguments that describe experts. The defaults are plain SwiGLU.

    Attributes:
        activation: "relu2" has no gate, so `gate_up` and its bias have I rows in place of 2I.
        interleaved: whether gate rows are at the even places of `gate_up`, and not first.
        gate_up_bias, down_bias: `[E,2I]` in the order of the rows, and `[E,H]`.
        gate_up_scales, down_scales: for `float8_e4m3fn` weights, the f32 factor of each block of
            128 by 128. Such weights are frozen, and must be gated and not interleaved.
    """

    activation: Activation
    interleaved: bool
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    gate_up_scales: Tensor | None
    down_scales: Tensor | None


class SigmoidRouting(NamedTuple):
    """Routing by `sigmoid(logit)` in place of a softmax, as in DeepSeek-V3.

    Attributes:
        bias: `[E]`, added to the scores for the choice but not for the weights. It has no gradient.
        scale: multiplies the weights last.
        groups, top_groups: a token chooses inside its best `top_groups` of `groups` equal groups.
        group_score: whether a group is ranked by its best expert or by the sum of its best two.
    """

    bias: Tensor | None = None
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_score: Literal["best", "best_two"] = "best_two"


class SharedExpert(NamedTuple):
    """An expert for every token, with the activation and the row order of the routed ones.

    Attributes:
        gate_up, down: `[2S,H]` and `[H,S]`, for any width S.
        gate: `[1,H]`. The sigmoid of a token's product with it multiplies the expert's output.
        gate_up_scales, down_scales: as in `ExpertOptions`.
    """

    gate_up: Tensor
    down: Tensor
    gate: Tensor | None = None
    gate_up_scales: Tensor | None = None
    down_scales: Tensor | None = None


_ALPHA, _LIMIT = ClampedSwiGLU()
_SOFTMAX = False, *SigmoidRouting()
_NO_SHARED_EXPERT = (None,) * len(SharedExpert._fields)


def _require(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"`{name}` is a {type(value).__name__}, expected a {kind.__name__}")


def as_rows(name: str, tensor: Tensor) -> Tensor:
    """All leading dimensions as one."""
    if not isinstance(tensor, Tensor):
        _require(name, tensor, Tensor)
    if tensor.ndim == 2:
        return tensor
    return tensor.flatten(0, -2) if tensor.ndim > 2 else tensor.unsqueeze(0)


def unflatten(output: Tensor, model: Tensor) -> Tensor:
    """Gives rows the leading dimensions of `model`."""
    return output if model.ndim == 2 else output.view(*model.shape[:-1], output.size(1))


def routing_arguments(
    top_k: int, renormalize: bool, expert_ids: Tensor | None, sigmoid: SigmoidRouting | None
) -> Arguments:
    ids = None if expert_ids is None else as_rows("expert_ids", expert_ids)
    if sigmoid is None:
        return (top_k, renormalize, ids) + _SOFTMAX
    _require("sigmoid", sigmoid, SigmoidRouting)
    return top_k, renormalize, ids, True, *sigmoid


def expert_arguments(
    gate_up: Tensor,
    down: Tensor,
    activation: Activation = "swiglu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
) -> Arguments:
    weights = gate_up, gate_up_scales, down, down_scales, gate_up_bias, down_bias
    if isinstance(activation, str):
        return weights + (activation, _ALPHA, _LIMIT, interleaved)
    _require("activation", activation, ClampedSwiGLU)
    return *weights, "clamped_swiglu", *activation, interleaved


def _stack_of_one(name: str, matrix: Tensor | None) -> Tensor | None:
    if matrix is None:
        return None
    _require(name, matrix, Tensor)
    if matrix.ndim != 2:
        raise ValueError(f"`{name}` has shape {list(matrix.shape)}, expected 2 dimensions")
    return matrix.unsqueeze(0)


def shared_arguments(shared: SharedExpert | None) -> Arguments:
    if shared is None:
        return _NO_SHARED_EXPERT
    _require("shared", shared, SharedExpert)
    matrices = "gate_up", "gate_up_scales", "down", "down_scales"
    return *(_stack_of_one(f"shared.{n}", getattr(shared, n)) for n in matrices), shared.gate


def autocast(names: Sequence[str], arguments: Arguments) -> Arguments:
    """Under autocast, the tokens and weights in its dtype, as for `torch.nn.functional.linear`."""
    device = "cuda" if arguments[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return arguments
    dtype = torch.get_autocast_dtype(device)

    def cast(name: str, x: Any) -> Any:
        stays = name in ("expert_weights", "selection_bias") or name.endswith("_scales")
        is_real = isinstance(x, Tensor) and x.is_floating_point() and x.element_size() > 1
        return x.to(dtype) if is_real and not stays else x

    return tuple(cast(name, x) for name, x in zip(names, arguments))
