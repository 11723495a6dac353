"""The rows for long sequences, the judges and many ranks. Each is against a run of our own."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from measure import Row

# In another process, since a child's peak memory starts from its parent's.
WRITE_INPUTS = """
import sys, torch, safetensors.torch
path, names, *shape = sys.argv[1:]
sizes = {name: shape[-1:] if name == "weight" else shape for name in names.split(",")}
tensors = {name: torch.randn(*map(int, size)).bfloat16() for name, size in sizes.items()}
safetensors.torch.save_file(tensors, path)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    processor_seconds: float
    mebibytes: float


def cost(build: Path, arguments: str, *paths: str | Path) -> Cost:
    command = [build / "bin/goldshard", *arguments.split(), *paths]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        _, status, usage = os.wait4(run.pid, 0)
    if status != 0:
        sys.exit(f"goldshard {arguments} failed")
    seconds = time.perf_counter() - start
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def run_and_judge(build: Path, op: str, names: str, shape: str) -> tuple[Cost, Cost]:
    with tempfile.TemporaryDirectory() as scratch:
        inputs, results = Path(scratch) / "in", Path(scratch) / "out"
        subprocess.check_call(
            [sys.executable, "-c", WRITE_INPUTS, inputs, names, *shape.split("×")]
        )
        run = cost(build, f"op {op} --in", inputs, "--out", results)
        return run, cost(build, f"op {op} --in", inputs, "--against", results)


def judges(build: Path) -> Iterator[Row]:
    for op, names, shape, target in [
        ("attention", "q,k,v,out.grad", "1×2048×4×64", 4),
        ("rms_norm", "x,weight,out.grad", "2048×4096", 10),
    ]:
        run, judge = run_and_judge(build, op, names, shape)
        yield Row(f"Judging {op}, {shape}", "`--out`", judge.seconds, run.seconds, target)
    run, judge = run_and_judge(build, "attention", "q,k,v,out.grad", "1×3200×4×32")
    work = "Judging attention, 1×3200×4×32, memory"
    yield Row(work, "`--out`", judge.mebibytes, run.mebibytes, unit="MiB")
    with tempfile.TemporaryDirectory() as folder:
        golden = cost(build, "golden --batch 1 --seq 3200 --out", folder)
        compare = cost(build, "compare", folder, folder)
    yield Row("`compare`, 1×3200", "`golden`", compare.seconds, golden.seconds, 4)
    yield Row(
        "`compare`, 1×3200, memory", "`golden`", compare.mebibytes, golden.mebibytes, unit="MiB"
    )


def growth(build: Path) -> Iterator[Row]:
    config = Path(__file__).parent / "long-llama.json"
    short, long = (
        cost(build, f"train --steps 1 --batch 1 --seq {seq} --model", config)
        for seq in (1024, 4096)
    )
    yield Row("Step of a long Llama, memory", "1×1024", long.mebibytes, short.mebibytes, 4, "MiB")
    few, many = (cost(build, f"train --steps 5 --batch {n} --dp {n}") for n in (10, 100))
    yield Row(
        "100 ranks, processor time", "10 ranks", many.processor_seconds, few.processor_seconds, 15
    )
