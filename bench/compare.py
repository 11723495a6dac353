"""Benchmarks goldshard beside its peers, and writes the table of docs/performance.md.

Needs a build with the benchmarks and MPI, and numpy, torch and transformers. A round
takes about five minutes, on a machine that does nothing else.

    python bench/compare.py build
"""

import argparse
import re
from pathlib import Path
from statistics import median

import measure
import sizes
from measure import Row

DOCS = Path(__file__).parent.parent / "docs"
PARTS = [
    measure.matmul,
    measure.steps,
    measure.all_reduce,
    measure.verdict,
    measure.scaling,
    sizes.growth,
]


def ratio(rounds: list[Row]) -> float:
    return median(row.ours / row.theirs for row in rounds)


def amount(value: float, unit: str) -> str:
    for prefix in ("", "m", "µ"):
        if unit != "s" or value >= 1 or prefix == "µ":
            break
        value *= 1000
    return f"{value:.3g} {prefix}{unit}"


def table(results: list[list[Row]]) -> str:
    lines = [
        "| Work | Peer | Ours | Ratio | Range |",
        "|---|---|--:|--:|--:|",
    ]
    for rounds in results:
        row = rounds[0]
        ratios = [each.ours / each.theirs for each in rounds]
        cells = [
            row.work,
            row.peer,
            amount(median(each.ours for each in rounds), row.unit),
            f"{ratio(rounds):.2f}",
            f"{min(ratios):.2f}-{max(ratios):.2f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the build folder")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    by_name: dict[tuple[str, str], list[Row]] = {}
    for _ in range(arguments.rounds):
        for part in PARTS:
            for row in part(arguments.build):
                print(f"{row.work} ÷ {row.peer}: {row.ours / row.theirs:.2f}", flush=True)
                by_name.setdefault((row.work, row.peer), []).append(row)

    results = list(by_name.values())
    page = DOCS / "performance.md"
    marked = re.compile(r"(?<=<!-- table -->\n).*?(?=<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(table(results) + "\n", page.read_text()))
    for rounds in results:
        if (target := rounds[0].target) is not None and ratio(rounds) > target:
            print(f"above its target of {target:.3g}: {rounds[0].work} ÷ {rounds[0].peer}")


if __name__ == "__main__":
    main()
