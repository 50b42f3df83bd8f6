"""Expert parallelism between real processes. Each runs `run_rank`, as this file's main program."""

import os
import subprocess
import sys
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import BOUNDS, assert_close, in_f64, plain_experts, plain_route, random_layer
from torch.utils.checkpoint import checkpoint

import moeloom
import moeloom.distributed as parallel
from moeloom import ClampedSwiGLU

EXPERTS = 7


def own_rows(counts, group=None):
    rank = dist.get_rank(group)
    return slice(sum(counts[:rank]), sum(counts[: rank + 1]))


def check_layer(device, dtype, counts, group=None, ids=None, wrap=None, biases=False, **form):
    """Each rank's output and gradients are its part of the plain layer's on all tokens."""
    whole = random_layer(device, dtype, tokens=sum(counts), experts=EXPERTS)
    whole += [weights.detach()[..., 0] for weights in whole[2:]] if biases else []
    grad, exact = torch.randn_like(whole[0]), in_f64(whole)

    def options(bias):
        return form | dict(zip(("gate_up_bias", "down_bias"), bias))

    routed = plain_route(exact[0] @ exact[1].T, 3, expert_ids=ids)
    expected = plain_experts(exact[0], *routed, *exact[2:4], **options(exact[4:]))
    expected.backward(grad.double())

    share, rows = parallel.experts_of(EXPERTS, group), own_rows(counts, group)
    parts = [rows, slice(None), *[slice(share.start, share.stop)] * (len(whole) - 2)]
    own = [tensor.detach()[part].requires_grad_() for tensor, part in zip(whole, parts)]

    def layer(*inputs):
        routing = dict(group=group, expert_ids=None if ids is None else ids[rows])
        return parallel.moe(*inputs[:4], 3, **routing, **options(inputs[4:]))

    output = (wrap(layer) if wrap else layer)(*own)
    output.backward(grad[rows])
    dist.all_reduce(own[1].grad, group=group)
    with torch.no_grad():
        assert torch.equal(layer(*own), output)
    wanted = [expected[rows], *(x.grad[part] for x, part in zip(exact, parts))]
    for actual, reference in zip([output, *(x.grad for x in own)], wanted, strict=True):
        if reference.any():
            assert_close(actual, reference)
        else:
            assert actual.shape == reference.shape and not actual.any()


def check_differing_requests(device, counts):
    """Only rank 0 wants its tokens' gradient, which still needs every rank's experts."""
    hidden, router, gate_up, down = random_layer(device, tokens=counts[0], experts=EXPERTS)
    (expected,) = torch.autograd.grad(moeloom.moe(hidden, router, gate_up, down, 3).sum(), hidden)
    share, first = parallel.experts_of(EXPERTS), dist.get_rank() == 0
    own = (
        hidden if first else hidden.detach(),
        router.detach(),
        gate_up.detach()[share],
        down[share],
    )
    parallel.moe(*own, 3).sum().backward()
    if first:
        assert_close(hidden.grad, expected)


def check_errors(device):
    hidden, router, gate_up, down = random_layer(device, experts=EXPERTS)
    share = parallel.experts_of(EXPERTS)
    with pytest.raises(ValueError, match="`gate_up`.*the share of rank"):
        parallel.moe(hidden, router, gate_up, down, 3)
    with pytest.raises(ValueError, match="`router`"):
        parallel.moe(hidden, router[:, 1:], gate_up[share], down[share], 3)
    with pytest.raises(TypeError, match="`hidden`"):
        parallel.moe(hidden.half(), router, gate_up[share], down[share], 3)
    with pytest.raises(ValueError, match="`num_experts`"):
        parallel.experts_of(1)
    with pytest.raises(RuntimeError, match="disagree on the layout"):
        parallel.moe(hidden, router, gate_up[share], down[share], 1 + dist.get_rank())


def run_rank(backend, meeting, rank, ranks):
    device = "cpu" if backend == "gloo" else torch.device("cuda", rank)
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, meeting, timedelta(seconds=120), ranks, rank)
    torch.manual_seed(0)
    uneven, idle = [29, 5, 14][:ranks], [11, 0, 20][:ranks]
    check_errors(device)
    for dtype in BOUNDS:
        check_layer(device, dtype, uneven)
    check_layer(device, torch.float32, idle)
    check_layer(device, torch.float32, [0] * ranks)
    # Only the first rank receives anything.
    check_layer(device, torch.float32, idle, ids=torch.randint(2, (sum(idle), 3), device=device))
    gpt_oss = dict(biases=True, activation=ClampedSwiGLU(), interleaved=True)
    check_layer(device, torch.float32, uneven, **gpt_oss)
    check_layer(
        device, torch.float32, idle, wrap=lambda f: partial(checkpoint, f, use_reentrant=False)
    )
    check_layer(device, torch.float32, uneven, wrap=torch.compile(backend="aot_eager"))
    check_differing_requests(device, uneven)
    last_two = dist.new_group([ranks - 2, ranks - 1])
    if rank >= ranks - 2:
        check_layer(device, torch.float32, uneven[:2], last_two)
    dist.barrier()
    dist.destroy_process_group()


two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two NVIDIA GPUs")


@pytest.mark.parametrize(
    ("backend", "ranks"), [("gloo", 3), pytest.param("nccl", 2, marks=two_gpus)]
)
def test_ranks_match_the_plain_layer(backend, ranks, tmp_path):
    command = [sys.executable, __file__, backend, (tmp_path / "meeting").as_uri()]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    processes = [
        subprocess.Popen([*command, str(rank), str(ranks)], env=os.environ | loopback)
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(600) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    run_rank(*sys.argv[1:3], *map(int, sys.argv[3:]))
