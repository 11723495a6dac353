"""What `check_sharding` found."""

from dataclasses import dataclass, field

from goldshard._status import Outcome
from goldshard.torch.report import Failure
from goldshard.torch.sharding.places import Where

MOST_SHOWN = 4


@dataclass(frozen=True)
class Fault(Failure):
    line: str  # As in "model.py:12". In backward, it is that of the forward call.

    @classmethod
    def at(cls, where: Where, op: str, cause: str, details: str) -> "Fault":
        return cls(op, where.module, cause, where.in_backward, details, where.line)

    def __str__(self) -> str:
        return f"{Where(self.module, self.in_backward, self.line)}: {self.details}"


@dataclass(repr=False)
class ShardingReport(Outcome):
    """It prints as a summary."""

    ranks: int
    judged: int = 0  # Dense results.
    first: Fault | None = None
    wrong: dict[str, str] = field(default_factory=dict)  # What is wrong with each such result.
    collectives: list[str] = field(default_factory=list)  # Those near the fault.
    gaps: list[str] = field(default_factory=list)  # What keeps it from passing.
    notes: list[str] = field(default_factory=list)  # Where the test is weak.

    @property
    def status(self) -> str:
        return "fail" if self.first else "inconclusive" if self.gaps else "pass"

    def __repr__(self) -> str:
        lines = [str(self.first)] if self.first else []
        if self.collectives:
            lines += ["Collectives near it:", *(f"  {each}" for each in self.collectives)]
        if self.wrong:
            lines.append(f"{len(self.wrong):,} of {self.judged:,} results differ:")
            lines += [f"  {name}: {what}" for name, what in self.wrong.items()][:MOST_SHOWN]
            lines += ["  ..."] * (len(self.wrong) > MOST_SHOWN)
        lines += [*self.gaps, *(f"Note: {note}" for note in self.notes)]
        if self.first:
            lines.append(f"FAIL ({self.first.cause}): the sharded run is not the dense run.")
        elif self.gaps:
            lines.append("INCONCLUSIVE: no bug was found, but equality could not be verified.")
        else:
            lines.append(f"PASS: {self.ranks} ranks give all {self.judged:,} dense results.")
        return "\n".join(lines)
