"""Which of a search's cases show nothing, although `assert_like` gives a verdict on them.

A search goes where nobody would have pointed `assert_like`: to overflow, to sizes of 1, and to
values on which a correct kernel with another algorithm loses more digits than its reference does.
"""

from collections.abc import Iterable

import torch

from goldshard import _core
from goldshard._ops import TensorVerdict, Verdict
from goldshard.torch.hardening import FLOATS
from goldshard.torch.reference import Reference
from goldshard.torch.runs import Run, local

OF_F32 = 2**-22  # What one operation in f32 may lose.
# Where the true result is all zeros, the terms that cancel are unknown. A norm of one value
# multiplies it by the inverse root of its epsilon, which is up to 2^10.
OF_ZEROS = 2**10 * OF_F32


def overflows(reference: Reference) -> bool:
    """Whether a result is NaN, or too large for its dtype. A true -inf is a mask's."""
    for name, x in reference.results.items():
        stored = reference.run.outputs.get(name)
        kept = x.truth if stored is None else local(stored).detach().cpu().to(torch.complex128)
        rounded = x.truth.to(x.dtype) if x.dtype in FLOATS else x.truth
        masks = (x.truth == -torch.inf).sum()
        if max((~kept.isfinite()).sum(), (~rounded.isfinite()).sum()) > masks:
            return True
    return False


def _largest(tensors: Iterable[torch.Tensor]) -> float:
    floats = (local(x).detach().double() for x in tensors if x.is_floating_point() and x.numel())
    return max((x.nan_to_num(0, 0, 0).abs().max().item() for x in floats), default=0.0)


def _may_cancel(name: str, run: Run, reference: Reference, is_hardened: bool) -> bool:
    """Whether its error could be that of a difference of larger values."""
    theirs = (run.outputs | run.gradients).get(name)
    if theirs is None or not theirs.is_floating_point():
        return False
    true = reference.results[name].truth
    largest = _largest(x.truth for x in reference.results.values())
    limit = max(
        torch.finfo(theirs.dtype).eps * _largest([true]) if is_hardened else 0,
        OF_F32 * largest if name in run.gradients else 0,  # As scans find their gates'.
        0 if true.any() else OF_ZEROS * max(largest, _largest(reference.run.inputs.values()), 1),
    )
    return bool((local(theirs).detach().cpu().double() - true).abs().max() <= limit)


def is_doubtful(verdict: Verdict, run: Run, reference: Reference, is_hardened: bool) -> bool:
    """Whether another algorithm's rounding could explain each of a verdict's failures."""

    def is_open(x: TensorVerdict) -> bool:
        if x.name not in reference.results or x.test in ("finite", "bits", "dtype"):
            return False
        if x.test in ("grant", "likeness"):  # It is within its tolerance.
            return is_hardened
        is_near = is_hardened and x.ratio < _core.gross_ratio
        return is_near or _may_cancel(x.name, run, reference, is_hardened)

    return all(is_open(x) for x in verdict.tensors.values() if x.status == "fail")
