"""What `watch` found."""

from collections import Counter
from dataclasses import dataclass, field

from goldshard.torch import grants


@dataclass(frozen=True)
class Failure:
    op: str  # As in "aten.mm".
    module: str  # As `named_modules()` has it.
    cause: str
    in_backward: bool
    details: str

    def __str__(self) -> str:
        place = (
            f"{'backward of ' * self.in_backward}{self.module!r}"
            if self.module
            else "the model's top level, or outside it"
        )
        return f"{self.op}, in {place} ({self.cause})\n{self.details}"


@dataclass(repr=False)
class Report:
    """True if no call failed, and some were judged. It prints as a summary."""

    judged: int = 0
    skipped: int = 0  # Calls that sampling left out.
    unjudged: dict[str, int] = field(default_factory=dict)  # Calls without a formula, by op.
    failures: list[Failure] = field(default_factory=list)
    granted: dict[str, str] = field(default_factory=dict)  # What careless kernels did, by op.

    @property
    def passed(self) -> bool:
        return self.judged > 0 and not self.failures

    @property
    def first(self) -> Failure | None:
        return self.failures[0] if self.failures else None

    @property
    def notes(self) -> list[str]:
        return [grants.note(op, habit) for op, habit in self.granted.items()]

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        lines = [f"First wrong call: {self.first}\n"] if self.first else []
        lines += [f"Note: {note}" for note in self.notes]
        if self.unjudged:
            lines.append(f"Not judged: {_counted(Counter(self.unjudged))}.")
        if self.skipped:
            lines.append(f"Sampling left out {self.skipped:,} calls.")
        if self.failures:
            ops = _counted(Counter(each.op for each in self.failures))
            share = f"{len(self.failures):,} of {self.judged:,}"
            lines.append(f"FAIL: rounding does not explain {share} calls: {ops}.")
        elif self.judged:
            lines.append(f"PASS: rounding explains all {self.judged:,} calls that were judged.")
        else:
            lines.append("FAIL: no call was judged.")
        return "\n".join(lines)


def _counted(ops: Counter[str]) -> str:
    return ", ".join(f"{op} ({count:,})" for op, count in ops.most_common())
