"""The op table, and its judge."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from goldshard import _core
from goldshard._arrays import like, to_tensor
from goldshard._options import words


@dataclass(frozen=True)
class TensorVerdict:
    """What was found about one result."""

    name: str
    passed: bool
    test: str  # The one that came closest to failing.
    ratio: float  # Its error over what rounding can explain.
    resolution: float  # The least X for which the right tensor times 1 + X would have failed.
    cause: str  # Empty if it passed.
    explanation: str


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if every result passed. It prints as a report."""

    tensors: Mapping[str, TensorVerdict]
    report: str

    @classmethod
    def of(cls, verdict: _core.Verdict, notes: str = "") -> "Verdict":
        tensors = {
            each.name: TensorVerdict(*(getattr(each, f.name) for f in fields(TensorVerdict)))
            for each in verdict.tensors
        }
        return cls(tensors, (verdict.report + notes).rstrip())

    @property
    def passed(self) -> bool:
        return all(each.passed for each in self.tensors.values())

    @property
    def cause(self) -> str | None:
        """Of the first result that failed for a known reason, if any did."""
        causes = [each.cause for each in self.tensors.values() if not each.passed]
        return min(causes, key=lambda cause: cause == "unknown", default=None)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.report

    def require(self) -> "Verdict":
        """Raises AssertionError unless it passed, and warns of a pass that shows nothing."""
        __tracebackhide__ = True
        if not self.passed:
            raise AssertionError(f"the kernel is wrong\n{self}")
        if blind := [name for name, each in self.tensors.items() if each.resolution >= 1]:
            message = f"nothing was shown about {', '.join(blind)}: zeros would pass too"
            warnings.warn(message, stacklevel=3)
        return self


def _tensors(arrays: Mapping[str, Any]) -> dict[str, _core.Tensor]:
    if not isinstance(arrays, Mapping):
        raise TypeError(f'give arrays by name, as in {{"out": y}}, not a {type(arrays).__name__}')
    tensors = {}
    for name, array in arrays.items():
        try:
            if array is not None:
                tensors[name] = to_tensor(array)
        except _core.InputError as error:
            raise _core.InputError(f"{name}: {error}") from None
    return tensors


def op(name: str, inputs: Mapping[str, Any], /, **options: object) -> dict[str, Any]:
    """An op's reference results, as arrays of the first input's kind.

    They are "out", and with "out.grad" among the inputs, "<input>.grad". Options are the flags of
    `goldshard op`, with underscores. An input or option that is None is left out.
    """
    results = _core.evaluate(name, _tensors(inputs), words(options))
    example = next(array for array in inputs.values() if array is not None)
    return {key: like(tensor, example) for key, tensor in results.items()}


def judge(
    name: str, inputs: Mapping[str, Any], results: Mapping[str, Any], /, **options: object
) -> Verdict:
    """Whether rounding explains a kernel's `results`, which are some or all of those of `op`."""
    return Verdict.of(_core.judge(name, _tensors(inputs), _tensors(results), words(options)))


def assert_correct(
    name: str, inputs: Mapping[str, Any], results: Mapping[str, Any], /, **options: object
) -> Verdict:
    """`judge`, with an AssertionError for a failure."""
    __tracebackhide__ = True
    return judge(name, inputs, results, **options).require()
