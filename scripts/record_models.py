"""Record transformers' logits for a small model of each architecture.

Writes the fixture of the conformance suite's `models` tests. It lists each checkpoint's tensors but
not their values, which the tests rebuild by the formula of `weights`.
"""

import json
import math
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

FIXTURE = Path(__file__).parents[1] / "tests/conformance/models/recordings.jsonl"
PROMPT = [(7 * index * index + 3 * index + 1) % 24 for index in range(20)]

COMMON: dict[str, Any] = {
    "vocab_size": 24,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 0.01,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
HYBRID = COMMON | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
HYBRID_MOE = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 16}
GRANITE = COMMON | {
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "intermediate_size": 24,
    "attention_multiplier": 0.1,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 6.0,
}
QWEN3 = COMMON | EXPERTS | {"head_dim": 24, "intermediate_size": 40}
VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 2,
    "out_hidden_size": 64,
}
TIED = {"tie_word_embeddings": True}

# The model's class, its configuration, and whether it is saved in its published layout.
VARIANTS: list[tuple[str, dict[str, Any], bool]] = [
    ("GraniteMoeForCausalLM", GRANITE | TIED, True),
    ("GraniteMoeForCausalLM", GRANITE, False),
    ("Qwen3MoeForCausalLM", QWEN3 | {"norm_topk_prob": True}, True),
    ("Qwen3MoeForCausalLM", QWEN3 | TIED | {"mlp_only_layers": [0]}, False),
    ("Qwen3_5MoeForCausalLM", HYBRID_MOE | TIED, True),
    (
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": HYBRID_MOE, "vision_config": VISION},
        False,
    ),
    ("Qwen3_5ForCausalLM", HYBRID | {"intermediate_size": 40}, False),
    (
        "Qwen3_5ForConditionalGeneration",
        {"text_config": HYBRID | TIED | {"intermediate_size": 40}, "vision_config": VISION} | TIED,
        True,
    ),
]


def weights(shape: list[int], seed: int) -> torch.Tensor:
    """Values that every dtype holds: up to 1 in a vector, and up to 1/4 in anything larger."""
    index = torch.arange(math.prod(shape))
    hashed = ((index + seed) * (index + 7) % 65_521) ** 2 % 65_521
    return ((hashed % 129 - 64) / (64 if len(shape) == 1 else 256)).view(shape)


def record(class_name: str, settings: dict[str, Any], as_published: bool) -> dict[str, Any]:
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**json.loads(json.dumps(settings)))
    with tempfile.TemporaryDirectory() as folder:
        model_class(config).save_pretrained(folder, save_original_format=as_published)
        file = Path(folder, "model.safetensors")
        tensors = {
            name: (list(tensor.shape), zlib.crc32(name.encode()) % 65_521)
            for name, tensor in load_file(file).items()
        }
        save_file({name: weights(*entry) for name, entry in tensors.items()}, file)
        model = model_class.from_pretrained(folder, experts_implementation="eager")
        logits = model(torch.tensor([PROMPT])).logits
        return {
            "config": json.loads(Path(folder, "config.json").read_text()),
            "tensors": {name: entry for name, entry in tensors.items() if "visual" not in name},
            "prompt": PROMPT,
            "logits": [float(f"{logit:.7g}") for logit in logits.flatten().tolist()],
        }


@torch.no_grad()
def main() -> None:
    lines = [json.dumps(record(*variant), separators=(",", ":")) for variant in VARIANTS]
    FIXTURE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
