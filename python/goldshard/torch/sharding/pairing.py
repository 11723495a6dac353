"""The ranks' graph beside the dense one: what was found, and which dense step a call stands for."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from graphlib import TopologicalSorter
from math import inf, isclose

from goldshard.torch.kinds import PRODUCTS
from goldshard.torch.sharding.matching import Find, Match, Probe, Ranks, is_computed, sites
from goldshard.torch.sharding.trace import Node, Trace

FORWARD, BACKWARD, UPDATE = range(3)


def same(a: float, b: float) -> bool:
    return isclose(a, b, rel_tol=1e-7)


@dataclass(kw_only=True)
class Found(Find):
    probe: Probe
    group: Ranks


class Graph:
    """Of one run, or of all ranks together."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self.rank = {node: rank for rank, trace in enumerate(traces) for node in trace.nodes}
        self.parents = {x: [traces[at].nodes[i] for i in x.parents] for x, at in self.rank.items()}
        self.children: dict[Node, list[Node]] = defaultdict(list)
        for node, parents in self.parents.items():
            channel, senders, _ = node.origin or ("", (), None)
            for sender in map(traces.__getitem__, senders):
                parents += [sender.nodes[i] for i in sender.sent.get(channel, ())]
            for parent in parents:
                self.children[parent].append(node)
        self.order = list(TopologicalSorter(self.parents).static_order())
        self.phase: dict[Node, int] = {}
        for node in self.order:
            is_later = any(self.phase[x] != FORWARD for x in self.parents[node])
            is_later &= not node.where.in_backward
            is_backward = node.where.in_backward and not node.where.is_recomputed
            self.phase[node] = BACKWARD if is_backward else UPDATE * is_later

    def leading(self, ends: set[Node], is_found: Callable[[Node], bool]) -> set[Node]:
        """Those that were not found, and that lead to `ends` through no other kind.

        What forward saves for backward counts only if forward itself never makes up for it.
        """
        leads: set[Node] = set()
        mended: set[Node] = set()
        for node in reversed(self.order):
            children = self.children[node]
            own = [x for x in children if x.where.in_backward <= node.where.in_backward]
            if is_found(node) or any(x in mended for x in own):
                mended.add(node)
            if self.phase[node] == FORWARD and (node in mended or not own):
                children = own
            if not is_found(node) and (node in ends or any(x in leads for x in children)):
                leads.add(node)
        return leads


