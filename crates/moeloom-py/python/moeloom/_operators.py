"""The operators that have no backward pass."""

from typing import Any, Literal

import torch
from torch import Tensor

from moeloom._library import needs_gradient, operator, refuse_gradients


@operator("argmax(Tensor logits) -> Tensor")
def _argmax(given: Any) -> Tensor:
    return given.logits.new_empty(given.logits.shape[:-1], dtype=torch.int64)


@operator("argmax_into(Tensor logits, Tensor(a!) out) -> ()")
def _argmax_into(given: Any) -> None:
    return None


@operator("argmax_pair(Tensor logits) -> Tensor")
def _argmax_pair(given: Any) -> Tensor:
    return given.logits.new_empty((*given.logits.shape[:-1], 2), dtype=torch.float32)


@operator("rms_norm(Tensor x, Tensor weight, float eps) -> Tensor")
def _rms_norm(given: Any) -> Tensor:
    return given.x.new_empty(given.x.shape)


@operator(
    "gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor log_decay, Tensor beta, "
    "Tensor(a!) state, Tensor? cu_seqlens, bool tiled_heads) -> Tensor"
)
def _gated_delta_rule(given: Any) -> Tensor:
    return given.v.new_empty(given.v.shape)


refuse_gradients(_argmax_pair)
refuse_gradients(_rms_norm)


def argmax(logits: Tensor, out: Tensor | None = None) -> Tensor:
    """The index of each row's maximum, for `logits [M,N]` or `[N]`.

    It is written to `out` (int32 or int64) if given, and otherwise to a new int64 tensor. Ties go
    to the lowest index, NaN never wins, and a row with nothing above -inf gives 0.
    """
    if out is None:
        return _argmax(logits)
    _argmax_into(logits, out)
    return out


def argmax_pair(logits: Tensor) -> Tensor:
    """Each row's maximum and its index, as f32 `[M,2]`. N is at most 2**24."""
    return _argmax_pair(logits)


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x**2) + eps) * weight` along the last dimension, with f32 sums."""
    if x.dim() == 2:
        return _rms_norm(x, weight, eps)
    return _rms_norm(torch.atleast_2d(x).flatten(0, -2), weight, eps).view(x.shape)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    head_order: Literal["grouped", "tiled"] = "grouped",
) -> Tensor:
    """Advances the f32 `state [N,Hv,dv,dk]` in place, and gives the outputs `[T,Hv,dv]`.

    Args:
        q, k: `[T,Hk,dk]`. They are normalised here.
        v: `[T,Hv,dv]`, with Hv a multiple of Hk.
        log_decay, beta: `[T,Hv]`.
        cu_seqlens: int32 `[N+1]`, where each packed sequence starts, then T. Without it, the N
            sequences have equal lengths.
        head_order: value head h reads key head `h // (Hv // Hk)` if "grouped", as in transformers,
            and `h % Hk` if "tiled", as in GGUF files.
    """
    if head_order not in ("grouped", "tiled"):
        raise ValueError(f"`head_order` is {head_order!r}, expected 'grouped' or 'tiled'")
    tensors = q, k, v, log_decay, beta, state
    if needs_gradient(*tensors):
        raise NotImplementedError("gated_delta_rule has no backward pass: use torch.no_grad()")
    return _gated_delta_rule(*tensors, cu_seqlens, head_order == "tiled")
