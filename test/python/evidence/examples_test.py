"""The Python examples, as programs."""

import subprocess
import sys
from pathlib import Path

import pytest
from trials import compare, slow_unless, write_golden

EXAMPLES = {
    "pytorch/parallel_step.py": "--tp 2 --dp 2",
    "pytorch/expert_step.py": "--model tiny-moe --dp 2 --cp 2 --ep 2",
    "pytorch/transformers_step.py": "--tp 2",
    "pytorch/data_parallel_step.py": "--dp 2 --tokens full,0,6,32,250",
    "jax/llama_step.py": "",
}


@pytest.mark.parametrize("name", [slow_unless("expert" in name, name) for name in EXAMPLES])
def test_an_examples_dump_passes(name, tmp_path):
    golden = write_golden(tmp_path, EXAMPLES[name], dtype="bf16")
    example = Path(__file__).parents[3] / "examples" / name
    subprocess.run([sys.executable, example, golden.folder, tmp_path / "dump"], check=True)
    comparison = compare(golden, tmp_path / "dump")
    assert comparison.status == "pass", comparison


def test_the_tutorial_finds_its_bug():
    root = Path(__file__).parents[3]
    command = [sys.executable, root / "examples/pytorch/find_a_bug.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert (
        f"find_a_bug.py\n{done.stdout}```" in (root / "docs/tutorial/finding-a-bug.md").read_text()
    )
    subprocess.run([*command, "--mended"], check=True)
