"""8- and 4-bit arrays, in and out."""

import goldshard
import ml_dtypes
import numpy as np
import pytest
import torch
from goldshard.torch import watch
from torch.utils._python_dispatch import TorchDispatchMode

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_every_f16_is_cast_as_ml_dtypes_does(dtype: type) -> None:
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    out = goldshard.op("cast", {"x": x}, out_dtype=dtype)["out"]
    assert out.dtype == dtype
    with np.errstate(invalid="ignore", over="ignore"):
        wanted = x.astype(dtype).astype(np.float32)
    back = goldshard.op("cast", {"x": out}, out_dtype="f32")["out"]
    np.testing.assert_array_equal(back, wanted)


def test_a_cast_that_saturates_is_judged() -> None:
    x = torch.linspace(-600, 600, 1001)
    mine = {"out": x.clamp(-448, 448).to(torch.float8_e4m3fn)}
    assert goldshard.judge("cast", {"x": x}, mine, out_dtype=torch.float8_e4m3fn, saturate=True)
    verdict = goldshard.judge("cast", {"x": x}, mine, out_dtype="f8e4m3", saturate=False)
    assert verdict.cause == "early-saturation"


def test_codes_and_scales_come_back_in_their_dtypes_and_can_be_multiplied() -> None:
    x, w = torch.randn(2, 8, 64, generator=torch.Generator().manual_seed(0))
    a, b = (goldshard.op("block_quantize", {"x": y}, format="mxfp4") for y in (x, w))
    assert (a["codes"].dtype, a["scales"].dtype) == (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
    pairs = a["codes"].view(torch.uint8).long()
    codes = E2M1[torch.stack([pairs % 16, pairs // 16], -1).flatten(1)]
    assert torch.equal(a["out"], codes * a["scales"].float().repeat_interleave(32, 1))

    inputs = {"a": a["codes"], "b": b["codes"].T, "scale_a": a["scales"], "scale_b": b["scales"]}
    wanted = (a["out"].double() @ b["out"].double().T).float()
    assert torch.equal(goldshard.op("scaled_matmul", inputs)["out"], wanted)


def test_numpy_gets_pairs_of_codes_as_bytes() -> None:
    x = np.array([[1, -6]], dtype=np.float32)
    got = goldshard.op("block_quantize", {"x": x}, format="mxfp4")
    assert got["codes"].tolist() == [[0xF2]]
    assert got["scales"].dtype == ml_dtypes.float8_e8m0fnu
    assert goldshard.judge("block_quantize", {"x": x}, got, format="mxfp4")


def test_mma_cuts_what_the_exact_sum_keeps() -> None:
    a = torch.tensor([[128, 1]]).to(torch.float8_e4m3fn)
    assert goldshard.op("mma", {"a": a, "b": a.T}, hardware="h100")["out"].item() == 16384
    assert goldshard.op("mma", {"a": a.half(), "b": a.T.half()}, hardware="h100")["out"] == 16385


def test_watch_accepts_pytorchs_casts() -> None:
    x = 300 * torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
    with watch(torch.nn.Identity()) as report:
        x.to(torch.float8_e4m3fn).T.contiguous().float()
        (200 * x).to(torch.float8_e5m2).float()
    assert report.passed, report
    assert report.judged >= 6
    with watch(torch.nn.Identity()) as report:
        x.abs().to(torch.float8_e8m0fnu).clone().float()
    assert (report.status, report.judged, report.unjudged) == ("pass", 4, {})


class Doubling(TorchDispatchMode):
    """Doubles each result of one dtype."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        x = op(*args, **kwargs)
        return (2 * x.float()).to(x.dtype) if x.dtype == self.dtype else x


@pytest.mark.parametrize(
    ("dtype", "status"), [(torch.float8_e8m0fnu, "inconclusive"), (torch.float32, "fail")]
)
def test_a_wrong_cast_to_or_from_e8m0_does_not_pass(dtype, status) -> None:
    x = torch.linspace(1, 300, 101)
    with Doubling(dtype), watch(torch.nn.Identity()) as report:
        x.to(torch.float8_e8m0fnu).float()
    assert report.status == status, report


class Casting(TorchDispatchMode):
    """Casts to e5m2 as a kernel that stops at `limit` would."""

    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(args[0].clamp(-self.limit, self.limit), **kwargs)


@pytest.mark.parametrize(("limit", "passes"), [(torch.inf, True), (57344, True), (32768, False)])
def test_watch_accepts_a_cast_that_saturates_or_overflows(limit, passes) -> None:
    x = torch.linspace(-1e5, 1e5, 101)
    with Casting(limit), watch(torch.nn.Identity()) as report:
        x.to(torch.float8_e5m2)
    assert report.passed == passes, report


def test_another_8_bit_float_is_refused() -> None:
    with pytest.raises(goldshard.InputError, match="float8_e4m3fnuz"):
        goldshard.op("cast", {"x": torch.zeros(1, dtype=torch.float8_e4m3fnuz)})
