"""Runs goldshard and its peers, one after the other. Each function yields rows of one round."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PYTORCH = [sys.executable, str(Path(__file__).parent / "peers" / "pytorch.py")]

# The peers' best settings: no page faults on each large allocation, and no forced BLAS kernel.
PEER_ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")} | {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "GLOO_SOCKET_IFNAME": "lo",
}

OPENBLAS_PROGRAM = """
import sys, timeit, numpy
m, n, k = map(int, sys.argv[1].split("x"))
a, b, c = numpy.random.rand(m, k), numpy.random.rand(k, n), numpy.zeros((m, n))
print(sorted(timeit.repeat(lambda: numpy.matmul(a, b, out=c), number=1, repeat=5))[2])
"""

CHECK_CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


@dataclass(frozen=True)
class Row:
    work: str
    peer: str
    ours: float
    theirs: float
    target: float | None = None
    """The most that ours ÷ theirs should be."""
    unit: str = "s"


def output_of(command: list[str], environment: dict[str, str] | None = None) -> str:
    return subprocess.check_output(command, env=environment, text=True, stderr=subprocess.DEVNULL)


def benchmarks(build: Path, pattern: str) -> dict[str, dict[str, Any]]:
    """Google Benchmark's results by name, each with its time as "seconds"."""
    options = [f"--benchmark_filter={pattern}", "--benchmark_format=json"]
    report = json.loads(output_of([str(build / "bin/goldshard_bench"), *options]))
    scale = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}
    return {
        result["name"].removesuffix("/manual_time").split("/iterations")[0]: result
        | {"seconds": result["real_time"] * scale[result["time_unit"]]}
        for result in report["benchmarks"]
    }


def peak_memory(
    command: list[str], environment: dict[str, str] | None = None
) -> tuple[float, float]:
    """Seconds to run, and the peak MiB of all its processes, with shared pages counted once."""
    start = time.perf_counter()
    peak = 0
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            try:
                children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
                sizes = [Path(f"/proc/{p}/smaps_rollup") for p in [process.pid, *children.split()]]
                peak = max(peak, sum(int(s.read_text().split("Pss:")[1].split()[0]) for s in sizes))
            except (OSError, IndexError):
                pass  # A process ended meanwhile.
            time.sleep(min(0.25, (time.perf_counter() - start) / 20))
    if process.returncode != 0:
        sys.exit(f"{' '.join(command)} failed")
    return time.perf_counter() - start, peak / 1024


def matmul(build: Path) -> Iterator[Row]:
    targets = {
        "normal": 1.0,
        "softmax_gradient": 1.0,
        "bf16": 1.0,
        "sparse": 3.0,
        "cancelling": 20.0,
    }
    for name, result in benchmarks(build, "^matmul/").items():
        _, data, shape = name.split("/")
        work, ours = f"Matmul {shape}, {data.replace('_', ' ')}", result["seconds"]
        yield Row(work, "Eigen f64", ours, ours / result["over_eigen"], targets.get(data))
        if data == "normal":
            one_thread = PEER_ENVIRONMENT | {"OPENBLAS_NUM_THREADS": "1"}
            theirs = output_of([sys.executable, "-c", OPENBLAS_PROGRAM, shape], one_thread)
            yield Row(work, "OpenBLAS f64", ours, float(theirs))


def steps(build: Path) -> Iterator[Row]:
    theirs = json.loads(output_of(PYTORCH, PEER_ENVIRONMENT))
    ours = {k: v["seconds"] for k, v in benchmarks(build, "^step/|^token").items()}
    titles = {"gpt2_1x128": "Step of GPT-2, 1×128", "four_layers_4x128": "Step of 4 layers, 4×128"}
    targets = {"gpt2_1x128": 1.15, "four_layers_4x128": 0.8}
    for name, work in titles.items():
        dense = ours[f"step/{name}"]
        yield Row(work, "PyTorch f64", dense, theirs[f"{name}/float64"], targets[name])
        yield Row(work, "PyTorch f32", dense, theirs[f"{name}/float32"], 1.4)
        for split in ("tp", "dp"):
            yield Row(f"{work}, {split} 2", "our dense", ours[f"step/{name}_{split}2"], dense, 1.3)
    long = "Step of a long Llama, 1×4096"
    yield Row(long, "PyTorch f64", ours["step/long"], theirs["long/float64"], 0.9)
    yield Row(long, "PyTorch f32", ours["step/long"], theirs["long/float32"])
    short = "Step of that Llama, 4×128"
    yield Row(f"{short}, f16", "our f32", ours["step/short_f16"], ours["step/short_f32"], 1.05)
    for name in ("fp8", "mxfp8", "mxfp4", "nvfp4"):
        yield Row(
            f"{short}, {name}", "our bf16", ours[f"step/short_{name}"], ours["step/short_bf16"], 1.3
        )
    yield Row(
        "Decoding GPT-2 at 4 bits", "our plain", ours["token/gpt2_4_bits"], ours["token/gpt2"], 1.0
    )
    yield Row(
        "Decoding GPT-2, a token", "PyTorch f64", ours["token/gpt2"], theirs["token/float64"], 1.0
    )


def all_reduce(build: Path) -> Iterator[Row]:
    ours = benchmarks(build, "^all_reduce/exact")
    for ranks in (2, 4):
        launch = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(ranks)]
        for line in output_of([*launch, str(build / "bin/mpi_all_reduce")]).splitlines():
            _, size, microseconds = line.split()
            seconds = ours[f"all_reduce/exact/ranks:{ranks}/bytes:{size}"]["seconds"]
            label = {"4": "4 B", "65536": "64 KiB"}.get(size, f"{int(size) >> 20} MiB")
            target = 1.0 if size == "4" else 1 / 1.5
            yield Row(
                f"All-reduce of {label} on {ranks}",
                "Open MPI",
                seconds,
                float(microseconds) / 1e6,
                target,
            )


def verdict(build: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch) / "config.json"
        config.write_text(json.dumps(CHECK_CONFIG))
        flags = ["--tp=2", "--dp=2", "--batch=8", "--seq=32", "--steps=10", f"--model={config}"]
        ours = peak_memory([str(build / "bin/goldshard"), "check", *flags])
        theirs = peak_memory(
            [*PYTORCH, "--check", str(config)], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        )
    yield Row("Start to verdict", "PyTorch, gloo", ours[0], theirs[0], 1 / 8)
    yield Row("Start to verdict, memory", "PyTorch, gloo", ours[1], theirs[1], 1 / 5, "MiB")


def scaling(build: Path) -> Iterator[Row]:
    def run(layers: int = 2, batch: int = 4, ranks: int = 2) -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as scratch:
            config = Path(scratch) / "config.json"
            config.write_text(json.dumps(CHECK_CONFIG | {"num_hidden_layers": layers}))
            flags = [
                f"--model={config}",
                f"--batch={batch}",
                f"--dp={ranks}",
                "--seq=64",
                "--steps=10",
            ]
            return peak_memory([str(build / "bin/goldshard"), "train", *flags])

    base = run()
    larger = {
        "tokens": run(batch=40),
        "layers": run(layers=20),
        "ranks and tokens": run(batch=40, ranks=20),
    }
    for name, (seconds, memory) in larger.items():
        yield Row(f"10× the {name}", "our 1×", seconds, base[0], 10)
        yield Row(f"10× the {name}, memory", "our 1×", memory, base[1], 10, "MiB")
