"""Finds the ranks' tensors among the dense run's, by their values alone.

A rank's tensor may be there as it is, times a factor, or only once it is added to what other ranks
made at the same place. Samples of all those go into an index, and a replay of the dense run streams
past it. The ratios of neighbouring elements suggest factors, which a second replay then tries.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from goldshard import _core
from goldshard.torch.sharding.recording import MASK
from goldshard.torch.sharding.trace import PAIRS, Node, Trace, replay, row_of, sampled
from goldshard.torch.tape import Step, Tape

Ranks = tuple[int, ...]
PLAIN, NO_BIAS, MORE_BIAS = "plain", "without its bias", "with a bias for each rank"


def telling(values: np.ndarray, floor: float) -> np.ndarray:
    """Which can be recognized. Those of a few bits, such as 1 or 0.25, are everywhere."""
    is_long = values.view(np.uint64) << np.uint64(21) != 0
    told: np.ndarray = (np.abs(values) > floor) & (np.abs(values) < MASK) & is_long
    return told


def fingerprints(values: np.ndarray, floor: float) -> tuple[np.ndarray, np.ndarray]:
    """Distinct values, each with its index or -1. A tensor that is nearly constant has none."""
    told = np.flatnonzero(telling(values, floor))
    own, first, counts = np.unique(values[told], return_index=True, return_counts=True)
    kept = 0 if len(own) < min(3, len(told)) else None
    return own[:kept], np.where(counts == 1, told[first], -1)[:kept]


def is_computed(values: np.ndarray) -> bool:
    """Rather than weights or data, which have no more digits than f32."""
    return bool((values.astype(np.float32) != values).any())


@dataclass
class Find:
    """Where a probe's values are, once they are divided by `factor`."""

    factor: float
    # The dense nodes that hold most of them, or most of which they make up, with the form of each.
    holders: dict[int, str] = field(default_factory=dict)
    is_whole: bool = False  # Whether one of those holds all,
    is_in_order: bool = False  # and in their own order, as for any slice.
    zeros: float = 0.0  # The greatest share of zeros in such a one.
    is_shuffled: bool = False  # Whether one has its share of them in another order.


@dataclass(eq=False)
class Probe:
    """Distinct values of one tensor, or of one sum of tensors."""

    values: np.ndarray
    places: np.ndarray  # Of each value in its tensor, or -1 if it has several.
    pairs: np.ndarray  # [n, 2], of neighbours.
    zeros: float  # Their share of it.
    finds: list[Find] = field(default_factory=list)  # Of all its values.
    holders: set[int] = field(default_factory=set)  # Also if not all were found.
    votes: Counter[float] = field(default_factory=Counter)  # For factors.
    has_more_bias: bool = False


@dataclass
class Match:
    probe: Probe
    group: Ranks  # Empty unless the probe is the sum over those ranks.


def _forms(
    step: Step, args: dict[str, Any], x: torch.Tensor, sizes: set[int]
) -> Iterator[tuple[str, torch.Tensor]]:
    yield PLAIN, x
    name = step.call.name
    bias = args["self"] if name == "addmm" else args["other"] if name == "add" else None
    if isinstance(bias, torch.Tensor) and bias.ndim == 1 < x.ndim and bias.any():
        if name == "addmm":
            yield NO_BIAS, x - bias
        for size in sizes:
            yield MORE_BIAS, x + (size - 1) * bias


class Search:
    """One replay's worth."""

    def __init__(self, tries: list[tuple[Probe, float]], with_ratios: bool) -> None:
        self.tries = tries
        self.sizes = np.array([len(probe.values) for probe, _ in tries], dtype=np.int64)
        self.owners = np.repeat(np.arange(len(tries), dtype=np.int32), self.sizes)
        self.index = _core.Fingerprints(np.concatenate([[], *(x.values / by for x, by in tries)]))
        self.places = np.concatenate([np.empty(0, np.int64), *(x.places for x, _ in tries)])
        self.found = np.zeros(len(self.owners), bool)
        self.finds = [Find(factor) for _, factor in tries]
        paired = [probe for probe, _ in tries if with_ratios]
        self.pairs = np.concatenate([np.empty((0, 2)), *(probe.pairs for probe in paired)])
        self.pair_owners = [probe for probe in paired for _ in probe.pairs]
        self.ratios = _core.Fingerprints(self.pairs[:, 1] / self.pairs[:, 0])

    def show(self, node: int, form: str, x: torch.Tensor) -> None:
        row = row_of(x)
        entries, seen = self.index.find(row, False)
        if form != MORE_BIAS:
            self.found[entries] = True
        owners, hits = np.unique(self.owners[entries], return_counts=True)
        single = entries[
            (self.places[entries] >= 0) & ~np.isnan(seen)
        ]  # They come in the order of `row`.
        single = single[np.argsort(self.owners[single], kind="stable")]
        falls = (np.diff(self.places[single]) < 0) & (np.diff(self.owners[single]) == 0)
        shuffled = set(self.owners[single[1:][falls]].tolist())
        is_held = 2 * hits > np.minimum(self.sizes[owners], len(row))
        zeros = float((row == 0).mean()) if is_held.any() else 0
        for owner, count in zip(owners[is_held].tolist(), hits[is_held].tolist(), strict=True):
            probe, find = self.tries[owner][0], self.finds[owner]
            if form == MORE_BIAS:
                probe.has_more_bias = True
                continue
            find.holders.setdefault(node, form)
            find.is_shuffled |= owner in shuffled
            if count == len(probe.values):
                find.is_whole = True
                find.is_in_order |= owner not in shuffled
                find.zeros = max(find.zeros, zeros)
        if len(self.pairs) and form != MORE_BIAS:
            entries, seen = self.ratios.find(row, True)
            for entry, factor in zip(
                entries.tolist(), (self.pairs[entries, 0] / seen).tolist(), strict=True
            ):
                if abs(factor - 1) > 1e-8:
                    self.pair_owners[entry].votes[float(f"{factor:.11g}")] += 1

    def conclude(self) -> None:
        counts = np.bincount(self.owners, self.found, len(self.tries))
        for (probe, _), count, find in zip(self.tries, counts, self.finds, strict=True):
            probe.holders.update(find.holders)
            if count == len(probe.values):
                probe.finds.append(find)


