"""Declaring the native functions as `torch.library` operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moeloom import _native

# `torch.library.custom_op` would add more host time to a call than its kernel launches take.
_LIBRARY = torch.library.Library("moeloom", "DEF")

Fake = Callable[..., object]


def operator(schema: str) -> Callable[[Fake], Any]:
    """Declares the native function that `schema` names, and decorates its fake implementation."""
    name, returns = schema.partition("(")[0], schema.rpartition("-> ")[2]
    native = getattr(_native, name)
    implementations: dict[str, Callable[..., object]] = {
        "Tensor": lambda *arguments: native(*arguments)[0],
        "Tensor[]": native,
        "()": lambda *arguments: native(*arguments) or None,
    }
    implementation = implementations.get(returns, lambda *arguments: tuple(native(*arguments)))

    def declare(fake: Fake) -> Any:
        _LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)
        for backend in ("CPU", "CUDA"):
            _LIBRARY.impl(name, implementation, backend)
        torch.library.register_fake(f"moeloom::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.moeloom, name).default

    return declare


def differentiate(
    op: Any, backward: Callable[..., object], setup: Callable[..., None] | None = None
) -> None:
    torch.library.register_autograd(op, backward, setup_context=setup, lib=_LIBRARY)


def refuse_gradients(op: Any) -> None:
    """Makes a backward pass through `op` an error, where PyTorch would only warn."""

    def backward(*_: object) -> None:
        raise NotImplementedError(f"{op.name()} has no backward pass")

    differentiate(op, backward)


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def scatter(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """Puts the gradients that were computed in their places, with None in the others."""
    remaining = iter(gradients)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]
