"""The options of experts: activations, biases, layouts, FP8 and the shared expert."""

import pytest
import torch
from support import (
    BOUNDS,
    activate,
    assert_close,
    assert_same_function,
    in_fp8,
    plain_experts,
    plain_moe,
    plain_route,
    random_layer,
    random_weights,
)
from torch.utils._python_dispatch import TorchDispatchMode

import moeloom
from moeloom import ClampedSwiGLU, SharedExpert, SigmoidRouting

FORMS = [
    dict(activation="swiglu", interleaved=True),
    dict(activation="geglu"),
    dict(activation="geglu_tanh"),
    dict(activation="relu2"),
    dict(activation=ClampedSwiGLU(), interleaved=True),
]


def compare_form(device, dtype, form, biases, transposed):
    hidden, router, *_ = random_layer(device, dtype)
    rows = 40 if form["activation"] == "relu2" else 80
    gate_up, down, *bias = random_weights(hidden, (6, rows, 72), (6, 72, 40), (6, rows), (6, 72))
    if transposed:
        gate_up, down = (x.detach().mT.contiguous().mT.requires_grad_() for x in (gate_up, down))

    def options(bias):
        return form | dict(zip(("gate_up_bias", "down_bias"), bias))

    def whole(hidden, router, gate_up, down, *bias):
        return moeloom.moe(hidden, router, gate_up, down, 3, **options(bias))

    def plain(hidden, router, gate_up, down, *bias):
        routed = plain_route(hidden @ router.T, 3)
        return plain_experts(hidden, *routed, gate_up, down, **options(bias))

    def in_steps(hidden, router, gate_up, down, *bias):
        routed = moeloom.route(hidden.float() @ router.float().T, 3)
        return moeloom.experts(hidden, *routed, gate_up, down, **options(bias))

    inputs = [hidden, router, gate_up, down, *bias[:biases]]
    for ours in (whole, in_steps):
        assert_same_function(ours, plain, inputs)
        trained = ours(*inputs)
        with torch.no_grad():
            assert torch.equal(ours(*inputs), trained)


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("biases", "transposed"), [(0, False), (1, False), (2, True)])
def test_each_form_matches_plain_pytorch(device, dtype, form, biases, transposed):
    compare_form(device, dtype, form, biases, transposed)


def test_the_clamp_bites(device):
    # In 16 bits, rounding would move some values across the clamp, where the gradient jumps.
    compare_form(device, torch.float32, dict(activation=ClampedSwiGLU(1.3, 0.8)), 2, False)


