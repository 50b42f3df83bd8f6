"""Declaring the native functions as `torch.library` operators."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from moeloom import _native

# `torch.library.custom_op` would add more host time to a call than its kernel launches take.
_LIBRARY = torch.library.Library("moeloom", "DEF")

# A fake implementation gets the operator's arguments as the attributes of one object.
Fake = Callable[[Any], object]


def names_in(arguments: str) -> tuple[str, ...]:
    """The names in a schema's list of arguments."""
    return tuple(argument.split()[-1] for argument in arguments.split(","))


def _by_name(names: Sequence[str], arguments: Sequence[Any]) -> SimpleNamespace:
    # PyTorch runs the fake if any argument is a meta tensor, which would leave garbage in the
    # result for the real ones.
    device = arguments[0].device
    for name, argument in zip(names, arguments):
        if isinstance(argument, Tensor) and argument.device != device:
            raise ValueError(f"`{name}` is on {argument.device}, expected {device}")
    return SimpleNamespace(**dict(zip(names, arguments)))


def operator(schema: str) -> Callable[[Fake], Any]:
    """Declares the native function that `schema` names, and decorates its fake implementation."""
    signature, _, returns = schema.partition(") -> ")
    name, _, parameters = signature.partition("(")
    native, names = getattr(_native, name), names_in(parameters)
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
        torch.library.register_fake(
            f"moeloom::{name}", lambda *arguments: fake(_by_name(names, arguments)), lib=_LIBRARY
        )
        return getattr(torch.ops.moeloom, name).default

    return declare


def refuse_gradients(op: Any) -> None:
    """Makes a backward pass through `op` an error, where PyTorch would only warn."""

    def backward(*_: object) -> None:
        raise NotImplementedError(f"{op.name()} has no backward pass")

    torch.library.register_autograd(op, backward, lib=_LIBRARY)


def needs_gradient(*arguments: object) -> bool:
    if torch.is_grad_enabled():
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.requires_grad:
                return True
    return False


def _wanted(ctx: Any, names: Sequence[str], arguments: Sequence[Any]) -> list[str]:
    """The names of the arguments whose gradients autograd needs."""
    wanted = []
    for name, argument, needed in zip(names, arguments, ctx.needs_input_grad):
        # A selection bias only chooses, so it has no gradient to refuse.
        if needed and name != "selection_bias":
            if name.endswith("_scales") or argument.element_size() == 1:
                raise NotImplementedError(f"`{name}` has no gradient, as FP8 weights are frozen")
            wanted.append(name)
    return wanted


def with_gradients(
    name: str,
    names: Sequence[str],
    run_forward: Callable[..., Sequence[Tensor]],
    run_backward: Callable[..., Sequence[Tensor]],
    differentiable: int = 1,
) -> Callable[..., tuple[Tensor, ...]]:
    """`run_forward`, whose arguments are called `names`, with a backward pass.

    `run_backward` takes those arguments, the outputs after the first, the gradients of the first
    `differentiable` outputs, and the names of the arguments whose gradients it is to return.
    """

    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        outputs = tuple(run_forward(*arguments))
        kept = arguments + outputs[1:]
        ctx.others = list(kept)
        ctx.places = [place for place, x in enumerate(kept) if isinstance(x, Tensor)]
        ctx.save_for_backward(*[kept[place] for place in ctx.places])
        for place in ctx.places:
            ctx.others[place] = None
        ctx.mark_non_differentiable(*outputs[differentiable:])
        ctx.set_materialize_grads(False)
        return outputs

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grad, *further = grads = grads[:differentiable]
        if all(each is None for each in grads):
            return (None,) * len(names)
        kept = ctx.others.copy()
        for place, tensor in zip(ctx.places, ctx.saved_tensors):
            kept[place] = tensor
        wanted, grad = (
            _wanted(ctx, names, kept),
            torch.zeros_like(kept[0]) if grad is None else grad,
        )
        computed = dict(zip(wanted, run_backward(*kept, grad, *further, " ".join(wanted))))
        return tuple(map(computed.get, names))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    return function.apply


def differentiate(op: Any, backward_op: Any, differentiable: int = 1) -> None:
    """Makes `backward_op`, with the arguments of `run_backward` above, the backward of `op`."""

    def below_autograd(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    # `torch.library.register_autograd` takes time for each pair of arguments, on every call.
    name, names = op.name().removeprefix("moeloom::"), [x.name for x in op._schema.arguments]
    recorded = with_gradients(f"moeloom_{name}", names, below_autograd, backward_op, differentiable)

    def kernel(*arguments: Any) -> Any:
        return (recorded if needs_gradient(*arguments) else below_autograd)(*arguments)

    _LIBRARY.impl(name, kernel, "Autograd")
    refuse_gradients(backward_op)
