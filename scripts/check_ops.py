#!/usr/bin/env python3
"""Checks `goldshard op` against PyTorch on the CPU. Needs torch and safetensors.

For each op and dtype: our results must match PyTorch's in float64, --against must pass PyTorch's
own kernel in that dtype, and it must fail the same kernel with a planted bug.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

Tensors = dict[str, Any]
Kernel = Callable[..., Any]

# Relative L2 distance from float64: a few f32 roundings, or the one rounding of a 16-bit result.
TOLERANCES = {torch.float32: 2e-6, torch.bfloat16: 2**-8, torch.float16: 2**-11}


@dataclass
class Case:
    command: str
    shapes: dict[str, tuple[int, ...]]
    kernel: Kernel
    bug: Kernel
    differentiable: bool = True


def attention(q: Any, k: Any, v: Any, **options: Any) -> Any:
    by_head = (x.transpose(1, 2) for x in (q, k, v))
    out = functional.scaled_dot_product_attention(*by_head, enable_gqa=True, **options)
    return out.transpose(1, 2)


def eager_attention(q: Any, k: Any, v: Any, scale: float = 0.25) -> Any:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return ((q @ k.mT * scale).softmax(-1) @ v).transpose(1, 2)


def rotary(x: Any, start: int) -> Any:
    wide = torch.promote_types(x.dtype, torch.float32)
    frequencies = 1 / 10000 ** (torch.arange(0, x.shape[3], 2, dtype=wide) / x.shape[3])
    angles = torch.arange(start, start + x.shape[1])[:, None, None] * frequencies.repeat(2)
    low, high = x.chunk(2, -1)
    return x * angles.cos().to(x.dtype) + torch.cat([-high, low], -1) * angles.sin().to(x.dtype)


def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    """Widened, since the CPU kernel adds the rows of a 16-bit bias gradient in 16 bits."""
    wide = torch.promote_types(x.dtype, torch.float32)
    return functional.layer_norm(x.to(wide), bias.shape, weight.to(wide), bias.to(wide)).to(x.dtype)


def cross_entropy(logits: Any, labels: Any, smoothing: float = 0.1) -> Any:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return functional.cross_entropy(wide, labels, reduction="none", label_smoothing=smoothing)


def adamw(weight: Any, grad: Any, exp_avg: Any, exp_avg_sq: Any, step: int = 4) -> Tensors:
    wide = torch.promote_types(weight.dtype, torch.float32)
    master, gradient, m, v = (x.to(wide, copy=True) for x in (weight, grad, exp_avg, exp_avg_sq))
    master.grad = gradient
    optimizer = torch.optim.AdamW([master], lr=0.1)
    optimizer.state[master] = {"step": torch.tensor(step - 1.0), "exp_avg": m, "exp_avg_sq": v}
    optimizer.step()
    return {"out": master.to(weight.dtype), "exp_avg": m, "exp_avg_sq": v}


def cases() -> list[Case]:
    x: dict[str, tuple[int, ...]] = {"x": (3, 7, 200)}
    gqa: dict[str, tuple[int, ...]] = {"q": (2, 33, 6, 16), "k": (2, 33, 2, 16)}
    plain: dict[str, tuple[int, ...]] = {"q": (2, 9, 2, 16), "k": (2, 40, 2, 16)}
    functions = ["exp", "log", "tanh", "erf", "sin", "cos", "sqrt"]

    def function(name: str) -> Case:
        right = getattr(torch, name)
        return Case(name, x, right, lambda x: right(x) * 1.02, False)

    return [
        Case("matmul", {"a": (20, 700), "b": (700, 30), "bias": (30,)},
             lambda a, b, bias: a @ b + bias, lambda a, b, bias: a[:, 1:] @ b[1:] + bias),
        Case("sum --ranks 3", x, lambda x: x.sum(-1), lambda x: x[..., 1:].sum(-1), False),
        *map(function, functions),
        Case("all_reduce", x, lambda x: x[0] + x[1] + x[2], lambda x: x[0] + x[1], False),
        Case("reduce_scatter --reduce avg", {"x": (3, 6, 5)},
             lambda x: x.mean(0).view(3, 2, 5), lambda x: x.sum(0).view(3, 2, 5), False),
        Case("all_to_all", {"x": (3, 3, 5)}, lambda x: x.transpose(0, 1), lambda x: x, False),
        Case("relu", x, torch.relu, functional.leaky_relu),
        Case("sigmoid", x, torch.sigmoid, functional.hardsigmoid),
        Case("silu", x, functional.silu, functional.hardswish),
        Case("gelu", x, functional.gelu, lambda x: functional.gelu(x, approximate="tanh")),
        Case("gelu_tanh", x, lambda x: functional.gelu(x, approximate="tanh"), functional.gelu),
        Case("softmax --ranks 2", x, lambda x: x.softmax(-1),
             lambda x: x.exp() / x[..., 1:].exp().sum(-1, keepdim=True)),
        Case("layer_norm --ranks 4", x | {"weight": (200,), "bias": (200,)},
             layer_norm,
             lambda x, w, b: functional.rms_norm(x, (200,), w) + b),
        Case("rms_norm", x | {"weight": (200,)},
             lambda x, w: functional.rms_norm(x, (200,), w, 1e-6),
             lambda x, w: x * x[..., :100].square().mean(-1, keepdim=True).rsqrt() * w),
        Case("rotary --position 5", {"x": (2, 11, 3, 16)},
             lambda x: rotary(x, 5), lambda x: rotary(x, 6)),
        Case("attention --ranks 3", gqa | {"v": gqa["k"]},
             lambda *qkv: attention(*qkv, is_causal=True),
             lambda *qkv: attention(*qkv, is_causal=True, scale=0.275)),
        Case("attention --mask none", plain | {"v": plain["k"]},
             eager_attention, lambda q, k, v: eager_attention(q, k[:, 1:], v[:, 1:])),
        Case("cross_entropy --label-smoothing 0.1 --ranks 3",
             {"logits": (20, 500), "labels": (20,)},
             cross_entropy, lambda logits, labels: cross_entropy(logits, labels, smoothing=0.09)),
        Case("adamw --step 4 --lr 0.1",
             dict.fromkeys(["weight", "grad", "exp_avg", "exp_avg_sq"], (999,)),
             adamw, lambda w, g, m, v: adamw(w, g, m, v, step=3), False),
    ]  # fmt: skip


def draw(name: str, shape: tuple[int, ...], dtype: Any) -> Any:
    if name == "labels":
        return torch.randint(500, shape).index_fill(0, torch.tensor(3), -100)
    values = torch.randn(shape)
    return (values.square() if name == "exp_avg_sq" else values).to(dtype)


def evaluate(kernel: Kernel, inputs: Tensors) -> Tensors:
    """The kernel's results, and its gradients if the inputs hold out.grad."""
    upstream = inputs.get("out.grad")
    leaves = {name: x.clone() for name, x in inputs.items() if name != "out.grad"}
    floats = {name: x for name, x in leaves.items() if x.is_floating_point()}
    for x in floats.values():
        x.requires_grad_(upstream is not None)
    out = kernel(*leaves.values())
    results = out if isinstance(out, dict) else {"out": out}
    if upstream is not None:
        results["out"].backward(upstream)
        results |= {f"{name}.grad": x.grad for name, x in floats.items()}
    return {name: x.detach().contiguous() for name, x in results.items()}


