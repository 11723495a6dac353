"""`check_sharding` on each tensor- and expert-parallel plan of transformers, with all gradients.

Whatever does not pass is run again on gloo without goldshard, and must go wrong there too.
"""

from functools import partial

import plain_plans
import pytest
import tiny_transformers as tiny
import transformers
from goldshard.torch import check_sharding

QUICK = {"gemma2-tp", "llama-tp", "mixtral-ep"}
VERSION = "5.27.1"  # With another, failures are only confirmed and listed.
XIELU = "mlp.act_fn", True, "the gradients of xIELU's two parameters are never summed"
NORMS = "self_attn.k_norm", True, "the gradients of q_norm and k_norm are never summed"
# The module that is blamed, whether in backward, and what transformers does wrong.
FAILURES = {
    "apertus-tp": XIELU,
    "apertus1p5_text-tp": XIELU,
    "hrm_text-tp": ("self_attn.q_proj", False, "fused weights are sharded before they are split"),
    "muse_glimmer_assistant-tp": NORMS,
    "qwen3_omni_moe_text-tp": NORMS,
    "qwen3_omni_moe_thinker-tp": NORMS,
    "qwen3_vl_moe-tp": NORMS,
    "qwen3_vl_moe_text-tp": NORMS,
}


def pytest_generate_tests(metafunc):
    cases = map("-".join, tiny.cases())
    slow = [pytest.mark.slow]
    metafunc.parametrize("case", [pytest.param(x, marks=slow * (x not in QUICK)) for x in cases])


@pytest.mark.filterwarnings("ignore")
def test_plan(case, tmp_path, row, record_property):
    name, plan = case.rsplit("-", 1)
    is_known = transformers.__version__ == VERSION

    def count(outcome):
        record_property("plan", [outcome, name, plan])

    def skip(outcome, reason):
        count(f"no verdict: {outcome}")
        assert case not in QUICK and not (is_known and case in FAILURES), reason
        pytest.skip(f"{case}: {outcome}: {reason}")

    try:
        model_class = tiny.save(name, tmp_path)
    except tiny.NoTinyModelError as error:
        skip("no tiny dense run", error)
    step = partial(tiny.step, model_class, tmp_path)
    try:
        report = check_sharding(step, partial(step, plan), tiny.RANKS, timeout=120)
    except Exception as error:
        plain = plain_plans.compare(model_class, tmp_path, plan)
        if not isinstance(plain, str) or not plain.startswith(type(error).__name__):
            raise
        skip("transformers raises", plain)
    count(report.status)
    count("any verdict")
    assert report.status != "inconclusive" and not report.notes, report
    module, in_backward, mistake = FAILURES.get(case, ("", None, ""))
    if report.first:
        plain = plain_plans.compare(model_class, tmp_path, plan, **plain_plans.FLOAT64)
        figure = plain_plans.describe(plain)
        row({"Plan": case, "Mistake": mistake, "Blamed": report.first, "On gloo": figure})
        assert set(plain) == set(report.wrong), report
    if is_known:
        assert report.passed == (case not in FAILURES), report
    if is_known and report.first:
        assert report.first.module.endswith(module), report
        assert report.first.in_backward == in_backward, report
