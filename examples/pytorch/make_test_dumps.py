"""Writes the small dumps in test/fixtures/dumps, with which ctest covers `goldshard compare`.

They belong to test/fixtures/golden-format-1, which stays as format 1 wrote it:

    goldshard golden --model config.json --tp 2 --dp 2 --dtype bf16 --batch 4 --seq 8
"""

from pathlib import Path

from golden_folder import Golden
from planted_bugs import BUGS
from safetensors.torch import load_file, save_file
from trials import SUBSETS
from world import launch

FIXTURES = Path(__file__).resolve().parents[2] / "test/fixtures"
DUMPS = {
    "correct": "none (a correct run)",
    "bias-per-rank": "bias added before the reduce",
    "mean-of-means": "mean of the ranks' means",
    "missing-reduce": "input gradient is not reduced",
}


def write(rank: int) -> None:
    golden = Golden(FIXTURES / "golden-format-1")
    for folder, name in DUMPS.items():
        next(bug for bug in BUGS if bug.name == name).dump(
            golden, rank, FIXTURES / "dumps" / folder
        )
        path = FIXTURES / f"dumps/{folder}/rank{rank}.safetensors"
        keep = SUBSETS["everything" if folder == "correct" else "outputs and gradients"]
        save_file({key: value.clone() for key, value in load_file(path).items() if keep(key)}, path)


if __name__ == "__main__":
    launch(4, write)
