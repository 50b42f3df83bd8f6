"""Time argmax, the exact reductions and Qwen's small operators on the CPU, beside eager PyTorch."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from cpu_timing import Step, compare
from torch import Tensor

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
COLD_BYTES = 400_000_000


class Case(NamedTuple):
    op: str
    shape: str
    tokens: int
    dtype: str
    peer: Callable[..., object]
    inputs: list[tuple[int, ...]]


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def rms_norm_gated(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x, weight) * F.silu(gate)


def conv(x: Tensor, weight: Tensor) -> Tensor:
    """`x` is [1, channels, tokens] with the state already before it, as suits PyTorch best."""
    return F.silu(F.conv1d(x, weight, groups=x.size(1)))


def delta_controls(a: Tensor, b: Tensor, ssm_a: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    return ssm_a * F.softplus(a.float() + dt_bias), b.float().sigmoid()


def softmax_topk(logits: Tensor) -> tuple[Tensor, Tensor]:
    best, ids = logits.topk(8)
    return best.float().softmax(-1), ids


def gate(x: Tensor, logits: Tensor) -> Tensor:
    return x * logits.sigmoid()


def split_q_gate(projection: Tensor) -> list[Tensor]:
    return [half.contiguous() for half in projection.chunk(2, -1)]


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """In place, with the cosines and sines already worked out."""
    low, high = x[..., :32], x[..., 32:64]
    x[..., :32], x[..., 32:64] = low * cos - high * sin, high * cos + low * sin


def own_output(peer: Callable[..., object], inputs: list[Tensor]) -> Step:
    """A step that keeps its result until its next turn, so its output is as cold as ours."""
    kept: list[object] = []

    def step() -> None:
        kept.clear()
        kept.append(peer(*inputs))

    return step


def cases() -> list[Case]:
    row_argmax = partial(torch.argmax, dim=-1)
    found = [Case("argmax", "151936", n, "f32", row_argmax, [(n, 151936)]) for n in (1, 16, 128)]
    found += [
        Case("rms-norm", "5120", n, "f32", rms_norm, [(n, 5120), (5120,)]) for n in (1, 129, 2048)
    ]
    for dtype, rows, width in [("f32", 384, 5120), ("f32", 256, 4096), ("bf16", 8192, 2048)]:
        found.append(
            Case("matvec", f"{rows},{width}", 1, dtype, torch.mv, [(rows, width), (width,)])
        )
    for n in (1, 512):
        qwen: list[tuple[str, str, Callable[..., object], list[tuple[int, ...]]]] = [
            ("conv", "8192,4", conv, [(1, 8192, n + 3), (8192, 1, 4)]),
            ("delta-controls", "32", delta_controls, [(n, 32), (n, 32), (32,), (32,)]),
            ("rms-norm-gated", "32,128", rms_norm_gated, [(n, 32, 128), (n, 32, 128), (128,)]),
            ("head-rms-norm", "16,256", rms_norm, [(n, 16, 256), (256,)]),
            ("softmax-topk", "256,8", softmax_topk, [(n, 256)]),
            ("sigmoid-gate", "2048", gate, [(n, 2048), (n, 1)]),
            ("sigmoid-gate-elements", "4096", gate, [(n, 4096), (n, 4096)]),
            ("split-q-gate", "16,256", split_q_gate, [(n, 16, 512)]),
            ("rope", "16,256,64", rope, [(n, 16, 256), (n, 1, 32), (n, 1, 32)]),
        ]
        found += [Case(op, shape, n, "bf16", peer, inputs) for op, shape, peer, inputs in qwen]
    return found


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="the operators to time [default: all]")
    parser.add_argument("--binary", default="target/release/moeloom")
    args = parser.parse_args()
    for op, shape, tokens, dtype, peer, shapes in cases():
        if op in args.ops or not args.ops:
            # Values below 1 keep repeated work in place finite.
            inputs = [torch.rand(size, dtype=DTYPES[dtype]) - 0.5 for size in shapes]
            copies = max(1, min(256, COLD_BYTES // sum(tensor.nbytes for tensor in inputs)))
            steps = [own_output(peer, [x.clone() for x in inputs]) for _ in range(copies)]
            compare(args.binary, f"{op} --shape {shape} --tokens {tokens} --dtype {dtype}", steps)


if __name__ == "__main__":
    main()
