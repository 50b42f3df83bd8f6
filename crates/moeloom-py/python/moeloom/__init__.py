"""Fast, deterministic mixture-of-experts kernels for PyTorch, on CPUs and NVIDIA GPUs.

Shapes are written with T tokens, H hidden width, I expert width, E experts and k experts for each
token. Import `moeloom.transformers` to use these kernels in transformers.
"""

from moeloom._layer import RouterLosses, Routing, experts, moe, route, router_losses
from moeloom._module import MoE
from moeloom._operators import argmax, argmax_pair, gated_delta_rule, rms_norm
from moeloom._options import ClampedSwiGLU, ExpertOptions, SharedExpert, SigmoidRouting

__all__ = [
    "ClampedSwiGLU",
    "ExpertOptions",
    "MoE",
    "RouterLosses",
    "Routing",
    "SharedExpert",
    "SigmoidRouting",
    "argmax",
    "argmax_pair",
    "experts",
    "gated_delta_rule",
    "moe",
    "rms_norm",
    "route",
    "router_losses",
]
