#!/usr/bin/env python3
"""Runs clang-tidy on the given sources, and so on the headers that they include.

clang-tidy spends about five seconds on the standard headers of each translation unit, and next to
nothing on our own code. So the sources of a folder are included into one unit, and only files
whose private names clash with a neighbour's are moved to another.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CONFIG = Path(__file__).resolve().parent.parent / ".clang-tidy"

Flags = tuple[str, ...]


def sources_of(unit: Path) -> list[Path]:
    """What a unit of a unity build includes, or else the file itself."""
    names = re.findall(r'#include "(.*)"', unit.read_text()) if unit.parent.name == "Unity" else []
    return [Path(name).resolve() for name in names or [str(unit)]]


def batches(build_dir: Path, wanted: set[Path]) -> list[tuple[Flags, list[Path]]]:
    """The wanted sources that the build compiles, grouped by folder and flags, largest first."""
    groups: dict[tuple[Path, Flags], list[Path]] = defaultdict(list)
    for entry in json.loads((build_dir / "compile_commands.json").read_text()):
        for source in wanted.intersection(sources_of(Path(entry["file"]))):
            wanted = wanted - {source}  # Once is enough for a file that is built several ways.
            words = shlex.split(entry["command"])
            # The compilers report their own warnings when they build.
            flags = (*words[1 : words.index("-o")], "-w")
            groups[source.parent, flags].append(source)
    found = [(flags, sorted(sources)) for (_, flags), sources in groups.items()]
    return sorted(found, key=lambda batch: -len(batch[1]))


def run_on_unit(
    tool: list[str], sources: list[Path], flags: Flags
) -> subprocess.CompletedProcess[str]:
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as unit:
        unit.writelines(f'#include "{source}"\n' for source in sources)
        unit.flush()
        return subprocess.run([*tool, unit.name, *flags], capture_output=True, text=True)


def clashing(sources: list[Path], flags: Flags) -> list[Path]:
    """The sources to take out of a unit that does not compile; none if it does."""
    if len(sources) == 1:
        return []
    result = run_on_unit(["clang++", "-fsyntax-only", "-ferror-limit=0"], sources, flags)
    if result.returncode == 0:
        return []
    blamed = set(re.findall(r"^(.*?):\d+:\d+: error", result.stderr, re.MULTILINE))
    return [source for source in sources[1:] if str(source) in blamed] or sources[1::2]


def tidy(flags: Flags, sources: list[Path]) -> bool:
    if others := clashing(sources, flags):
        kept = [source for source in sources if source not in others]
        return tidy(flags, kept) & tidy(flags, others)
    tool = ["clang-tidy", "--quiet", f"--config-file={CONFIG}"]
    result = run_on_unit(tool, sources, ("--", *flags))
    if result.returncode != 0:
        print(result.stdout or result.stderr, end="", flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build-dir", type=Path, default=Path("build"))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("files", type=Path, nargs="+")
    args = parser.parse_args()

    work = batches(args.build_dir, {file.resolve() for file in args.files})
    with ThreadPoolExecutor(args.jobs) as pool:
        clean = list(pool.map(lambda batch: tidy(*batch), work))
    print(f"clang-tidy checked {sum(len(sources) for _, sources in work)} sources")
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
