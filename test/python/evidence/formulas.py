"""Formulas that kernels fuse, with their inputs' shapes."""

import torch
from torch.nn import functional


def swiglu(gate, up):
    return functional.silu(gate) * up


def geglu(x, bias):
    gate, up = (x + bias).chunk(2, -1)
    return functional.gelu(gate, approximate="tanh") * up


def residual_rms_norm(x, residual, weight):
    total = x + residual
    wide = total.float()
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * normed.to(x.dtype), total


def residual_layer_norm(x, residual, weight, bias):
    return functional.layer_norm(x + residual, weight.shape, weight, bias)


def rotary(x):
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[-2]).outer(10000 ** (-torch.arange(half) / half)).to(x.device)
    cos, sin = (f(angles).repeat(1, 2).to(x.dtype) for f in (torch.cos, torch.sin))
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def soft_capped_loss(logits):
    labels = torch.arange(len(logits), device=logits.device) * 7 % logits.shape[1]
    return functional.cross_entropy((30 * torch.tanh(logits / 30)).float(), labels)


def attention(q, k, v):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(later, -torch.inf).softmax(-1) @ v


def squared_relu_mlp(x, up, down):
    return functional.relu(x @ up / 16).square() @ down


def l2_norm_and_gate(x, gate):
    return functional.normalize(x, dim=-1) * torch.sigmoid(gate)


def kl_divergence(student, teacher):
    own, other = (functional.log_softmax(x.float(), -1) for x in (student, teacher))
    return (other.exp() * (other - own)).sum(-1).to(student.dtype)


def convolution_and_silu(x, weight):
    return functional.silu(functional.conv1d(x, weight, padding=3, groups=len(weight))[..., :-3])


ROWS = (64, 512)
CASES = {
    swiglu: [ROWS] * 2,
    geglu: [ROWS, ROWS[1:]],
    residual_rms_norm: [ROWS, ROWS, ROWS[1:]],
    residual_layer_norm: [ROWS, ROWS, ROWS[1:], ROWS[1:]],
    rotary: [(2, 4, 64, 64)],
    soft_capped_loss: [(64, 1000)],
    attention: [(2, 4, 64, 64)] * 3,
    squared_relu_mlp: [(64, 128), (128, 256), (256, 128)],
    l2_norm_and_gate: [ROWS] * 2,
    kl_divergence: [ROWS] * 2,
    convolution_and_silu: [(2, 64, 128), (64, 1, 4)],
}


def spoiled(kernel, place, factor):
    """With its first result times `factor`, or else the gradient of input `place`."""

    def run(*inputs):
        inputs = tuple(x.clone() for x in inputs)
        if place >= 0:
            inputs[place].register_hook(lambda gradient: gradient * factor)
        results = kernel(*inputs)
        if place < 0:
            first = results[0] if isinstance(results, tuple) else results
            first = (first * factor).detach() + (first - first.detach())
            results = (first, *results[1:]) if isinstance(results, tuple) else first
        return results

    return run
