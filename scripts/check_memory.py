#!/usr/bin/env python3
"""Holds goldshard's estimate of its peak memory to the peak resident size that Linux reports."""

import argparse
import os
import re
import subprocess
import sys

TOLERANCE = 0.25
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
]
REAL = [
    "train --batch 2",
    "train --batch 2 --dp 2 --zero 0 --dtype bf16",
    "check --batch 2 --seq 64 --tp 4 --dp 2",
]


def estimate(command: list[str]) -> float:
    """In MiB, from the message with which the run is refused when it may use nothing."""
    refusal = subprocess.run([*command, "--memory-limit", "0"], capture_output=True, check=False)
    found = re.search(r"needs about ([\d.]+) ([MG])iB", refusal.stderr.decode())
    if not found:
        sys.exit(refusal.stderr.decode())
    return float(found[1]) * (1024 if found[2] == "G" else 1)


def measure(command: list[str], steps: int) -> float:
    with subprocess.Popen([*command, "--steps", str(steps)], stdout=subprocess.DEVNULL) as run:
        _, status, usage = os.wait4(run.pid, 0)
    if status != 0:
        sys.exit(f"{' '.join(command)} failed")
    return usage.ru_maxrss / 1024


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
        expected, peak = estimate(command), measure(command, 2)
        verdicts.append(abs(expected / peak - 1) <= TOLERANCE)
        print(f"{line:52} {expected:8.0f}  {peak:8.0f}", "" if verdicts[-1] else "OFF", flush=True)
    if not args.model:
        command = [args.program, *BUILT_IN[2].split()]
        early, late = measure(command, 5), measure(command, 50)
        verdicts.append(late <= early * (1 + GROWTH))
        print(f"{BUILT_IN[2]}: {early:.0f} after 5 steps, {late:.0f} after 50")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
