"""What `watch` found."""

from collections import Counter
from dataclasses import dataclass, field

from goldshard._status import Outcome


@dataclass(frozen=True)
class Failure:
    op: str  # As in "aten.mm".
    module: str  # As `named_modules()` has it.
    cause: str
    in_backward: bool
    details: str

    def __str__(self) -> str:
        place = repr(self.module) if self.module else "the model's top level, or outside it"
        place = f"backward of {place}" if self.in_backward and self.module else place
        return f"{self.op}, in {place} ({self.cause})\n{self.details}"


@dataclass(repr=False)
class Report(Outcome):
    """It prints as a summary."""

    judged: int = 0
    skipped: int = 0  # Calls that sampling left out.
    unjudged: dict[str, int] = field(
        default_factory=dict
    )  # Calls that were not shown right, by op.
    failures: list[Failure] = field(default_factory=list)
    granted: dict[str, str] = field(default_factory=dict)  # What careless kernels did, by op.
    reasons: dict[str, str] = field(default_factory=dict)  # Why, for each op in `unjudged`.
    excused: set[str] = field(default_factory=set)  # The ops that may be there.
    # The autograd Functions of transformers whose backward ran without a reference.
    functions: set[str] = field(default_factory=set)

    def leave(self, op: str, reason: str) -> None:
        """Counts a call as unjudged."""
        self.unjudged[op] = self.unjudged.get(op, 0) + 1
        self.reasons.setdefault(op, reason)

    @property
    def gaps(self) -> list[str]:
        """The unjudged ops that keep it from passing."""
        return [op for op in self.unjudged if op not in self.excused]

    @property
    def status(self) -> str:
        if self.failures:
            return "fail"
        return "inconclusive" if self.gaps or not self.judged else "pass"

    @property
    def first(self) -> Failure | None:
        return self.failures[0] if self.failures else None

    @property
    def notes(self) -> list[str]:
        return [f"{op} {habit}, which was granted." for op, habit in self.granted.items()] + [
            f"The ops in {name} were judged, but not its formula, which needs `references`."
            for name in sorted(self.functions)
        ]

    def __repr__(self) -> str:
        lines = [f"First wrong call: {self.first}\n"] if self.first else []
        lines += [f"Note: {note}" for note in self.notes]
        lines += [
            f"Not judged: {op} ({count:,}): {self.reasons[op]}."
            for op, count in Counter(self.unjudged).most_common()
        ]
        if self.skipped:
            lines.append(f"Sampling left out {self.skipped:,} calls.")
        if self.failures:
            ops = _counted(Counter(each.op for each in self.failures))
            lines.append(f"FAIL: rounding does not explain {ops}, among {self.judged:,} calls.")
        elif self.gaps:
            lines.append(
                f"INCONCLUSIVE: no fault was found in {self.judged:,} calls, but others were not "
                f"judged. To accept that, give allow={self.gaps}."
            )
        elif self.judged:
            lines.append(f"PASS: rounding explains all {self.judged:,} calls that were judged.")
        else:
            lines.append("INCONCLUSIVE: no call was judged. Run the model inside the block.")
        return "\n".join(lines)


def _counted(ops: Counter[str]) -> str:
    return ", ".join(f"{op} ({count:,})" for op, count in ops.most_common())
