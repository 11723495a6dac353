"""Dumps correct PyTorch runs, and fails if `goldshard compare` rejects any of them."""

import itertools
import sys
from pathlib import Path

import transformers_step
from golden_folder import Golden
from parallel_step import ParallelStep
from transformers import GPT2LMHeadModel, LlamaForCausalLM, logging  # noqa: F401 (before forking)
from trials import SUBSETS, Trial, open_bench

# Who computes, and the options of the golden folder.
VARIANTS = [
    ("transformers", ""),
    ("transformers", "--steps 3 --batch 2 --seq 96"),
    ("autocast", ""),
    ("own", "--tp 2"),
    ("own", "--tp 3 --sp"),
    ("own", "--tp 4 --dropout 0.1"),
    ("own", "--dp 4"),
    ("own", "--tp 2 --dp 2 --sp --steps 2"),
    ("own", "--dp 2 --micro-batches 3"),
]


def trial(seed: int, model: str, dtype: str, attention: str, variant: tuple[str, str]) -> Trial:
    code, options = variant

    def dump(golden: Golden, rank: int, folder: Path) -> None:
        if code == "own":
            ParallelStep(golden, rank, attention).run(folder)
        else:
            transformers_step.run(golden, folder, attention, code == "autocast", rank)

    name = f"{seed} {model} {dtype} {attention} {code} {options}".strip()
    return Trial(name, f"--model {model} --dtype {dtype} --seed {seed} {options}", dump)


def all_trials() -> list[Trial]:
    settings = list(itertools.product(["bf16", "f16", "f32"], ["eager", "sdpa"]))
    cases = [
        (model, dtype, attention, variant)
        for model, more in [("tiny-llama", [("DTensor", "--tp 2")]), ("tiny-gpt2", [])]
        for variant in VARIANTS + more
        for dtype, attention in settings
    ]
    return [trial(seed, *case) for seed, case in enumerate(cases)]


def main() -> int:
    logging.disable_progress_bar()
    alarms = 0
    worst: dict[tuple[str, str], list[float]] = {}
    with open_bench(__doc__, all_trials()) as (bench, trials):
        for each, part in zip(
            trials, itertools.cycle([*list(SUBSETS)[1:] * 2, "loss and weights"])
        ):
            for subset in ("everything", part):
                result = bench.compare(each, subset)
                top = max(result["tensors"], key=lambda tensor: float(tensor["ratio"]))
                worst.setdefault((subset, each.name.split()[2]), []).append(float(top["ratio"]))
                alarms += result["verdict"] != "pass"
                print(
                    f"{result['verdict']} {float(top['ratio']):.2f} {each.name}, {subset}:", end=" "
                )
                print(top["tensor"], top["test"], flush=True)
    print(f"\n{alarms} false alarms in {len(trials)} runs. The highest error over tolerance:")
    for (subset, dtype), ratios in sorted(worst.items()):
        print(f"  {subset}, {dtype}: {max(ratios):.2f} in {len(ratios)} runs")
    return 1 if alarms else 0


if __name__ == "__main__":
    sys.exit(main())
