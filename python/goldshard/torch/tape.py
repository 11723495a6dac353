"""The ATen calls of one run, which can be made again in f64 without the code that made them.

Each storage of floats is a slot, and each tensor a place in one, so views and writes in place need
no rules. Integers and booleans are constants of the tape: every replay makes the same choices.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from goldshard import _core
from goldshard._arrays import to_tensor, to_torch
from goldshard.torch import forms
from goldshard.torch.calls import Call, mapped
from goldshard.torch.grants import Habit
from goldshard.torch.kinds import Kind

# A step that is made more often than this is taken to be in a loop.
MOST_REPEATS = 24
BACKWARD, RANDOM = "in backward", "it is random"


@dataclass(eq=False, slots=True)
class Slot:
    dtype: torch.dtype  # As declared. Complex numbers are pairs of it.
    size: int
    initial: torch.Tensor | None = None  # Unless a step makes it.
    is_exact: bool = True  # Whether nothing has rounded its values.
    is_lost: bool = False  # Whether `initial` was rounded by something that is not on the tape.
    is_half: bool = False  # Whether it comes from 16-bit values.
    writer: int = -1  # The last step that wrote to it.


class Values(dict[Slot, torch.Tensor]):
    """The f64 values of each slot, as one row."""

    def __missing__(self, slot: Slot) -> torch.Tensor:
        if slot.initial is None:
            self[slot] = torch.zeros(slot.size, dtype=torch.float64)
        else:
            self[slot] = slot.initial.to(torch.float64, copy=True)
        return self[slot]


@dataclass(frozen=True, slots=True)
class Place:
    slot: Slot
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    is_conjugate: bool = False
    is_negative: bool = False

    @classmethod
    def of(cls, x: torch.Tensor, slot: Slot) -> "Place":
        return cls(slot, x.shape, x.stride(), x.storage_offset(), x.dtype, x.is_conj(), x.is_neg())

    def stored(self, row: torch.Tensor) -> torch.Tensor:
        if self.dtype.is_complex:
            row = torch.view_as_complex(row[: len(row) // 2 * 2].view(-1, 2))
        return row.as_strided(self.shape, self.strides, self.offset)

    def signed(self, x: torch.Tensor) -> torch.Tensor:
        x = x.conj_physical() if self.is_conjugate else x
        return -x if self.is_negative else x

    def read(self, values: Values) -> torch.Tensor:
        return self.signed(self.stored(values[self.slot]))

    def write(self, values: Values, x: torch.Tensor) -> None:
        """`x` is dense, and may become the slot."""
        size = self.slot.size
        if x.numel() == size and x.stride() == self.strides and not self.dtype.is_complex:
            values[self.slot] = self.signed(x).as_strided([size], [1])
        else:
            self.stored(values[self.slot]).copy_(self.signed(x))


@dataclass(eq=False, slots=True)
class Step:
    call: Call  # With places for its tensors of floats, and widened.
    kind: Kind
    reads: list[Place]
    writes: list[Place | None]  # For each result.
    dtype: torch.dtype  # Of its first result of floats, or else of its first operand.
    is_half: bool  # Whether its result comes from 16-bit values.
    habit: Habit | None
    line: str = ""  # As in "at model.py:12", or BACKWARD.
    # The true values of the operands on which it decides something.
    decided: dict[str, torch.Tensor] = field(default_factory=dict)
    is_in_loop: bool = False
    entering: set[Place] = field(default_factory=set)  # Its operands from outside the loop.

    def arguments(self, values: Values) -> dict[str, Any]:
        args: dict[str, Any] = mapped(self.call.args, lambda x: x.read(values), Place)
        return args

    def compute(self, args: dict[str, Any]) -> list[Any]:
        """Its results. Those that it writes are dense, f64, and of their places' shapes."""
        results = forms.compute(self.call, args)
        for i, (place, x) in enumerate(zip(self.writes, results, strict=False)):
            if place is None or x is None:
                continue
            if x.shape != place.shape and x.numel() != torch.Size(place.shape).numel():
                raise self.call.refuse("in f64 on the CPU, its result has another shape")
            if self.decided and place.dtype.itemsize == 1:
                x = x.to(place.dtype)  # A cast to fp8 is no rounding error, but what is asked for.
            if x.shape != place.shape or x.dtype != forms.wide_dtype(place.dtype):
                x = x.reshape(place.shape).to(forms.wide_dtype(place.dtype))
            if x.is_conj() or x.untyped_storage().nbytes() != x.numel() * x.itemsize:
                x = x.resolve_conj().clone()
            results[i] = x
        return results


