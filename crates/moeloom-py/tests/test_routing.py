"""Routers, the replay of their choices, and their losses."""

import pytest
import torch
from support import assert_close, assert_same_function, plain_moe, plain_route, random_layer
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import moeloom
from moeloom import SigmoidRouting


def routers(device):
    bias = torch.randn(12, device=device) / 4
    return [
        None,
        SigmoidRouting(),
        SigmoidRouting(bias, scale=2.5, groups=4, top_groups=2),
        SigmoidRouting(bias, groups=3, top_groups=1, group_score="best"),
    ]


@pytest.mark.parametrize("kind", range(4))
@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("replay", [True, False])
def test_each_router_matches_plain_pytorch(device, kind, renormalize, replay):
    ids = torch.randint(12, (37, 3), device=device) if replay else None
    options = dict(renormalize=renormalize, sigmoid=routers(device)[kind], expert_ids=ids)
    logits = torch.randn(37, 12, device=device, requires_grad=True)
    assert torch.equal(moeloom.route(logits, 3, **options)[0], plain_route(logits, 3, **options)[0])
    assert_same_function(
        lambda x: moeloom.route(x, 3, **options)[1],
        lambda x: plain_route(x, 3, **options)[1],
        [logits],
    )
    inputs = random_layer(device, experts=12)
    assert_same_function(
        lambda *inputs: moeloom.moe(*inputs, 3, **options),
        lambda *inputs: plain_moe(*inputs, 3, **options),
        inputs,
    )
    inferred = moeloom.moe(*(x.detach() for x in inputs), 3, **options)
    assert torch.equal(inferred, moeloom.moe(*inputs, 3, **options))


def plain_losses(logits, ids, mask, sigmoid=False):
    logits, ids, experts = logits[mask], ids[mask], logits.size(-1)
    scores = logits.sigmoid() if sigmoid else logits.exp()
    counts = ids.flatten().bincount(minlength=experts)
    balance = experts * (counts * (scores / scores.sum(-1, True)).mean(0)).sum() / len(logits)
    return balance, logits.logsumexp(-1).square().mean(), counts


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sigmoid", [False, True])
def test_the_losses_match_plain_pytorch(device, dtype, sigmoid):
    logits = torch.randn(3, 20, 8, device=device, dtype=dtype, requires_grad=True)
    ids, mask = moeloom.route(logits, 2)[0], torch.rand(3, 20, device=device) > 0.3
    counts = moeloom.router_losses(logits, ids, mask=mask).tokens_per_expert
    assert torch.equal(counts, plain_losses(logits, ids, mask)[2])
    for loss in range(2):
        assert_same_function(
            lambda x: moeloom.router_losses(x, ids, mask=mask, sigmoid=sigmoid)[loss],
            lambda x: plain_losses(x, ids, mask, sigmoid)[loss],
            [logits],
        )
    with pytest.raises(ValueError, match="`mask`"):
        moeloom.router_losses(logits, ids, mask=mask[1:])


def test_the_load_balancing_loss_is_that_of_transformers(device):
    logits, mask = torch.randn(60, 8, device=device), torch.randint(2, (3, 20), device=device)
    ours = moeloom.router_losses(logits, moeloom.route(logits, 2)[0], mask=mask)
    assert_close(ours.load_balancing, load_balancing_loss_func((logits,), 8, 2, mask))


@pytest.mark.parametrize("with_output", [True, False])
def test_the_losses_reach_the_router_through_the_layer(device, with_output):
    hidden, router, gate_up, down = random_layer(device)
    mask = torch.rand(37, device=device) > 0.3

    def ours(hidden, router):
        output, routing = moeloom.moe(hidden, router, gate_up, down, 2, return_routing=True)
        losses = moeloom.router_losses(*routing, mask=mask)
        return losses.load_balancing + 0.3 * losses.z_loss + (output if with_output else 0)

    def plain(hidden, router):
        logits, output = (
            hidden @ router.T,
            plain_moe(hidden, router, gate_up.double(), down.double(), 2),
        )
        balance, z_loss, _ = plain_losses(logits, logits.topk(2).indices, mask)
        return balance + 0.3 * z_loss + (output if with_output else 0)

    assert_same_function(ours, plain, [hidden, router])
