"""The 8- and 4-bit formats against ml_dtypes, PyTorch and torchao, and `mma` against GPUs."""

from pathlib import Path

import goldshard
import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import (
    NVFP4Tensor,
    nvfp4_quantize,
    per_tensor_amax_to_scale,
)
from torchao.prototype.mx_formats.utils import to_blocked

ELEMENTS = {"mxfp8": torch.float8_e4m3fn, "mxfp4": torch.float4_e2m1fn_x2}
RULES = {"ocp": ScaleCalculationMode.FLOOR, "nvidia": ScaleCalculationMode.RCEIL}


def differing(ours, theirs):
    """How many bytes differ. All NaNs of fp8 are alike."""
    differs = ours.view(torch.uint8).flatten() != theirs.contiguous().view(torch.uint8).flatten()
    if ours.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        differs &= ~(ours.float().isnan() & theirs.float().isnan()).flatten()
    return int(differs.sum())


def uneven(rows, columns, dtype):
    """Blocks of many sizes, and some of zeros."""
    sizes = (3 * torch.randn(rows, columns // 16)).exp() * (torch.rand(rows, 1) > 0.02)
    return (torch.randn(rows, columns) * sizes.repeat_interleave(16, 1)).to(dtype)


def tensor_scale(x):
    return per_tensor_amax_to_scale(x.float().abs().max())


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_casts(source, name):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    some = torch.randint(-(2**31), 2**31, (2**20,), dtype=torch.int32)
    x, dtype = (some if source == torch.float32 else every).view(source), getattr(torch, name)
    with np.errstate(invalid="ignore", over="ignore"):
        wanted = torch.tensor(x.float().numpy().astype(getattr(ml_dtypes, name)).view(np.uint8))
    assert not differing(goldshard.op("cast", {"x": x}, out_dtype=dtype)["out"], wanted.view(dtype))
    # PyTorch saturates only e4m3 by itself.
    inside = x if dtype == torch.float8_e4m3fn else x.float().clamp(-57344, 57344)
    saturated = goldshard.op("cast", {"x": x}, out_dtype=dtype, saturate=True)["out"]
    assert not differing(saturated, inside.to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("name", "rule"), [*((name, rule) for name in ELEMENTS for rule in RULES), ("nvfp4", "ocp")]
)
def test_codes_and_scales_are_torchaos(name, rule, dtype):
    x = uneven(1000, 1056, dtype)
    if name == "nvfp4":
        scales, codes = nvfp4_quantize(x, 16, tensor_scale(x))
    else:
        scales, codes = to_mx(x, ELEMENTS[name], 32, RULES[rule])
    ours = goldshard.op("block_quantize", {"x": x}, format=name, scale_rule=rule)
    tiled = goldshard.op("block_quantize", {"x": x}, format=name, scale_rule=rule, swizzle=True)
    assert not differing(ours["codes"], codes)
    assert not differing(ours["scales"], scales)
    assert not differing(tiled["scales"], to_blocked(scales))


@pytest.mark.parametrize("name", [*ELEMENTS, "nvfp4"])
def test_torchaos_results_pass(name):
    x, w = uneven(96, 512, torch.bfloat16), uneven(80, 512, torch.bfloat16)
    if name == "nvfp4":
        a, b = (NVFP4Tensor.to_nvfp4(y.float(), per_tensor_scale=tensor_scale(y)) for y in (x, w))
        inputs = {"tensor_scale_a": tensor_scale(x), "tensor_scale_b": tensor_scale(w)}
    else:
        a, b = (MXTensor.to_mx(y, ELEMENTS[name], 32) for y in (x, w))
        inputs = {}
    decoded = a.dequantize(torch.float32)
    results = {"out": decoded, "codes": a.qdata, "scales": a.scale}
    goldshard.assert_correct("block_quantize", {"x": x}, results, format=name)
    inputs |= {"a": a.qdata, "b": b.qdata.T, "scale_a": a.scale, "scale_b": b.scale}
    out = decoded @ b.dequantize(torch.float32).T
    goldshard.assert_correct("scaled_matmul", inputs, {"out": out})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shapes", [((), ()), ((96, 1), (1, 80))], ids=["tensor", "rows"])
def test_scaled_mm_passes(shapes, dtype):
    a, b = (torch.randn(size, 512).mul(50).to(torch.float8_e4m3fn) for size in (96, 80))
    scales = {"scale_a": torch.rand(shapes[0]), "scale_b": torch.rand(shapes[1])}
    out = torch._scaled_mm(a, b.T, **scales, out_dtype=dtype)
    goldshard.assert_correct("scaled_matmul", {"a": a, "b": b.T} | scales, {"out": out})


@pytest.mark.skipif("not config.option.tensor_cores", reason="needs --tensor-cores=FOLDER")
def test_mma_has_the_bits_that_were_measured_on_gpus(pytestconfig, row):
    """docs/low-precision.md says where the measurements come from, and how to store them."""
    paths = sorted(Path(pytestconfig.option.tensor_cores).glob("*-*-*.safetensors"))
    assert paths, "the folder has no GPU-OPERANDS-RESULT.safetensors"
    wrong = {}
    for path in paths:
        (gpu, _, result), inputs = path.stem.split("-"), load_file(path)
        measured = inputs.pop("out")
        verdict = goldshard.judge("mma", inputs, {"out": measured}, hardware=gpu, out_dtype=result)
        row({"Set": path.stem, "Dot products": measured.numel(), "Every bit": verdict.status})
        if not verdict:
            wrong[path.stem] = verdict
    assert not wrong
