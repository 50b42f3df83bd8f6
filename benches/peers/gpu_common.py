"""Shapes, random layers, timers and the PyTorch layer that the GPU peer benchmarks share."""

import argparse
import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Step = Callable[[], object]


class Shape(NamedTuple):
    """A layer's sizes, from `NAME=H,I,E,K`."""

    name: str
    hidden: int
    intermediate: int
    experts: int
    top_k: int

    @classmethod
    def parse(cls, text: str) -> "Shape":
        name, _, sizes = text.rpartition("=")
        return cls(name or sizes, *map(int, sizes.split(",")))


def parse_arguments(description: str | None, peers: Iterable[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--peers", nargs="+", choices=list(peers), required=True)
    parser.add_argument("--tokens", nargs="+", type=int, required=True)
    parser.add_argument("--shapes", nargs="+", type=Shape.parse, required=True)
    parser.add_argument("--skewed", action="store_true", help="as `moeloom bench --skewed`")
    return parser.parse_args()


def emit(**row: object) -> None:
    """Print one result as a JSON line, with the fields of `moeloom bench --json`."""
    row |= {"dtype": "bf16", "hardware": torch.cuda.get_device_name()}
    rounded = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in row.items()}
    print(json.dumps({k: v for k, v in rounded.items() if v is not False}), flush=True)


def randn(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(std=std)


def skewing_bias(shape: Shape, sample: int = 2048) -> Tensor:
    """A logit bias under which load falls from 4x the mean to nothing for the last quarter."""
    falling = 1 - torch.arange(shape.experts, device="cuda") / (0.75 * shape.experts)
    wanted = 4 * sample * shape.top_k / shape.experts * falling.clamp(min=0) ** 2
    noise, bias = randn(sample, shape.experts).float(), -16.0 * (wanted == 0)
    for _ in range(32):
        loads = (noise + bias).topk(shape.top_k).indices.flatten().bincount(minlength=shape.experts)
        bias += 0.4 * ((wanted + 1) / (loads + 1)).log()
    return bias


def random_layer(shape: Shape, skewed: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Router [E,H], gate_up [E,2I,H] (gate rows first) and down [E,H,I]."""
    _, hidden, intermediate, experts, _ = shape
    router = randn(experts, hidden, std=hidden**-0.5)
    if skewed:
        router[:, 0] = skewing_bias(shape)
    gate_up = randn(experts, 2 * intermediate, hidden, std=hidden**-0.5)
    return router, gate_up, randn(experts, hidden, intermediate, std=intermediate**-0.5)


def random_tokens(count: int, shape: Shape, skewed: bool) -> Tensor:
    tokens = randn(count, shape.hidden)
    if skewed:
        tokens[:, 0] = 1
    return tokens


def median_us(step: Step, repeats: int = 20, warmup: int = 3) -> float:
    """Median device time of `step`, queued back to back."""
    for _ in range(warmup):
        step()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    marks[0].record()
    for mark in marks[1:]:
        step()
        mark.record()
    torch.cuda.synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in zip(marks, marks[1:]))) * 1e3


def capture(steps: Sequence[Step]) -> Step:
    for step in steps:
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for step in steps:
            step()
    return graph.replay


def graph_us(steps: Sequence[Step]) -> float:
    """Median time of one of `steps` in a graph. Together their data should overflow L2."""
    return median_us(capture(steps)) / len(steps)


def sustained_us(step: Step) -> float:
    """Median time of `step` as a graph, once half a second of replays has throttled the card."""
    replay = capture([step])
    replays = max(10, int(5e5 / median_us(replay, 3)))
    return median_us(replay, replays, warmup=replays)


def leave_default_stream() -> None:
    """The default stream cannot be captured."""
    torch.cuda.set_stream(torch.cuda.Stream())


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def torch_moe(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor, top_k: int) -> Tensor:
    """Sort by expert and call `torch._grouped_mm` twice, as PyTorch model code does."""
    weights, ids = F.linear(x, router).float().softmax(-1).topk(top_k)
    weights = (weights / weights.sum(-1, keepdim=True)).to(x.dtype)
    sorted_ids, order = ids.flatten().sort()
    bounds = torch.arange(router.size(0), device=x.device)
    ends = torch.searchsorted(sorted_ids, bounds, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // top_k], gate_up.mT, offs=ends).chunk(2, -1)
    rows = torch._grouped_mm(F.silu(gate) * up, down.mT, offs=ends)
    slots = torch.empty_like(order).scatter_(0, order, torch.arange(order.numel(), device=x.device))
    return (rows[slots].view(*ids.shape, -1) * weights[..., None]).sum(1)
