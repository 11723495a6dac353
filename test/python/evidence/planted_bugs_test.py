"""`compare` finds each planted bug at its tensor, with its cause. `assert_close` does not."""

import re
from functools import cache, partial

import pytest
import torch
from planted_bugs import BUGS, dump
from safetensors.torch import load_file
from trials import compare, write_golden


@pytest.fixture(scope="module")
def golden_of(tmp_path_factory, device):
    return cache(lambda flags: write_golden(tmp_path_factory.mktemp("bugs"), flags, device))


def first_not_close(golden, folder, pattern="", **limits):
    """The first tensor whose name matches and that `assert_close` rejects, or None."""
    files = [f"rank{rank}.safetensors" for rank in range(golden.ranks)]
    ranks = [(load_file(folder / file), load_file(golden.folder / file)) for file in files]
    for name in filter(re.compile(pattern).search, golden.tensors):
        for actual, expected in (each for each in ranks if name in each[0]):
            try:
                wanted = expected[name]
                torch.testing.assert_close(actual[name].to(wanted.dtype), wanted, **limits)
            except AssertionError:
                return name
    return None


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_found(name, golden_of, ranks, row, tmp_path):
    bug, golden = BUGS[name], golden_of(BUGS[name].flags)
    ranks.run(partial(dump, name), golden, tmp_path)
    comparison = compare(golden, tmp_path)
    assert comparison.status == ("fail" if bug.cause else "pass"), comparison
    first = comparison.first or {}
    assert (first.get("tensor"), first.get("cause")) == (bug.tensor, bug.cause), comparison

    ratio = float(first.get("ratio", 0))
    default = first_not_close(golden, tmp_path)
    loose = first_not_close(golden, tmp_path, r"^loss$|\.updated$", rtol=1e-2, atol=1e-2)
    row(
        {
            "Bug": name,
            "Options": bug.flags.replace("--model tiny-", "").replace(" --dtype bf16", ""),
            "First tensor": f"`{bug.tensor}`" if first else "pass",
            "Cause": bug.cause or "",
            "Error ÷ tolerance": "over 1000" if ratio >= 1000 else f"{ratio:.3g}" if first else "",
            "Default": {bug.tensor: "right tensor", None: "pass"}.get(default, "false alarm"),
            "1e-2": "fail" if loose else "pass",
        }
    )
