"""Time the Python package on a GPU: the layer, its host time, and a transformers training step."""

import time
from functools import partial

import torch
from gpu_common import (
    Shape,
    emit,
    leave_default_stream,
    median_us,
    randn,
    random_layer,
    sustained_us,
)
from transformers import AutoModel, Qwen3MoeConfig

import moeloom
import moeloom.transformers

SHAPE = Shape("qwen3.5-35b", 2048, 512, 256, 8)
TOKENS = 16384


def time_layer() -> None:
    weights = random_layer(SHAPE, skewed=False)
    infer = partial(moeloom.moe, randn(1, SHAPE.hidden), *weights, SHAPE.top_k)
    for op, calls in (("first call", 1), ("host time", 200)):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            infer()
        emit(op=op, shape=SHAPE.name, tokens=1, us=(time.perf_counter() - start) / calls * 1e6)

    hidden, grad = randn(TOKENS, SHAPE.hidden), randn(TOKENS, SHAPE.hidden)
    inputs = [tensor.requires_grad_() for tensor in (hidden, *weights)]
    train = partial(moeloom.moe, hidden, *weights, SHAPE.top_k)
    us = sustained_us(lambda: torch.autograd.grad(train(), inputs, grad))
    emit(op="moe-train", shape=SHAPE.name, tokens=TOKENS, us=us)


def time_transformers() -> None:
    """Four layers of Qwen3-30B, without the output head, on 8 sequences."""
    config = Qwen3MoeConfig(num_hidden_layers=4, vocab_size=4096, head_dim=128, norm_topk_prob=True)
    with torch.device("cuda"):
        model = AutoModel.from_config(config, dtype=torch.bfloat16)
    ids = torch.randint(config.vocab_size, (8, TOKENS // 8), device="cuda")

    def step() -> None:
        model.zero_grad()
        model(ids, use_cache=False).last_hidden_state.square().mean().backward()

    for name in ("grouped_mm", "moeloom"):
        model.set_experts_implementation(name)
        torch.cuda.reset_peak_memory_stats()
        us = median_us(step, repeats=7)
        peak = torch.cuda.max_memory_allocated() / 2**20
        emit(op="transformers step", experts=name, tokens=TOKENS, us=us, peak_mib=peak)


if __name__ == "__main__":
    leave_default_stream()
    time_layer()
    time_transformers()
