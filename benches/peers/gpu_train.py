"""Time a bf16 MoE layer, router included, forward and backward, at sustained clocks."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from gpu_common import (
    Shape,
    emit,
    leave_default_stream,
    parse_arguments,
    randn,
    random_layer,
    random_tokens,
    relative_error,
    sustained_us,
    torch_moe,
)
from torch import Tensor


@functools.cache
def sonic() -> Any:
    """SonicMoE, autotuned in this process over its Hopper tiles with a 2x1 cluster.

    Its compile workers start one after another, which alone takes over seven minutes.
    """
    os.environ["QUACK_COMPILE_WORKERS"] = "1"
    from quack import gemm_config

    every = gemm_config._get_sm90_configs
    gemm_config._get_sm90_configs = lambda *args: [
        c for c in every(*args) if c.cluster_m == 2 and not c.swap_ab
    ]
    from sonicmoe import moe_TC_softmax_topk_layer

    return moe_TC_softmax_topk_layer


def sonic_moe(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor, top_k: int) -> Any:
    """SonicMoE in its own fastest layout: gate and up rows interleaved."""
    stream = torch.cuda.current_stream().cuda_stream
    return sonic()(
        x, router, gate_up.permute(1, 2, 0), None, down.permute(1, 2, 0), None, top_k, stream
    )[0]


PEERS: dict[str, Callable[..., Tensor]] = {
    "torch": torch_moe,
    "compiled": torch.compile(torch_moe, dynamic=False),
    "sonic": sonic_moe,
}


def measure(peer: str, shape: Shape, tokens: int, skewed: bool) -> None:
    moe, top_k = PEERS[peer], shape.top_k
    x, grad = random_tokens(tokens, shape, skewed), randn(tokens, shape.hidden)
    router, gate_up, down = random_layer(shape, skewed)
    expected = torch_moe(x, router, gate_up, down, top_k)
    if peer == "sonic":
        gate_up = torch.stack(gate_up.chunk(2, 1), 2).flatten(1, 2)
    inputs = [t.requires_grad_() for t in (x, router, gate_up, down)]

    def step() -> None:
        torch.autograd.grad(moe(*inputs, top_k), inputs, grad)

    step()
    before = torch.cuda.memory_allocated()
    output = moe(*inputs, top_k)
    saved = torch.cuda.memory_allocated() - before - output.nbytes
    error = relative_error(output.detach(), expected)
    del output
    emit(
        op="moe-train",
        peer=peer,
        shape=shape.name,
        tokens=tokens,
        skewed=skewed,
        us=sustained_us(step),
        saved_mib=saved / 2**20,
        error=error,
    )


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, PEERS)
    torch._dynamo.config.recompile_limit = 64
    leave_default_stream()
    for shape in arguments.shapes:
        for tokens in arguments.tokens:
            for peer in arguments.peers:
                measure(peer, shape, tokens, arguments.skewed)
                torch.cuda.empty_cache()
