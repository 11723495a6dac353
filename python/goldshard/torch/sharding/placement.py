"""Where in a dense result each of the ranks' tensors lies, and whether together they make it up."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise, product
from typing import Any

import numpy as np

from goldshard import _core
from goldshard.torch.sharding.places import unwrapped
from goldshard.torch.sharding.recording import MASK
from goldshard.torch.sharding.results import MARGIN, Expected, finite, top
from goldshard.torch.tape import Result

# For each axis, the dense index of each of a shard's own. Padding lies beyond the dense size.
Indices = tuple[np.ndarray, ...]
MOST_TRIES, MOST_RUNS = 256, 8


@dataclass
class Piece:
    """One tensor that a rank returned."""

    key: str
    name: str  # Of the dense one, or empty.
    fits: list[Indices] = field(default_factory=list)  # With one axis if it is a flat range.
    error: float = np.inf  # The largest, at the likeliest place.
    is_permuted: bool = False
    is_zero: bool = False


def _runs(line: np.ndarray, whole: np.ndarray, near: float, most: int) -> list[np.ndarray]:
    """The first stretches of `whole`, in rising order, of which `line` is made."""
    runs: list[np.ndarray] = []
    while len(line) and len(runs) < most:
        after = runs[-1][-1] + 1 if runs else 0
        lead = int(np.argmax(np.abs(line) > near))  # Zeros would fit anywhere.
        starts = after + np.flatnonzero(np.abs(whole[after + lead :] - line[lead]) <= near)
        if not len(starts):
            break
        stretch = whole[starts[0] : starts[0] + len(line)]
        same = np.abs(stretch - line[: len(stretch)]) <= near
        runs.append(starts[0] + np.arange(max(int(np.argmin(np.append(same, False))), 1)))
        line = line[len(runs[-1]) :]
    return runs


def _rising(line: np.ndarray, whole: np.ndarray, near: float, most: int) -> np.ndarray:
    """A guess at its indices: at `most` so many runs, and then the last one over and over."""
    runs = _runs(line, whole, near, most)
    if len(runs) == most:  # Zeros at the end of the last may belong to the next.
        runs[-1] = runs[-1][: max(len(np.trim_zeros(np.abs(whole[runs[-1]]) > near, "b")), 1)]
    index = np.concatenate([np.arange(0), *runs])
    if len(runs) < most:
        return index
    turns, at = np.divmod(np.arange(len(line) - len(index)), len(runs[-1]))
    return np.concatenate([index, runs[-1][at] + (turns + 1) * (runs[-1][-1] - runs[-2][-1])])


def _candidates(x: np.ndarray, dense: np.ndarray, near: float, is_flat: bool) -> Iterator[Indices]:
    """Even blocks and strides come first. The others hold its largest value at the right place."""
    sizes = list(zip(x.shape, dense.shape, strict=True))

    def regular(own: int, whole: int) -> Iterator[np.ndarray]:
        count = -(-whole // own)
        yield from (i * own + np.arange(own) for i in range(count))
        yield from (
            i + count * np.arange(own) for i in range(count * (1 < own < whole) * (not is_flat))
        )

    yield from islice(
        product(*(islice(regular(*each), 2 * MOST_TRIES) for each in sizes)), MOST_TRIES
    )
    if x.shape == dense.shape:
        return
    peak: Any = np.unravel_index(np.argmax(np.abs(x) * (np.abs(x) < MASK)), x.shape)
    places = np.argwhere(np.abs(dense - x[peak]) <= near)
    places = places[
        ((places == peak) | ((places >= peak) & np.not_equal(x.shape, dense.shape))).all(1)
    ]
    for place in places[:MOST_RUNS]:
        yield tuple(at + np.arange(size) for at, size in zip(place - peak, x.shape, strict=True))
        lines = [
            (x[*peak[:axis], :, *peak[axis + 1 :]], dense[*place[:axis], :, *place[axis + 1 :]])
            for axis in range(x.ndim)
        ]
        for most in (2, 3) if is_flat else (MOST_RUNS,):  # A flat shard may start within a run.
            found = tuple(_rising(*pair, near, most) for pair in lines)
            if tuple(map(len, found)) == x.shape:
                yield found


def _part(dense: np.ndarray, indices: Indices) -> np.ndarray:
    for axis, index in enumerate(indices):
        size = dense.shape[axis]
        if index[-1] < size and index[-1] - index[0] == len(index) - 1:
            dense = dense[(slice(None),) * axis + (slice(index[0], index[-1] + 1),)]
        else:
            dense = dense.take(index, axis, mode="clip")
            dense[(slice(None),) * axis + (index >= size,)] = 0
    return dense


def _place(key: str, x: np.ndarray, name: str, expected: Expected, slack: float) -> Piece:
    piece, dense, near = (
        Piece(key, name, is_zero=not x.any()),
        expected.values,
        expected.tolerance(slack),
    )
    is_flat = x.ndim != dense.ndim
    if is_flat or not x.ndim:
        x, dense = x.reshape(-1), dense.reshape(-1)
    for indices in (
        _candidates(x, dense, near + MARGIN * expected.unit, is_flat) if dense.size else ()
    ):
        if not any(all(map(np.array_equal, indices, other)) for other in piece.fits):
            error = expected.excess(x, _part(dense, indices), near)
            piece.error = min(piece.error, error)
            piece.fits += [indices] * (error <= near)
    return piece


def _are_among(x: np.ndarray, expected: Expected) -> bool:
    x = np.unique(x.reshape(-1)[:: x.size // 4096 + 1])
    x = x[np.abs(x) > MARGIN**2 * expected.unit]
    found, _ = _core.Fingerprints(x).find(np.ascontiguousarray(expected.values), False)
    return len(found) == len(x) > 1


def numbered(name: str) -> tuple[str, list[int]]:
    return re.sub(r"\d+", "#", name), [int(x) for x in re.findall(r"\d+", name)]


def place_all(
    results: Mapping[str, Result | None], expected: Mapping[str, Expected], slack: float = 0
) -> list[Piece]:
    """A result whose name the dense run lacks is recognized by its values. So is one whose layer or
    expert has another number there, if the rank numbers all of them in the dense order."""
    names = {unwrapped(name): name for name in expected}
    kin: dict[str, list[str]] = defaultdict(list)
    for name in expected:
        kin[numbered(name)[0]].append(name)
    named: list[Piece] = []
    renumbered: list[Piece] = []
    for key, result in results.items():
        if not result or not result.truth.numel():
            continue
        x, parts = finite(result.truth.numpy()), unwrapped(key).split(".")
        endings = (".".join(parts[i:]) for i in range(max(len(parts) - 1, 1)))
        name = key if key in expected else next((names[x] for x in endings if x in names), "")
        named.append(
            piece := _place(key, x, name, expected[name], slack) if name else Piece(key, "")
        )
        others = [] if piece.fits else kin[numbered(name)[0]] if name else list(expected)
        if not name:  # Those whose names end alike come first, which tells constant tensors apart.
            others.sort(
                key=lambda x: [
                    a != b for a, b in zip(x.split(".")[::-1], parts[::-1], strict=False)
                ]
            )
        tries = (_place(key, x, other, expected[other], slack) for other in others if other != name)
        renumbered.append(next((each for each in tries if each.fits), piece))
        if not name:
            named[-1] = renumbered[-1]
        elif not piece.fits:
            piece.is_permuted = _are_among(x, expected[name])
    moves = sorted(
        (*numbered(ours.name), numbered(theirs.name)[1])
        for ours, theirs in zip(named, renumbered, strict=True)
        if ours.name and theirs.fits and not theirs.is_zero
    )
    is_rising = all(a[0] != b[0] or a[1] == b[1] or a[2] < b[2] for a, b in pairwise(moves))
    return renumbered if is_rising and all(ours <= theirs for _, ours, theirs in moves) else named


def _is_on_a_mesh(starts: list[int]) -> bool:
    """Whether the shards' numbers rise evenly with the rank, along the axes of some mesh."""
    numbers, size = np.unique(starts, return_inverse=True)[1], len(starts)
    for a, b in product(range(1, size + 1), repeat=2):
        if size % (a * b) == 0:
            grid = numbers.reshape(a, b, -1)
            steps = (np.unique(np.diff(grid, axis=axis)) for axis in range(3))
            if all(len(step) < 2 and (step >= 0).all() for step in steps):
                return True
    return False


