import multiprocessing
import sys

import pytest
import torch
from conftest import needs_gpu
from support import in_fp8, random_layer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import moeloom


def block(hidden, router, gate_up, down):
    hidden = moeloom.moe(hidden, router, gate_up, down, 2)
    ids, weights = moeloom.route(hidden[:, :6], 2)
    return moeloom.experts(hidden, ids, weights, gate_up, down)


def block_with_options(hidden, router, gate_up, down):
    transposed = [weights.mT.contiguous().mT for weights in (gate_up, down)]
    sigmoid = moeloom.SigmoidRouting(router[:, 0], scale=2.5, groups=3, top_groups=2)
    output, routing = moeloom.moe(
        hidden,
        router,
        *transposed,
        2,
        sigmoid=sigmoid,
        shared=moeloom.SharedExpert(gate_up[0], down[0], router[:1]),
        return_routing=True,
        activation=moeloom.ClampedSwiGLU(1.5, 2.0),
        interleaved=True,
        gate_up_bias=gate_up[..., 0],
        down_bias=down[..., 0],
    )
    losses = moeloom.router_losses(*routing, mask=hidden[:, 0] > 0, sigmoid=True)
    ids, weights = moeloom.route(routing.logits, 2, expert_ids=routing.expert_ids)
    output = moeloom.experts(output, ids, weights, gate_up[:, :40], down, activation="relu2")
    return output + losses.load_balancing + losses.z_loss


blocks = pytest.mark.parametrize("block", [block, block_with_options])


class Calls(TorchDispatchMode):
    """Records the calls of moeloom's operators."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "moeloom":
            self.seen.append((op, arguments))
        return op(*arguments, **keywords or {})


def step(function, inputs):
    output = function(*inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, torch.ones_like(output))]


def assert_identical(actual, expected):
    assert all(torch.equal(a, b) for a, b in zip(actual, expected, strict=True))


def test_every_operator_passes_opcheck(device):
    layer = hidden, router, gate_up, down = random_layer(device)
    heads = torch.randn(5, 2, 8, device=device)
    controls, state = -torch.rand(5, 2, device=device), torch.zeros(2, 8, 8, device=device)
    with Calls() as calls:
        step(block_with_options, layer)
        block(*layer)
        with torch.no_grad():
            block(*layer)
            moeloom.argmax(hidden, out=moeloom.argmax(hidden))
            moeloom.argmax_pair(hidden)
            moeloom.rms_norm(hidden, hidden[0])
            moeloom.gated_delta_rule(heads, heads, heads, controls, -controls, state)
    assert len({op for op, _ in calls.seen}) == 15
    differentiable = "route", "router_losses", "experts_training", "moe_training"
    for op, arguments in calls.seen:
        trains = op.name().removeprefix("moeloom::") in differentiable
        leaves = [
            x.detach().requires_grad_(trains and x.requires_grad and x.ndim > 1)
            if torch.is_tensor(x)
            else x
            for x in arguments
        ]
        assert set(torch.library.opcheck(op, leaves).values()) == {"SUCCESS"}


@blocks
def test_compiling_changes_no_bit(device, block):
    compiled = torch.compile(
        block, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for tokens in (37, 20):
        inputs = random_layer(device, tokens=tokens)
        assert_identical(step(compiled, inputs), step(block, inputs))


@blocks
def test_checkpointing_changes_no_bit(device, block):
    inputs = random_layer(device)
    recomputed = step(lambda *inputs: checkpoint(block, *inputs, use_reentrant=False), inputs)
    assert_identical(recomputed, step(block, inputs))


def test_autocast_runs_in_its_dtype(device):
    inputs = random_layer(device)
    with torch.autocast(device, torch.bfloat16):
        output = moeloom.moe(*inputs, 2)
    assert torch.equal(output, moeloom.moe(*(x.bfloat16() for x in inputs), 2))
    assert torch.autograd.grad(output.sum(), inputs[2])[0].dtype == torch.float32


def test_autocast_leaves_fp8_weights_and_routing_alone(device):
    hidden, router, gate_up, down = random_layer(device)
    values, scales, _ = in_fp8(gate_up)
    bias, sigmoid = down[..., 0], moeloom.SigmoidRouting(torch.randn(6, device=device) / 99 + 9)

    def layer(hidden, router, down, bias):
        options = dict(sigmoid=sigmoid, gate_up_scales=scales, down_bias=bias)
        return moeloom.moe(hidden, router, values, down, 2, **options)

    expected = layer(*(x.bfloat16() for x in (hidden, router, down, bias)))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for function, training in [(layer, True), (layer, False), (compiled, True)]:
        with torch.autocast(device, torch.bfloat16), torch.set_grad_enabled(training):
            assert torch.equal(function(hidden, router, down, bias), expected)


@torch.no_grad()
def test_inference_reaches_the_dispatcher_when_that_matters(device):
    hidden, *weights = (x.detach() for x in random_layer(device))
    expected = moeloom.moe(hidden, *weights, 2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert torch.equal(moeloom.moe(hidden, *weights, 2), expected)
    assert "moeloom::moe" in [event.name for event in profile.events()]
    assert torch.equal(moeloom.moe(torch._neg_view(-hidden), *weights, 2), expected)
    batched = torch.vmap(lambda rows: moeloom.moe(rows, *weights, 2))(hidden[None])
    assert torch.equal(batched[0], expected)
    assert moeloom.moe(*(x.to("meta") for x in (hidden, *weights)), 2).is_meta


def test_threads_change_no_bit():
    inputs, threads = (
        random_layer("cpu", tokens=300, hidden=256, width=128),
        torch.get_num_threads(),
    )
    expected = step(block, inputs)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert_identical(step(block, inputs), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@torch.no_grad()
def test_a_forked_process_does_not_wait_for_lost_threads():
    inputs = random_layer("cpu", tokens=100, hidden=256, width=128)
    expected = moeloom.moe(*inputs, 2)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_identical([moeloom.moe(*inputs, 2)], [expected]), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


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
