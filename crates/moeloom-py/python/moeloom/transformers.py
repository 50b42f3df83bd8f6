"""Importing this lets transformers take `experts_implementation="moeloom"`."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations.moe import ExpertsInterface, _default_apply_gate

from moeloom import experts


def _unsupported_feature(module: Any) -> str | None:
    if module.has_bias:
        return "biases"
    if not module.has_gate:
        return "no gate"
    if not module.is_concatenated:
        return "interleaved gate and up weights"
    if type(module)._apply_gate is not _default_apply_gate:
        return "a gating function of their own"
    if (
        type(module.act_fn) not in (nn.SiLU, SiLUActivation)
        and module.act_fn is not nn.functional.silu
    ):
        return f"the activation {module.act_fn}"
    return None


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The forward pass of a transformers experts module, reading its weights in place."""
    feature = _unsupported_feature(module)
    if feature is not None:
        raise NotImplementedError(
            f"moeloom runs SwiGLU experts without biases, and {type(module).__name__} have "
            f"{feature}: choose another `experts_implementation`"
        )
    gate_up, down = module.gate_up_proj, module.down_proj
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    output = experts(hidden_states, top_k_index, top_k_weights, gate_up, down)
    return output.to(hidden_states.dtype)


ExpertsInterface.register("moeloom", experts_forward)
