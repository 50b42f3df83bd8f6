import torch
import torch.nn.functional as F

import moeloom

BOUNDS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def assert_close(actual, expected, bound=None):
    assert actual.shape == expected.shape
    error = (actual.double() - expected.double()).norm() / expected.double().norm()
    assert error <= (bound or BOUNDS[actual.dtype])


def random_layer(device, dtype=torch.float32, tokens=37, hidden=72, width=40, experts=6):
    """hidden, router, gate_up and down, scaled so that outputs are near 1."""
    shapes = (experts, hidden), (experts, 2 * width, hidden), (experts, hidden, width)
    tensors = [torch.randn(tokens, hidden), *(torch.randn(s) * s[-1] ** -0.5 for s in shapes)]
    return [tensor.to(device, dtype).requires_grad_() for tensor in tensors]


def in_f64(tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def activate(both, activation, interleaved):
    if activation == "relu2":
        return both.relu().square()
    gate, up = (both[..., ::2], both[..., 1::2]) if interleaved else both.chunk(2, -1)
    if isinstance(activation, moeloom.ClampedSwiGLU):
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return gate * (activation.alpha * gate).sigmoid() * (up + 1)
    if activation == "swiglu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate={"geglu": "none", "geglu_tanh": "tanh"}[activation]) * up


def plain_experts(
    hidden,
    ids,
    weights,
    gate_up,
    down,
    activation="swiglu",
    interleaved=False,
    gate_up_bias=None,
    down_bias=None,
):
    both = torch.einsum("tkih,th->tki", gate_up[ids], hidden)
    both = both if gate_up_bias is None else both + gate_up_bias[ids]
    rows = torch.einsum("tkhi,tki->tkh", down[ids], activate(both, activation, interleaved))
    rows = rows if down_bias is None else rows + down_bias[ids]
    return torch.einsum("tk,tkh->th", weights, rows)


def plain_route(logits, top_k, renormalize=True, sigmoid=None, expert_ids=None):
    ranks = scores = logits.sigmoid() if sigmoid else logits.softmax(-1)
    if sigmoid:
        ranks = scores if sigmoid.bias is None else scores + sigmoid.bias
        groups = ranks.unflatten(-1, (sigmoid.groups, -1))
        merits = groups.topk(1 if sigmoid.group_score == "best" else 2).values.sum(-1)
        kept = merits >= merits.topk(sigmoid.top_groups).values[..., -1:]
        ranks = groups.masked_fill(~kept[..., None], -torch.inf).flatten(-2)
    ids = ranks.topk(top_k).indices if expert_ids is None else expert_ids
    weights = scores.gather(-1, ids)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return ids, weights * (sigmoid.scale if sigmoid else 1)


def plain_moe(hidden, router, gate_up, down, top_k, renormalize=True, **routing):
    ids, weights = plain_route(hidden @ router.T, top_k, renormalize, **routing)
    return plain_experts(hidden, ids, weights, gate_up, down)


def random_weights(like, *shapes):
    return [(torch.randn(s) * s[-1] ** -0.5).to(like).requires_grad_() for s in shapes]


def in_fp8(weights):
    """FP8 values near `weights` times 64, unequal block scales, and what they stand for in f64."""
    *leading, rows, width = weights.shape
    values = (weights.detach() * 64).to(torch.float8_e4m3fn)
    scales = (torch.rand(*leading, -(-rows // 128), -(-width // 128)) + 0.5).to(values.device) / 64
    spread = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :width]
    return values, scales, values.double() * spread


def assert_same_function(ours, plain, inputs):
    """The output and every gradient agree with `plain` in f64."""
    exact = in_f64(inputs)
    output, expected = ours(*inputs), plain(*exact)
    assert_close(output, expected)
    grad = torch.randn_like(output)
    gradients = torch.autograd.grad(output, inputs, grad)
    for actual, wanted in zip(gradients, torch.autograd.grad(expected, exact, grad.double())):
        assert_close(actual, wanted, BOUNDS[inputs[0].dtype])
