#!/usr/bin/env python3
"""Holds the 8- and 4-bit formats to ml_dtypes, PyTorch and torchao, on the CPU.

    scripts/check_low_precision.py build/bin/goldshard

Needs those three and safetensors.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import (
    NVFP4Tensor,
    nvfp4_quantize,
    per_tensor_amax_to_scale,
)
from torchao.prototype.mx_formats.utils import to_blocked

Tensors = dict[str, Tensor]
Findings = Iterator[tuple[str, int, int]]  # What was compared, how many differ, and of how many.
FP8 = {"f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2"}
ELEMENTS = {"mxfp8": torch.float8_e4m3fn, "mxfp4": torch.float4_e2m1fn_x2}
RULES = {"ocp": ScaleCalculationMode.FLOOR, "nvidia": ScaleCalculationMode.RCEIL}


@dataclass
class Program:
    path: Path
    folder: Path

    def file(self, name: str, tensors: Tensors) -> str:
        save_file({key: x.contiguous() for key, x in tensors.items()}, self.folder / name)
        return str(self.folder / name)

    def op(self, command: str, inputs: Tensors) -> Tensors:
        files = ["--in", self.file("in", inputs), "--out", str(self.folder / "out")]
        subprocess.run([self.path, "op", *command.split(), *files], check=True, capture_output=True)
        return {name: x.clone() for name, x in load_file(self.folder / "out").items()}

    def fails(self, command: str, inputs: Tensors, results: Tensors) -> bool:
        files = ["--in", self.file("in", inputs), "--against", self.file("kernel", results)]
        done = subprocess.run(
            [self.path, "op", *command.split(), *files, "--json"], capture_output=True, check=False
        )
        return bool(json.loads(done.stdout)["verdict"] != "pass")


def differing(ours: Tensor, theirs: Tensor) -> tuple[int, int]:
    """By bytes, except that all NaNs of fp8 are alike."""
    differs = ours.view(torch.uint8).flatten() != theirs.contiguous().view(torch.uint8).flatten()
    if ours.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        differs &= ~(ours.float().isnan() & theirs.float().isnan()).flatten()
    return int(differs.sum()), differs.numel()


def casts(program: Program) -> Findings:
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    some = torch.randint(-(2**31), 2**31, (2**20,), dtype=torch.int32)
    for x in (every.view(torch.bfloat16), every.view(torch.float16), some.view(torch.float32)):
        for ours, theirs in FP8.items():
            dtype = getattr(torch, theirs)
            plain = program.op(f"cast --out-dtype {ours}", {"x": x})["out"]
            with np.errstate(invalid="ignore", over="ignore"):
                wanted = x.float().numpy().astype(getattr(ml_dtypes, theirs)).view(np.uint8)
            yield (
                f"{x.dtype} to {ours}, ml_dtypes",
                *differing(plain, torch.tensor(wanted).view(dtype)),
            )
            # PyTorch saturates only e4m3 by itself.
            inside = x if ours == "f8e4m3" else x.float().clamp(-57344, 57344)
            saturated = program.op(f"cast --out-dtype {ours} --saturate", {"x": x})["out"]
            yield (
                f"{x.dtype} to {ours} --saturate, PyTorch",
                *differing(saturated, inside.to(dtype)),
            )


def uneven(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """Blocks of many sizes, and some of zeros."""
    sizes = (3 * torch.randn(rows, columns // 16)).exp() * (torch.rand(rows, 1) > 0.02)
    return (torch.randn(rows, columns) * sizes.repeat_interleave(16, 1)).to(dtype)


def blocks(program: Program) -> Findings:
    for dtype in (torch.bfloat16, torch.float32):
        x = uneven(1000, 1056, dtype)
        whole = per_tensor_amax_to_scale(x.float().abs().max())
        cases = {
            f"{name} --scale-rule {rule}": to_mx(x, element, 32, mode)
            for name, element in ELEMENTS.items()
            for rule, mode in RULES.items()
        } | {"nvfp4": nvfp4_quantize(x, 16, whole)}
        for options, (scales, codes) in cases.items():
            ours = program.op(f"block_quantize --format {options}", {"x": x})
            tiled = program.op(f"block_quantize --swizzle --format {options}", {"x": x})["scales"]
            yield f"{dtype} to {options}: codes", *differing(ours["codes"], codes)
            yield f"{dtype} to {options}: scales", *differing(ours["scales"], scales)
            yield f"{dtype} to {options}: swizzled", *differing(tiled, to_blocked(scales))


def verdicts(program: Program) -> Findings:
    """Other people's correct results must pass."""
    x, w = uneven(96, 512, torch.bfloat16), uneven(80, 512, torch.bfloat16)
    for name in (*ELEMENTS, "nvfp4"):
        if name == "nvfp4":
            wholes = [per_tensor_amax_to_scale(y.float().abs().max()) for y in (x, w)]
            a, b = (
                NVFP4Tensor.to_nvfp4(y.float(), per_tensor_scale=whole)
                for y, whole in zip((x, w), wholes, strict=True)
            )
            inputs = {"tensor_scale_a": wholes[0], "tensor_scale_b": wholes[1]}
        else:
            a, b = (MXTensor.to_mx(y, ELEMENTS[name], 32) for y in (x, w))
            inputs = {}
        decoded = a.dequantize(torch.float32)
        results = {"out": decoded, "codes": a.qdata, "scales": a.scale}
        failed = program.fails(f"block_quantize --format {name}", {"x": x}, results)
        yield f"verdict on torchao's {name}", failed, 1
        inputs |= {"a": a.qdata, "b": b.qdata.T, "scale_a": a.scale, "scale_b": b.scale}
        out = decoded @ b.dequantize(torch.float32).T
        yield (
            f"verdict on its product in {name}",
            program.fails("scaled_matmul", inputs, {"out": out}),
            1,
        )

    a, b = (torch.randn(size, 512).mul(50).to(torch.float8_e4m3fn) for size in (96, 80))
    for shape_a, shape_b in (((), ()), ((96, 1), (1, 80))):
        scales = {"scale_a": torch.rand(shape_a), "scale_b": torch.rand(shape_b)}
        for dtype in (torch.float32, torch.bfloat16):
            out = torch._scaled_mm(a, b.T, **scales, out_dtype=dtype)
            failed = program.fails("scaled_matmul", {"a": a, "b": b.T} | scales, {"out": out})
            yield f"verdict on torch._scaled_mm to {dtype}, scales {shape_a}", failed, 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("program", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    wrong = 0
    with tempfile.TemporaryDirectory() as folder:
        for check in (casts, blocks, verdicts):
            for what, count, total in check(Program(args.program, Path(folder))):
                print(f"{'WRONG' if count else 'ok':5} {what}: {count:,} of {total:,} differ")
                wrong += count
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
