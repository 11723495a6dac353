"""The ATen calls of one run, which can be made again in f64 without the code that made them.

Tensors of floats are places in slots, so views and writes in place need no rules.
Integers and booleans are constants of the tape: every replay makes the same choices.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch

from goldshard import _core
from goldshard._arrays import to_tensor, to_torch
from goldshard.torch import blocks, forms
from goldshard.torch.calls import Call, mapped
from goldshard.torch.grants import Habit
from goldshard.torch.kinds import Kind
from goldshard.torch.values import LARGE, Place, Slot, Values, room

# A step that is made more often than this is taken to be in a loop.
MOST_REPEATS = 24
BACKWARD, RANDOM = "in backward", "it is random"


Args = dict[str, Any]
Probe = Callable[[int, Args], None]
Work = Callable[[Args, torch.Tensor | None], list[Any]]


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
    entering: Sequence[Place] = ()  # Its operands from outside the loop.
    model: "Step | None" = None  # An earlier plain one, from which it differs only in its slots.

    def arguments(self, values: Values) -> Args:
        args = dict(self.call.args)
        for key, x in args.items():
            if type(x) is Place:
                args[key] = x.read(values)
            elif type(x) is list:
                args[key] = mapped(x, lambda each: each.read(values), Place)
        return args

    def compute(self, args: Args, work: Work | None = None) -> list[Any]:
        """Its results. Those that it writes are dense, f64, and of their places' shapes.

        `work` stands for `run`. A large result is made in our memory, and in blocks if it falls
        apart, so that nothing else has to be held whole.
        """
        at = self.writes[0]
        if at and at.slot.size > LARGE and (axes := self._axes(at)) is not None:
            out = room(at.shape, at.strides if at.is_whole() else None)
            axes.sort(key=out.stride, reverse=True)
            for part, to in blocks.pieces(self.call.name, args, out, axes, LARGE):
                if (x := (work or self.run)(part, to)[0]) is not to:
                    to.copy_(x)
            return [out]
        results = (work or self.run)(args, None)
        for i, x in enumerate(results):
            if x is not None and (at := self.writes[i]) and x.shape != at.shape:
                if x.numel() != prod(at.shape):
                    raise self.call.refuse("in f64 on the CPU, its result has another shape")
                results[i] = x.reshape(at.shape)
        return results

    def _axes(self, at: Place) -> list[int] | None:
        """To cut a large result along. None if it is not known to fit into our memory."""
        name, is_complex = self.call.name, any(x.dtype.is_complex for x in (at, *self.reads))
        if len(self.writes) > 1 or prod(at.shape) <= LARGE or is_complex or self.decided:
            return None
        if name in (*blocks.PRODUCTS, "cat", "index", "stack"):
            return []
        return blocks.free_axes(self.call, len(at.shape)) or None

    def run(self, args: Args, out: torch.Tensor | None) -> list[Any]:
        call = self.call
        results = forms.compute(call, args) if out is None else forms.compute_into(call, args, out)
        del results[len(self.writes) :]
        for i, x in enumerate(results):
            if x is None or x is out or not (place := self.writes[i]):
                continue
            if self.decided and place.dtype.itemsize == 1:
                x = x.to(place.dtype)  # A cast to fp8 is no rounding error, but what is asked for.
            if x.dtype != (wide := forms.wide_dtype(place.dtype)):
                x = x.to(wide)
            if x.is_conj() or x.untyped_storage().nbytes() != x.nbytes:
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

    def held(self, copy: bool = True) -> _core.Tensor:
        """The truth as our tensor, which then is its only copy."""
        if self.ours is None:
            self.ours = to_tensor(self.truth, copy)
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

    def shortcut(self, step: Step, values: Values, dead: set[Slot]) -> torch.Tensor | None:
        """The one new slot of a step, if there is a quicker way than `run` and `store`."""
        return None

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
        keys = [(x.call.op, x.line, x.reads[0].shape if x.reads else None) for x in self.steps]
        counts = Counter(keys)
        terms: dict[Slot, int] = {}
        depths: dict[Slot, int] = {}  # How many steps of loops lead to it.
        length = 1
        for step, key in zip(self.steps, keys, strict=True):
            step.is_in_loop = (count := counts[key]) > MOST_REPEATS
            repeats = step.is_in_loop and step.kind is not Kind.MOVE
            is_back = repeats and step.line == BACKWARD
            own, depth = length if is_back else int(repeats or step.kind is Kind.SUM), 0
            step.entering = entering = []
            for x in step.reads:
                own = max(own, terms.get(x.slot, 0))
                if before := depths.get(x.slot):
                    depth = max(depth, before)
                elif repeats:
                    entering.append(x)
            depth += repeats
            if repeats and not is_back and depth > MOST_REPEATS:
                length = max(length, min(depth, count))
            for at in filter(None, step.writes):
                terms[at.slot] = max(own, terms.get(at.slot, 0))
                depths[at.slot] = max(depth, depths.get(at.slot, 0))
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
            is_needed = i in ends or (probed and step.decided)
            if is_needed or not live.isdisjoint([x.slot for x in step.writes if x]):
                dead = {x.slot for x in (*step.writes, *step.reads) if x and x.slot not in live}
                order.append((i, dead))
                live |= dead
        return order[::-1]

    def replay(
        self,
        results: Mapping[str, Result],
        how: Replay,
        probe: Probe | None = None,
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
            for at in step.reads:
                if at.slot.is_lost and at.slot not in values:
                    how.store(None, values[at.slot], at.slot.dtype)
            if i not in ends and (x := how.shortcut(step, values, dead)) is not None:
                values[step.writes[0].slot] = x  # type: ignore[union-attr]
            else:
                made = self._made(i, values, how, probe)
                if i in ends:
                    for place, x in made:
                        place.write(values, x)
                    yield from ((name, as_reals(at.read(values))) for name, at in ends[i])
                for place, x in made:
                    if place.slot not in dead:
                        how.store(step, x, place.slot.dtype)
                        place.write(values, x)
                made.clear()  # They may be large.
            x = None
            for slot in dead:
                values.pop(slot, None)

    def _made(
        self, i: int, values: Values, how: Replay, probe: Probe | None
    ) -> list[tuple[Place, torch.Tensor]]:
        step = self.steps[i]
        args = step.arguments(values)
        values.spare(step.reads)
        if step.decided and probe:
            probe(i, args)
        if not any(step.writes):
            return []
        made = how.run(step, args if step.kind is Kind.MOVE else args | step.decided)
        return [(at, x) for at, x in zip(step.writes, made, strict=False) if at and x is not None]
