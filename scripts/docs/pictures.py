"""Draws the docs' pictures from the output of `goldshard explain --json`."""

import itertools
import json
from pathlib import Path
from typing import Any

from snippets import DocError, run

Rank = dict[str, Any]

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ["#56b4e9", "#e69f00", "#009e73", "#cc79a7"]
INK = "#1f2328"


def explain(programs: Path, options: str) -> list[Rank]:
    output = run(programs, "goldshard", "explain", "--json", *options.split())
    ranks: list[Rank] = json.loads(output)["ranks"]
    return ranks


def box(x: float, y: float, width: float, height: float, fill: str) -> str:
    place = f'x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}"'
    return f'<rect {place} fill="{fill}" stroke="#fff"/>'


def label(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="{INK}">{words}</text>'


def legend(x: float, y: float, entries: dict[str, str], pitch: int) -> list[str]:
    shapes = []
    for i, (words, colour) in enumerate(entries.items()):
        shapes += [box(x + pitch * i, y - 12, 14, 14, colour)]
        shapes += [label(x + pitch * i + 20, y, words, "start")]
    return shapes


def svg(width: int, height: int, shapes: list[str]) -> str:
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, box(0, 0, width, height, "#fff"), *shapes, "</svg>\n"])


def slices(ranks: list[Rank]) -> str:
    """The four matrices of a GPT-2 block, to scale, as [Out, In]. It stores their transposes."""
    shapes = legend(20, 346, {f"rank {i}": COLOURS[i] for i in range(len(ranks))}, 90)
    left = 20
    titles = {
        "attn.c_attn": "attention: q, k, v",
        "attn.c_proj": "attention: output",
        "mlp.c_fc": "MLP: up",
        "mlp.c_proj": "MLP: down",
    }
    for name, title in titles.items():
        full_name = f"transformer.h.0.{name}.weight"
        held = [next(w for w in rank["weights"] if w["name"] == full_name) for rank in ranks]
        inputs, outputs = held[0]["shape"]
        middle = left + max(inputs, 140) / 2
        for colour, weight in zip(COLOURS, held, strict=False):
            for (begin, end), (top, bottom) in itertools.product(*weight["slice"]):
                x = middle - inputs / 2 + begin
                shapes.append(box(x, 72 + top, end - begin, bottom - top, colour))
        if name == "attn.c_attn":
            for i, part in enumerate("qkv"):
                x, top = middle - inputs / 2 - 8, 72 + inputs * i
                shapes += [box(x, top + 2, 3, inputs - 4, INK)]
                shapes += [label(x - 6, top + inputs / 2 + 4, part, "end")]
        cut = "column: cuts Out" if held[0]["slice"][0] == [[0, inputs]] else "row: cuts In"
        for y, words in ((24, title), (42, f"Out {outputs} × In {inputs}"), (60, cut)):
            shapes.append(label(middle, y, words))
        left += max(inputs, 140) + 20
    return svg(left, 362, shapes)


def schedule(ranks: list[Rank]) -> dict[tuple[int, str, int], tuple[int, int]]:
    """Each stage's passes in their real order, as early as their inputs allow, in ideal time."""
    cost = {"forward": 1, "backward": 2}
    queues = [[p for p in rank["phases"] if p["phase"] in cost] for rank in ranks]
    clocks = [0] * len(ranks)
    times: dict[tuple[int, str, int], tuple[int, int]] = {}
    while any(queues):
        placed = len(times)
        for stage, queue in enumerate(queues):
            if not queue:
                continue
            phase, number = queue[0]["phase"], queue[0]["micro_batch"]
            source = (stage + (-1 if phase == "forward" else 1), phase, number)
            waits = any(call["call"] == "receive" for call in queue[0]["calls"])
            if waits and source not in times:
                continue
            start = max(clocks[stage], times[source][1] if waits else 0)
            clocks[stage] = start + cost[phase]
            times[stage, phase, number] = (start, clocks[stage])
            queue.pop(0)
        if len(times) == placed:
            raise DocError("the pipeline's stages wait for each other")
    return times


def pipeline(ranks: list[Rank]) -> str:
    left, unit, pitch = 80, 38, 40
    fills = {"forward": COLOURS[0], "backward": COLOURS[1], "idle": "#eaeef2"}
    times = schedule(ranks)
    width = unit * max(end for _, end in times.values())
    shapes = []
    for stage in range(len(ranks)):
        shapes += [label(left - 10, 37 + pitch * stage, f"stage {stage}", "end")]
        shapes += [box(left, 16 + pitch * stage, width, 32, fills["idle"])]
    for (stage, phase, number), (start, end) in times.items():
        x, y, length = left + unit * start, 16 + pitch * stage, unit * (end - start)
        shapes += [box(x, y, length, 32, fills[phase])]
        shapes += [label(x + length / 2, y + 21, f"{phase[0].upper()}{number}")]
    bottom = 32 + pitch * len(ranks)
    shapes += [*legend(left, bottom, fills, 110), label(left + width, bottom, "time →", "end")]
    return svg(left + width + 20, bottom + 16, shapes)


def pictures(programs: Path) -> dict[str, str]:
    return {
        "slices.svg": slices(explain(programs, "--model tiny-gpt2 --tp 3")),
        "pipeline.svg": pipeline(explain(programs, "--pp 3 --micro-batches 4")),
        "1f1b.svg": pipeline(explain(programs, "--pp 3 --micro-batches 4 --schedule 1f1b")),
    }
