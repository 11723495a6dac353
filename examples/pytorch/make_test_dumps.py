"""Writes the small dumps in test/fixtures/dumps, with which ctest covers `goldshard compare`, and
records what it says of them in pins.json. A dump that is there already is kept."""

import argparse
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import transformers_step
from data_parallel_step import RECIPES, DataParallelStep
from golden_folder import Golden
from planted_bugs import BUGS
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from trials import SUBSETS
from world import launch

TESTS = Path(__file__).resolve().parents[2] / "test"
# These options give test/fixtures/golden-format-1 again, which stays as format 1 wrote it.
KEPT = "--model fixtures/golden-format-1/model --tp 2 --dp 2 --dtype bf16 --batch 4 --seq 8"
LLAMA = "--model fixtures/dumps/llama.json --batch 2 --seq 6"
GPT2 = "--model fixtures/dumps/gpt2.json --batch 2 --seq 6"
MOE = "--model fixtures/dumps/moe.json --batch 1 --seq 12 --cp 2 --ep 2 --dtype bf16"
PADDED = "--layers 1 --tokens fixtures/dumps/left.json --dtype bf16 --model fixtures/models/"
CORRECT, OUTPUTS, LAYER = "none (a correct run)", "outputs and gradients", "attention and experts"
KEPT_BY = SUBSETS | {
    LAYER: lambda name: bool(re.search(r"attn.*put|mlp.*(put|indices|grad)", name)),
}

# The golden folder's options, the planted bug, attention or recipe, and the subset of tensors.
DUMPS = {
    "correct": (KEPT, CORRECT, "everything"),
    "bias-per-rank": (KEPT, "bias added before the reduce", OUTPUTS),
    "mean-of-means": (KEPT, "mean of the ranks' means", OUTPUTS),
    "missing-reduce": (KEPT, "input gradient is not reduced", OUTPUTS),
    "llama-f32": (f"{LLAMA} --steps 2", CORRECT, "everything"),
    "llama-f32-kv-heads": (LLAMA, "kv heads taken in turn", OUTPUTS),
    "gpt2-f32": (f"{GPT2} --tp 2 --sp", CORRECT, "everything"),
    "gpt2-bf16": (f"{GPT2} --dtype bf16 --dropout 0.1 --steps 2", CORRECT, "everything"),
    "gpt2-bf16-tied": (f"{GPT2} --dtype bf16", "tied weight misses the head's gradient", OUTPUTS),
    "gpt2-bf16-sparse": (f"{GPT2} --dtype bf16", CORRECT, "no activations"),
    "fsdp-mixed": (f"{LLAMA} --dp 2 --dtype bf16 --harsh", "fsdp-mixed", OUTPUTS),
    "gemma2-eager": (f"{PADDED}gemma2", "eager", OUTPUTS),
    "gemma3-sdpa": (f"{PADDED}gemma3_text", "sdpa", OUTPUTS),
    "olmo2-sdpa": (f"{PADDED}olmo2", "sdpa", OUTPUTS),
    "moe": (MOE, "none (correct experts and context)", OUTPUTS),
    "moe-weights": (MOE, "weights applied before the experts", LAYER),
    "moe-order": (MOE, "tokens left in the experts' order", LAYER),
    "moe-group": (MOE, "experts' gradients summed over all ranks", LAYER),
    "moe-positions": (MOE, "local positions", LAYER),
    "moe-mask": (MOE, "a local causal mask", LAYER),
    "moe-keys": (MOE, "dK and dV not returned to their owners", LAYER),
}


def write_dump(golden: Golden, folder: Path, bug: str, subset: str) -> None:
    def write(rank: int) -> None:
        if bug in ("eager", "sdpa"):
            transformers_step.run(golden, folder, bug, [])
        elif bug in RECIPES:
            DataParallelStep(golden, bug, counts_tokens=True).run(folder, rank)
        else:
            next(each for each in BUGS if each.name == bug).dump(golden, rank, folder)
        path = folder / f"rank{rank}.safetensors"
        kept = {key: x.clone() for key, x in load_file(path).items() if KEPT_BY[subset](key)}
        with safe_open(path, "pt") as file:
            ranges = file.metadata()
        save_file(kept, path, ranges)

    launch(golden.ranks, write)


def pin(result: Any) -> dict[str, Any]:
    first = result.get("first")
    ratios = {each["tensor"]: float(f"{each['ratio']:.3g}") for each in result["tensors"]}
    return ({"first": first["tensor"], "cause": first["cause"]} if first else {}) | {
        "ratios": ratios
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default="build/bin/goldshard")
    program = parser.parse_args().program.resolve()
    os.chdir(TESTS)
    pins = {}
    for name, (options, bug, subset) in DUMPS.items():
        dump = Path("fixtures/dumps", name)
        with tempfile.TemporaryDirectory() as golden:
            subprocess.run([program, "golden", "--out", golden, *options.split()], check=True)
            if not dump.exists():
                write_dump(Golden(Path(golden)), dump, bug, subset)
            command = [program, "compare", golden, dump, "--json"]
            result = json.loads(subprocess.run(command, check=False, stdout=subprocess.PIPE).stdout)
        pins[name] = {"golden": options} | pin(result)
    Path("fixtures/dumps/pins.json").write_text(json.dumps(pins, indent=1) + "\n")


if __name__ == "__main__":
    main()
