"""Fills the fenced blocks of a page from the source or the output that a comment above each names.

    <!-- code: examples/ring.cpp -->                   the whole file
    <!-- code: examples/ring.cpp "first" "last" -->    the lines from one text to another
    <!-- run: examples/ring -->                        what a program in bin/ prints
    <!-- run: goldshard explain --tp 2 | "first" "last" -->

"last" is looked for from the line of "first" on. With "^" in front, a text must start its line, and
a lone "$" is the last line. Without "last", the excerpt ends before the next empty line.
"""

import functools
import re
import shlex
import subprocess
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(r"^(<!-- (code|run): ([^\n]*) -->\n```\w*\n).*?^```$", re.MULTILINE | re.DOTALL)
DIRECTIVE = re.compile(r"^<!-- (?:code|run):", re.MULTILINE)


class DocError(Exception):
    """A page asks for something that is not there."""


@functools.cache
def run(programs: Path, *command: str) -> str:
    """What a program prints. Exit status 1 is a verdict of the program's, and may be shown."""
    done = subprocess.run(
        [programs.resolve() / command[0], *command[1:]],
        capture_output=True,
        text=True,
        check=False,
        cwd=ROOT,
    )
    if done.returncode not in ((0, 1) if command[0] == "goldshard" else (0,)):
        raise DocError(f"{shlex.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def find(lines: list[str], wanted: str, start: int) -> int:
    if wanted == "$":
        return len(lines) - 1
    for number, line in enumerate(lines[start:], start):
        if line.startswith(wanted[1:]) if wanted.startswith("^") else wanted in line:
            return number
    raise DocError(f'no line has "{wanted}"')


def excerpt(text: str, bounds: list[str]) -> str:
    if not bounds:
        return text
    lines = text.splitlines()
    first = find(lines, bounds[0], 0)
    end = find(lines, bounds[1], first) + 1 if bounds[1:] else [*lines, ""].index("", first)
    return textwrap.dedent("\n".join(lines[first:end]) + "\n")


def contents(kind: str, request: str, programs: Path) -> str:
    if kind == "code":
        path, *bounds = shlex.split(request)
        return excerpt((ROOT / path).read_text(encoding="utf-8"), bounds)
    command, _, rest = request.partition(" | ")
    prompt = f"$ {command}\n" if command.startswith("goldshard") else ""
    return prompt + excerpt(run(programs, *shlex.split(command)), shlex.split(rest))


def refreshed(page: str, programs: Path) -> str:
    def fill(block: re.Match[str]) -> str:
        try:
            return block[1] + contents(block[2], block[3], programs) + "```"
        except (DocError, OSError) as error:
            raise DocError(f"{block[2]}: {block[3]}: {error}") from error

    filled, count = BLOCK.subn(fill, page)
    if count != len(DIRECTIVE.findall(page)):
        raise DocError("a code: or run: comment has no fenced block right below it")
    return filled
