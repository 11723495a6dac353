#!/usr/bin/env python3
"""Sets `assert_like` beside `torch.testing.assert_close`, on fused formulas under torch.compile.

A correct kernel must pass. It must fail if any one of its results or gradients is 2% off, or zero.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import torch
from goldshard.torch import judge_like
from torch.nn import functional

Function = Callable[..., Any]


def swiglu(gate: Any, up: Any) -> Any:
    return functional.silu(gate) * up


def geglu(x: Any, bias: Any) -> Any:
    gate, up = (x + bias).chunk(2, -1)
    return functional.gelu(gate, approximate="tanh") * up


def residual_rms_norm(x: Any, residual: Any, weight: Any) -> Any:
    total = x + residual
    wide = total.float()
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * normed.to(x.dtype), total


def residual_layer_norm(x: Any, residual: Any, weight: Any, bias: Any) -> Any:
    return functional.layer_norm(x + residual, weight.shape, weight, bias)


def rotary(x: Any) -> Any:
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[-2]).outer(10000 ** (-torch.arange(half) / half)).to(x.device)
    cos, sin = (f(angles).repeat(1, 2).to(x.dtype) for f in (torch.cos, torch.sin))
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def soft_capped_loss(logits: Any) -> Any:
    labels = torch.arange(len(logits), device=logits.device) * 7 % logits.shape[1]
    return functional.cross_entropy((30 * torch.tanh(logits / 30)).float(), labels)


def attention(q: Any, k: Any, v: Any) -> Any:
    scores = q @ k.mT * q.shape[-1] ** -0.5
    later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(later, -torch.inf).softmax(-1) @ v


def squared_relu_mlp(x: Any, up: Any, down: Any) -> Any:
    return functional.relu(x @ up / 16).square() @ down


def l2_norm_and_gate(x: Any, gate: Any) -> Any:
    return functional.normalize(x, dim=-1) * torch.sigmoid(gate)


def kl_divergence(student: Any, teacher: Any) -> Any:
    own, other = (functional.log_softmax(x.float(), -1) for x in (student, teacher))
    return (other.exp() * (other - own)).sum(-1).to(student.dtype)


def convolution_and_silu(x: Any, weight: Any) -> Any:
    return functional.silu(functional.conv1d(x, weight, padding=3, groups=len(weight))[..., :-3])


ROWS = (64, 512)
CASES: dict[Function, list[tuple[int, ...]]] = {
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


def spoiled(kernel: Function, place: int, factor: float) -> Function:
    """With its first result times `factor`, or else the gradient of input `place`."""

    def run(*inputs: Any) -> Any:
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


def is_close(kernel: Function, reference: Function, inputs: list[Any], **tolerance: float) -> bool:
    def everything(function: Function) -> list[Any]:
        results = function(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        torch.manual_seed(1)
        upstream = [torch.randn_like(x.contiguous()) for x in results]
        return [*results, *torch.autograd.grad(results, inputs, upstream)]

    try:
        torch.testing.assert_close(everything(kernel), everything(reference), **tolerance)
    except AssertionError:
        return False
    return True


def score(passes: Callable[[Function], bool], kernel: Function, count: int) -> tuple[bool, int]:
    """Whether the kernel passes, and how many of its spoiled versions do."""
    wrong = [spoiled(kernel, place, factor) for place in range(-1, count) for factor in (1.02, 0)]
    return passes(kernel), sum(map(passes, wrong))


def check(reference: Function, args: argparse.Namespace) -> bool:
    dtype = getattr(torch, args.dtype)
    inputs = [
        torch.randn(shape).to(args.device, dtype).requires_grad_() for shape in CASES[reference]
    ]
    kernel = reference if args.eager else torch.compile(reference)
    verdict = judge_like(kernel, reference, *inputs)
    scores = [
        score(lambda f: judge_like(f, reference, *inputs).passed, kernel, len(inputs)),
        score(lambda f: is_close(f, reference, inputs), kernel, len(inputs)),
        score(lambda f: is_close(f, reference, inputs, atol=0.1, rtol=0.05), kernel, len(inputs)),
    ]
    cells = [
        f"misses {missed} of {2 * len(inputs) + 2}" if missed else "right" for _, missed in scores
    ]
    cells = [
        cell if passed else "false alarm" for cell, (passed, _) in zip(cells, scores, strict=True)
    ]
    worst = max(each.resolution for each in verdict.tensors.values())
    print(f"| `{reference.__name__}` | {worst:.1%} | {' | '.join(cells)} |", flush=True)
    if cells[0] != "right":
        print(verdict, file=sys.stderr)
    return cells[0] == "right"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--eager", action="store_true", help="take the formula itself as the kernel"
    )
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    print("| Formula | Resolution | `assert_like` | `assert_close` | with atol 0.1, rtol 0.05 |")
    print("|---|--:|---|---|---|")
    passed = [check(f, args) for f in CASES if not args.names or f.__name__ in args.names]
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
