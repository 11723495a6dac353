"""The verdict on what the ranks return: each tensor must be a slice of a dense one.

The tolerance is a multiple of what a replay with noise of f64's size changes in that tensor.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor

from goldshard import _core
from goldshard.torch.kinds import Kind
from goldshard.torch.sharding.places import unwrapped
from goldshard.torch.sharding.recording import MASK, Recording
from goldshard.torch.tape import Replay, Result, Step, as_reals

EPSILON = 2.0**-52
# Another order of addition changes a tensor by up to some 2⁴ such units, and one rounding to f32
# by 2²⁸. This lies halfway.
MARGIN = 2.0**16
# Where a shard lies: for each axis, the dense index of each of its own, or -1 for padding.
Indices = list[np.ndarray]


class Shaken(Replay):
    def store(self, step: Step | None, x: torch.Tensor, dtype: torch.dtype) -> None:
        self.seed = getattr(self, "seed", 0) + 1
        if step and step.kind is not Kind.MOVE and x.numel() and not step.decided:
            row = as_reals(x.as_strided([x.numel()], [1])).numpy()
            # A mask absorbs what is added to it. With noise, it would choose among a row of them.
            masks = row[at := np.abs(row) >= MASK]
            _core.perturb(row, _core.Source.terms, "f64", 1, self.seed)
            row[at] = masks


def top(x: np.ndarray) -> float:
    """The largest magnitude that is not a mask's."""
    x = np.abs(x)
    return float(x.max(initial=0, where=x < MASK))


def collect(recording: Recording, returned: Any, who: str) -> dict[str, Result | None]:
    """Within the mode, since a DTensor is gathered. Ranks do that in the order of the names."""
    if not isinstance(returned, Mapping):
        raise _core.InputError(f"{who} must return a dict, not {type(returned).__name__}")
    results: dict[str, Result | None] = dict.fromkeys(map(str, returned))
    for key, x in sorted(returned.items(), key=lambda item: str(item[0])):
        x = x.detach().full_tensor() if isinstance(x, DTensor) else x
        x = x.wait() if isinstance(x, AsyncCollectiveTensor) else x
        if isinstance(x, Real | np.bool_):
            number = torch.tensor(float(x), dtype=torch.float64)
            results[str(key)] = recording.numbers.get(float(x)) or Result(number, torch.float64)
        elif torch.is_tensor(x) and not x.is_meta:
            results[str(key)] = recording.result(x)
        elif x is not None:
            kind = "a tensor without values" if torch.is_tensor(x) else type(x).__name__
            raise _core.InputError(
                f"{who} returned {kind} as {key!r}; give a tensor, a DTensor, a number or None"
            )
    return results


@dataclass
class Expected:
    values: np.ndarray
    unit: float

    @property
    def tolerance(self) -> float:
        return MARGIN * self.unit

    def errors(self, x: np.ndarray, truth: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            errors = np.asarray(np.abs(x - truth))
            if not errors.max(initial=0) < MASK:
                are_masks = (np.abs(x) >= MASK) & (np.abs(truth) >= MASK) & ((x > 0) == (truth > 0))
                same = are_masks | (np.isnan(x) & np.isnan(truth))
                errors = np.where(same, 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))
        return errors


def expect(recording: Recording, results: Mapping[str, Result | None]) -> dict[str, Expected]:
    given = {name: x for name, x in results.items() if x}
    expected = {
        name: Expected(x.truth.numpy(), EPSILON * top(x.truth.numpy()) * x.dtype.is_floating_point)
        for name, x in given.items()
    }
    for name, noisy in recording.tape.replay(given, Shaken()):
        own = expected[name]
        change = own.errors(noisy.numpy().reshape(own.values.shape), own.values)
        own.unit = max(own.unit, top(change))
    return expected


@dataclass
class Piece:
    """One tensor that a rank returned."""

    key: str
    name: str  # Of the dense one, or empty.
    indices: Indices | None = None  # Unless it is wrong. One axis if the dense one was flattened.
    error: float = 0.0  # The largest, at the likeliest place.
    cause: str = ""


def _error_at(x: np.ndarray, dense: np.ndarray, indices: Indices, expected: Expected) -> float:
    if x.shape == dense.shape and all(i[-1] == len(i) - 1 and i.min() >= 0 for i in indices):
        return float(expected.errors(x, dense).max())
    part = dense
    for axis, index in enumerate(indices):
        if len(index) != part.shape[axis] or index[-1] != len(index) - 1:
            part = part.take(index, axis)
            part[(slice(None),) * axis + (index < 0,)] = 0
    return float(expected.errors(x, part).max())


