#!/usr/bin/env python3
"""Holds `--linear-format` to its imitation in examples/pytorch/linear_formats.py.

Needs torch and transformers. For each model, format and dtype:

- on the golden folder's own operands, the imitation in f64 must give each linear layer's output
  and gradients to within their one rounding;
- a whole step of transformers with the imitation's layers must pass `compare`, and so must a dump
  of its parameters alone. The distances of its loss and gradients from the golden ones are shown.

Then `compare` must name mistakes that are planted in the imitation.

    scripts/check_linear_formats.py build/bin/goldshard
"""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import logging

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "examples" / "pytorch"))
example = importlib.import_module("transformers_step")
Format = importlib.import_module("linear_formats").Format

FIXTURES = ROOT / "test" / "fixtures" / "models"
MODELS = {
    "tiny-llama": ["--batch", 3, "--seq", 40],
    "tiny-gpt2": ["--batch", 3, "--seq", 40],
    FIXTURES / "phi3": ["--tokens", FIXTURES / "phi3" / "tokens.safetensors"],
    FIXTURES / "mistral": ["--tokens", FIXTURES / "mistral" / "right.safetensors"],
}
FORMATS = [Format("fp8")] + [
    Format(name, rule) for name in ("mxfp8", "mxfp4", "nvfp4") for rule in ("ocp", "nvidia")
]


def goldshard(program: str, *words: object) -> Any:
    command = [program, *map(str, words), "--threads", "1", "--json"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode > 1:
        sys.exit(run.stderr)
    return json.loads(run.stdout)


def write_golden(program: str, folder: Path, model: Any, form: Any, dtype: str) -> Any:
    options = ["--model", model, *MODELS[model], "--dtype", dtype, "--linear-format", form.name]
    rule = [] if form.name == "fp8" else ["--scale-rule", form.rule]
    goldshard(program, "golden", "--out", folder, *options, *rule)
    return example.Golden(folder)


def rounding_ratio(ours: Tensor, operands: tuple[Tensor, Tensor], bias: Any = 0.0) -> float:
    """The worst error over what one rounding of the exact sum, and f64's own, can explain."""
    a, b = (each.double() for each in operands)
    exact = a @ b + bias
    limits = torch.finfo(ours.dtype)
    allowed = limits.eps / 2 * exact.abs().clamp(min=limits.smallest_normal)
    allowed += (a.shape[-1] + 1) * 2.0**-52 * (a.abs() @ b.abs() + abs(bias))
    return float(((ours.double() - exact).abs() / allowed).max())


def product_ratios(golden: Any, form: Any) -> Iterator[float]:
    dense = golden.load("dense.safetensors")
    is_turned = golden.config["model_type"] == "gpt2"
    for name, weight in dense.items():
        layer = name.removesuffix(".weight")
        if layer in (name, "lm_head") or weight.ndim != 2 or f"{layer}.input" not in dense:
            continue
        w, dw = (each.T if is_turned else each for each in (weight, dense[f"{name}.grad"]))
        w, x, dy = w.to(golden.dtype), dense[f"{layer}.input"], dense[f"{layer}.output.grad"]
        bias = dense.get(f"{layer}.bias", torch.zeros(())).to(golden.dtype).double()
        yield rounding_ratio(dense[f"{layer}.output"], form.for_output(x, w), bias)
        yield rounding_ratio(dw, form.for_weight_gradient(dy, x))
        # These share their input, whose gradient is one sum. `compare` judges that.
        if not layer.endswith(("q_proj", "k_proj", "v_proj", "gate_proj", ".up_proj")):
            yield rounding_ratio(dense[f"{layer}.input.grad"], form.for_input_gradient(dy, w))


def distance(dump: dict[str, Tensor], dense: dict[str, Tensor], suffix: str) -> float:
    names = [name for name in dump if name.endswith(suffix)]
    ours, theirs = (
        torch.cat([x[name].double().flatten() for name in names]) for x in (dense, dump)
    )
    return float((theirs - ours).norm() / ours.norm())


def verdict_of(result: Any) -> str:
    first = result.get("first")
    return f"{first['cause']} in {first['tensor']}" if first else "pass"


def check_step(program: str, folder: Path, model: Any, form: Any, dtype: str) -> bool:
    golden = write_golden(program, folder / "golden", model, form, dtype)
    ratios = list(product_ratios(golden, form))
    example.run(golden, folder / "dump", "eager", [])
    whole = goldshard(program, "compare", golden.folder, folder / "dump", "--require-all")
    dump = load_file(folder / "dump" / "rank0.safetensors")
    (folder / "sparse").mkdir()
    few = {name: x for name, x in dump.items() if ".weight" in name or name in ("loss", "logits")}
    save_file(few, folder / "sparse" / "rank0.safetensors")
    sparse = goldshard(program, "compare", golden.folder, folder / "sparse")
    dense = golden.load("dense.safetensors")
    passed = max(ratios) <= 1 and verdict_of(whole) == verdict_of(sparse) == "pass"
    print(
        f"{'ok  ' if passed else 'FAIL'} {Path(model).name} {form.name} {form.rule} {dtype}:",
        f"{len(ratios)} products within {max(ratios):.2f} of a rounding;",
        f"compare: {verdict_of(whole)}, and {verdict_of(sparse)} without activations;",
        f"the loss differs by {distance(dump, dense, 'loss'):.0e},",
        f"gradients by {distance(dump, dense, '.weight.grad'):.0e}",
        flush=True,
    )
    return passed


def mistakes() -> Iterator[tuple[str, str, AbstractContextManager[Any]]]:
    """A format, the cause that `compare` must give, and a change to the imitation."""

    def reused(form: Any, dy: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        return form.decoded(dy, -1, is_gradient=True), form.decoded(w, -1)

    for name in ("fp8", "mxfp8", "mxfp4", "nvfp4"):
        yield (
            name,
            "not-quantized",
            patch.object(Format, "decoded", lambda _, x, *a, **k: x.float()),
        )
    for name in ("fp8", "nvfp4"):
        yield name, "scale-rule", patch.object(Format, "amax", lambda _, x: x.abs().max())
    for name in ("mxfp8", "mxfp4", "nvfp4"):
        yield name, "block-axis", patch.object(Format, "for_input_gradient", reused)
    for name in ("mxfp8", "mxfp4"):
        yield name, "scale-rule", patch.object(example, "Format", lambda n, _: Format(n, "nvidia"))


def check_mistakes(program: str, folder: Path, dtype: str) -> Iterator[bool]:
    for number, (name, cause, change) in enumerate(mistakes()):
        golden = write_golden(program, folder / f"golden{number}", "tiny-gpt2", Format(name), dtype)
        with change:
            example.run(golden, folder / f"dump{number}", "eager", [])
        found = verdict_of(goldshard(program, "compare", golden.folder, folder / f"dump{number}"))
        passed = found.startswith(cause)
        print(f"{'ok  ' if passed else 'FAIL'} planted {cause} in {name} {dtype}: {found}")
        yield passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("program", help="the goldshard program")
    program = parser.parse_args().program
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    logging.set_verbosity_error()

    verdicts = []
    for dtype in ("f32", "bf16"):
        for model, form in product(MODELS, FORMATS):
            with tempfile.TemporaryDirectory() as folder:
                verdicts.append(check_step(program, Path(folder), model, form, dtype))
        with tempfile.TemporaryDirectory() as folder:
            verdicts.extend(check_mistakes(program, Path(folder), dtype))
    print(f"{verdicts.count(False)} of {len(verdicts)} checks failed")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
