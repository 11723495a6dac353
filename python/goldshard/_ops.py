"""The op table, and its judge."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from goldshard import _core
from goldshard._arrays import like, to_tensor
from goldshard._options import words
from goldshard._status import Outcome


@dataclass(frozen=True)
class TensorVerdict(Outcome):
    """What was found about one result."""

    name: str
    status: str
    test: str  # The one that came closest to failing.
    ratio: float  # Its error over what rounding can explain.
    resolution: float  # The least X for which the right tensor times 1 + X would have failed.
    cause: str  # Empty unless it failed.
    explanation: str
    granted: str = ""  # What the kernel does, if it passed only because that was granted.


@dataclass(frozen=True, repr=False)
class Verdict(Outcome):
    """It prints as a report."""

    tensors: Mapping[str, TensorVerdict]
    report: str
    status: str

    @classmethod
    def of(cls, verdict: _core.Verdict, granted: Mapping[str, str] = {}) -> "Verdict":
        names = [each.name for each in fields(TensorVerdict)[:-1]]
        tensors = {
            x.name: replace(
                TensorVerdict(*(getattr(x, name) for name in names)),
                granted=granted.get(x.name, ""),
            )
            for x in verdict.tensors
        }
        return cls(tensors, verdict.report.rstrip(), verdict.status)

    def noting(self, notes: Iterable[str]) -> "Verdict":
        return replace(self, report="".join(f"Note: {note}\n" for note in notes) + self.report)

    @property
    def cause(self) -> str | None:
        """Of the first result that failed for a known reason, if any did."""
        causes = [each.cause for each in self.tensors.values() if each.cause]
        return min(causes, key=lambda cause: cause == "unknown", default=None)

    def __repr__(self) -> str:
        return self.report

    def advising(self, cause: str) -> "Verdict":
        """For a failure that passes once `cause` is allowed."""
        advice = f"Its errors have the size of {cause}'s. {_core.advice_to_allow(cause)}"
        return replace(self, report=f"{self.report}\n  {advice}")

    def require(self) -> "Verdict":
        """Raises AssertionError unless it passed."""
        __tracebackhide__ = True
        if not self.passed:
            finding = "is wrong" if self.status == "fail" else "could not be verified"
            raise AssertionError(f"the kernel {finding}\n{self}")
        return self


def tensors_of(arrays: Mapping[str, Any], copy: bool = True) -> dict[str, _core.Tensor]:
    if not isinstance(arrays, Mapping):
        raise TypeError(f'give arrays by name, as in {{"out": y}}, not a {type(arrays).__name__}')
    tensors = {}
    for name, array in arrays.items():
        try:
            if array is not None:
                tensors[name] = to_tensor(array, copy)
        except _core.InputError as error:
            raise _core.InputError(f"{_core.printable(name)}: {error}") from None
    return tensors


def op(name: str, inputs: Mapping[str, Any], /, **options: object) -> dict[str, Any]:
    """An op's reference results, as arrays of the first input's kind.

    They are "out", and with "out.grad" among the inputs, "<input>.grad". Options are the flags of
    `goldshard op`, with underscores. An input or option that is None is left out.
    """
    results = _core.evaluate(name, tensors_of(inputs), words(options))
    example = next(array for array in inputs.values() if array is not None)
    return {key: like(tensor, example) for key, tensor in results.items()}


def judge(
    name: str, inputs: Mapping[str, Any], results: Mapping[str, Any], /, **options: object
) -> Verdict:
    """Whether rounding explains a kernel's `results`, which are some or all of those of `op`."""
    theirs = tensors_of(results, False)
    if absent := [key for key in results if key not in theirs]:
        raise _core.InputError(f"the result {absent[0]!r} is None; leave it out if that is meant")
    return Verdict.of(_core.judge(name, tensors_of(inputs, False), theirs, words(options)))


def assert_correct(
    name: str, inputs: Mapping[str, Any], results: Mapping[str, Any], /, **options: object
) -> Verdict:
    """`judge`, with an AssertionError unless it passes."""
    __tracebackhide__ = True
    return judge(name, inputs, results, **options).require()
