"""`assert_like` beside `torch.testing.assert_close`, on formulas under torch.compile."""

import pytest
import torch
from formulas import CASES, spoiled
from golden_folder import DTYPES
from goldshard.torch import judge_like
from trials import slow_unless


def is_close(kernel, reference, inputs, **tolerance):
    def everything(function):
        results = function(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        torch.manual_seed(1)
        upstream = [torch.randn_like(x.contiguous()) for x in results]
        return [*results, *torch.autograd.grad(results, inputs, upstream)]

    try:
        torch.testing.assert_close(everything(kernel), everything(reference), **tolerance)
    except AssertionError:
        return False
    return True


@pytest.mark.usual(dtype=["bf16"])
@pytest.mark.parametrize("reference", CASES, ids=lambda f: f.__name__)
@pytest.mark.parametrize("how", ["eager", slow_unless(False, "compiled")])
def test_the_kernel_passes_and_two_percent_or_zero_fails(how, reference, dtype, device, row):
    shapes = CASES[reference]
    inputs = [torch.randn(shape).to(device, DTYPES[dtype]).requires_grad_() for shape in shapes]
    kernel = torch.compile(reference) if how == "compiled" else reference
    faults = [(place, factor) for place in range(-1, len(inputs)) for factor in (1.02, 0)]
    wrong = {fault: spoiled(kernel, *fault) for fault in faults}
    verdict = judge_like(kernel, reference, *inputs)
    assert verdict.status == "pass", verdict
    for fault, each in wrong.items():
        assert judge_like(each, reference, *inputs).status == "fail", fault

    def score(**tolerance):
        if not is_close(kernel, reference, inputs, **tolerance):
            return "false alarm"
        missed = sum(is_close(each, reference, inputs, **tolerance) for each in wrong.values())
        return f"misses {missed} of {len(wrong)}" if missed else "right"

    row(
        {
            f"Formula, {how} in {dtype}": f"`{reference.__name__}`",
            "Resolution": f"{max(each.resolution for each in verdict.tensors.values()):.1%}",
            "`assert_like`": "right",
            "`assert_close`": score(),
            "with atol 0.1, rtol 0.05": score(atol=0.1, rtol=0.05),
        }
    )
