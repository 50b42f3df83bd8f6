"""Time the granite-1b layer in bf16 on the CPU, beside both of transformers' implementations."""

import argparse
import copy
from functools import partial

import torch
from cpu_timing import Step, compare
from transformers import GraniteMoeConfig
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeMoE

HIDDEN = 1024
LAYERS = 8
CASES = [("moe-infer", 1), ("moe-infer", 64), ("moe-infer", 2048), ("moe-train", 2048)]


def random_layer(implementation: str) -> torch.nn.Module:
    config = GraniteMoeConfig(
        hidden_size=HIDDEN, intermediate_size=512, num_local_experts=32, num_experts_per_tok=8
    )
    config._experts_implementation = implementation
    layer = GraniteMoeMoE(config)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=weight.size(-1) ** -0.5)
    return layer.to(torch.bfloat16)


@torch.inference_mode()
def infer(layer: torch.nn.Module, x: torch.Tensor) -> object:
    return layer(x)


def train(layer: torch.nn.Module, x: torch.Tensor) -> object:
    return torch.autograd.grad(layer(x.requires_grad_()), [x, *layer.parameters()], x.detach())


def steps(layers: list[torch.nn.Module], op: str, tokens: int) -> list[Step]:
    """Inference rotates through the layers to keep the caches cold, as `moeloom bench` does."""
    run, used = (train, layers[:1]) if op == "moe-train" else (infer, layers)
    return [partial(run, layer, torch.randn(1, tokens, HIDDEN).bfloat16()) for layer in used]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default="target/release/moeloom")
    binary = parser.parse_args().binary
    originals = [random_layer(implementation) for implementation in ("eager", "grouped_mm")]
    stacks = [[copy.deepcopy(layer) for _ in range(LAYERS)] for layer in originals]
    for op, tokens in CASES:
        peers = [steps(layers, op, tokens) for layers in stacks]
        compare(binary, f"{op} --shape granite-1b --tokens {tokens}", *peers)


if __name__ == "__main__":
    main()
