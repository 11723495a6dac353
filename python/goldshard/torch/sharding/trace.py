"""A run's tape as a graph of tensors, each with a sample of its true values."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import Any

import numpy as np
import torch

from goldshard.torch import kinds
from goldshard.torch.calls import label, tensors_in, words
from goldshard.torch.sharding.places import Where
from goldshard.torch.sharding.recording import Collective, Recording
from goldshard.torch.sharding.results import Shaken, top
from goldshard.torch.tape import Replay, Result, Step, Tape, as_reals
from goldshard.torch.values import Place, Slot

SAMPLES = 1 << 20  # Of one run. Its smaller tensors are kept whole.
FEWEST, PAIRS = 64, 16  # Of one tensor.
OVERWRITES = words("copy fill zero")
# It is shown a step's number, the step, its arguments, and a result with its number.
Show = Callable[[int, Step, dict[str, Any], int, torch.Tensor], None]


@dataclass(eq=False, slots=True)
class Node:
    op: str
    name: str
    where: Where
    step: int
    shape: tuple[int, ...]
    is_move: bool
    parents: list[int]
    origin: tuple[str, tuple[int, ...], Collective] | None  # If it came from other ranks.
    has_indices: bool = False
    nonzero: int = 0
    size: int = 0  # In real numbers.
    terms: int = 0  # Of its sums.
    values: np.ndarray = field(default_factory=lambda: np.empty(0))
    nexts: np.ndarray = field(default_factory=lambda: np.empty(0))  # The elements after some.
    floor: float = 0.0  # Values below it have too few true digits to be recognized.

    @property
    def is_noise(self) -> bool:
        """As the gradient of a key's bias is, which is truly zero."""
        return 0 < top(self.values) <= self.floor


@dataclass
class Trace:
    nodes: list[Node]
    made: dict[tuple[int, int], int]  # By the numbers of a step and of its result.
    sent: dict[str, list[int]]  # By channel.
    results: dict[str, list[int]]


@cache
def sampled(size: int, count: int) -> np.ndarray:
    """Places among `size` elements, in an order of which any start is a fair sample."""
    rng = np.random.default_rng(size)
    return rng.permutation(size) if size <= count else rng.integers(size, size=count)


def replay(tape: Tape, show: Show, how: Replay | None = None) -> None:
    numbers = {step: i for i, step in enumerate(tape.steps)}

    def run(step: Step, args: dict[str, Any]) -> list[Any]:
        results = step.compute(args)
        for i, (place, x) in enumerate(zip(step.writes, results, strict=False)):
            if place and x is not None and x.numel():
                show(numbers[step], step, args, i, x)
        return results

    how = how or Replay()
    how.run = run  # type: ignore[method-assign]
    every = {str(i): Result(torch.empty(0), torch.float64, writer=i) for i in numbers.values()}
    list(tape.replay(every, how))


def row_of(x: torch.Tensor) -> np.ndarray:
    row: np.ndarray = as_reals(x).reshape(-1).contiguous().numpy()
    return row


def _extent(place: Place) -> range:
    last = sum((size - 1) * stride for size, stride in zip(place.shape, place.strides, strict=True))
    return range(place.offset, place.offset + (last + 1 if prod(place.shape) else 0))


def _graph(recording: Recording, results: Mapping[str, Result | None]) -> Trace:
    trace = Trace([], {}, {}, {})
    # For each slot, its nodes: the extent of each, whether it has no gaps, and its number.
    writers: dict[Slot, list[tuple[range, bool, int]]] = defaultdict(list)

    def writers_of(places: list[Place]) -> list[int]:
        found = set()
        for place in places:
            at = _extent(place)
            for own, is_dense, i in reversed(writers[place.slot]):
                if own.start < at.stop and at.start < own.stop:
                    found.add(i)
                    if is_dense and own.start <= at.start and at.stop <= own.stop:
                        break
        return sorted(found)

    def send(before: int) -> None:
        for channel, place in recording.sent.get(before, ()):
            trace.sent.setdefault(channel, []).extend(writers_of([place]))

    for number, (step, where) in enumerate(
        zip(recording.tape.steps, recording.wheres, strict=True)
    ):
        send(number)
        name, origin = step.call.name, recording.received.get(number)
        parents = writers_of(step.reads[name in OVERWRITES :])
        is_move = step.kind is kinds.Kind.MOVE or name in kinds.CASTS
        op = origin[2].name.split()[0] if origin else label(step.call.op)
        for i, place in enumerate(step.writes):
            if place and (at := _extent(place)):
                own, is_dense = writers[place.slot], len(at) == prod(place.shape)
                if is_dense:
                    own[:] = [x for x in own if x[0].start < at.start or x[0].stop > at.stop]
                own.append((at, is_dense, len(trace.nodes)))
                trace.made[number, i] = len(trace.nodes)
                trace.nodes.append(
                    Node(op, name, where, number, tuple(place.shape), is_move, parents, origin)
                )
    send(len(recording.wheres))
    numbers = [x.place for x in recording.numbers.values() if x.place]
    for key, result in results.items():
        if result and result.dtype.is_floating_point:  # A number may come from any `item`.
            trace.results[key] = writers_of([result.place] if result.place else numbers)
    return trace


def _most_of_each(sizes: list[int]) -> int:
    """Where most tensors must be sampled anyway, fewer samples do as well."""
    budget = SAMPLES if sum(sizes) < 8 * SAMPLES else SAMPLES // 8
    for i, size in enumerate(sizes := sorted(sizes)):
        if size * (len(sizes) - i) > budget:
            return max(budget // (len(sizes) - i), FEWEST)
        budget -= size
    return SAMPLES


def trace_of(recording: Recording, results: Mapping[str, Result | None], most: int = 0) -> Trace:
    """With at `most` so many values of each tensor."""
    trace = _graph(recording, results)
    # A power of two, so that ranks whose work differs a little still sample alike.
    most = most or 1 << _most_of_each([prod(x.shape) for x in trace.nodes]).bit_length() - 1

    def sample(number: int, step: Step, args: dict[str, Any], i: int, x: torch.Tensor) -> None:
        node, row = trace.nodes[trace.made[number, i]], row_of(x)
        places, node.size = sampled(len(row), most), len(row)
        node.nonzero = int(np.count_nonzero(row))
        node.has_indices = bool(tensors_in(step.call.args))  # Floats are there as places.
        node.values, node.nexts = row[places], row.take(places[: 8 * PAIRS] + 1, mode="wrap")
        if step.kind is kinds.Kind.SUM or node.name in ("amax", "max"):
            node.terms = (
                kinds.terms_of(node.name, args, [x.numel()])
                if node.name not in kinds.SCATTERS
                else 0
            )

    def shake(number: int, step: Step, args: dict[str, Any], i: int, x: torch.Tensor) -> None:
        node, row = trace.nodes[trace.made[number, i]], row_of(x)
        with np.errstate(invalid="ignore"):
            noise = top(row[sampled(len(row), most)] - node.values)
        # Matching takes 30 bits, and runs may differ by 16 times the noise. This run has not seen
        # the noise of other ranks, so it takes that to be 2⁻⁴⁸ of the largest value.
        node.floor = 2.0**34 * max(noise, 2.0**-48 * top(node.values))

    replay(recording.tape, sample)
    replay(recording.tape, shake, Shaken())
    return trace
