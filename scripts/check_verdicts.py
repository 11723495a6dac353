#!/usr/bin/env python3
"""Tries `goldshard op --against` from both sides, at random sizes. Needs torch and jax.

Correct kernels must pass, eager and fused, on mild and harsh inputs. The true results times
1 + 3 x their resolution must fail. With --table it measures the resolution at fixed sizes instead,
and an error of 2% must fail there.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import jax
import jax.numpy as jnp
import torch
from check_ops import Kernel, Tensors, evaluate
from safetensors.torch import save_file
from torch.nn import functional

ELEMENTWISE = ["softmax", "sigmoid", "silu", "gelu", "gelu_tanh", "swiglu"]
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


@dataclass
class Problem:
    command: str
    # In f32. The float ones are the kernels' arguments, in this order.
    inputs: Tensors
    # The formula step by step, then PyTorch's own kernel.
    kernels: list[Kernel]
    in_jax: Kernel | None = None
    extras: Tensors = field(default_factory=dict)


def matmul(m: int, k: int, n: int, mean: float = 0, batch: tuple[int, ...] = ()) -> Problem:
    inputs = {"a": torch.randn(*batch, m, k) + mean, "b": (torch.randn(*batch, k, n) + mean) / 8}
    return Problem("matmul", inputs, [torch.matmul], jnp.matmul)


def norm(name: str, rows: int, width: int, mean: float = 0, spread: float = 1) -> Problem:
    def formula(x: Any, weight: Any, rsqrt: Kernel = torch.rsqrt) -> Any:
        x = x - x.mean(-1)[:, None] if name == "layer_norm" else x
        return x * rsqrt((x * x).mean(-1)[:, None] + 1e-5) * weight

    def fused(x: Any, weight: Any) -> Any:
        # The CPU kernel adds up a 16-bit weight's gradient in 16 bits.
        wide = torch.promote_types(x.dtype, torch.float32)
        return getattr(functional, name)(x.to(wide), (width,), weight.to(wide), eps=1e-5).to(
            x.dtype
        )

    def in_jax(x: Any, weight: Any) -> Any:
        wide = x.astype(jnp.float32)
        return formula(wide, weight.astype(wide.dtype), jax.lax.rsqrt).astype(x.dtype)

    inputs = {"x": spread * (torch.randn(rows, width) + mean), "weight": torch.randn(width)}
    return Problem(f"{name} --eps 1e-5", inputs, [formula, fused], in_jax)


def attention(
    queries: int, keys: int, width: int, gain: float = 1, mean: float = 0, window: int = 0
) -> Problem:
    ages = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    seen = (ages >= 0) & (ages < (window or keys))

    def formula(q: Any, k: Any, v: Any) -> Any:
        scores = q @ k.repeat_interleave(2, 1).mT * width**-0.5
        return scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v.repeat_interleave(2, 1)

    def fused(q: Any, k: Any, v: Any) -> Any:
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return functional.scaled_dot_product_attention(q, k, v, seen)

    def in_jax(q: Any, k: Any, v: Any) -> Any:
        scores = jnp.where(seen.numpy(), q @ k.mT * width**-0.5, -jnp.inf)
        return jax.nn.softmax(scores.astype(jnp.float32)).astype(q.dtype) @ v

    q, k, v = (torch.randn(1, *shape, width) for shape in [(2, queries), (1, keys), (1, keys)])
    command = "attention --layout bhtd" + (f" --window {window}" if window else "")
    return Problem(command, {"q": q * gain, "k": k, "v": v + mean}, [formula, fused], in_jax)


def cross_entropy(rows: int, classes: int, spread: float = 2) -> Problem:
    labels = torch.randint(classes, (rows,))

    def widened(logits: Any) -> Any:
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return functional.cross_entropy(wide, labels, reduction="none")

    def in_jax(logits: Any) -> Any:
        return -jax.nn.log_softmax(logits.astype(jnp.float32))[jnp.arange(rows), labels.numpy()]

    def fused(logits: Any) -> Any:
        return functional.cross_entropy(logits, labels, reduction="none").float()

    inputs = {"logits": spread * torch.randn(rows, classes)}
    return Problem("cross_entropy", inputs, [widened, fused], in_jax, {"labels": labels})


def elementwise(name: str, rows: int, width: int, spread: float = 1) -> Problem:
    kernels: dict[str, tuple[Kernel, Kernel]] = {
        "softmax": (lambda x: x.softmax(-1), jax.nn.softmax),
        "sigmoid": (torch.sigmoid, jax.nn.sigmoid),
        "silu": (functional.silu, jax.nn.silu),
        "gelu": (functional.gelu, lambda x: jax.nn.gelu(x, approximate=False)),
        "gelu_tanh": (lambda x: functional.gelu(x, approximate="tanh"), jax.nn.gelu),
        "swiglu": (lambda x, y: functional.silu(x) * y, lambda x, y: jax.nn.silu(x) * y),
    }
    names = ("gate", "up") if name == "swiglu" else ("x",)
    inputs = {each: spread * torch.randn(rows, width) for each in names}
    return Problem(name, inputs, [kernels[name][0]], kernels[name][1])


def draw(random: Random) -> Problem:
    def size(most: int) -> int:
        return round(float(most ** random.random()))

    def harsh(mild: float, *others: float) -> float:
        return random.choice([mild, random.choice(others)])

    keys = 1 + size(2048)
    makers: list[Callable[[], Problem]] = [
        lambda: matmul(size(64), size(8192), size(64), harsh(0, 1), random.choice([(), (3,)])),
        *(
            lambda name=name: norm(
                name, size(256), 1 + size(4096), harsh(0, 3, 20), harsh(1, 0.03, 4)
            )
            for name in ("rms_norm", "layer_norm")
        ),
        *[
            lambda: attention(
                size(min(keys, 256)),
                keys,
                random.choice([8, 16, 40, 64, 128]),
                harsh(1, 4, 30),
                harsh(0, 8),
                random.choice([0, size(keys)]),
            )
        ]
        * 2,
        lambda: cross_entropy(size(64), 1 + size(32768), harsh(2, 0.1, 20)),
        *[lambda: elementwise(random.choice(ELEMENTWISE), size(64), size(4096), harsh(1, 8))] * 2,
    ]
    return random.choice(makers)()


def evaluate_in_jax(kernel: Kernel, inputs: Tensors) -> Tensors:
    arrays = {name: jax.dlpack.from_dlpack(x) for name, x in inputs.items()}
    upstream = arrays.pop("out.grad")
    out, backward = jax.vjp(jax.jit(kernel), *arrays.values())
    gradients = {f"{name}.grad": x for name, x in zip(arrays, backward(upstream), strict=True)}
    return {name: torch.from_dlpack(x).clone() for name, x in ({"out": out} | gradients).items()}


@dataclass
class Bench:
    program: str
    problem: Problem
    dtype: str

    def __post_init__(self) -> None:
        self.inputs = {name: x.to(DTYPES[self.dtype]) for name, x in self.problem.inputs.items()}
        self.inputs["out.grad"] = torch.randn_like(self.problem.kernels[0](*self.inputs.values()))
        wide = {name: x.double() for name, x in self.inputs.items()}
        self.truth = evaluate(self.problem.kernels[0], wide)

    def judge(self, results: Tensors) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            save_file(self.inputs | self.problem.extras, Path(folder, "in"))
            save_file(results, Path(folder, "kernel"))
            files = ["--in", f"{folder}/in", "--against", f"{folder}/kernel", "--json"]
            command = [self.program, "op", *self.problem.command.split(), *files]
            done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        return dict(json.loads(done.stdout)["compared"])

    def scaled(self, like: Tensors, errors: dict[str, float]) -> Tensors:
        return {
            name: (self.truth[name] * (1 + by)).to(like[name].dtype) for name, by in errors.items()
        }

    def sweep(self) -> tuple[int, list[str]]:
        """How many correct kernels were judged, and the wrong verdicts."""
        results = {
            str(i): evaluate(each, self.inputs) for i, each in enumerate(self.problem.kernels)
        }
        if self.problem.in_jax:
            results["jax"] = evaluate_in_jax(self.problem.in_jax, self.inputs)
        # A formula whose steps overflow f16 is not a correct kernel.
        results = {k: x for k, x in results.items() if all(y.isfinite().all() for y in x.values())}
        verdicts = {kernel: self.judge(each) for kernel, each in results.items()}
        wrong = [
            f"false alarm: kernel {kernel}, {name}, {each['test']} {each['ratio']}"
            for kernel, verdict in verdicts.items()
            for name, each in verdict.items()
            if float(each["ratio"]) > 1
        ]
        for kernel in list(verdicts)[:1]:
            errors = {
                name: 3 * float(each["resolution"]) for name, each in verdicts[kernel].items()
            }
            if errors := {name: by for name, by in errors.items() if 0 < by < 1}:
                passed = self.judge(self.scaled(results[kernel], errors)).items()
                wrong += [f"missed: {name}" for name, each in passed if float(each["ratio"]) <= 1]
        return len(results), wrong


def sweep(program: str, seeds: range, only: str) -> int:
    kernels = faults = 0
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        runs = []
        for seed in seeds:
            torch.manual_seed(seed)
            random = Random(seed)
            if not re.search(only, (problem := draw(random)).command):
                continue
            bench = Bench(program, problem, random.choice(["bf16", *DTYPES]))
            runs.append((seed, bench, pool.submit(bench.sweep)))
        for seed, bench, run in runs:
            count, wrong = run.result()
            kernels, faults = kernels + count, faults + len(wrong)
            shapes = [list(x.shape) for x in bench.problem.inputs.values()]
            for line in wrong:
                print(seed, bench.problem.command, bench.dtype, *shapes, line, flush=True)
    print(f"{faults} wrong verdicts on {kernels} correct kernels and their scaled results")
    return faults


def table(program: str) -> int:
    problems = {
        "64 × 4,096 × 64": matmul(64, 4096, 64),
        "64 × 4,096": norm("rms_norm", 64, 4096),
        "64 × 1,024": norm("layer_norm", 64, 1024),
        "512 queries and keys": attention(512, 512, 64),
        "32 queries, 8,192 keys": attention(32, 8192, 128),
        "1 query, 8,192 keys": attention(1, 8192, 128),
        "16 × 32,768": cross_entropy(16, 32768),
        "32 × 1,024": elementwise("softmax", 32, 1024),
        "32 × 2,048": elementwise("gelu", 32, 2048),
        "32 × 4,096": elementwise("swiglu", 32, 4096),
    }
    misses = 0
    print("| Op | Size | f32 | f16 | bf16 |\n|---|---|---|---|---|")
    for size, problem in problems.items():
        cells = []
        for dtype in DTYPES:
            bench = Bench(program, problem, dtype)
            like = evaluate(problem.kernels[0], bench.inputs)
            verdicts = bench.judge(bench.scaled(like, dict.fromkeys(like, 0.02))).values()
            misses += sum(float(each["ratio"]) <= 1 for each in verdicts)
            cells.append(f"{100 * max(each['resolution'] for each in verdicts):.2g}%")
        print(f"| `{problem.command.split()[0]}` | {size} |", " | ".join(cells), "|", flush=True)
    print(f"{misses} errors of 2% passed")
    return misses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/bin/goldshard")
    parser.add_argument("--seed", type=int, default=0, help="of the first problem")
    parser.add_argument("--count", type=int, default=300, help="of problems")
    parser.add_argument("--only", default="", help="judge the ops whose name this matches")
    parser.add_argument("--table", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    seeds = range(args.seed, args.seed + args.count)
    sys.exit(
        1 if (table(args.program) if args.table else sweep(args.program, seeds, args.only)) else 0
    )
