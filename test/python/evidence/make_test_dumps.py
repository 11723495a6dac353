"""Writes the small dumps in test/fixtures/dumps, with which ctest covers `goldshard compare`, and
records what it says of them in pins.json. A dump that is there already is kept.

    PYTHONPATH=examples/pytorch python test/python/evidence/make_test_dumps.py
"""

import json
import os
import tempfile
from functools import partial
from pathlib import Path

import planted_bugs
import transformers_step
from data_parallel_step import RECIPES, DataParallelStep
from trials import SUBSETS, compare, copy_subset, keywords, write_golden
from world import launch

TESTS = Path(__file__).resolve().parents[2]
# These options give test/fixtures/golden-format-1 again, which stays as format 1 wrote it.
KEPT = "--model fixtures/golden-format-1/model --tp 2 --dp 2 --dtype bf16 --batch 4 --seq 8"
LLAMA = "--model fixtures/dumps/llama.json --batch 2 --seq 6"
GPT2 = "--model fixtures/dumps/gpt2.json --batch 2 --seq 6"
MOE = "--model fixtures/dumps/moe.json --batch 1 --seq 12 --cp 2 --ep 2 --dtype bf16"
PADDED = "--layers 1 --tokens fixtures/dumps/left.json --dtype bf16 --model fixtures/models/"
CORRECT, OUTPUTS, LAYER = "none (a correct run)", "outputs and gradients", "attention and experts"
KEPT_BY = SUBSETS | {LAYER: r"attn.*put|mlp.*(put|indices|grad)"}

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


def write_dump(golden, folder, bug, rank):
    if bug in ("eager", "sdpa"):
        transformers_step.run(golden, folder, bug, [])
    elif bug in RECIPES:
        DataParallelStep(golden, bug, counts_tokens=True).run(folder, rank)
    else:
        planted_bugs.dump(bug, golden, rank, folder)


def pin(result):
    first = result.get("first")
    if first:
        return {"first": first["tensor"], "cause": first["cause"]}
    return {"tensors": len(result["tensors"])}


def main():
    os.chdir(TESTS)
    pins = {}
    for name, (flags, bug, subset) in DUMPS.items():
        dump = Path("fixtures/dumps", name)
        with tempfile.TemporaryDirectory() as scratch:
            golden, whole = write_golden(Path(scratch), **keywords(flags)), Path(scratch, "dump")
            if not dump.exists():
                launch(golden.ranks, partial(write_dump, golden, whole, bug))
                copy_subset(whole, KEPT_BY[subset], dump)
            pins[name] = {"golden": flags} | pin(compare(golden, dump).json)
    Path("fixtures/dumps/pins.json").write_text(json.dumps(pins, indent=1) + "\n")


if __name__ == "__main__":
    main()
