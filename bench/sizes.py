"""The rows for long sequences and many ranks. Each is against a run of our own."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from measure import Row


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
