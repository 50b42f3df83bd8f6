"""Importing this lets transformers take `experts_implementation="moeloom"`.

Experts are recognised by their gating function and activation class. Any that are not listed here
raise `NotImplementedError`.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface, _default_apply_gate
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.minimax_m3_vl.modeling_minimax_m3_vl import MiniMaxM3VLExperts
from transformers.models.openai_privacy_filter.modeling_openai_privacy_filter import (
    OpenAIPrivacyFilterExperts,
)

from moeloom import ClampedSwiGLU, ExpertOptions, experts
from moeloom._options import Activation

_GATED: dict[type, Activation] = {
    nn.SiLU: "swiglu",
    activations.SiLUActivation: "swiglu",
    activations.GELUActivation: "geglu",
    activations.GELUTanh: "geglu_tanh",
    activations.NewGELUActivation: "geglu_tanh",
    activations.FastGELUActivation: "geglu_tanh",
    activations.AccurateGELUActivation: "geglu_tanh",
}

# The gating functions that are `ClampedSwiGLU`: the prefix of the attributes `alpha` and `limit`
# that each reads, and whether it takes gate and up as interleaved.
_CLAMPED = {
    GptOssExperts._apply_gate: ("", True),
    OpenAIPrivacyFilterExperts._apply_gate: ("", False),
    MiniMaxM3VLExperts._apply_gate: ("swiglu_", False),
}


def _refuse(module: Any, feature: str) -> NoReturn:
    raise NotImplementedError(
        f"{type(module).__name__} have {feature}, which moeloom does not compute: "
        "choose another `experts_implementation`"
    )


def _gated_activation(module: Any) -> Activation:
    if module.act_fn is nn.functional.silu:
        return "swiglu"
    if type(module.act_fn) not in _GATED:
        _refuse(module, f"a gate with the activation {module.act_fn}")
    return _GATED[type(module.act_fn)]


def _form(module: Any) -> tuple[Activation, bool]:
    """The activation, and whether the gate and up rows are interleaved."""
    if not module.has_gate:
        if type(module.act_fn) is not activations.ReLUSquaredActivation:
            _refuse(module, f"no gate and the activation {module.act_fn}")
        return "relu2", False
    gate = type(module)._apply_gate
    if "_apply_gate" in module.__dict__:
        _refuse(module, "a patched gating function")
    if gate is _default_apply_gate:
        return _gated_activation(module), False
    if gate is FP8Experts._apply_gate:
        if module.swiglu_alpha is not None:
            return ClampedSwiGLU(module.swiglu_alpha, module.swiglu_limit), False
        if module.limit is None:
            return _gated_activation(module), False
    if gate not in _CLAMPED:
        _refuse(module, "a gating function of their own")
    prefix, interleaved = _CLAMPED[gate]
    alpha, limit = getattr(module, f"{prefix}alpha"), getattr(module, f"{prefix}limit")
    return ClampedSwiGLU(alpha, limit), interleaved


def _projection(module: Any, name: str) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The weights `[E,N,K]` called `name`, their FP8 scales and their bias."""
    weights = getattr(module, name)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    if weights.element_size() > 1 or not isinstance(module, FP8Experts):
        return weights.mT if module.is_transposed else weights, None, bias
    scales = getattr(module, f"{name}_scale_inv")
    if weights.dtype != torch.float8_e4m3fn or scales.dtype != torch.float32:
        _refuse(module, f"{weights.dtype} weights with {scales.dtype} scales")
    if tuple(module.block_size or ()) != (128, 128):
        _refuse(module, f"FP8 blocks of {module.block_size}")
    if module.activation_scheme != "dynamic" or not module.has_gate:
        _refuse(module, "FP8 weights with static activation scales, or with no gate")
    return weights.detach(), scales.detach(), bias


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The forward pass of a transformers experts module, reading its weights in place."""
    activation, interleaved = _form(module)
    if module.has_gate and interleaved == module.is_concatenated:
        _refuse(module, "a row order that differs from their gating function's")
    first = "gate_up_proj" if module.has_gate else "up_proj"
    gate_up, gate_up_scales, gate_up_bias = _projection(module, first)
    down, down_scales, down_bias = _projection(module, "down_proj")
    options: ExpertOptions = {
        "activation": activation,
        "interleaved": interleaved,
        "gate_up_bias": gate_up_bias,
        "down_bias": down_bias,
        "gate_up_scales": gate_up_scales,
        "down_scales": down_scales,
    }
    output = experts(hidden_states, top_k_index, top_k_weights, gate_up, down, **options)
    return output.to(hidden_states.dtype)


ExpertsInterface.register("moeloom", experts_forward)
FP8ExpertsInterface.register("moeloom", experts_forward)