def _placements(x: np.ndarray, dense: np.ndarray, near: float) -> Iterator[Indices]:
    """Blocks that hold its largest value at the right place; then any rows in rising order."""

    def block(starts: Any) -> Indices:
        ranges = (start + np.arange(size) for start, size in zip(starts, x.shape, strict=True))
        return [np.where(i < size, i, -1) for i, size in zip(ranges, dense.shape, strict=True)]

    if x.shape == dense.shape:
        yield block([0] * x.ndim)
        return
    peak = np.unravel_index(np.nanargmax(np.nan_to_num(np.abs(x))), x.shape)
    if not abs(x[peak]) > near:
        yield [np.full(size, -1) for size in x.shape]
    places = np.flatnonzero(np.abs(dense - x[peak]) <= near)
    starts = np.stack(np.unravel_index(places, dense.shape), -1) - peak
    starts = starts[((starts == 0) | ((starts > 0) & np.not_equal(x.shape, dense.shape))).all(1)]
    is_even = (starts % x.shape == 0).all(1)
    yield from map(block, [*starts[is_even][:64], *starts[~is_even][:64]])
    axes = np.flatnonzero(np.not_equal(x.shape, dense.shape))
    if not len(places) or len(axes) != 1:
        return
    # Rows are compared by one random projection.
    rows, all_rows = (np.moveaxis(y, axes[0], 0).reshape(y.shape[axes[0]], -1) for y in (x, dense))
    weights = np.random.default_rng(0).uniform(1, 2, rows.shape[1]) / (2 * rows.shape[1])
    keys, index, at = all_rows @ weights, np.full(len(rows), -1), 0
    for i, key in enumerate(rows @ weights):
        if at < len(keys) and abs(keys[at] - key) <= near:
            index[i], at = at, at + 1
        elif abs(key) > near:
            later = np.flatnonzero(np.abs(keys[at:] - key) <= near)
            if not len(later):
                return
            index[i], at = at + later[0], at + later[0] + 1
    yield [index if axis == axes[0] else np.arange(size) for axis, size in enumerate(x.shape)]


def _place(key: str, x: np.ndarray, name: str, expected: Expected, slack: float) -> Piece:
    piece, dense = Piece(key, name, error=np.inf), expected.values
    shapes = [(x, dense)] if x.ndim == dense.ndim > 1 else []
    if x.shape != dense.shape or not shapes:
        shapes.append((x.reshape(-1), dense.reshape(-1)))
    for own, whole in shapes if dense.size else ():
        for indices in _placements(own, whole, slack * expected.tolerance):
            piece.error = min(piece.error, _error_at(own, whole, indices, expected))
            if piece.error <= slack * expected.tolerance:
                piece.indices = indices
                return piece
    return piece


def _are_among(x: np.ndarray, expected: Expected) -> bool:
    x = np.unique(x[np.abs(x) > MARGIN * expected.tolerance])
    found, _ = _core.Fingerprints(x).find(np.ascontiguousarray(expected.values), False)
    return len(found) == len(x) > 1


def place_all(
    results: Mapping[str, Result | None], expected: Mapping[str, Expected], slack: float = 1
) -> list[Piece]:
    """A result whose name the dense run lacks is recognized by its values."""
    names = {unwrapped(name): name for name in expected}
    pieces = []
    for key, result in results.items():
        if not result or not result.truth.numel():
            continue
        x, name = result.truth.numpy(), key if key in expected else names.get(unwrapped(key))
        if name is None:
            # Those whose names end alike come first, which tells constant tensors apart.
            parts = key.split(".")[::-1]
            others = sorted(
                (other for other, y in expected.items() if y.values.size >= x.size),
                key=lambda other: [
                    a != b for a, b in zip(other.split(".")[::-1], parts, strict=False)
                ],
            )
            fits = (_place(key, x, other, expected[other], slack) for other in others)
            pieces.append(next((each for each in fits if each.indices), Piece(key, "")))
            continue
        pieces.append(piece := _place(key, x, name, expected[name], slack))
        if not piece.indices and _are_among(x, expected[name]):
            piece.cause = "permuted"
    return pieces


def _is_in_order(starts: list[int]) -> bool:
    """Whether shards rise with the rank, along the axes of some mesh."""
    ranks = range(len(starts))
    for inner in (size for size in range(1, len(starts) + 1) if len(starts) % size == 0):
        seen = list(dict.fromkeys(starts[i] for i in sorted(ranks, key=lambda i: i % inner)))
        if seen == sorted(seen):
            return True
    return False


def gaps(expected: Expected, pieces: list[Piece], slack: float) -> tuple[str, str] | None:
    """The cause, if pieces that are each right do not make up the dense tensor."""
    dense, near = expected.values, slack * expected.tolerance
    placed = [
        each.indices for each in pieces if each.indices and all(i.max() >= 0 for i in each.indices)
    ]
    if any(
        tuple(int((i >= 0).sum()) for i in each) in (dense.shape, (dense.size,)) for each in placed
    ):
        return None
    needed = np.array(np.abs(dense) > near)
    is_distinct = True
    for indices in placed:
        shape = dense.shape if len(indices) == dense.ndim else -1
        at = np.ix_(*(i[i >= 0] for i in indices))
        needed.reshape(shape)[at] = False
        part = dense.reshape(shape)[at]
        if np.ptp(part) <= near:  # It would fit wherever that value is.
            needed &= np.abs(dense - part.flat[0]) > near
            is_distinct = False
    if needed.any():
        held = f"{needed.sum():,} of its {dense.size:,} elements" if pieces else "it"
        return "missing", f"no rank returned {held}"
    if is_distinct and len({len(each) for each in placed}) == 1:
        for axis in zip(*placed, strict=True):
            if not _is_in_order([int(i[i >= 0][0]) for i in axis]):
                return "permuted", "the ranks hold its shards in another order than their own"
    return None