@dataclass
class Result:
    """A tensor that is judged, with its true values in f64. Complex ones are pairs."""

    truth: torch.Tensor
    dtype: torch.dtype
    place: Place | None = None  # Unless it has integers.
    writer: int = -1
    is_exact: bool = True
    ours: _core.Tensor | None = None

    def held(self) -> _core.Tensor:
        """The truth as our tensor, which then is its only copy."""
        if self.ours is None:
            self.ours = to_tensor(self.truth)
            self.truth = to_torch(self.ours, copy=False)
        return self.ours


def as_reals(x: torch.Tensor) -> torch.Tensor:
    return (
        torch.view_as_real(x.conj().conj_physical() if x.is_conj() else x) if x.is_complex() else x
    )


class Replay:
    """What a run of the tape does with each step. This one is exact."""

    def run(self, step: Step, args: dict[str, Any]) -> list[Any]:
        return step.compute(args)

    def store(self, step: Step | None, x: torch.Tensor, dtype: torch.dtype) -> None:
        """Changes a result as it is written to memory."""


@dataclass
class Tape:
    steps: list[Step] = field(default_factory=list)
    # What was computed in a way that it could not follow, each with the reason.
    lost: dict[str, str] = field(default_factory=dict)
    half: torch.dtype | None = None  # The first 16-bit dtype that it met.

    def cancelling(self) -> dict[Slot, int]:
        """How many terms another algorithm may cancel in an element. It also marks steps in loops.

        That is none until elements are mixed, and then one. A scan's gradients may sum along it.
        """
        keys = [(x.call.op, x.line, *(each.shape for each in x.reads[:1])) for x in self.steps]
        counts = Counter(keys)
        terms: dict[Slot, int] = {}
        depths: dict[Slot, int] = {}  # How many steps of loops lead to it.
        length = 1
        for step, key in zip(self.steps, keys, strict=True):
            step.is_in_loop = counts[key] > MOST_REPEATS
            repeats = step.is_in_loop and step.kind is not Kind.MOVE
            step.entering = {x for x in step.reads if repeats and not depths.get(x.slot)}
            depth = repeats + max((depths.get(x.slot, 0) for x in step.reads), default=0)
            if repeats and step.line != BACKWARD and depth > MOST_REPEATS:
                length = max(length, min(depth, counts[key]))
            own = (
                length
                if repeats and step.line == BACKWARD
                else int(repeats or step.kind is Kind.SUM)
            )
            for slot in (x.slot for x in step.writes if x):
                terms[slot] = max(
                    own, terms.get(slot, 0), *(terms.get(x.slot, 0) for x in step.reads)
                )
                depths[slot] = max(depth, depths.get(slot, 0))
        return terms

    def starts_from_infinities(self) -> bool:
        """And from no NaN."""
        inputs = [
            x.slot.initial.float()
            for step in self.steps
            for x in step.reads
            if x.slot.initial is not None
        ]
        return any(x.isinf().any() for x in inputs) and not any(x.isnan().any() for x in inputs)

    def needed(
        self, results: Iterable[Result], probed: bool = False
    ) -> list[tuple[int, set[Slot]]]:
        """The steps that lead to them, each with the slots that no later one needs."""
        ends = {each.writer for each in results}
        live: set[Slot] = set()
        order = []
        for i in reversed(range(len(self.steps))):
            step = self.steps[i]
            written = {x.slot for x in step.writes if x}
            if i in ends or written & live or (probed and step.decided):
                used = written.union(x.slot for x in step.reads)
                order.append((i, used - live))
                live |= used
        return order[::-1]

    def replay(
        self,
        results: Mapping[str, Result],
        how: Replay,
        probe: Callable[[int, dict[str, Any]], None] | None = None,
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Each result that a step makes, before it is stored. It is valid until the next one.

        `probe` is shown the arguments of each step that decides something.
        """
        values = Values()
        ends: dict[int, list[tuple[str, Place]]] = {}
        for name, result in results.items():
            if result.place:
                ends.setdefault(result.writer, []).append((name, result.place))
        for i, dead in self.needed(results.values(), bool(probe)):
            step = self.steps[i]
            for slot in (x.slot for x in step.reads if x.slot.is_lost and x.slot not in values):
                how.store(None, values[slot], slot.dtype)
            args = step.arguments(values)
            if step.decided and probe:
                probe(i, args)
            if any(step.writes):
                made = how.run(step, args if step.kind is Kind.MOVE else args | step.decided)
                written = [
                    (p, x) for p, x in zip(step.writes, made, strict=False) if p and x is not None
                ]
                if i in ends:
                    for place, x in written:
                        place.write(values, x)
                    yield from ((name, as_reals(at.read(values))) for name, at in ends[i])
                for place, x in written:
                    if place.slot not in dead:
                        how.store(step, x, place.slot.dtype)
                        place.write(values, x)
            for slot in dead:
                values.pop(slot, None)
