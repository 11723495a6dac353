"""The program, which the package carries, and two of its commands as functions."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from goldshard import _core
from goldshard._options import words
from goldshard._status import Outcome

PROGRAM = Path(_core.__file__).parent / "bin" / "goldshard"


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would too.
    os.execv(PROGRAM, ["goldshard", *sys.argv[1:]])


def _run(command: str, options: Mapping[str, object], *paths: str | Path) -> dict[str, Any]:
    flags = []
    for name, word in words(options).items():
        flag = "--" + name.replace("_", "-")
        if options[name] is not False and (word or name != "allow"):
            flags += [flag] if options[name] is True else [flag, word]
    arguments: list[str | Path] = [
        PROGRAM,
        command,
        "--json",
        *flags,
        *(Path(path).absolute() for path in paths),
    ]
    pipe = subprocess.PIPE
    with subprocess.Popen(arguments, stdout=pipe, stderr=pipe) as process:
        try:
            out, errors = process.communicate()
        finally:
            process.terminate()  # After Ctrl-C, this lets it remove what it has half written.
    remarks = errors.decode(errors="replace")
    if process.returncode not in (0, 1):
        kind = _core.InputError if process.returncode == 2 else _core.Error
        reason = remarks.strip().removeprefix("goldshard: ")
        raise kind(reason or f"goldshard {command} ended with status {process.returncode}")
    sys.stderr.write(remarks)
    return dict(json.loads(out))


def golden(out: str | Path, **options: object) -> dict[str, Any]:
    """Writes a golden folder, and returns what `goldshard golden --json` prints.

    Options are the command's flags, with underscores: `golden("golden", dtype="bf16", tp=2)`.
    """
    return _run("golden", {"out": Path(out).absolute(), **options})


@dataclass(frozen=True, repr=False)
class Comparison(Outcome):
    """It prints as a report."""

    json: Mapping[str, Any]  # All that `goldshard compare --json` prints.

    @property
    def status(self) -> str:
        return str(self.json["verdict"])

    @property
    def first(self) -> Mapping[str, Any] | None:
        """The first wrong tensor, with its "tensor", "rank", "cause" and "explanation"."""
        return self.json.get("first")

    @property
    def failures(self) -> list[Mapping[str, Any]]:
        """Each wrong tensor, as `first` is, or with the name of the one that it "follows"."""
        return list(self.json["failures"])

    def __repr__(self) -> str:
        return str(self.json["report"]).rstrip()


def compare(golden: str | Path, dump: str | Path, **options: object) -> Comparison:
    """Judges a dump. Options are the flags of `goldshard compare`, with underscores."""
    return Comparison(_run("compare", options, golden, dump))
