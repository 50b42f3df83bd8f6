"""The layer as an `nn.Module`."""

from typing import Any

import torch
from torch import Tensor, nn

from moeloom._layer import moe
from moeloom._options import Activation, SharedExpert, SigmoidRouting


class MoE(nn.Module):
    """`moe` with its parameters `router`, `gate_up` and `down`, initialised as `nn.Linear` is.

    Args:
        renormalize, sigmoid, activation: as for `moe`. With `sigmoid`, the buffer `selection_bias`
            starts as its bias, or as zeros.
        bias: adds the parameters `gate_up_bias` and `down_bias`.
        shared_size: the width of a shared expert, with `shared_gate_up` and `shared_down`.
        shared_gate: gives that expert the sigmoid gate `shared_gate`.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        renormalize: bool = True,
        sigmoid: SigmoidRouting | None = None,
        activation: Activation = "swiglu",
        bias: bool = False,
        shared_size: int = 0,
        shared_gate: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"`top_k` is {top_k}, expected 1 to {num_experts}")
        if shared_gate and not shared_size:
            raise ValueError("`shared_gate` needs a shared expert: give `shared_size`")

        def parameter(*shape: int, present: bool = True) -> Any:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if present else None

        halves, shared = 1 if activation == "relu2" else 2, shared_size != 0
        self.top_k, self.renormalize, self.activation = top_k, renormalize, activation
        self.router = parameter(num_experts, hidden_size)
        self.gate_up = parameter(num_experts, halves * intermediate_size, hidden_size)
        self.down = parameter(num_experts, hidden_size, intermediate_size)
        self.gate_up_bias = parameter(num_experts, halves * intermediate_size, present=bias)
        self.down_bias = parameter(num_experts, hidden_size, present=bias)
        self.shared_gate_up = parameter(halves * shared_size, hidden_size, present=shared)
        self.shared_down = parameter(hidden_size, shared_size, present=shared)
        self.shared_gate = parameter(1, hidden_size, present=shared_gate)
        self.sigmoid = None if sigmoid is None else sigmoid._replace(bias=None)
        if sigmoid is not None:
            initial = torch.zeros(num_experts) if sigmoid.bias is None else sigmoid.bias.detach()
            self.register_buffer(
                "selection_bias", initial.to(self.router.device, torch.float32, copy=True)
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            bound = max(getattr(self, name.removesuffix("_bias")).size(-1), 1) ** -0.5
            nn.init.uniform_(parameter, -bound, bound)

    def forward(
        self, hidden: Tensor, *, expert_ids: Tensor | None = None, return_routing: bool = False
    ) -> Any:
        """The output, and with `return_routing` its `Routing` too. `expert_ids` are replayed."""
        sigmoid, shared = self.sigmoid, None
        if sigmoid is not None:
            sigmoid = SigmoidRouting(self.selection_bias, *sigmoid[1:])
        if self.shared_gate_up is not None:
            shared = SharedExpert(self.shared_gate_up, self.shared_down, self.shared_gate)
        return moe(  # type: ignore[call-overload]
            hidden,
            self.router,
            self.gate_up,
            self.down,
            self.top_k,
            renormalize=self.renormalize,
            sigmoid=sigmoid,
            expert_ids=expert_ids,
            shared=shared,
            return_routing=return_routing,
            activation=self.activation,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
        )

    def extra_repr(self) -> str:
        count, hidden, intermediate = self.down.shape
        return f"{hidden}, {intermediate}, num_experts={count}, top_k={self.top_k}"
