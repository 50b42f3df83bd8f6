import pytest
import torch
import torch.nn.functional as F
from support import assert_close

import moeloom


def test_argmax(device):
    logits = torch.randn(5, 1025, device=device)
    values, expected = logits.max(-1)
    assert torch.equal(moeloom.argmax(logits), expected)
    assert torch.equal(moeloom.argmax_pair(logits), torch.stack([values, expected.float()], 1))
    out = torch.full((7,), -1, dtype=torch.int32, device=device)
    moeloom.argmax(logits, out=out[1:6])
    assert out.tolist() == [-1, *expected.tolist(), -1]


def test_an_output_may_not_overlap_an_input(device):
    logits = torch.randn(4, 4, device=device)
    with pytest.raises(ValueError, match="`out` shares memory"):
        moeloom.argmax(logits, out=logits[0].view(torch.int32))


def test_rms_norm_has_no_gradient(device):
    x, weight = torch.randn(2, 3, 300, device=device), torch.randn(300, device=device)
    output = moeloom.rms_norm(x, weight.requires_grad_())
    assert_close(output, F.rms_norm(x.double(), (300,), weight.double(), 1e-6))
    with pytest.raises(NotImplementedError, match="rms_norm has no backward"):
        output.sum().backward()


@pytest.mark.parametrize(
    ("order", "key_heads"), [("grouped", [0, 0, 1, 1]), ("tiled", [0, 1, 0, 1])]
)
def test_the_delta_rule_follows_its_recurrence(device, order, key_heads):
    q, k = torch.randn(2, 9, 2, 16, device=device)
    v, state = torch.randn(9, 4, 8, device=device), torch.randn(4, 8, 16, device=device)
    decay, beta = torch.rand(2, 9, 4, device=device)
    memory, expected = state.double(), []
    for t in range(9):
        query, key = (F.normalize(x[t, key_heads].double(), dim=-1)[..., None] for x in (q, k))
        memory = memory * decay[t, :, None, None]
        memory = memory + beta[t, :, None, None] * (v[t, ..., None] - memory @ key) @ key.mT
        expected.append((memory @ query)[..., 0] / 4)
    output = moeloom.gated_delta_rule(q, k, v, decay.log(), beta, state, head_order=order)
    assert_close(output, torch.stack(expected))
    assert_close(state, memory)
    with pytest.raises(NotImplementedError, match="no backward"):
        moeloom.gated_delta_rule(q, k, v.requires_grad_(), decay.log(), beta, state)