def _gap(expected: Expected, pieces: list[Piece], slack: float) -> tuple[str, str] | None:
    """Of pieces that are each right. One that fits in several places counts for all of them."""
    dense, near = expected.values, expected.tolerance(slack)
    if pieces and all(tuple(map(len, x.fits[0])) in (dense.shape, (dense.size,)) for x in pieces):
        return None
    holders = np.zeros(dense.shape, np.int16)
    for indices in (each for piece in pieces for each in piece.fits):
        view = holders if len(indices) == dense.ndim else holders.reshape(-1)
        view[np.ix_(*(i[i < size] for i, size in zip(indices, view.shape, strict=True)))] += 1
    is_needed = np.abs(dense) > near
    is_missing = is_needed & (holders == 0)
    if any(len(piece.fits) > 1 for piece in pieces):
        is_missing &= ~np.isin(dense, dense[holders > 0])
    if is_missing.any():
        held = f"{is_missing.sum():,} of its {dense.size:,} elements" if pieces else "it"
        return "missing", f"no rank returned {held}"
    if not is_needed.any() or any(len(piece.fits) > 1 for piece in pieces):
        return None
    if np.ptp(holders[is_needed]):
        return "replica-as-shard", "more ranks hold some of its elements than hold others"
    if len({len(piece.fits[0]) for piece in pieces}) == 1:
        for axis in zip(*(piece.fits[0] for piece in pieces), strict=True):
            if not _is_on_a_mesh([int(index[0]) for index in axis]):
                return "permuted", "the ranks hold its shards in another order than their own"
    return None


