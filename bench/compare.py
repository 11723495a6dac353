"""Benchmarks goldshard beside its peers, and writes the table and plot of docs/performance.md.

Needs a build with the benchmarks and MPI, and numpy, torch, transformers and matplotlib. A round
takes about five minutes, on a machine that does nothing else.

    python bench/compare.py build
"""

import argparse
import re
from pathlib import Path
from statistics import median

import matplotlib.pyplot as plt
import measure
from measure import Row

DOCS = Path(__file__).parent.parent / "docs"
PARTS = [measure.matmul, measure.steps, measure.all_reduce, measure.verdict, measure.scaling]


def ratio(rounds: list[Row]) -> float:
    return median(row.ours / row.theirs for row in rounds)


def is_missed(rounds: list[Row]) -> bool:
    return rounds[0].target is not None and ratio(rounds) > rounds[0].target


def amount(value: float, unit: str) -> str:
    for prefix in ("", "m", "µ"):
        if unit != "s" or value >= 1 or prefix == "µ":
            break
        value *= 1000
    return f"{value:.3g} {prefix}{unit}"


def table(results: list[list[Row]]) -> str:
    lines = [
        "| Work | Peer | Ours | Theirs | Ratio | Range | Target |",
        "|---|---|--:|--:|--:|--:|---|",
    ]
    for rounds in results:
        row = rounds[0]
        ratios = [each.ours / each.theirs for each in rounds]
        target = "" if row.target is None else f"≤ {row.target:.3g}"
        cells = [
            row.work,
            row.peer,
            amount(median(each.ours for each in rounds), row.unit),
            amount(median(each.theirs for each in rounds), row.unit),
            f"{ratio(rounds):.2f}",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            target + (", **missed**" if is_missed(rounds) else ""),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(results: list[list[Row]], path: Path) -> None:
    shown = [rounds for rounds in results if rounds[0].target is not None][::-1]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "goldshard", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8.5, 0.22 * len(shown) + 1), layout="constrained")
    labels = [f"{rounds[0].work}  ÷  {rounds[0].peer}" for rounds in shown]
    colors = ["#c0392b" if is_missed(rounds) else "#2471a3" for rounds in shown]
    axes.scatter([r[0].target for r in shown], labels, marker="|", color="black", label="target")
    axes.scatter([ratio(rounds) for rounds in shown], labels, color=colors, zorder=3)
    axes.set(xscale="log", xlabel="ours ÷ the peer's; further left is better")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(y=0.02)
    axes.grid(color="#e5e5e5")
    axes.legend(loc="upper right")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the build folder")
    parser.add_argument("--rounds", type=int, default=3)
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
    plot(results, DOCS / "pictures" / "performance.svg")


if __name__ == "__main__":
    main()
