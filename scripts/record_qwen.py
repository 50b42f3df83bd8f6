"""Record the values inside a tiny random Qwen3.5 model, as transformers computes them.

Writes the fixture against which `cargo test -p moeloom-reference` checks the Qwen operators.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import Qwen3_5MoeTextConfig
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

FIXTURE = Path(__file__).parents[1] / "crates/moeloom-reference/tests/qwen_in_transformers.json"
POSITIONS = [0, 1, 2, 7, 30]
CONFIG: dict[str, Any] = {
    "vocab_size": 8,
    "hidden_size": 6,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 2,
    "linear_value_head_dim": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    "rms_norm_eps": 0.01,
    "attn_implementation": "eager",
    "experts_implementation": "eager",
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 2,
    "shared_expert_intermediate_size": 2,
}

# Each module's or function's arguments, keyword arguments and result.
calls: dict[str, tuple[Any, Any, Any]] = {}


def recorded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        calls[name] = (arguments, keywords, function(*arguments, **keywords))
        return calls[name][2]

    return call


def run_model() -> dict[str, torch.Tensor]:
    """Fills `calls`, and returns the parameters."""
    torch.manual_seed(0)
    model = qwen.Qwen3_5MoeTextModel(Qwen3_5MoeTextConfig(**CONFIG))
    for parameter in model.parameters():
        parameter.normal_(std=0.7)
    for name, module in model.layers.named_modules():
        patch.object(module, "forward", recorded(name, module.forward)).start()
    for name in ("causal_conv1d_fn", "torch_chunk_gated_delta_rule", "eager_attention_forward"):
        patch.object(qwen, name, recorded(name, getattr(qwen, name))).start()
    model(torch.arange(len(POSITIONS))[None], position_ids=torch.tensor([POSITIONS]))
    return dict(model.layers.named_parameters())


@torch.no_grad()
def main() -> None:
    parameters = run_model()

    def given(name: str, index: int = 0) -> Any:
        return calls[name][0][index]

    def result(name: str) -> Any:
        return calls[name][2]

    delta_rule = calls["torch_chunk_gated_delta_rule"][1]
    values = {
        "positions": torch.tensor(POSITIONS),
        "norm_input": given("0.input_layernorm"),
        "norm_weight": parameters["0.input_layernorm.weight"],
        "norm_output": result("0.input_layernorm"),
        "conv_input": result("0.linear_attn.in_proj_qkv"),
        "conv_weight": parameters["0.linear_attn.conv1d.weight"],
        "conv_output": result("causal_conv1d_fn").mT,
        "a": result("0.linear_attn.in_proj_a"),
        "b": result("0.linear_attn.in_proj_b"),
        "a_log": parameters["0.linear_attn.A_log"],
        "dt_bias": parameters["0.linear_attn.dt_bias"],
        "log_decay": delta_rule["g"],
        "beta": delta_rule["beta"],
        # transformers repeats each key head for its two value heads.
        "delta_q": given("torch_chunk_gated_delta_rule", 0)[:, :, ::2],
        "delta_k": given("torch_chunk_gated_delta_rule", 1)[:, :, ::2],
        "delta_v": given("torch_chunk_gated_delta_rule", 2),
        "gated_norm_input": given("0.linear_attn.norm"),
        "gated_norm_gate": given("0.linear_attn.norm", 1),
        "gated_norm_weight": parameters["0.linear_attn.norm.weight"],
        "gated_norm_output": result("0.linear_attn.norm"),
        "q_projection": result("1.self_attn.q_proj"),
        "q_norm_weight": parameters["1.self_attn.q_norm.weight"],
        "q_normed": result("1.self_attn.q_norm"),
        "q_turned": given("eager_attention_forward", 1).transpose(1, 2),
        "k_turned": given("eager_attention_forward", 2).transpose(1, 2),
        "v_projection": result("1.self_attn.v_proj"),
        "attended": result("eager_attention_forward")[0],
        "attended_gated": given("1.self_attn.o_proj"),
        "router_logits": result("1.mlp.gate")[0],
        "expert_weights": result("1.mlp.gate")[1],
        "expert_ids": result("1.mlp.gate")[2],
        "shared_output": result("1.mlp.shared_expert"),
        "shared_logits": result("1.mlp.shared_expert_gate"),
        "shared_gated": result("1.mlp")[0] - result("1.mlp.experts"),
    }
    lines = [
        f'"{name}": {json.dumps([float(f"{value:.8g}") for value in tensor.flatten().tolist()])}'
        for name, tensor in values.items()
    ]
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
