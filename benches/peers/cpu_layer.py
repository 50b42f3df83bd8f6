"""Time the layer on the CPU, beside both of transformers' implementations."""

import argparse
import copy
from functools import partial
from typing import NamedTuple

import torch
from cpu_timing import Step, compare
from transformers import GraniteMoeConfig
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeMoE

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
COLD_BYTES = 800_000_000
MOST_LAYERS = 8


class Case(NamedTuple):
    op: str
    shape: str
    tokens: int
    dtype: str = "bf16"


GRANITE = "1024,512,32,8"
TUNED = [Case("moe-infer", GRANITE, tokens) for tokens in (1, 64, 2048)]
TUNED += [Case("moe-train", GRANITE, 2048)]
UNTUNED = [
    Case(op, shape, tokens, dtype)
    for shape, tokens, dtype in [
        ("1000,345,40,6", 3, "bf16"),
        ("1000,345,40,6", 700, "f32"),
        ("1000,345,40,6", 40, "f16"),
        ("1536,2000,4,1", 300, "bf16"),
        ("256,96,1024,16", 1000, "bf16"),
        ("64,48,8,2", 200_000, "bf16"),
    ]
    for op in ("moe-infer", "moe-train")
]


def random_layer(case: Case, implementation: str) -> torch.nn.Module:
    hidden, width, experts, top_k = map(int, case.shape.split(","))
    config = GraniteMoeConfig(
        hidden_size=hidden,
        intermediate_size=width,
        num_local_experts=experts,
        num_experts_per_tok=top_k,
    )
    config._experts_implementation = implementation
    layer = GraniteMoeMoE(config)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=weight.size(-1) ** -0.5)
    return layer.to(DTYPES[case.dtype])


@torch.inference_mode()
def infer(layer: torch.nn.Module, x: torch.Tensor) -> object:
    return layer(x)


def train(layer: torch.nn.Module, x: torch.Tensor) -> object:
    return torch.autograd.grad(layer(x.requires_grad_()), [x, *layer.parameters()], x.detach())


def steps(case: Case, implementation: str) -> list[Step]:
    """Inference rotates through copies of the layer to keep the caches cold, as ours does."""
    layer = random_layer(case, implementation)
    x = torch.randn(1, case.tokens, int(case.shape.split(",")[0]), dtype=DTYPES[case.dtype])
    if case.op == "moe-train":
        return [partial(train, layer, x)]
    size = x.nbytes + sum(weight.nbytes for weight in layer.parameters())
    copies = min(MOST_LAYERS, -(-COLD_BYTES // size))
    return [partial(infer, copy.deepcopy(layer), torch.randn_like(x)) for _ in range(copies)]


def runs(peer: list[Step]) -> bool:
    """`grouped_mm` refuses rows that are not multiples of 16 bytes."""
    try:
        peer[0]()
    except RuntimeError:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default="target/release/moeloom")
    parser.add_argument("--untuned", action="store_true", help="shapes far from granite-1b's")
    args = parser.parse_args()
    for case in UNTUNED if args.untuned else TUNED:
        op, shape, tokens, dtype = case
        # `eager` makes a gradient of all the experts for each of them, which takes minutes.
        too_slow = op == "moe-train" and int(shape.split(",")[2]) > 256
        names = ["grouped_mm"] if too_slow else ["eager", "grouped_mm"]
        peers = filter(runs, (steps(case, name) for name in names))
        compare(args.binary, f"{op} --shape {shape} --tokens {tokens} --dtype {dtype}", *peers)


if __name__ == "__main__":
    main()
