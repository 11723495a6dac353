"""Dumps correct runs, and fails if `goldshard compare` rejects any of them."""

import importlib
import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import transformers_step
from data_parallel_step import RECIPES, DataParallelStep
from expert_step import ExpertStep
from golden_folder import Golden
from kernel_choice import FUSED_ATTENTION
from parallel_step import ParallelStep
from transformers import GPT2LMHeadModel, LlamaForCausalLM, logging  # noqa: F401 (before forking)
from trials import CORES, SUBSETS, Trial, bench_options, open_bench

HERE = Path(__file__).resolve().parent
FIXTURES = HERE.parents[1] / "test/fixtures/models"
DTYPES = ["bf16", "f16", "f32"]
sys.path.append(str(HERE.parent / "jax"))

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


def source_of(model: str) -> str | Path:
    if model.startswith("tiny"):
        return model
    return HERE / f"{model}.json" if model.startswith("wide") else FIXTURES / model / "config.json"


def trial(seed: int, model: str, dtype: str, attention: str, variant: tuple[str, str]) -> Trial:
    code, options = variant[0].split(), variant[1]

    def dump(golden: Golden, rank: int, folder: Path) -> None:
        if code[0] == "own":
            ParallelStep(golden, rank, attention).run(folder)
        elif code[0] == "experts":
            ExpertStep(golden, rank).run(folder)
        elif code[0] == "jax":  # Imported late, since it does not survive a fork.
            step = importlib.import_module("llama_step")
            step.run(golden.folder, folder, attention == "sdpa", "jit" in code)
        elif code[0] in RECIPES:
            unlisted = 2 if "accumulating" in code else 0
            recipe = DataParallelStep(golden, code[0], attention, "counting" in code, unlisted)
            recipe.run(folder, rank)
        else:
            transformers_step.run(golden, folder, attention, code, rank)

    # A golden folder's loss scale is the largest at which its own step does not overflow.
    # A rank's own mean has larger gradients.
    if dtype == "f16" and ("--harsh" in options or code[0] in RECIPES):
        options += f" --loss-scale {8 if '--harsh' in options else 256}"
    name = f"{seed} {model} {dtype} {attention} {variant[0]} {options}".strip()
    return Trial(name, f"--model {source_of(model)} --dtype {dtype} --seed {seed} {options}", dump)


def built_in_cases(random: Random) -> list[Case]:
    return [
        (model, dtype, attention, (code, options + random.choice(["", "", " --harsh"])))
        for model, more in [("tiny-llama", [("DTensor", "--tp 2")]), ("tiny-gpt2", [])]
        for code, options in VARIANTS + more
        for dtype, attention in itertools.product(DTYPES, ["eager", "sdpa"])
    ]


def recipe_cases(random: Random) -> list[Case]:
    """Every architecture under every recipe, with all else drawn by lot."""
    cases: list[Case] = []
    for folder, recipe in itertools.product(sorted(FIXTURES.iterdir()), ["", "autocast", *RECIPES]):
        config = json.loads((folder / "config.json").read_text())
        kind = random.choice(["full", "full", "packed", "left", "right", "both"])
        code, options = recipe or "transformers", random.choice(["", "--harsh"])
        if recipe in RECIPES:
            # Means of means are right only if every row has as many labels.
            code += "" if kind in ("full", "packed") and random.random() < 0.8 else " counting"
            options += f" --dp {random.choice([2, 3])}"
            if (way := random.randrange(3)) == 1:
                options += " --micro-batches 2"
            code += " accumulating" if way == 2 else ""
        length = random.randint(6, config.get("n_positions", 48))
        options += f" --tokens {kind},{random.randrange(10**6)},12,{length},{config['vocab_size']}"
        # transformers' SDPA leaves out a cap on the scores.
        fused = not config.get("attn_logit_softcapping", config["model_type"] == "gemma2")
        attention = random.choice(["eager", "sdpa"]) if fused else "eager"
        cases.append((folder.name, random.choice(["bf16", *DTYPES]), attention, (code, options)))
    return cases


def long_cases(random: Random) -> list[Case]:
    """Rows on which `compare` replays attention in blocks."""
    cases: list[Case] = []
    for kind, dtype in itertools.product(["full", "packed", "left", "right"], DTYPES):
        options = f"--tokens {kind},{random.randrange(10**6)},2,{random.randint(260, 400)},256"
        variant = (
            random.choice(["transformers", "autocast"]),
            options + random.choice(["", " --harsh"]),
        )
        cases.append(("tiny-llama", dtype, random.choice(["eager", "sdpa"]), variant))
    return cases


def expert_cases(random: Random) -> list[Case]:
    """Among many experts, 16-bit scores are often tied."""
    many = [
        ("transformers", "--batch 2 --seq 128"),
        ("transformers", "--batch 2 --seq 128 --router-loss 0.1"),
        ("autocast", "--batch 4 --seq 40 --steps 3"),
    ]
    split = [
        ("experts", "--dp 2 --cp 2 --ep 4"),
        ("experts", "--cp 4 --cp-order contiguous --ep 2 --seq 37 --micro-batches 2"),
    ]
    return [
        (model, dtype, "eager", (code, options + random.choice(["", "", " --harsh"])))
        for model, variants in [("wide-moe", many), ("tiny-moe", many + split)]
        for (code, options), dtype in itertools.product(variants, DTYPES)
    ]


def cpu_cases(random: Random) -> list[Case]:
    jax = [
        ("jax", ""),
        ("jax", "--harsh"),
        ("jax jit", "--batch 1 --seq 300"),
        ("jax jit", "--harsh"),
    ]
    # JAX's fused attention has no f16 on the CPU.
    settings = [*itertools.product(["bf16", "f32"], ["eager", "sdpa"]), ("f16", "eager")]
    wide = [("transformers", "--batch 1 --seq 320"), ("autocast", "--batch 2 --seq 128 --harsh")]
    return [
        *built_in_cases(random),
        *recipe_cases(random),
        *long_cases(random),
        *(("tiny-llama", *setting, variant) for setting in settings for variant in jax),
        *(
            (model, dtype, random.choice(["eager", "sdpa"]), variant)
            for model, dtype, variant in itertools.product(
                ["wide-llama", "wide-gpt2"], DTYPES, wide
            )
        ),
        *expert_cases(random),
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
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    args = parser.parse_args()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    cases = cpu_cases(Random(args.seed)) if args.device == "cpu" else gpu_cases()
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
