from collections.abc import Callable

from torch import Tensor

def is_direct(arguments: tuple[object, ...]) -> bool: ...

# Each other function has the arguments of the operator of its name, and returns its new tensors.
def __getattr__(name: str) -> Callable[..., list[Tensor]]: ...
