"""Runs many dumps in one set of processes, for false_alarms.py and planted_bugs.py."""

import argparse
import hashlib
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from golden_folder import Golden
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from world import groups, launch

RANKS = 4
CORES = len(os.sched_getaffinity(0))


def is_parameter(name: str) -> bool:
    return re.search(r"\.(weight|bias|experts\.\w+_proj)", name) is not None


# What people dump. The fewer tensors, the more of the step has to be replayed unseen.
SUBSETS: dict[str, Callable[[str], bool]] = {
    "everything": lambda _: True,
    "outputs and gradients": lambda name: not re.search(r"\.(input|exp_avg|indices)", name),
    "no activations": lambda name: is_parameter(name) or name in ("loss", "grad_norm"),
    "loss and weights": lambda name: name == "loss" or name.endswith(".updated"),
}


@dataclass
class Trial:
    name: str
    # For `goldshard golden`.
    options: str
    # Writes one rank's file into a folder.
    dump: Callable[[Golden, int, Path], None]


def write_tokens(path: Path, kind: str, seed: int, shape: tuple[int, int], ids: int) -> None:
    """A batch that is "full", "packed", or padded on the "left", the "right" or "both" sides."""
    random = torch.Generator().manual_seed(seed)
    rows, length = shape
    batch = {"input_ids": torch.randint(ids, shape, generator=random)}
    index = torch.arange(length).expand(shape)
    first, last = torch.randint(length // 3, (2, rows, 1), generator=random)
    batch["labels"] = batch["input_ids"].clone()
    if kind == "packed":
        batch["position_ids"] = torch.where(index > first, index - first - 1, index)
    elif kind != "full":
        mask = (index >= first * (kind != "right")) & (index < length - last * (kind != "left"))
        batch["attention_mask"] = mask.long()
        batch["labels"][~mask] = -100
    save_file(batch, path)


@dataclass
class Bench:
    program: str
    folder: Path
    device: str

    def golden(self, trial: Trial) -> Path:
        return self.folder / f"golden-{hashlib.sha256(trial.options.encode()).hexdigest()[:12]}"

    def dump(self, trial: Trial) -> Path:
        return self.folder / trial.name.replace(" ", "-")

    def write_golden(self, trial: Trial) -> None:
        command = [self.program, "golden", "--out", str(self.golden(trial)), "--threads", "1"]
        options = trial.options.split()
        if "--tokens" in options:  # As KIND,SEED,ROWS,LENGTH,IDS.
            at = options.index("--tokens") + 1
            kind, *numbers = options[at].split(",")
            seed, rows, length, ids = map(int, numbers)
            options[at] = f"{self.golden(trial)}.safetensors"
            write_tokens(Path(options[at]), kind, seed, (rows, length), ids)
        subprocess.run(command + options, check=True, capture_output=True)

    def prepare(self, trials: Sequence[Trial]) -> None:
        """Writes the golden folders and the dumps that are not there yet."""
        unwritten = {each.options: each for each in trials if not self.golden(each).exists()}
        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(self.write_golden, unwritten.values()))
        pending = [trial for trial in trials if not self.dump(trial).exists()]

        def run(rank: int) -> None:
            for trial in pending:
                golden = Golden(self.golden(trial), self.device)
                groups(golden.options["tp"], golden.replicas)
                if rank < golden.ranks:
                    trial.dump(golden, rank, self.dump(trial))

        if pending:
            launch(RANKS, run)

    def compare(self, trial: Trial, subset: str = "everything") -> Any:
        with tempfile.TemporaryDirectory() as part:
            for path in self.dump(trial).iterdir():
                kept = {
                    key: value for key, value in load_file(path).items() if SUBSETS[subset](key)
                }
                with safe_open(path, "pt") as file:
                    save_file(kept, Path(part) / path.name, file.metadata())
            command = [self.program, "compare", str(self.golden(trial)), part, "--json"]
            command += ["--threads", "1"]
            return json.loads(subprocess.run(command, check=False, stdout=subprocess.PIPE).stdout)


def bench_options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--program", default="build/bin/goldshard")
    parser.add_argument("--device", default="cpu", help="such as cuda; all ranks share it")
    parser.add_argument("--keep", type=Path, help="a folder in which dumps stay for the next run")
    parser.add_argument("--only", default="", help="run the trials whose name this matches")
    return parser


@contextmanager
def open_bench(
    args: argparse.Namespace, trials: Sequence[Trial]
) -> Iterator[tuple[Bench, list[Trial]]]:
    chosen = [trial for trial in trials if re.search(args.only, trial.name)]
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.program, args.keep or Path(scratch), args.device)
        bench.folder.mkdir(exist_ok=True)
        bench.prepare(chosen)
        yield bench, chosen
