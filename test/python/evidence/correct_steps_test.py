"""Correct training steps through `compare`, each whole and with a part of its tensors."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from random import Random

import pytest
import transformers_step
from data_parallel_step import RECIPES, DataParallelStep
from expert_step import ExpertStep
from kernel_choice import FUSED_ATTENTION
from parallel_step import ParallelStep
from safetensors.torch import load_file
from trials import FIXTURES, SUBSETS, compare, copy_subset, write_golden

DTYPES = ["bf16", "f16", "f32"]
FILES = {path.parent.name: path for path in sorted(FIXTURES.glob("*/config.json"))}
CONFIGS = {model: json.loads(path.read_text()) for model, path in FILES.items()}
FILES |= {path.stem: path for path in Path(__file__).parent.glob("models/*.json")}
# The last lacks the other blocks' parameters, so it needs `partial`.
PARTS = SUBSETS | {"one block": r"\.0\."}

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


@dataclass
class Step:
    model: str
    dtype: str
    attention: str
    code: str
    flags: str

    def __str__(self):
        return " ".join(" ".join(vars(self).values()).split())

    def dump(self, golden, rank, folder):
        kind, *features = code = self.code.split()
        if kind == "own":
            ParallelStep(golden, rank, self.attention).run(folder)
        elif kind == "experts":
            ExpertStep(golden, rank).run(folder)
        elif kind == "jax":
            import llama_step  # Here, so that the ranks need not import JAX.

            llama_step.run(golden.folder, folder, self.attention == "sdpa", "jit" in features)
        elif kind in RECIPES:
            if "accumulating" in features:  # Which the golden folder was not told.
                golden.options["micro_batches"] = 2
            DataParallelStep(golden, kind, self.attention, "counting" in features).run(folder, rank)
        else:
            transformers_step.run(golden, folder, self.attention, code, rank)


def built_in_cases(random):
    return [
        (model, dtype, attention, (code, options + random.choice(["", "", " --harsh"])))
        for model, more in [("tiny-llama", [("DTensor", "--tp 2")]), ("tiny-gpt2", [])]
        for code, options in VARIANTS + more
        for dtype, attention in itertools.product(DTYPES, ["eager", "sdpa"])
    ]


def recipe_cases(random):
    """Every architecture under every recipe, with all else drawn by lot."""
    cases = []
    for (model, config), recipe in itertools.product(CONFIGS.items(), ["", "autocast", *RECIPES]):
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
        # transformers' SDPA leaves out a cap on the scores, and has no sinks.
        fused = not config.get("attn_logit_softcapping", config["model_type"] == "gemma2")
        fused &= config["model_type"] != "gpt_oss"
        attention = random.choice(["eager", "sdpa"]) if fused else "eager"
        cases.append((model, random.choice(["bf16", *DTYPES]), attention, (code, options)))
    return cases


def long_cases(random):
    """Rows on which `compare` replays attention in blocks."""
    cases = []
    for kind, dtype in itertools.product(["full", "packed", "left", "right"], DTYPES):
        options = f"--tokens {kind},{random.randrange(10**6)},2,{random.randint(260, 400)},256"
        variant = (
            random.choice(["transformers", "autocast"]),
            options + random.choice(["", " --harsh"]),
        )
        cases.append(("tiny-llama", dtype, random.choice(["eager", "sdpa"]), variant))
    return cases


def expert_cases(random):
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


def cpu_cases(random):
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


def gpu_cases():
    settings = list(itertools.product(["bf16", "f16"], ["eager", *FUSED_ATTENTION]))
    settings += [("f32", "eager"), ("f32", "efficient")]
    wide = itertools.cycle(WIDE_VARIANTS)
    cases = []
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


def draw(seed, device):
    """Seeds in a row go through all the cases, in a shuffled order."""
    cases = cpu_cases(Random(seed)) if device == "cpu" else gpu_cases()
    Random(0).shuffle(cases)
    model, dtype, attention, (code, flags) = cases[seed % len(cases)]
    # A golden folder's loss scale is the largest at which its own step does not overflow.
    # A rank's own mean has larger gradients.
    if dtype == "f16" and ("--harsh" in flags or code.split()[0] in RECIPES):
        flags += f" --loss-scale {8 if '--harsh' in flags else 256}"
    return Step(model, dtype, attention, code, flags)


def has_overflowed(dump):
    """Whether a loss scaler would skip this step."""
    tensors = (each for path in dump.iterdir() for each in load_file(path).items())
    return any(name.endswith(".weight.grad") and not x.isfinite().all() for name, x in tensors)


@pytest.mark.search.with_args(draw, quick=24, full=len(cpu_cases(Random(0))))
def test_a_correct_step(seed, case, device, ranks, correct, tmp_path):
    model, dump = FILES.get(case.model, case.model), tmp_path / "dump"
    golden = write_golden(tmp_path, case.flags, device, model=model, dtype=case.dtype, seed=seed)
    if golden.ranks > 1:
        ranks.run(case.dump, golden, dump)
    else:
        case.dump(golden, 0, dump)
    if case.dtype == "f16" and has_overflowed(dump):
        pytest.skip("the step overflowed f16, so it is not a correct run")

    whole, name = compare(golden, dump), Random(seed).choice(list(PARTS)[1:])
    part = copy_subset(dump, PARTS[name], tmp_path / "part")
    parts = {name: compare(golden, part, partial=name not in SUBSETS)}
    correct("steps", {"everything": whole}, parts, harsh="--harsh" in case.flags)


def test_a_narrow_sum_beyond_its_grant_is_told_what_to_allow(ranks, tmp_path):
    """PyTorch's layer norm adds up a bias's gradient in bf16. Here one shard of it is 6% off."""
    flags = "--dp 2 --tokens left,356458,12,27,29"
    step = Step("gpt_neox-serial", "bf16", "eager", "fsdp-mixed counting", flags)
    golden = write_golden(tmp_path, flags, model=FILES[step.model], dtype=step.dtype, seed=600177)
    ranks.run(step.dump, golden, dump := tmp_path / "dump")
    comparison = compare(golden, dump)
    assert comparison.passed or "--allow narrow-accumulator" in str(comparison), comparison
    assert compare(golden, dump, allow=["narrow-accumulator"]).passed
