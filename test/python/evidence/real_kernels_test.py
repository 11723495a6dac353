"""`assert_like` on other projects' kernels. Without a GPU, Triton's interpreter runs them.

The Triton kernels have not been judged in bf16. flash-linear-attention's `chunk_delta_rule` takes
only 16 bits, so it is skipped in f32.
"""

import pytest
import real_kernels
import torch
from golden_folder import DTYPES
from goldshard.torch import judge_like, sweep
from real_kernels import CASES
from torch.utils._pytree import tree_flatten, tree_unflatten


@pytest.fixture
def triton_on_the_cpu(device, monkeypatch):
    if device == "cpu":
        pytest.importorskip("triton_on_the_cpu").install(monkeypatch)


def scaling(kernel, factor):
    def run(*inputs):
        with torch.no_grad():
            (first, *rest), form = tree_flatten(kernel(*inputs))
        return tree_unflatten([first * factor, *rest], form)

    return run


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("triton_on_the_cpu")
@pytest.mark.usual(dtype=["f32", "f16"])
@pytest.mark.parametrize("name", CASES)
def test_a_real_kernel_passes_and_two_percent_or_zero_fails(name, dtype, device, row):
    pytest.importorskip(name.split()[0])

    def new(*shape, then=lambda x: x):
        return then(torch.randn(shape)).to(device, DTYPES[dtype]).requires_grad_()

    if (name, dtype) == ("fla chunk_delta_rule", "f32"):
        pytest.skip("this kernel takes only 16 bits")
    kernel, reference, *inputs = CASES[name](new)
    verdict = judge_like(kernel, reference, *inputs, allow=["overwrite"])
    tensors = verdict.tensors.values()
    row(
        {
            "Kernel": name,
            "Dtype": dtype,
            "Verdict": verdict.status,
            "Granted": "; ".join({x.granted for x in tensors} - {""}),
            "Error/tolerance": f"{max(x.ratio for x in tensors):.2f}",
            "Resolution": f"{max(x.resolution for x in tensors):.2g}",
        }
    )
    if (name, dtype) == ("liger_kernel group_norm", "f16"):  # It adds its bias's gradient in f16.
        verdict = judge_like(kernel, reference, *inputs, allow=["narrow-accumulator"])
    assert verdict.passed, verdict
    for factor in (0, 1.02):
        wrong = judge_like(
            scaling(kernel, factor), torch.no_grad()(reference), *inputs, allow=["overwrite"]
        )
        assert wrong.status == "fail", (factor, wrong)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("triton_on_the_cpu")
@pytest.mark.usual(dtype=["f16"])
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("liger")])
def test_a_real_kernel_in_a_sweep(name, dtype, device, monkeypatch, pytestconfig, row):
    pytest.importorskip(name.split()[0])
    functions = []

    def new(*shape, then=lambda x: x):
        return then(torch.randn(shape)).to(device, DTYPES[dtype]).requires_grad_()

    def make(**sizes):
        for size, value in sizes.items():
            monkeypatch.setattr(real_kernels, size, value)
        functions[:] = CASES[name](new)
        return functions[2:]

    found = sweep(
        lambda *inputs: functions[0](*inputs),
        lambda *inputs: functions[1](*inputs),
        make,
        {"ROWS": range(4, 40), "WIDTH": range(8, 1100, 8), "CLASSES": range(2, 1100)},
        allow=["overwrite", *["narrow-accumulator"] * name.endswith("group_norm")],
        seconds=600,
        seed=pytestconfig.option.seed,
        case=f"cases={pytestconfig.option.count or 50}",
    )
    row({"Kernel": name, "Dtype": dtype, "Outcome": found.case or str(found).partition("\n")[0]})
    assert found.passed, found
