"""Takes the docs' pictures from the pages that `goldshard explain --html` draws."""

import re
import tempfile
from pathlib import Path

from snippets import DocError, run

# For each file: the id of the picture on the page, and the layout.
PICTURES = {
    "data": ("tokens", "--dp 3"),
    "slices": ("weights", "--model tiny-gpt2 --tp 3"),
    "vocabulary": ("embedding", "--tp 3"),
    "mesh": ("ranks", "--tp 3 --dp 2"),
    "sequence": ("tokens", "--tp 4 --sp --batch 2 --seq 16"),
    "pipeline": ("pipeline", "--pp 3 --micro-batches 4"),
    "zero": ("weights", "--dp 2 --zero 3"),
    "1f1b": ("pipeline", "--pp 3 --micro-batches 4 --schedule 1f1b"),
    "context": ("tokens", "--cp 4 --batch 2"),
    "experts": ("weights", "--model tiny-moe --dp 4 --ep 4"),
    "memory": (
        "memory",
        "--model examples/llama3-70b.json --dtype bf16 --batch 512 --seq 8192 "
        "--tp 8 --sp --pp 8 --dp 8 --micro-batches 64 --schedule 1f1b",
    ),
}


def picture(programs: Path, name: str, options: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "step.html"
        run(programs, "goldshard", "explain", "--count", "--html", str(page), *options.split())
        found = re.search(f'<svg id="{name}".*?</svg>\n', page.read_text("utf-8"), re.DOTALL)
    if not found:
        raise DocError(f"explain {options} draws no {name}")
    return found[0]


def pictures(programs: Path) -> dict[str, str]:
    return {f"{file}.svg": picture(programs, *source) for file, source in PICTURES.items()}