def wrong_results(
    expected: Mapping[str, Expected], ranks: Sequence[list[Piece]], slack: float = 0
) -> dict[str, tuple[str, str]]:
    """For each dense result that the ranks do not give, a cause or nothing, and a clause."""
    held: dict[str, list[tuple[int, Piece]]] = defaultdict(list)
    for rank, pieces in enumerate(ranks):
        for piece in pieces:
            held[piece.name].append((rank, piece))
    wrong = {}
    for name, own in expected.items():
        good = [piece for _, piece in held[name] if piece.fits]
        bad = [(rank, piece) for rank, piece in held[name] if not piece.fits]
        # A shard may be all padding only if another is padded, or if each has one row.
        whole = {1: (own.values.size,), own.values.ndim: own.values.shape}
        axes = (each for x in good for each in zip(x.fits[0], whole[len(x.fits[0])], strict=True))
        if any(index[-1] >= size or len(index) == 1 < size for index, size in axes):
            bad = [(rank, piece) for rank, piece in bad if not piece.is_zero]
        who = sorted({rank for rank, _ in bad})
        if not bad:
            if gap := _gap(own, good, slack):
                wrong[name] = gap
        elif all(piece.is_permuted for _, piece in bad):
            wrong[name] = "permuted", f"ranks {who} have its values, but not as a slice of it"
        elif all(piece.is_zero for _, piece in bad):
            wrong[name] = "zeroed", f"ranks {who} have only zeros"
        else:
            error = max(piece.error for _, piece in bad)
            by = f"by {error:.2g}" if error < MASK / 2 else "by an infinity or a NaN"
            wrong[name] = "", f"ranks {who} are off {by}, in values up to {top(own.values):.2g}"
    return wrong
