"""Time causal attention and the gated delta rule on the CPU, beside PyTorch and transformers."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from cpu_timing import Step, compare
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

COLD_BYTES = 400_000_000


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def attention(tokens: int, context: int) -> tuple[Step, int]:
    """One call with 16/2 heads of 256, and the bytes of its inputs."""
    inputs = [randn(1, 16, tokens, 256), randn(1, 2, context, 256), randn(1, 2, context, 256)]
    step = partial(F.scaled_dot_product_attention, *inputs, is_causal=tokens > 1, enable_gqa=True)
    return step, sum(tensor.nbytes for tensor in inputs)


def delta_rule(rule: Callable[..., Any], batch: int, tokens: int) -> tuple[Step, int]:
    """One call with 32 heads of 128, the key heads already repeated, and the bytes it moves."""
    inputs = [randn(batch, tokens, 32, 128) for _ in range(3)]
    inputs += [-0.1 * torch.randn(batch, tokens, 32).abs(), randn(batch, tokens, 32).sigmoid()]
    state = torch.randn(batch, 32, 128, 128)
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    step = partial(rule, *inputs, initial_state=state, **options)
    return step, 2 * state.nbytes + sum(tensor.nbytes for tensor in inputs)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default="target/release/moeloom")
    binary = parser.parse_args().binary
    recurrent, chunked = qwen.torch_recurrent_gated_delta_rule, qwen.torch_chunk_gated_delta_rule
    for op, tokens, make in [
        ("attention-decode", 4096, partial(attention, 1, 4096)),
        ("attention", 512, partial(attention, 512, 512)),
        ("delta-rule-step", 1, partial(delta_rule, recurrent, 1, 1)),
        ("delta-rule", 512, partial(delta_rule, chunked, 1, 512)),
    ]:
        # Only decoding is quick enough for cold caches to matter.
        copies = COLD_BYTES // make()[1] if op.endswith(("decode", "step")) else 1
        compare(binary, f"{op} --tokens {tokens}", [make()[0] for _ in range(copies)])


if __name__ == "__main__":
    main()