def distance(ours: Any, exact: Any) -> float:
    if not torch.equal(ours.isnan(), exact.isnan()):
        return float("inf")
    return float((ours - exact).nan_to_num().norm() / exact.nan_to_num().norm())


def check(case: Case, dtype: Any, program: str, folder: Path) -> bool:
    inputs = {name: draw(name, shape, dtype) for name, shape in case.shapes.items()}
    if case.differentiable:
        inputs["out.grad"] = torch.randn_like(evaluate(case.kernel, inputs)["out"])
    save_file(inputs, folder / "in")

    def worst_ratio(kernel: Kernel) -> float:
        save_file(evaluate(kernel, inputs), folder / "kernel")
        command = [program, "op", *case.command.split(), "--json", "--in", str(folder / "in")]
        command += ["--out", str(folder / "out"), "--against", str(folder / "kernel")]
        report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
        return max(float(output["ratio"]) for output in report["compared"].values())

    right, wrong = worst_ratio(case.kernel), worst_ratio(case.bug)
    wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    ours, exact = load_file(folder / "out"), evaluate(case.kernel, wide)
    error = max(distance(ours[name], exact[name]) for name in ours.keys() | exact.keys())
    passed = error <= TOLERANCES[dtype] and right <= 1 < wrong
    print(f"{case.command.split()[0]:15} {dtype!s:15} {error:9.2g} {right:9.2g} {wrong:9.2g}",
          "" if passed else "FAILED", flush=True)  # fmt: skip
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/bin/goldshard")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    print("Distance from float64, then error/allowance of PyTorch and of a planted bug:")
    with tempfile.TemporaryDirectory() as folder:
        verdicts = [
            check(case, dtype, args.program, Path(folder))
            for case in cases()
            for dtype in TOLERANCES
        ]
    print(f"{sum(verdicts)} of {len(verdicts)} passed")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
