#!/usr/bin/env python3
"""Holds goldshard's estimate of its peak memory to the peak resident size that Linux reports."""

import argparse
import contextlib
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

TOLERANCE = 0.25
ROUGH_TOLERANCE = 0.5  # For op, compare and generate.
GROWTH = 0.05

# Ten times the usual batch or row, and then enough for the activations to outweigh all else.
BUILT_IN = [
    "train --batch 60",
    "train --batch 60 --model tiny-gpt2",
    "train --batch 60 --tp 2 --dp 2",
    "check --batch 60 --tp 2 --dp 2",
    "train --seq 320",
    "train --batch 200",
    "train --batch 200 --model tiny-gpt2",
    "train --batch 200 --dtype bf16 --dropout 0.1",
    "train --batch 200 --micro-batches 4",
    "train --batch 200 --tp 4",
    "train --batch 200 --tp 4 --sp",
    "train --batch 200 --dp 2 --pp 2 --micro-batches 3",
    "check --batch 200 --tp 2 --dp 2",
    "train --batch 1 --seq 1600 --micro-batches 8",
    "train --batch 200 --pp 2 --micro-batches 10 --schedule 1f1b",
    "train --batch 200 --recompute",
    "train --batch 200 --model tiny-moe",
    "train --batch 200 --model tiny-moe --dp 4 --ep 4 --zero 3",
    "train --batch 2 --seq 1600 --cp 4",
    "train --batch 100 --model tiny-moe --tp 4 --sp",
]
REAL = [
    "train --batch 2",
    "train --batch 2 --dp 2 --zero 0 --dtype bf16",
    "check --batch 2 --seq 64 --tp 4 --dp 2",
]
ROWS, HEADS = [1024, 2048], [1, 1024, 2, 8]
OPS = {
    "exp": {"x": ROWS},
    "sum": {"x": ROWS},
    "all_gather": {"x": [16, 1 << 17]},
    "gelu_tanh": {"x": ROWS, "out.grad": ROWS},
    "layer_norm": {"x": ROWS, "out.grad": ROWS},
    "matmul": {"a": [2048, 8], "b": [8, 2048]},
    "attention": dict.fromkeys(["q", "k", "v", "out.grad"], HEADS),
}
GOLDEN = ["--batch 1 --seq 800", "--batch 100 --dtype bf16 --model tiny-gpt2"]


def write_zeros(path: Path, shapes: dict[str, list[int]]) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded)
    os.truncate(path, 8 + len(encoded) + end)


def other_commands(program: str) -> Iterator[str]:
    """Each is ready to run in the current folder when it is yielded."""
    for op, shapes in OPS.items():
        write_zeros(Path("in"), shapes)
        yield f"op {op} --in in --out out"
        yield f"op {op} --in in --against out"
    for options in GOLDEN:
        golden = [program, "golden", "--out", "golden", *options.split()]
        subprocess.run(golden, stdout=subprocess.DEVNULL, check=True)
        yield "compare golden golden"
    yield "generate --max-new-tokens 2 --prompt-ids " + ",".join(["1"] * 6400)


def estimate(command: list[str]) -> float:
    """In MiB, from the message with which the run is refused when it may use nothing."""
    refusal = subprocess.run([*command, "--memory-limit", "0"], capture_output=True, check=False)
    found = re.search(r"needs about ([\d.]+) ([MG])iB", refusal.stderr.decode())
    if not found:
        sys.exit(refusal.stderr.decode())
    return float(found[1]) * (1024 if found[2] == "G" else 1)


def measure(command: list[str], steps: int | None) -> float:
    more = ["--steps", str(steps)] if steps else []
    with subprocess.Popen([*command, *more], stdout=subprocess.DEVNULL) as run:
        _, status, usage = os.wait4(run.pid, 0)
    if status != 0:
        sys.exit(f"{' '.join(command)} failed")
    return usage.ru_maxrss / 1024


def is_close(command: list[str], line: str, steps: int | None, tolerance: float) -> bool:
    expected, peak = estimate(command), measure(command, steps)
    close = abs(expected / peak - 1) <= tolerance
    print(f"{line:52.52} {expected:8.0f}  {peak:8.0f}", "" if close else "OFF", flush=True)
    return close


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/bin/goldshard")
    parser.add_argument("--model", help="measure this folder instead of the built-in models")
    args = parser.parse_args()
    model = ["--model", args.model] if args.model else []

    verdicts = []
    print(f"{'MiB':52} estimate  measured")
    for line in REAL if args.model else BUILT_IN:
        command = [args.program, *line.split(), *model]
        verdicts.append(is_close(command, line, 2, TOLERANCE))
    if not args.model:
        command = [args.program, *BUILT_IN[2].split()]
        early, late = measure(command, 5), measure(command, 50)
        verdicts.append(late <= early * (1 + GROWTH))
        print(f"{BUILT_IN[2]}: {early:.0f} after 5 steps, {late:.0f} after 50")
        program = str(Path(args.program).resolve())
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            for line in other_commands(program):
                verdicts.append(is_close([program, *line.split()], line, None, ROUGH_TOLERANCE))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
