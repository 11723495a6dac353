"""Steps that draw a sharp conclusion from rounded values, such as comparisons and top-k.

A correct kernel may decide a near tie the other way. Noisy runs show which ties are near. The
reference then runs twice more, with each of them decided the other way once, and its results show
what that moves.
"""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from goldshard.torch import kinds
from goldshard.torch.calls import Call, has_floats, words
from goldshard.torch.tape import Replay, Step, Tape
from goldshard.torch.values import Place

# Their gradient jumps with that operand.
STEPWISE_IN_SELF = words("""
    hardshrink_backward hardsigmoid_backward hardtanh_backward leaky_relu_backward
    softshrink_backward threshold_backward
""")
REACH = 5  # In σ.
# Given a step's number among those that decide, and its arguments, it may change the true results.
Steer = Callable[[int, Step, dict[str, Any], list[Any]], list[Any]]


def decided_by(call: Call, args: dict[str, Any], is_exact: bool) -> list[str]:
    """The operands on which it decides. Exact ones can only tie in a choice."""
    if call.name in kinds.CASTS and has_floats(x := call.outputs()[0]) and x.itemsize == 1:
        return [key for key in args if isinstance(args[key], Place)][-1:]
    if is_exact and not kinds.is_choice(call):
        return []
    if call.name in STEPWISE_IN_SELF:
        return ["self"]
    gives_integers = not any(map(has_floats, call.outputs())) or kinds.is_choice(call)
    if not (gives_integers or call.name in kinds.STEPWISE or call.args.get("rounding_mode")):
        return []
    return [key for key, x in args.items() if isinstance(x, Place) and not x.dtype.is_complex]


def reaches(tape: Tape, samples: Iterable[Replay]) -> list[dict[str, torch.Tensor]]:
    """For each step that decides, how far a correct kernel's operands may be from the true ones."""
    squares = {
        i: dict.fromkeys(step.decided, torch.zeros(()))
        for i, step in enumerate(tape.steps)
        if step.decided
    }

    def probe(i: int, args: dict[str, Any]) -> None:
        for key, truth in tape.steps[i].decided.items():
            squares[i][key] = squares[i][key] + (args[key] - truth).nan_to_num(0, 0, 0).square()

    count = sum(not list(tape.replay({}, each, probe)) for each in samples)
    return [
        {key: REACH * (x / count).sqrt() for key, x in each.items()} for each in squares.values()
    ]


def picked(call: Call, x: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """The elements of `x` at the places that a choice gave."""
    if "pool" in call.name:
        first = -3 if "3d" in call.name else -2
        return x.flatten(first).gather(-1, places.flatten(first)).view(places.shape)
    if (dim := call.args["dim"]) is None:
        return x.take(places)
    return x.gather(dim, places if places.ndim == x.ndim else places.unsqueeze(dim)).view(
        places.shape
    )


def chooses_alike(
    call: Call, x: torch.Tensor, theirs: torch.Tensor, ours: torch.Tensor, reach: torch.Tensor
) -> bool:
    """Whether their places select the scores that ours do, to within the `reach` of each."""
    dim, reach = call.args.get("dim"), reach.expand(x.shape)
    try:
        scores, reaches = (
            [picked(call, t, at) for at in (theirs, ours)] for t in (x.double(), reach)
        )
    except (IndexError, RuntimeError):  # A place is out of range.
        return False
    if call.name in ("topk", "sort") and x.ndim:
        repeats = (theirs.sort(dim).values.diff(dim=dim) == 0).any()
        if repeats or (call.args.get("stable") and not reach.any()):
            return bool(torch.equal(theirs, ours))
        if call.args.get("sorted") is False:
            scores = [each.sort(dim).values for each in scores]
            reaches = [each.amax(dim, True) for each in reaches]
    is_near = (scores[0] - scores[1]).abs() <= reaches[0] + reaches[1]
    return bool(
        (is_near | (scores[0] == scores[1]) | (scores[0].isnan() & scores[1].isnan())).all()
    )


def with_places(
    step: Step, args: dict[str, Any], results: list[Any], places: torch.Tensor
) -> list[Any]:
    """The results of a choice that took those."""
    return [picked(step.call, args["self"], places), places][-len(results) :]


@dataclass
class Flips:
    """Decides near ties the other way. The two signs together flip each once."""

    reaches: list[dict[str, torch.Tensor]]
    sign: int
    # The decisions that follow the kernel's own, and how.
    followed: Container[int]
    follow: Steer
    count: int = 0  # Of the results that have changed.
    selects: bool = False  # Whether any was of a choice among several elements.

    def __call__(
        self, number: int, step: Step, args: dict[str, Any], results: list[Any]
    ) -> list[Any]:
        call, key = step.call, next(iter(step.decided))
        if number in self.followed:
            return self.follow(number, step, args, results)
        if number >= len(self.reaches) or key not in self.reaches[number]:
            return results
        x, all_reaches = args[key], self.reaches[number]
        # After an earlier flip, a shape may have changed.
        reach: Any = sum(
            r if r.shape == args[k].shape else r.mean() for k, r in all_reaches.items() if k in args
        )
        if call.name in ("eq", "ne"):
            other = torch.as_tensor(args["other"], dtype=x.dtype)
            nudged = torch.where((x - other).abs() < reach, other, x) if self.sign > 0 else x
        elif kinds.is_choice(call):
            exact_ties = 0 if call.args.get("stable") else x.abs() * 2**-40 + 2**-1000
            nudged = x + self.sign * self._pattern(call, x) * (reach + exact_ties).nan_to_num(
                0, 0, 0
            )
        else:
            nudged = x + self.sign * self._pattern(call, x) * reach
        flipped = step.compute(args | {key: nudged})
        if flipped[-1].shape != results[-1].shape:
            return results
        count = int(((flipped[-1] != results[-1]) & (flipped[-1] == flipped[-1])).sum())
        self.count += count
        if not kinds.is_choice(call):
            return flipped
        self.selects |= count > 0
        return with_places(step, args, results, flipped[-1])

    @staticmethod
    def _pattern(call: Call, x: torch.Tensor) -> torch.Tensor:
        """Of signs. In a choice, neighbours in the order of their scores get opposite ones."""
        if not kinds.is_choice(call) or "pool" in call.name:
            return torch.randint(2, x.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
        dim = call.args["dim"]
        ranks = (
            x.flatten().argsort().argsort().view(x.shape)
            if dim is None
            else x.argsort(dim).argsort(dim)
        )
        return ranks % 2 * 2 - 1
