"""Time a bf16 MoE layer for inference, router included, in a CUDA graph with cold weights.

`vllm` needs VLLM_DIR, the folder `vllm/` of its wheel.
"""

import ast
import functools
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from gpu_common import (
    Shape,
    emit,
    graph_us,
    leave_default_stream,
    parse_arguments,
    random_layer,
    random_tokens,
    relative_error,
    torch_moe,
)
from torch import Tensor

PRELUDE = """from __future__ import annotations
from types import SimpleNamespace as NS
import torch, triton, triton.language as tl
envs = NS(VLLM_BATCH_INVARIANT=False)
current_platform = NS(is_rocm=lambda: False)
ops = torch.ops._moe_C
"""
NEEDED = {
    "write_zeros_to_output",
    "fused_moe_kernel",
    "invoke_fused_moe_triton_kernel",
    "get_default_config",
    "_prepare_expert_assignment",
    "moe_align_block_size",
}


def vllm_sources() -> Path:
    return Path(os.environ["VLLM_DIR"], "model_executor/layers/fused_moe")


@functools.cache
def vllm() -> Any:
    """vLLM's own MoE kernels, loaded from its wheel without the server's dependencies."""
    torch.ops.load_library(Path(os.environ["VLLM_DIR"], "_moe_C.abi3.so"))
    text = PRELUDE
    for file in ("fused_moe.py", "moe_align_block_size.py"):
        for node in ast.parse((vllm_sources() / file).read_text()).body:
            if isinstance(node, ast.FunctionDef) and node.name in NEEDED:
                text += "\n" + ast.unparse(node) + "\n"
    folder = tempfile.mkdtemp()
    Path(folder, "vllm_moe.py").write_text(text)
    sys.path.insert(0, folder)
    return importlib.import_module("vllm_moe")


@functools.cache
def vllm_config(tokens: int, experts: int, intermediate: int, hidden: int, top_k: int) -> Any:
    """The tuned tile sizes that vLLM ships for this card, else its defaults."""
    card = torch.cuda.get_device_name().replace(" ", "_")
    tuned = vllm_sources() / f"configs/E={experts},N={intermediate},device_name={card}.json"
    if not tuned.exists():
        return vllm().get_default_config(tokens, experts, intermediate, hidden, top_k, None)
    table = {int(k): v for k, v in json.loads(tuned.read_text()).items() if k.isdigit()}
    return table[min(table, key=lambda m: abs(m - tokens))]


@triton.jit
def swiglu(source: tl.tensor, target: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Stands in for vLLM's one-pass activation kernel, which lives in a much larger library."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(source + row * 2 * width + column, column < width).to(tl.float32)
    up = tl.load(source + (row * 2 + 1) * width + column, column < width)
    tl.store(target + row * width + column, gate * tl.sigmoid(gate) * up, column < width)


def vllm_moe(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor, top_k: int) -> Any:
    kernels, ops = vllm(), torch.ops._moe_C
    tokens, (experts, hidden, width) = x.size(0), down.shape
    config = vllm_config(tokens, experts, width, hidden, top_k)
    weights = x.new_empty(tokens, top_k, dtype=torch.float32)
    ids = x.new_empty(tokens, top_k, dtype=torch.int32)
    ops.topk_softmax(weights, ids, torch.empty_like(ids), F.linear(x, router), True, None)
    plan = kernels._prepare_expert_assignment(ids, config, tokens, top_k, experts, None)
    rest = (config, tl.bfloat16, False, False, False, False, False)
    first, active = x.new_empty(tokens, top_k, 2 * width), x.new_empty(tokens * top_k, width)
    second, output = x.new_empty(tokens, top_k, hidden), torch.empty_like(x)
    kernels.invoke_fused_moe_triton_kernel(
        x, gate_up, first, None, None, weights, *plan, False, top_k, *rest
    )
    swiglu[tokens * top_k, triton.cdiv(width, 1024)](first, active, width, 1024)
    kernels.invoke_fused_moe_triton_kernel(
        active, down, second, None, None, weights, *plan, True, 1, *rest
    )
    ops.moe_sum(second, output)
    return output


PEERS = {"torch": torch_moe, "vllm": vllm_moe}
LAYERS = 8


def measure(shape: Shape, counts: list[int], peers: list[str], skewed: bool) -> None:
    layers = [random_layer(shape, skewed) for _ in range(LAYERS)]
    for tokens in counts:
        cases = [(random_tokens(tokens, shape, skewed), *layer, shape.top_k) for layer in layers]
        for peer in peers:
            us = graph_us([functools.partial(PEERS[peer], *case) for case in cases])
            error = relative_error(PEERS[peer](*cases[0]), torch_moe(*cases[0]))
            emit(
                op="moe-infer",
                peer=peer,
                shape=shape.name,
                tokens=tokens,
                skewed=skewed,
                us=us,
                error=error,
            )


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, PEERS)
    leave_default_stream()
    for shape in arguments.shapes:
        measure(shape, arguments.tokens, arguments.peers, arguments.skewed)
        torch.cuda.empty_cache()