def _factors(votes: Counter[float], least: int) -> list[float]:
    """The likeliest. Estimates that differ only in their last digits are one."""
    alike: dict[str, Counter[float]] = defaultdict(Counter)
    for factor, count in votes.items():
        alike[f"{factor:.7g}"][factor] = count
    best = sorted(alike.values(), key=Counter.total, reverse=True)[:4]
    return [each.most_common(1)[0][0] for each in best if each.total() >= least]


def sites(ranks: Sequence[Trace]) -> dict[Any, dict[int, Node]]:
    """The nodes that ranks made at one place of the program, for the same time."""
    alike: dict[Any, dict[int, Node]] = defaultdict(dict)
    for rank, trace in enumerate(ranks):
        counts: Counter[Any] = Counter()
        for node in trace.nodes:
            counts[site := (node.op, node.where, node.shape)] += 1
            alike[site, counts[site]][rank] = node
    return alike


def match(
    tape: Tape, dense: Trace, ranks: Sequence[Trace], groups: set[Ranks]
) -> dict[Node, list[Match]]:
    """For each node whose values tell anything, its own probe and then those of its sums."""
    probes: dict[Any, Probe | None] = {}
    matches: dict[Node, list[Match]] = {}

    def probe_of(nodes: list[Node]) -> Probe | None:
        count = min(len(x.values) for x in nodes)
        values = np.sum([x.values[:count] for x in nodes], 0)
        if (key := (nodes[0].size, hash(values.tobytes()))) not in probes:
            floor = sum(x.floor for x in nodes)
            nexts = np.sum([x.nexts[:count] for x in nodes], 0)
            pairs = np.stack([values[: len(nexts)], nexts], -1)
            pairs = pairs[telling(pairs, 2 * floor).all(1) & (abs(pairs[:, 0]) != abs(pairs[:, 1]))]
            own, at = fingerprints(values, floor)
            places = np.where(at < 0, -1, sampled(nodes[0].size, count)[at])
            probes[key] = (
                Probe(own, places, pairs[:PAIRS], float((values == 0).mean())) if len(own) else None
            )
        return probes[key]

    for site in sites(ranks).values():
        for node in site.values():
            if probe := probe_of([node]):
                matches[node] = [Match(probe, ())]
        for group in sorted(groups, key=len):
            nodes = [site[rank] for rank in group if rank in site]
            alike = all(np.array_equal(x.values, nodes[0].values) for x in nodes[1:])
            sizes = {len(x.values) for x in nodes}
            if (
                len(nodes) == len(group)
                and len(sizes) == 1
                and not alike
                and (probe := probe_of(nodes))
            ):
                for node in nodes:
                    matches.get(node, []).append(Match(probe, group))

    def search(tries: list[tuple[Probe, float]], with_ratios: bool) -> None:
        own, sizes = Search(tries, with_ratios), {len(group) for group in groups}

        def show(number: int, step: Step, args: dict[str, Any], i: int, x: torch.Tensor) -> None:
            for form, y in _forms(step, args, x, sizes):
                own.show(dense.made[number, i], form, y)

        replay(tape, show)
        own.conclude()

    search([(probe, 1.0) for probe in probes.values() if probe], True)
    left = dict.fromkeys(
        each.probe
        for own in matches.values()
        if is_computed(own[0].probe.values) and not any(x.probe.finds for x in own)
        for each in own
    )
    suggested = {probe: _factors(probe.votes, min(3, len(probe.pairs))) for probe in left}
    usual = _factors(Counter(x for factors in suggested.values() for x in factors), 2)[:2]
    tries = [
        (probe, factor)
        for probe, factors in suggested.items()
        for factor in factors or (usual if len(probe.pairs) < 3 else ())
    ]
    if tries:
        search(tries, False)
    return matches
