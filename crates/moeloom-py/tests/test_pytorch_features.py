import pytest
import torch
from conftest import needs_gpu
from support import random_layer
from torch.utils.checkpoint import checkpoint

import moeloom

OPS = torch.ops.moeloom


def block(hidden, router, gate_up, down):
    hidden = moeloom.moe(hidden, router, gate_up, down, 2)
    ids, weights = moeloom.route(hidden[:, :6], 2)
    return moeloom.experts(hidden, ids, weights, gate_up, down)


def step(function, inputs):
    output = function(*inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, torch.ones_like(output))]


def assert_identical(actual, expected):
    assert all(torch.equal(a, b) for a, b in zip(actual, expected, strict=True))


def test_every_operator_passes_opcheck(device):
    layer = hidden, _, gate_up, down = random_layer(device)
    logits = torch.randn(37, 6, device=device, requires_grad=True)
    ids, weights = moeloom.route(logits.detach(), 2)
    routed = hidden, ids, weights.requires_grad_(), gate_up, down
    heads = torch.randn(5, 2, 8, device=device)
    controls, state = -torch.rand(5, 2, device=device), torch.zeros(2, 8, 8, device=device)
    cases = [
        (OPS.route, (logits, 2, True)),
        (OPS.moe_training, (*layer, 2, True)),
        (OPS.experts_training, routed),
        (OPS.moe, (*(x.detach() for x in layer), 2, True)),
        (OPS.experts, tuple(x.detach() for x in routed)),
        (OPS.argmax, (logits.detach(),)),
        (OPS.argmax_into, (logits.detach(), ids[:, 0].clone())),
        (OPS.argmax_pair, (logits.detach(),)),
        (OPS.rms_norm, (hidden.detach(), hidden[0].detach(), 1e-6)),
        (OPS.gated_delta_rule, (heads, heads, heads, controls, -controls, state, None, False)),
    ]
    for op, arguments in cases:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_compiling_changes_no_bit(device):
    compiled = torch.compile(
        block, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for tokens in (37, 20):
        inputs = random_layer(device, tokens=tokens)
        assert_identical(step(compiled, inputs), step(block, inputs))


def test_checkpointing_changes_no_bit(device):
    inputs = random_layer(device)
    recomputed = step(lambda *inputs: checkpoint(block, *inputs, use_reentrant=False), inputs)
    assert_identical(recomputed, step(block, inputs))


def test_autocast_runs_in_its_dtype(device):
    inputs = random_layer(device)
    with torch.autocast(device, torch.bfloat16):
        output = moeloom.moe(*inputs, 2)
    assert torch.equal(output, moeloom.moe(*(x.bfloat16() for x in inputs), 2))
    assert torch.autograd.grad(output.sum(), inputs[2])[0].dtype == torch.float32


def test_a_second_derivative_is_an_error(device):
    inputs = random_layer(device)
    (grad,) = torch.autograd.grad(moeloom.moe(*inputs, 2).sum(), inputs[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="no backward"):
        grad.sum().backward()


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 300])
def test_a_graph_replays_on_new_inputs(tokens):
    inputs = random_layer("cuda", torch.bfloat16, tokens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        trained = step(block, inputs)
        with torch.no_grad():
            inferred = block(*inputs)
    for _ in range(3):
        inputs[0].detach().normal_()
        graph.replay()
        assert_identical([inferred, *trained], [trained[0], *step(block, inputs)])


@needs_gpu
def test_work_goes_on_the_current_stream():
    hidden, *weights = (x.detach() for x in random_layer("cuda"))
    expected = moeloom.moe(hidden * 2, *weights, 2)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        moeloom.moe(hidden, *weights, 2)
        torch.cuda._sleep(50_000_000)
        assert torch.equal(moeloom.moe(hidden.mul_(2), *weights, 2), expected)


@needs_gpu
def test_running_out_of_memory_is_pytorchs_error():
    hidden, *weights = (x.detach() for x in random_layer("cuda"))
    with pytest.raises(torch.OutOfMemoryError):
        moeloom.moe(hidden[:1].expand(2**30, -1), *weights, 2)
    assert moeloom.moe(hidden, *weights, 2).isfinite().all()