class Pairing:
    def __init__(
        self, dense: Trace, ranks: Sequence[Trace], matches: dict[Node, list[Match]]
    ) -> None:
        self.steps, self.matches = dense.nodes, matches
        self.dense, self.ranks = Graph([dense]), Graph(ranks)
        self.index = {node: i for i, node in enumerate(dense.nodes)}
        self.modules = {node.where.module for node in dense.nodes}
        self.namesakes = {(x.op, x.where[:2]): x for x in reversed(dense.nodes)}  # The first ones.
        self.site = {node: site for site in sites(ranks).values() for node in site.values()}
        self.seeds = self._seeds()
        self.found: dict[Node, Found] = {}
        # Tensors that were looked for in vain. What comes of weights and constants alone is not.
        self.absent: set[Node] = set()
        self.wiped: set[Node] = set()  # Those of them that have zeros in place of values.
        self.derived: set[Node] = set()
        for node in self.ranks.order:
            self._classify(node)
        self.votes: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)
        for node in self.found:
            twin = next(iter(self.holders(node)), None)
            if twin and twin.op == node.op and not node.is_move:
                self.votes[self.ranks.rank[node], node.where.module][twin.where.module] += 1

    def _seeds(self) -> list[float]:
        """The factors with which backward passes begin, as when each rank takes its own mean.

        They are read at the first sum, since earlier steps may use no gradient.
        """
        factors: dict[int, list[float]] = defaultdict(list)
        for node, own in self.matches.items():
            if node.terms and self.ranks.phase[node] == BACKWARD and len(own[0].probe.values) > 4:
                for find in own[0].probe.finds:
                    for i in find.holders:
                        if self.steps[i].op == node.op and self.is_in_phase(node, self.steps[i]):
                            factors[i].append(find.factor)
        return factors[min(factors)] if factors else []

    def _is_wiped(self, node: Node, find: Found) -> bool:
        """A slice has seldom much more than its share of zeros. Padding takes no value's place."""
        return (
            find.is_whole
            and find.probe.zeros > find.zeros + (find.zeros > 0) / 4
            and any(
                x in self.wiped or (x.size == node.size and x.nonzero > node.nonzero)
                for x in self.ranks.parents[node]
            )
        )

    def _classify(self, node: Node) -> None:
        own, operands = self.matches.get(node, []), self.operands(node)
        finds = [
            Found(**vars(find), probe=x.probe, group=x.group) for x in own for find in x.probe.finds
        ]
        if own and not is_computed(own[0].probe.values):  # A weight is also one that did not move.
            finds = [x for x in finds if not self._unlikeliness(node, x)[1]]
        full = [x for x in finds if not self._is_wiped(node, x)]
        if not node.is_move and len(node.shape) > 1 and self.absent.intersection(operands):
            # It does not make up for an absent operand if it only passes another one on.
            passed = {i for x in operands if x in self.found for i in self.found[x].holders}
            full = [x for x in full if x.is_whole and not passed.issuperset(x.holders)]
        if self.wiped.intersection(operands):  # A flat buffer passes its zeros on.
            full = [x for x in full if x.is_whole or not x.probe.zeros]
        if node.is_move and self.ranks.phase[node] == UPDATE and self.absent.intersection(operands):
            full = [x for x in full if x.factor == 1]  # A move cannot be where a factor began.
        if full:
            self.found[node] = min(full, key=partial(self._unlikeliness, node))
        elif not any(x in self.derived for x in self.ranks.parents[node]) and not (
            node.terms and (node.op, node.where[:2]) in self.namesakes
        ):
            return
        elif finds or (operands and not node.values.any() and not node.origin):
            self.absent.add(node)
            self.wiped.add(node)
        elif own and is_computed(own[0].probe.values):
            self.absent.add(node)
        self.derived.add(node)

    def _unlikeliness(self, node: Node, match: Found) -> tuple[bool, bool, bool, int]:
        """A gradient, for one, is also a multiple of the clipped one and of Adam's first moment."""
        alike = [i for i in match.holders if self.is_in_phase(node, self.steps[i])]
        is_seed = any(same(match.factor, x) for x in self.seeds)
        return match.factor != 1, not alike, not is_seed, min(alike or match.holders, default=0)

    def is_in_phase(self, node: Node, step: Node) -> bool:
        return self.ranks.phase[node] == self.dense.phase[step]

    def holders(self, node: Node) -> list[Node]:
        return [self.steps[i] for i in self.found[node].holders] if node in self.found else []

    def is_usual(self, node: Node) -> bool:
        """Whether its factor is one that correct code has too."""
        return any(same(self.found[node].factor, x) for x in (1, *self.seeds))

    def operands(self, node: Node) -> list[Node]:
        """Its nearest ancestors that were found or are absent."""
        todo, told = list(dict.fromkeys(self.ranks.parents[node])), []
        for each in todo:
            if each in self.found or each in self.absent:
                told.append(each)
            elif each in self.derived and (each.is_move or not each.is_noise):
                todo += [x for x in self.ranks.parents[each] if x not in todo]
        return told

    def module(self, node: Node) -> str:
        """As the dense model names it."""
        own, votes = node.where.module, self.votes[self.ranks.rank[node], node.where.module]
        return own if not votes or own in votes or not own else votes.most_common(1)[0][0]

    def counterpart(self, node: Node) -> tuple[float, Node | None]:
        """Its place among the dense steps, and that step if it is the same call."""
        held, todo = [], self.operands(node)
        if not todo and (twin := self.namesakes.get((node.op, node.where[:2]))):
            return self.index[twin], twin
        for each in todo:
            if holders := self.holders(each):
                held.append(holders)
            elif each in self.found:  # A flat buffer has no one holder.
                todo += [x for x in self.operands(each) if x not in todo]
        last = max(held, key=lambda holders: self.index[holders[0]], default=[])
        after = {x for each in last for x in self.dense.children[each]} - set(last)
        nexts = sorted((x for x in after if self.is_in_phase(node, x)), key=self.index.__getitem__)
        names = PRODUCTS if node.name in PRODUCTS else {node.name}  # With a bias or without.
        module, alike = self.module(node), [x for x in nexts if x.name in names]
        twins = [x for x in alike if x.where.module == module]
        # Autograd adds a gradient's terms in whichever module gives the last of them.
        is_anywhere = module not in self.modules or (node.name == "add" and node.where.in_backward)
        twins += alike * is_anywhere
        if twins or nexts:
            return self.index[(twins or nexts)[0]], twins[0] if twins else None
        return self.index[last[0]] + 0.5 if last and self.is_in_phase(node, last[0]) else inf, None
