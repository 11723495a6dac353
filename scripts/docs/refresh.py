#!/usr/bin/env python3
"""Brings the code, output and pictures in the docs up to date with the built programs."""

import argparse
import difflib
import sys
from pathlib import Path

from pictures import pictures
from snippets import ROOT, DocError, refreshed


def wanted_files(pages: list[Path], programs: Path) -> dict[Path, str]:
    wanted = {}
    for page in pages or [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]:
        try:
            wanted[page] = refreshed(page.read_text(encoding="utf-8"), programs)
        except DocError as error:
            raise DocError(f"{page}: {error}") from error
    if not pages:
        wanted |= {ROOT / "docs/pictures" / name: svg for name, svg in pictures(programs).items()}
    return wanted


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, help="by default all, and the pictures")
    parser.add_argument("--bin", type=Path, default=ROOT / "build/bin", help="the built programs")
    parser.add_argument("--check", action="store_true", help="only show what is stale, and fail")
    options = parser.parse_args()

    stale = False
    for path, wanted in wanted_files(options.pages, options.bin).items():
        present = path.read_text(encoding="utf-8") if path.exists() else ""
        if present == wanted:
            continue
        if options.check:
            stale = True
            print(f"{path} is stale; scripts/docs/refresh.py would change this:")
            changes = difflib.unified_diff(present.splitlines(), wanted.splitlines(), n=1)
            print("\n".join(list(changes)[2:]))
        else:
            path.write_text(wanted, encoding="utf-8")
            print(f"refreshed {path}")
    return int(stale)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (DocError, OSError) as problem:
        sys.exit(str(problem))
