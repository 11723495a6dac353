"""Runs many dumps in one set of processes, for false_alarms.py and planted_bugs.py."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from golden_folder import Golden
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from world import groups, launch

RANKS = 4


def is_parameter(name: str) -> bool:
    return ".weight" in name or ".bias" in name


# What people dump. The fewer tensors, the more of the step has to be replayed unseen.
SUBSETS: dict[str, Callable[[str], bool]] = {
    "everything": lambda _: True,
    "outputs and gradients": lambda name: ".input" not in name and ".exp_avg" not in name,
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


@dataclass
class Bench:
    program: str
    folder: Path

    def golden(self, trial: Trial) -> Path:
        return self.folder / ("golden" + trial.options.replace(" ", "").replace("/", "-"))

    def dump(self, trial: Trial) -> Path:
        return self.folder / trial.name.replace(" ", "-")

    def prepare(self, trials: Sequence[Trial]) -> None:
        """Writes the golden folders and the dumps that are not there yet."""
        for trial in trials:
            if not self.golden(trial).exists():
                command = [self.program, "golden", "--out", str(self.golden(trial))]
                subprocess.run(command + trial.options.split(), check=True, stdout=subprocess.PIPE)
        pending = [trial for trial in trials if not self.dump(trial).exists()]

        def run(rank: int) -> None:
            for trial in pending:
                golden = Golden(self.golden(trial))
                groups(golden.options["tp"], golden.options["dp"])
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
            return json.loads(subprocess.run(command, check=False, stdout=subprocess.PIPE).stdout)


@contextmanager
def open_bench(
    description: str | None, trials: Sequence[Trial]
) -> Iterator[tuple[Bench, list[Trial]]]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--program", default="build/bin/goldshard")
    parser.add_argument("--keep", type=Path, help="a folder in which dumps stay for the next run")
    parser.add_argument("--only", default="", help="run the trials whose name has this in it")
    args = parser.parse_args()
    chosen = [trial for trial in trials if args.only in trial.name]
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.program, args.keep or Path(scratch))
        bench.prepare(chosen)
        yield bench, chosen
