#!/usr/bin/env python3
"""Shows that each way to split a run does its job, and fails if one misses its target.

Each row is the busiest rank of one `goldshard check` against that of another, so it has the dense
bits too. These are counts, not times. Prints a Markdown table.

    bench/splits.py build/bin/goldshard
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

LLAMA = {"model_type": "llama", "vocab_size": 256, "num_attention_heads": 4}
MODELS = {
    "long": LLAMA | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4},
    "wide": LLAMA | {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 8},
    "small": LLAMA | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2},
}
LONG, EXPERTS = "long --batch 1 --seq 2048", "tiny-moe --dp 4"
WEIGHTS = "wide --batch 128 --seq 16 --dp 4 --micro-batches 32"
ONE_PASS = "wide --batch 4 --seq 16 --dp 4"
ACTIVATIONS = "long --batch 16 --seq 128 --pp 2 --micro-batches 8"
SMALL = "small --seq 16 --pp 2 --schedule 1f1b"


@cache
def ranks(program: str, command: str, options: str) -> Any:
    model, *words = options.split()
    with tempfile.TemporaryDirectory() as folder:
        if model in MODELS:
            (Path(folder) / "config.json").write_text(json.dumps(MODELS[model]))
            model = f"{folder}/config.json"
        words += (
            ["--steps", "2"] if command == "check" else []
        )  # The first step has no moments yet.
        output = subprocess.check_output([program, command, "--json", "--model", model, *words])
    return json.loads(output)["ranks"]


def peak(program: str, options: str) -> float:
    return float(max(rank["peak_bytes"] for rank in ranks(program, "check", options)) / 2**20)


def flops(program: str, options: str) -> float:
    return float(max(rank["matmul_flops"] for rank in ranks(program, "check", options)) / 1e9)


def experts(program: str, options: str) -> float:
    return max(
        float(sum(end - begin for begin, end in weight["slice"][0]))
        for rank in ranks(program, "explain", options)
        for weight in rank["weights"]
        if ".experts." in weight["name"]
    )


Measure = Callable[[str, str], float]
UNITS: dict[Measure, str] = {peak: "MiB", flops: "GFLOP", experts: "experts"}
# The run, the options that differ, what is measured, and the largest ratio allowed.
ROWS: list[tuple[str, str, str, Measure, float | None]] = [
    (LONG, "--cp 4", "--cp 1", flops, 0.35),
    (LONG, "--cp 4", "--cp 1", peak, 0.5),
    (EXPERTS, "--ep 4", "--ep 1", experts, 0.25),
    (EXPERTS, "--ep 4", "--ep 1", peak, None),
    (WEIGHTS, "--zero 2", "--zero 1", peak, 0.85),
    (WEIGHTS, "--zero 3", "--zero 2", peak, 0.85),
    (ONE_PASS, "--zero 2", "--zero 1", peak, None),
    (ONE_PASS, "--zero 3", "--zero 2", peak, None),
    (ACTIVATIONS, "--schedule 1f1b", "--schedule gpipe", peak, 0.85),
    (ACTIVATIONS, "--recompute", "", peak, 0.85),
    (SMALL, "--batch 640 --micro-batches 640", "--batch 64 --micro-batches 64", peak, 1.5),
]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("program", help="the goldshard program")
    program = parser.parse_args().program
    print("| Run | With | Against | Busiest rank | Ratio | Target |\n|---|---|---|--:|--:|--:|")
    misses = 0
    for run, ours, peer, measure, target in ROWS:
        new, old = (measure(program, f"{run} {options}") for options in (ours, peer))
        misses += target is not None and new / old > target
        cells = [f"`{run}`", f"`{ours}`", f"`{peer}`" if peer else "without"]
        cells += [f"{new:.3g} of {old:.3g} {UNITS[measure]}", f"{new / old:.2f}", f"{target or ''}"]
        print("|", " | ".join(cells), "|", flush=True)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
