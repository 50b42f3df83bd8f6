import pytest
import torch
from support import (
    BOUNDS,
    assert_close,
    assert_same_function,
    plain_experts,
    plain_moe,
    random_layer,
)

import moeloom


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("renormalize", [True, False])
def test_the_layer_matches_plain_pytorch(device, dtype, renormalize):
    assert_same_function(
        lambda *inputs: moeloom.moe(*inputs, 3, renormalize=renormalize),
        lambda *inputs: plain_moe(*inputs, 3, renormalize),
        random_layer(device, dtype, hidden=70 if renormalize else 72),
    )


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
def test_experts_match_plain_pytorch(device, dtype, id_dtype):
    hidden, _, gate_up, down = random_layer(device, dtype)
    ids = torch.randint(6, (37, 3), device=device, dtype=id_dtype)
    weights = torch.rand(37, 3, device=device, dtype=dtype, requires_grad=True)
    assert_same_function(
        lambda hidden, *rest: moeloom.experts(hidden, ids, *rest),
        lambda hidden, *rest: plain_experts(hidden, ids, *rest),
        [hidden, weights, gate_up, down],
    )


def test_routing_matches_plain_pytorch(device):
    logits = torch.randn(2, 5, 9, device=device, requires_grad=True)
    ids, _ = moeloom.route(logits, 4)
    assert ids.dtype == torch.int64 and torch.equal(ids, logits.topk(4).indices)
    assert_same_function(
        lambda x: moeloom.route(x, 4)[1], lambda x: x.topk(4).values.softmax(-1), [logits]
    )


def test_a_token_has_the_same_bits_everywhere(device):
    hidden, *weights = random_layer(device, torch.bfloat16)
    trained = moeloom.moe(hidden, *weights, 2)
    with torch.no_grad():
        assert torch.equal(moeloom.moe(hidden[5], *weights, 2), trained[5])
        assert torch.equal(
            moeloom.moe(hidden[:36].view(4, 9, -1), *weights, 2), trained[:36].view(4, 9, -1)
        )


def test_views_and_frozen_weights(device):
    hidden, router, gate_up, down = random_layer(device)
    expected = torch.autograd.grad(
        moeloom.moe(hidden, router, gate_up, down, 2).sum(), [hidden, down]
    )
    views = hidden.T.contiguous().T, router.detach(), gate_up.detach().mT.contiguous().mT, down
    for actual, wanted in zip(
        torch.autograd.grad(moeloom.moe(*views, 2).sum(), [hidden, down]), expected
    ):
        assert_close(actual, wanted)


def test_no_tokens_give_zero_gradients(device):
    inputs = random_layer(device, tokens=0)
    output = moeloom.moe(*inputs, 2)
    assert output.shape == (0, 72)
    assert all(not grad.any() for grad in torch.autograd.grad(output.sum(), inputs))


def test_the_module_learns(device):
    layer = moeloom.MoE(32, 16, 4, 2, device=device)
    hidden = torch.randn(2, 32, 32, device=device)
    optimizer, losses = torch.optim.Adam(layer.parameters(), 0.02), []
    for _ in range(40):
        loss = (layer(hidden) - hidden.flip(-1)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 4


@pytest.mark.parametrize(
    ("index", "change", "error", "name"),
    [
        (0, lambda x: x[:, 1:], ValueError, "hidden"),
        (0, lambda x: x.double(), TypeError, "hidden"),
        (0, lambda x: x.half(), TypeError, "hidden"),
        (1, lambda x: x[1:], ValueError, "router"),
        (2, lambda x: x[:, 1:], ValueError, "gate_up"),
        (3, lambda x: x.mT, ValueError, "down"),
        (3, lambda x: x.to("meta"), ValueError, "down"),
        (0, lambda x: x.tolist(), TypeError, "hidden"),
        (4, lambda _: 7, ValueError, "top_k"),
        (4, lambda _: -1, ValueError, "top_k"),
    ],
)
def test_errors_name_the_argument(device, index, change, error, name):
    arguments = [*random_layer(device), 2]
    arguments[index] = change(arguments[index])
    with pytest.raises(error, match=f"`{name}`"):
        moeloom.moe(*arguments)


def test_bad_routing_names_the_argument(device):
    hidden, _, gate_up, down = random_layer(device)
    ids, weights = moeloom.route(torch.randn(37, 6, device=device), 2)
    with pytest.raises(TypeError, match="`expert_ids`"):
        moeloom.experts(hidden, ids.float(), weights, gate_up, down)
    with pytest.raises(ValueError, match="`expert_weights`"):
        moeloom.experts(hidden, ids, weights[:, :1], gate_up, down)
    with pytest.raises(ValueError, match="`expert_ids`"):
        moeloom.experts(hidden, ids[1:], weights[1:], gate_up, down)
    if device == "cuda":
        with pytest.raises(ValueError, match="`down` is on cpu"):
            moeloom.experts(hidden, ids, weights, gate_up, down.cpu())
