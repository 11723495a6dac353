"""Dumps correct PyTorch runs, and fails if `goldshard compare` rejects any of them."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import transformers_step
from golden_folder import Golden
from kernel_choice import FUSED_ATTENTION
from parallel_step import ParallelStep
from transformers import GPT2LMHeadModel, LlamaForCausalLM, logging  # noqa: F401 (before forking)
from trials import CORES, SUBSETS, Trial, bench_options, open_bench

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
GPU_VARIANTS = [
    ("fused-adamw checkpointing", "--steps 3"),
    ("autocast fused-adamw", "--steps 20 --lr 0.01"),
]
# Large enough for a GPU's kernels to work in many tiles. Each setting takes one of them, in turn.
WIDE_VARIANTS = [
    ("transformers", "--batch 2 --seq 512"),
    ("own", "--batch 2 --seq 512 --tp 2 --dp 2 --sp"),
    ("autocast fused-adamw", "--batch 4 --seq 250"),
]

Case = tuple[str, str, str, tuple[str, str]]


def trial(seed: int, model: str, dtype: str, attention: str, variant: tuple[str, str]) -> Trial:
    code, options = variant

    def dump(golden: Golden, rank: int, folder: Path) -> None:
        if code == "own":
            ParallelStep(golden, rank, attention).run(folder)
        else:
            transformers_step.run(golden, folder, attention, code.split(), rank)

    name = f"{seed} {model} {dtype} {attention} {code} {options}".strip()
    source = model if model.startswith("tiny") else Path(__file__).with_name(f"{model}.json")
    return Trial(name, f"--model {source} --dtype {dtype} --seed {seed} {options}", dump)


def cpu_cases() -> list[Case]:
    return [
        (model, dtype, attention, variant)
        for model, more in [("tiny-llama", [("DTensor", "--tp 2")]), ("tiny-gpt2", [])]
        for variant in VARIANTS + more
        for dtype, attention in itertools.product(["bf16", "f16", "f32"], ["eager", "sdpa"])
    ]


def gpu_cases() -> list[Case]:
    settings = list(itertools.product(["bf16", "f16"], ["eager", *FUSED_ATTENTION]))
    settings += [("f32", "eager"), ("f32", "efficient")]
    wide = itertools.cycle(WIDE_VARIANTS)
    cases: list[Case] = []
    for kind in ("llama", "gpt2"):
        tiny = f"tiny-{kind}"
        for dtype, attention in settings:
            cases += [(tiny, dtype, attention, variant) for variant in VARIANTS + GPU_VARIANTS]
            cases.append((f"wide-{kind}", dtype, attention, next(wide)))
        cases += [(tiny, dtype, "sdpa", ("compile", "")) for dtype in ("bf16", "f32")]
    # transformers asks for grouped queries, which the memory-efficient kernel lacks.
    return [
        (model, dtype, attention, variant)
        for model, dtype, attention, variant in cases
        if attention != "efficient" or "gpt2" in model or variant[0] == "own"
    ]


def main() -> int:
    parser = bench_options(__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first run; 5000 gave the H100's figures")
    args = parser.parse_args()
    logging.disable_progress_bar()
    cases = cpu_cases() if args.device == "cpu" else gpu_cases()
    everything = [trial(seed, *case) for seed, case in enumerate(cases, args.seed)]
    parts = itertools.cycle([*list(SUBSETS)[1:] * 2, "loss and weights"])
    alarms = 0
    worst: dict[tuple[str, str], list[float]] = {}
    with open_bench(args, everything) as (bench, trials), ThreadPoolExecutor(CORES) as pool:
        jobs = [(each, subset) for each in trials for subset in ("everything", next(parts))]
        results = pool.map(lambda job: bench.compare(*job), jobs)
        for (each, subset), result in zip(jobs, results, strict=True):
            top = max(result["tensors"], key=lambda tensor: float(tensor["ratio"]))
            worst.setdefault((subset, each.name.split()[2]), []).append(float(top["ratio"]))
            alarms += result["verdict"] != "pass"
            print(f"{result['verdict']} {float(top['ratio']):.2f} {each.name}, {subset}:", end=" ")
            print(top["tensor"], top["test"], flush=True)
    print(f"\n{alarms} false alarms in {len(trials)} runs. The highest error over tolerance:")
    for (subset, dtype), ratios in sorted(worst.items()):
        print(f"  {subset}, {dtype}: {max(ratios):.2f} in {len(ratios)} runs")
    return 1 if alarms else 0


if __name__ == "__main__":
    sys.exit(main())
