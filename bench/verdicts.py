"""Times verdicts beside what a careful user runs instead, and writes that table of the docs.

The peer is the op and its gradients in PyTorch's float64, and `isclose` on each result. Everything
runs on one core and counts processor time. It needs the Python package, torch and transformers.

    python bench/verdicts.py [--only WORD] [--rows N --width N] [--write]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import goldshard
import safetensors.torch
import torch
import transformers
from goldshard.torch import assert_like, watch
from torch.nn import functional

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "vocab_size": 8192}
Tensors = dict[str, torch.Tensor]
Work = Callable[[], object]
Function = Callable[..., torch.Tensor]


def wide(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rotary(x: torch.Tensor) -> torch.Tensor:
    dtype, half = torch.promote_types(x.dtype, torch.float32), x.size(3) // 2
    frequencies = 10000 ** -(torch.arange(half, dtype=dtype) / half)
    angles = torch.arange(x.size(1), dtype=dtype)[:, None, None] * frequencies
    cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    heads = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2)


def recurrence(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    states = [torch.zeros_like(x[0])]
    for row in x:
        states.append(torch.tanh(row + states[-1] @ w))
    return torch.stack(states[1:])


def ops(rows: int, width: int) -> dict[str, tuple[Function, Tensors]]:
    x, y = torch.randn(2, rows, width)
    weight, bias = torch.randn(2, width)
    ids, labels = torch.randint(rows, [rows]), torch.randint(width, [rows])
    qkv = dict(zip("qkv", torch.randn(3, 1, rows, 4, 64), strict=True))
    return {
        "matmul": (lambda a, b: a @ b, {"a": x, "b": torch.randn(width, width // 2)}),
        "attention": (attention, qkv),
        "rms_norm": (
            lambda x, weight: functional.rms_norm(x, [width], weight, 1e-6),
            {"x": x, "weight": weight},
        ),
        "layer_norm": (
            lambda x, weight, bias: functional.layer_norm(
                wide(x), [width], wide(weight), wide(bias)
            ).to(x.dtype),
            {"x": x, "weight": weight, "bias": bias},
        ),
        "softmax": (lambda x: x.softmax(-1), {"x": x}),
        "gelu": (lambda x: functional.gelu(x), {"x": x}),
        "swiglu": (lambda gate, up: functional.silu(gate) * up, {"gate": x, "up": y}),
        "rotary": (rotary, {"x": x.view(1, rows, -1, 64)}),
        "cross_entropy": (
            lambda logits, labels: functional.cross_entropy(wide(logits), labels, reduction="none"),
            {"logits": x, "labels": labels},
        ),
        "embedding": (
            lambda weight, ids: wide(weight)[ids].to(weight.dtype),
            {"weight": x, "ids": ids},
        ),
    }


def leaves(inputs: Tensors, dtype: torch.dtype) -> Tensors:
    return {
        name: x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x
        for name, x in inputs.items()
    }


def results_of(function: Function, inputs: Tensors, upstream: torch.Tensor) -> Tensors:
    trained = {f"{name}.grad": x for name, x in inputs.items() if x.requires_grad}
    out = function(**inputs)
    gradients = torch.autograd.grad(out, list(trained.values()), upstream.to(out.dtype))
    return {"out": out.detach(), **dict(zip(trained, gradients, strict=True))}


def program(*arguments: object) -> None:
    binary = Path(goldshard.__file__).parent / "bin" / "goldshard"
    quiet = subprocess.DEVNULL
    subprocess.run([binary, *map(str, arguments)], check=True, stdout=quiet, stderr=quiet)


def seconds(work: Work) -> float:
    """Of the processor, in this process and its children. Short work is repeated."""
    start, count = sum(os.times()[:4]), 0
    while (spent := sum(os.times()[:4]) - start) < 0.25 or count == 0:
        work()
        count += 1
    return spent / count


def mebibytes(work: Work) -> float:
    """By how much this process's resident memory rises at its peak."""

    def peak() -> float:
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    work()
    return peak() - before


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder

    def wants(self, *words: str) -> bool:
        return bool(re.search(self.options.only, " ".join(words)))

    def least(self, *works: Work) -> list[float]:
        """The seconds of each. They take turns."""
        rounds = [[seconds(work) for work in works] for _ in range(self.options.rounds)]
        return list(map(min, zip(*rounds, strict=True)))

    def ratio(self, ours: Work, peer: Work) -> str:
        total, theirs = self.least(ours, peer)
        return f"{total / theirs:.1f}"

    def op_row(self, op: str, function: Function, inputs: Tensors, dtype: str) -> list[str]:
        inputs = leaves(inputs, DTYPES[dtype])
        upstream = torch.randn_like(function(**inputs))
        kernel = partial(results_of, function, inputs, upstream)
        results, given = kernel(), {**inputs, "out.grad": upstream}
        files = [self.folder / name for name in ("in", "out")]
        for tensors, file in zip((given, results), files, strict=True):
            safetensors.torch.save_file(
                {k: x.contiguous().clone() for k, x in tensors.items()}, file
            )

        def peer() -> None:
            for name, x in results_of(function, leaves(inputs, torch.float64), upstream).items():
                torch.isclose(results[name].double(), x).all()

        judge, command, like, own, theirs = self.least(
            partial(goldshard.assert_correct, op, given, results),
            partial(program, "op", op, "--in", files[0], "--against", files[1]),
            partial(assert_like, function, function, *inputs.values()),
            kernel,
            peer,
        )
        ratios = (f"{ours / theirs:.1f}" for ours in (judge, command, like - own))
        return [f"`{op}`", dtype, f"{1000 * theirs:.3g} ms", *ratios]

    def op_rows(self) -> Iterator[list[str]]:
        for op, (function, inputs) in ops(self.options.rows, self.options.width).items():
            for dtype in self.options.dtypes.split(","):
                if self.wants(op, dtype):
                    yield self.op_row(op, function, inputs, dtype)

    def other_rows(self) -> Iterator[list[str]]:
        if self.wants("memory"):
            function, inputs = ops(4096, 4096)["swiglu"]
            work = partial(
                assert_like, function, function, *leaves(inputs, DTYPES["bf16"]).values()
            )
            yield ["`assert_like` on SwiGLU of 4,096 × 4,096", f"{mebibytes(work):,.0f} MiB"]
        if self.wants("recurrence"):
            inputs = leaves(
                {"x": torch.randn(256, 4, 32), "w": torch.randn(32, 32) / 8}, torch.float
            )
            plain = partial(results_of, recurrence, inputs, inputs["x"].detach())
            work = partial(assert_like, recurrence, recurrence, *inputs.values())
            yield ["`assert_like` on a recurrence of 256 steps ÷ its run", self.ratio(work, plain)]
        width = self.options.width // 256 * 64
        config = LLAMA | {"hidden_size": width, "intermediate_size": 4 * width}
        config |= {"num_attention_heads": width // 64}
        if self.wants("watch"):
            yield self.watch_row(config)
        if self.wants("golden compare"):
            yield from self.golden_rows(config)

    def watch_row(self, config: dict[str, object]) -> list[str]:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config)
        )
        ids = torch.randint(model.config.vocab_size, [4, 128])

        def step() -> None:
            model.zero_grad()
            model(ids, labels=ids).loss.backward()

        def watched() -> None:
            with watch(model) as report:
                step()
            if not report.passed:
                sys.exit(str(report))

        step()
        return ["`watch` ÷ a plain forward and backward pass in f32", self.ratio(watched, step)]

    def golden_rows(self, config: dict[str, object]) -> Iterator[list[str]]:
        file, folder = self.folder / "config.json", self.folder / "golden"
        file.write_text(json.dumps(config))
        job = ("--model", file, "--batch", 4, "--seq", 128, "--dtype", "bf16")
        short, long = (seconds(partial(program, "train", *job, "--steps", n)) for n in (1, 4))
        step = (long - short) / 3
        golden = seconds(partial(program, "golden", *job, "--out", folder))
        yield ["`golden` ÷ a step of `train`", f"{golden / step:.1f}"]
        compare = seconds(partial(program, "compare", folder, folder))
        yield ["`compare` ÷ a step of `train`", f"{compare / step:.1f}"]


def table(heads: list[str], words: int, rows: Iterator[list[str]]) -> str:
    lines = [f"| {' | '.join(heads)} |", "|" + "---|" * words + "--:|" * (len(heads) - words)]
    for row in rows:
        lines.append(f"| {' | '.join(row)} |")
        print(lines[-1], flush=True)
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help='a pattern such as "gelu bf16|watch"')
    parser.add_argument("--rows", type=int, default=1536)
    parser.add_argument("--width", type=int, default=2048, help="a multiple of 64")
    parser.add_argument("--dtypes", default="bf16,f32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="put the tables into the docs")
    options = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    torch.manual_seed(0)

    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options, Path(folder))
        heads = ["Op", "Dtype", "The peer", "`judge`", "`op --against`", "`assert_like`"]
        tables = table(heads, 2, bench.op_rows()), table(["Work", "Cost"], 1, bench.other_rows())
    if options.write:
        marked = re.compile(r"(?<=<!-- verdicts -->\n).*?(?=<!-- end -->)", re.DOTALL)
        PAGE.write_text(marked.sub("\n".join(tables), PAGE.read_text()))


if __name__ == "__main__":
    main()
