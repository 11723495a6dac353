"""The estimate of peak memory against the peak resident size that Linux reports."""

import re
import subprocess
import sys

import pytest
import torch
from goldshard._program import PROGRAM
from safetensors.torch import load_file, save_file
from trials import FIXTURES, pretrained, slow_unless, write_golden

TOLERANCE = 0.25
ROUGH_TOLERANCE = 0.5  # For op, compare and generate.
GROWTH = 0.05

# Ten times the usual batch or row, and then enough for the activations to outweigh all else.
BUILT_IN = [
    "train --batch 60",
    "train --batch 60 --model tiny-gpt2",
    "train --batch 60 --tp 2 --dp 2",
    "check --batch 60 --tp 2 --dp 2",
    "train --seq 320",
    "train --batch 200",
    "train --batch 200 --model tiny-gpt2",
    "train --batch 200 --dtype bf16 --dropout 0.1",
    "train --batch 200 --micro-batches 4",
    "train --batch 200 --tp 4",
    "train --batch 200 --tp 4 --sp",
    "train --batch 200 --dp 2 --pp 2 --micro-batches 3",
    "check --batch 200 --tp 2 --dp 2",
    "train --batch 1 --seq 1600 --micro-batches 8",
    "train --batch 200 --pp 2 --micro-batches 10 --schedule 1f1b",
    "train --batch 200 --recompute",
    "train --batch 200 --model tiny-moe",
    "train --batch 200 --model tiny-moe --dp 4 --ep 4 --zero 3",
    "train --batch 2 --seq 1600 --cp 4",
    "train --batch 100 --model tiny-moe --tp 4 --sp",
]
REAL = [
    "train --batch 2",
    "train --batch 2 --dp 2 --zero 0 --dtype bf16",
    "check --batch 2 --seq 64 --tp 4 --dp 2",
]
ROWS, HEADS = [1024, 2048], [1, 1024, 2, 8]
OPS = {
    "exp": {"x": ROWS},
    "sum": {"x": ROWS},
    "all_gather": {"x": [16, 1 << 17]},
    "gelu_tanh": {"x": ROWS, "out.grad": ROWS},
    "layer_norm": {"x": ROWS, "out.grad": ROWS},
    "matmul": {"a": [2048, 8], "b": [8, 2048]},
    "attention": dict.fromkeys(["q", "k", "v", "out.grad"], HEADS),
    "grouped_matmul": {"a": [2048, 8], "b": [2, 8, 1024], "offsets": torch.tensor([700, 2048])},
    "experts": {
        "x": [1024, 256],
        "gate_up": [8, 512, 256],
        "down": [8, 256, 256],
        "indices": torch.arange(4096).view(1024, 4) % 8,
        "weights": [1024, 4],
        "out.grad": [1024, 256],
    },
}
GOLDEN = ["--batch 1 --seq 800", "--batch 100 --dtype bf16 --model tiny-gpt2"]


# A child's peak starts at the size of its parent, so a small interpreter stands in between.
MEASURE = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
assert status == ("wrong" in sys.argv), status
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def peak(*words):
    """In MiB."""
    return float(subprocess.check_output([sys.executable, "-Sc", MEASURE, PROGRAM, *words]))


@pytest.fixture
def check(row):
    def run(line, tolerance, *more):
        words = [*line.split(), *more]
        # The estimate is in the message with which a run is refused when it may use nothing.
        command = [PROGRAM, *words, "--memory-limit", "0"]
        refusal = subprocess.run(command, capture_output=True)
        found = re.search(r"needs about ([\d.]+) ([MG])iB", refusal.stderr.decode())
        assert found, refusal.stderr
        estimate, measured = float(found[1]) * (1024 if found[2] == "G" else 1), peak(*words)
        row({"Run": f"`{line}`", "Estimate": round(estimate), "Measured": round(measured)})
        assert estimate == pytest.approx(measured, rel=tolerance)

    return run


@pytest.mark.parametrize("line", [slow_unless(line == BUILT_IN[0], line) for line in BUILT_IN])
def test_a_built_in_model(line, check):
    check(line, TOLERANCE, "--steps", "2")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("flags", ["", "--tp 2 --sp --dp 2 --ep 2 --dtype bf16"])
def test_other_attention_and_experts(name, flags, check):
    check(f"train --batch 600 {flags}", TOLERANCE, "--steps", "2", "--model", FIXTURES / name)


@pytest.mark.slow
@pytest.mark.usual(model=["openai-community/gpt2"])
@pytest.mark.parametrize("line", REAL)
def test_a_pretrained_model(model, line, check):
    check(line, TOLERANCE, "--steps", "2", "--model", pretrained(model))


@pytest.mark.slow
def test_training_does_not_grow():
    early, late = (peak(*BUILT_IN[2].split(), "--steps", steps) for steps in ("5", "50"))
    assert late <= early * (1 + GROWTH)


@pytest.mark.parametrize("op", [slow_unless(op == "exp", op) for op in OPS])
def test_an_op(op, check, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    inputs = {name: x if torch.is_tensor(x) else torch.zeros(x) for name, x in OPS[op].items()}
    save_file(inputs, "in")
    check(f"op {op} --in in --out out", ROUGH_TOLERANCE)
    # A result that passes may need much less.
    save_file({name: x + 1 for name, x in load_file("out").items()}, "wrong")
    check(f"op {op} --in in --against wrong", ROUGH_TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("flags", GOLDEN)
def test_compare(flags, check, tmp_path):
    folder = write_golden(tmp_path, flags).folder
    check("compare", ROUGH_TOLERANCE, folder, folder)


@pytest.mark.slow
def test_generate(check):
    check("generate --max-new-tokens 2", ROUGH_TOLERANCE, "--prompt-ids", ",".join(["1"] * 6400))