def test_transposed_parameters_get_their_gradients_without_a_copy(device):
    hidden, router, gate_up, down = random_layer(device)
    stored = [torch.nn.Parameter(x.detach().mT.contiguous()) for x in (gate_up, down)]
    made = []

    class Gradients(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            result = op(*arguments, **keywords or {})
            if op is torch.ops.moeloom.moe_backward.default:
                made.extend(x.data_ptr() for x in result[-2:])
            return result

    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        output = moeloom.moe(hidden, router, *(x.mT for x in stored), 2, interleaved=True)
        with Gradients():
            output.sum().backward()
    assert [x.grad.data_ptr() for x in stored] == made
    assert all(x.grad.is_contiguous() for x in stored)
    # A copy inside the operators would need more stacks of matrices than the two gradients.
    sizes = [
        event.concrete_inputs[1] for event in profile.events() if event.name == "aten::new_empty"
    ]
    assert sorted(size for size in sizes if len(size) == 3) == [[6, 40, 72], [6, 72, 80]]


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("width", [128, 40])
def test_fp8_weights_pass_gradients_to_the_tokens(device, dtype, width):
    hidden, router, gate_up, down = random_layer(device, dtype, hidden=160, width=width)
    (gate_up, gate_up_scales, exact_gate_up), (down, down_scales, exact_down) = map(
        in_fp8, (gate_up, down)
    )
    scales = dict(gate_up_scales=gate_up_scales, down_scales=down_scales)
    shared = SharedExpert(gate_up[0], down[0], None, gate_up_scales[0], down_scales[0])

    def plain(hidden, router):
        extra = activate(hidden @ exact_gate_up[0].T, "swiglu", False) @ exact_down[0].T
        return plain_moe(hidden, router, exact_gate_up, exact_down, 3) + extra

    def ours(hidden, router):
        return moeloom.moe(hidden, router, gate_up, down, 3, shared=shared, **scales)

    assert_same_function(ours, plain, [hidden, router])
    down_scales.requires_grad_()
    with pytest.raises(NotImplementedError, match="`down_scales` has no gradient"):
        ours(hidden, router).sum().backward()


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("gated", [False, True])
def test_the_shared_expert_matches_plain_pytorch(device, dtype, gated):
    inputs = random_layer(device, dtype)
    inputs += random_weights(inputs[0], (48, 72), (72, 24), (1, 72))[: 2 + gated]

    def plain(hidden, router, gate_up, down, first, second, gate=None):
        extra = activate(hidden @ first.T, "swiglu", False) @ second.T
        extra = extra * (hidden @ gate.T).sigmoid() if gated else extra
        return plain_moe(hidden, router, gate_up, down, 3) + extra

    def ours(*inputs):
        return moeloom.moe(*inputs[:4], 3, shared=SharedExpert(*inputs[4:]))

    assert_same_function(ours, plain, inputs)
    assert torch.equal(ours(*(x.detach() for x in inputs)), ours(*inputs))


@pytest.mark.parametrize("activation", ["geglu", "relu2"])
def test_the_module_passes_on_its_options(device, activation):
    sigmoid = SigmoidRouting(torch.randn(4, device=device), 2.0, 2, 1)
    options = dict(sigmoid=sigmoid, activation=activation, renormalize=False)
    layer = moeloom.MoE(
        32, 16, 4, 2, bias=True, shared_size=8, shared_gate=True, device=device, **options
    )
    hidden = torch.randn(2, 9, 32, device=device)
    expected = moeloom.moe(
        hidden,
        layer.router,
        layer.gate_up,
        layer.down,
        2,
        shared=SharedExpert(layer.shared_gate_up, layer.shared_down, layer.shared_gate),
        gate_up_bias=layer.gate_up_bias,
        down_bias=layer.down_bias,
        **options,
    )
    output, routing = layer(hidden, return_routing=True)
    assert torch.equal(output, expected)
    assert_close(layer(hidden, expert_ids=routing.expert_ids), expected)
    output.sum().backward()
    assert [bool(x.grad.any()) for x in layer.parameters()] == [True] * 8
    assert layer.bfloat16()(hidden.bfloat16()).isfinite().all()


@pytest.mark.parametrize("training", [False, True])
def test_bad_options_name_the_argument(device, training):
    hidden, router, gate_up, down = random_layer(device)
    values, scales, _ = in_fp8(down)
    fp8 = dict(down=values, down_scales=scales)
    ids = torch.zeros(37, 2, dtype=torch.int64, device=device)
    cases = [
        (dict(activation="tanh"), ValueError, "activation"),
        (dict(activation=torch.tanh), TypeError, "activation"),
        (dict(activation=ClampedSwiGLU(limit=-1)), ValueError, "activation"),
        (dict(activation="relu2"), ValueError, "down"),
        (dict(activation="relu2", interleaved=True), ValueError, "interleaved"),
        (dict(gate_up_bias=down[..., 0]), ValueError, "gate_up_bias"),
        (dict(down_bias=down[..., 0].half()), TypeError, "down_bias"),
        (dict(down=values), TypeError, "down"),
        (dict(down_scales=scales), TypeError, "down"),
        (fp8 | dict(down_scales=scales[1:]), ValueError, "down_scales"),
        (fp8 | dict(down_scales=scales.half()), TypeError, "down_scales"),
        (fp8 | dict(interleaved=True), ValueError, "interleaved"),
        (fp8 | dict(hidden=hidden.int()), TypeError, "hidden"),
        (dict(shared=(gate_up[0], down[0])), TypeError, "shared"),
        (dict(shared=SharedExpert(gate_up, down[0])), ValueError, "shared.gate_up"),
        (dict(shared=SharedExpert(gate_up[0], down[0].T)), ValueError, "shared.down"),
        (dict(shared=SharedExpert(gate_up[0], down[0], router)), ValueError, "shared.gate"),
        (
            dict(shared=SharedExpert(gate_up[0].half(), down[0].half())),
            (TypeError, ValueError),
            "shared",
        ),
        (dict(sigmoid=True), TypeError, "sigmoid"),
        (dict(sigmoid=SigmoidRouting(router[0])), ValueError, "sigmoid.bias"),
        (dict(sigmoid=SigmoidRouting(groups=4)), ValueError, "groups"),
        (dict(sigmoid=SigmoidRouting(scale=0)), ValueError, "scale"),
        (dict(sigmoid=SigmoidRouting(group_score="sum")), ValueError, "group_score"),
        (dict(expert_ids=ids[:, :1]), ValueError, "expert_ids"),
        (dict(expert_ids=ids[1:]), ValueError, "expert_ids"),
        (dict(expert_ids=ids.float()), TypeError, "expert_ids"),
    ]
    layer = dict(hidden=hidden, router=router, gate_up=gate_up, down=down, top_k=2)
    for change, error, name in cases:
        with torch.set_grad_enabled(training), pytest.raises(error, match=f"`{name}`"):
            moeloom.moe(**layer | change)
    # PyTorch's dispatcher, which training goes through, reports a wrong class in its own way.
    for name, value in dict(down=None, router=[1.0], top_k=2.0).items():
        with (
            torch.set_grad_enabled(training),
            pytest.raises((TypeError, RuntimeError), match=f"[`']{name}[`']"),
        ):
            moeloom.moe(**layer | {name: value})
