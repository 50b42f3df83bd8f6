"""Time the real granite model in transformers on the CPU, under each experts implementation."""

import argparse
import json
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import moeloom
import moeloom.transformers

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PREFILLED, DECODED, TRAINED = 512, 16, 256


def scattered_ids(count: int) -> torch.Tensor:
    return torch.arange(1, count + 1)[None] * 7919 % 49_000


@torch.no_grad()
def prefill(model: Any) -> None:
    model(scattered_ids(PREFILLED), logits_to_keep=1)


@torch.no_grad()
def decode(model: Any) -> None:
    cache = None
    for token in scattered_ids(DECODED).split(1, 1):
        cache = model(token, past_key_values=cache).past_key_values


def train(model: Any) -> None:
    """Forward and backward for every parameter, with no optimiser."""
    ids = scattered_ids(TRAINED)
    model(ids, labels=ids, use_cache=False).loss.backward()
    model.zero_grad()


PHASES: dict[str, Callable[[Any], None]] = {"prefill": prefill, "decode": decode, "train": train}


def time_tiny_call() -> None:
    """A layer so small that its time is overhead."""
    hidden, router, gate_up, down = map(torch.randn, [(1, 16), (4, 16), (4, 32, 16), (4, 16, 16)])
    times = timeit.repeat(
        lambda: moeloom.moe(hidden, router, gate_up, down, 2), number=300, repeat=150
    )
    print(json.dumps({"phase": "tiny call", "us": round(min(times) / 300 * 1e6, 1)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=list(PHASES))
    parser.add_argument("--experts", nargs="+", default=["moeloom", "grouped_mm", "eager"])
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    time_tiny_call()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=args.dtype)
    # Brings the mapped weights into memory.
    for parameter in model.parameters():
        parameter.detach().sum()
    for phase in args.phases:
        best = dict.fromkeys(args.experts, float("inf"))
        for name in args.experts * args.rounds:
            model.set_experts_implementation(name)
            start = time.perf_counter()
            PHASES[phase](model)
            best[name] = min(best[name], round((time.perf_counter() - start) * 1e3))
        print(json.dumps({"phase": phase, "dtype": args.dtype, "ms": best}), flush=True)


if __name__ == "__main__":
    main()
