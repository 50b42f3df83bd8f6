"""Record what one MoE layer of a granite model sees on English text.

Writes FOLDER/input.safetensors with the layer's input (`hidden`) and the gradient of the language
model's loss at its output (`grad_output`). With --experts, FOLDER also becomes a checkpoint of that
layer's first experts, small enough to carry to another machine.
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def record(model: Any, block: torch.nn.Module, ids: torch.Tensor) -> dict[str, torch.Tensor]:
    seen: dict[str, torch.Tensor] = {}

    def keep(_: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        seen.update(hidden=inputs[0], output=output.requires_grad_())
        return output

    with block.register_forward_hook(keep):
        loss = model(ids, labels=ids).loss
    (grad,) = torch.autograd.grad(loss, seen["output"])
    # As in training with loss scaling, which keeps gradients inside the range of f16.
    scale = 2 ** -grad.float().std().log2().round()
    return {"hidden": seen["hidden"][0], "grad_output": grad[0] * scale}


def write_slice(folder: Path, config: dict[str, Any], block: Any, layer: int, experts: int) -> None:
    weights = {
        "router.layer": block.router.weight,
        "input_linear": block.experts.gate_up_proj,
        "output_linear": block.experts.down_proj,
    }
    prefix = f"model.layers.{layer}.block_sparse_moe"
    tensors = {
        f"{prefix}.{name}.weight": weight[:experts].clone() for name, weight in weights.items()
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(config | {"num_local_experts": experts}, indent=2)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--layer", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=384)
    parser.add_argument("--experts", type=int)
    args = parser.parse_args()

    model: Any = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.bfloat16
    ).requires_grad_(False)
    # The Python language reference is real prose that every installation has.
    text = topics["objects"] + topics["execmodel"] + topics["types"]
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(text, return_tensors="pt").input_ids[:, : args.tokens]
    block = model.model.layers[args.layer].block_sparse_moe

    args.folder.mkdir(parents=True, exist_ok=True)
    save_file(record(model, block, ids), args.folder / "input.safetensors")
    if args.experts:
        write_slice(args.folder, model.config.to_dict(), block, args.layer, args.experts)


if __name__ == "__main__":
    main()
