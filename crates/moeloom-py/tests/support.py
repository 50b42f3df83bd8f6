import torch
import torch.nn.functional as F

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


def plain_experts(hidden, ids, weights, gate_up, down):
    gate, up = torch.einsum("tkih,th->tki", gate_up[ids], hidden).chunk(2, -1)
    return torch.einsum("tk,tkhi,tki->th", weights, down[ids], F.silu(gate) * up)


def plain_moe(hidden, router, gate_up, down, top_k, renormalize=True):
    weights, ids = (hidden @ router.T).softmax(-1).topk(top_k)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return plain_experts(hidden, ids, weights, gate_up, down)


def assert_same_function(ours, plain, inputs):
    """The output and every gradient agree with `plain` in f64."""
    exact = in_f64(inputs)
    output, expected = ours(*inputs), plain(*exact)
    assert_close(output, expected)
    grad = torch.randn_like(output)
    gradients = torch.autograd.grad(output, inputs, grad)
    for actual, wanted in zip(gradients, torch.autograd.grad(expected, exact, grad.double())):
        assert_close(actual, wanted, BOUNDS[inputs[0].dtype])
