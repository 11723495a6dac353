"""Where the ranks first leave the dense run, and why.

Correct code also makes tensors that the dense run lacks, as in a split softmax, but a later tensor
makes up for them. So a *departure* is a tensor that was not found, although its operands were, and
from which only such tensors lead to a wrong result. If an operand was found only as a partial sum
or times a factor, the fault lies where that began. Departures are ordered by the dense step that
they stand for, and the first is blamed. A dense step that no rank made at all competes with them.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from graphlib import TopologicalSorter
from math import inf, isclose

from goldshard.torch import kinds
from goldshard.torch.sharding.matching import NO_BIAS, Match, fingerprints, is_computed, sites
from goldshard.torch.sharding.places import Where
from goldshard.torch.sharding.trace import Node, Trace

FORWARD, BACKWARD, UPDATE = range(3)
MEANS = ("mean", "nll_loss_forward", "nll_loss2d_forward", "div", "sum", "mse_loss")


class Graph:
    """Of one run, or of all ranks together."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self.rank = {node: rank for rank, trace in enumerate(traces) for node in trace.nodes}
        self.parents = {x: [traces[at].nodes[i] for i in x.parents] for x, at in self.rank.items()}
        self.children: dict[Node, list[Node]] = defaultdict(list)
        for node, parents in self.parents.items():
            channel, senders, _ = node.origin or ("", (), None)
            parents += [
                traces[at].nodes[i] for at in senders for i in traces[at].sent.get(channel, ())
            ]
            for parent in parents:
                self.children[parent].append(node)
        self.order = list(TopologicalSorter(self.parents).static_order())
        self.phase: dict[Node, int] = {}
        for node in self.order:
            is_later = any(self.phase[x] != FORWARD for x in self.parents[node])
            self.phase[node] = BACKWARD if node.where.in_backward else UPDATE * is_later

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
            if node in mended or not own:
                children = own if self.phase[node] == FORWARD else children
            if not is_found(node) and (node in ends or any(x in leads for x in children)):
                leads.add(node)
        return leads


@dataclass
class Blame:
    order: tuple[float, ...]
    cause: str
    op: str
    where: Where
    text: str
    rank: int = 0
    step: int | None = None  # On that rank.


def _same(a: float, b: float) -> bool:
    return isclose(a, b, rel_tol=1e-7)


class Inquest:
    def __init__(
        self, dense: Trace, ranks: Sequence[Trace], matches: dict[Node, list[Match]]
    ) -> None:
        self.dense, self.theirs, self.ours, self.matches = (
            dense,
            Graph(ranks),
            Graph([dense]),
            matches,
        )
        self.index = {node: i for i, node in enumerate(dense.nodes)}
        self.site = {node: site for site in sites(ranks).values() for node in site.values()}
        self.found: dict[Node, Match] = {}
        for node, own in matches.items():
            found = [Match(x.probe, x.group, *find) for x in own for find in x.probe.finds.items()]
            if found:
                self.found[node] = min(found, key=partial(self._unlikeliness, node))
        # Tensors that were looked for in vain. What comes of weights and constants alone is not.
        self.absent: set[Node] = set()
        self.derived = set(self.found)
        for node in self.theirs.order:
            if any(x in self.derived for x in self.theirs.parents[node]):
                self.derived.add(node)
                told = node in matches and is_computed(matches[node][0].probe.values)
                if told and node not in self.found:
                    self.absent.add(node)
        self.modules = {node.where.module for node in dense.nodes}
        self.votes: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)
        self.seeds = list(self._seeds())
        for node in self.found:
            twin = next(iter(self.holders(node)), None)
            if twin and twin.op == node.op and not node.is_move:
                self.votes[self.theirs.rank[node], node.where.module][twin.where.module] += 1

    def _unlikeliness(self, node: Node, match: Match) -> tuple[bool, bool, int]:
        """A gradient, for one, is also a multiple of the clipped one and of Adam's first moment."""
        phase = self.theirs.phase[node]
        alike = [i for i in match.holders if self.ours.phase[self.dense.nodes[i]] == phase]
        return match.factor != 1, not alike, min(alike or match.holders, default=0)

    def holders(self, node: Node) -> list[Node]:
        return [self.dense.nodes[i] for i in self.found[node].holders]

    def factor(self, node: Node) -> float:
        return self.found[node].factor

    def is_usual(self, node: Node) -> bool:
        return any(_same(self.factor(node), x) for x in (1, *self.seeds))

    def _seeds(self) -> Iterator[float]:
        """The factors with which backward passes begin, as when each rank takes its own mean."""
        after: set[Node] = set()
        for node in self.theirs.order:
            if any(x in after for x in self.theirs.parents[node]):
                after.add(node)
            elif (
                node.where.in_backward
                and node in self.found
                and len(self.found[node].probe.values) > 4
            ):
                if (twins := self.holders(node)) and twins[0].where.in_backward:
                    after.add(node)
                    yield self.factor(node)

    def operands(self, node: Node) -> list[Node]:
        """Its nearest ancestors that were found or are absent."""
        todo, seen, told = list(self.theirs.parents[node]), set(), []
        for each in todo:
            if each not in seen and each in self.derived:
                seen.add(each)
                if each in self.found or each in self.absent:
                    told.append(each)
                elif each.is_move or each.floor == 0:  # Not through mere noise.
                    todo += self.theirs.parents[each]
        return told

    def module(self, node: Node) -> str:
        """As the dense model names it."""
        own, votes = node.where.module, self.votes[self.theirs.rank[node], node.where.module]
        return own if not votes or own in votes or not own else votes.most_common(1)[0][0]

    def counterpart(self, node: Node) -> tuple[float, Node | None]:
        """Its place among the dense steps, and that step if it is the same call."""
        held, todo = [], self.operands(node)
        for each in todo:  # A flat buffer has no one holder.
            if each in self.found and (holders := self.holders(each)):
                held.append(holders)
            elif each in self.found:
                todo += [x for x in self.operands(each) if x not in todo]
        phase = self.theirs.phase[node]
        last = max(held, key=lambda holders: self.index[holders[0]], default=[])
        after = {x for each in last for x in self.ours.children[each]} - set(last)
        nexts = sorted(
            (x for x in after if self.ours.phase[x] == phase), key=self.index.__getitem__
        )
        module = self.module(node)
        alike = [x for x in nexts if x.op == node.op]
        for twin in (
            *(x for x in alike if x.where.module == module),
            *(x for x in alike if x.where.line == node.where.line or module not in self.modules),
        ):
            return self.index[twin], twin
        if nexts:
            return self.index[nexts[0]], None
        return (
            self.index[last[0]] + 0.5 if last and self.ours.phase[last[0]] == phase else inf
        ), None

    def blame(self, node: Node, cause: str, text: str, urgency: int = 0) -> Blame:
        position, twin = self.counterpart(node)
        if node in self.found:
            phase, is_partial = self.theirs.phase[node], self.found[node].group
            own = [x for x in self.holders(node) if is_partial or self.ours.phase[x] == phase]
            position = self.index[own[0]] if own else position
            twin = own[0] if own and is_partial and cause == "missing-reduce" else twin
        module = twin.where.module if twin else self.module(node)
        if module not in self.modules and position < len(self.dense.nodes) and node.where.module:
            is_parent = any(each.startswith(module + ".") for each in self.modules)
            module = module if is_parent else self.dense.nodes[int(position)].where.module
        alike = sum(x in self.absent for x in self.site[node].values())
        order = position, urgency, twin is not None, alike, node.step
        where = node.where._replace(module=module)
        return Blame(order, cause, node.op, where, text, self.theirs.rank[node], node.step)

    def start(self, node: Node, is_alike: Callable[[Node], bool]) -> Node:
        """The first of the found ancestors that are like it."""
        while earlier := [x for x in self.operands(node) if x in self.found and is_alike(x)]:
            node = min(
                earlier, key=lambda x: (self.theirs.rank[x] != self.theirs.rank[node], x.step)
            )
        return node

    def unsettled(self, node: Node, is_taken: bool = True) -> Iterator[Blame]:
        """Of a tensor that was found. It `is_taken` for the dense one, or may be in a detour."""
        group, factor = self.found[node].group, self.factor(node)
        if group and is_taken:
            first = self.start(node, lambda x: bool(self.found[x].group))
            what = "gradient" if first.where.in_backward else "sum"
            text = f"each rank holds only its part of this {what}. It was never summed over ranks {list(group)}."
            yield self.blame(first, "missing-reduce", text, -1)
        if _same(factor, 1) or (self.is_usual(node) and not is_taken):
            return
        first = self.start(
            node, lambda x: not _same(self.factor(x), 1) and self.is_usual(x) == self.is_usual(node)
        )
        factor, is_seed = self.factor(first), self.is_usual(first)
        rank, operands = self.theirs.rank[first], self.operands(first)
        are_seeds_alike = all(_same(factor, x) for x in self.seeds)
        factors = {round(self.factor(x), 7) for x in self.site[first].values() if x in self.found}
        if first.origin and len(
            {self.found[x].probe for x in operands if x in self.found}
        ) == 1 < len(first.origin[1]):
            cause = "double-counted"
            text = f"ranks {list(first.origin[1])} already held the whole of this tensor, and summed it again."
        elif (
            is_seed
            and not are_seeds_alike
            and any(not _same(x, round(x)) for x in self.seeds)
            and first.name.endswith("backward_data")
        ):
            cause, text = "mean-of-means", self._means()
        elif len(factors) > 1 and any(x in self.absent for x in operands):
            cause = "local-statistic"
            text = f"each rank scales this tensor by a number from its own shards alone. Rank {rank} has {factor:.6g} times the dense values."
        else:
            cause, text = (
                "scaled",
                f"from here on, rank {rank} has {factor:.6g} times the dense values.",
            )
        blame = self.blame(first, cause, text, -1)
        if is_seed and are_seeds_alike:  # Correct code divides it out after backward.
            ends = (i for x, i in self.index.items() if x.where.in_backward)
            blame.order = (max(ends, default=0) + 0.75,)
        yield blame

    def _means(self) -> str:
        return (
            "ranks or micro-batches take means over unequal counts, so their gradients have "
            f"{min(self.seeds):.4g} to {max(self.seeds):.4g} times the dense weight."
        )

    def departure(self, node: Node, operands: list[Node]) -> Iterator[Blame]:
        rank, (position, twin) = self.theirs.rank[node], self.counterpart(node)
        if any(each.probe.has_more_bias for each in self.matches[node]) and any(
            x.origin and own[0].probe.has_more_bias for x, own in self.matches.items()
        ):
            yield self.blame(
                node, "bias-per-rank", "each rank adds the bias before the ranks' parts are summed."
            )
            return
        for operand in operands:
            match = self.found[operand]
            yield from self.unsettled(operand, bool(twin) or NO_BIAS in match.holders.values())
            first = self.start(operand, lambda x: bool(self.found[x].probe.is_reordered))
            if (
                twin
                and self.found[first].probe.is_reordered
                and (first.is_move or first is not operand)
            ):
                text = f"rank {rank} has the dense values, but in another order."
                yield self.blame(first, "permuted", text, -1)
        stands_for = self.dense.nodes[int(position)] if position < len(self.dense.nodes) else None
        peers = [at for at, x in self.site[node].items() if x in self.found]
        cause, text = (
            "unknown",
            f"on rank {rank}, {node.op} makes values that the dense run does not have, from operands that it has.",
        )
        if (
            node.origin
            and len(node.origin[1]) > 1
            and node.op.endswith(("reduce", "reduce_scatter"))
        ):
            cause, text = (
                "wrong-group",
                f"ranks {list(node.origin[1])} combine tensors that are not the parts of one sum.",
            )
        elif (
            node.name in MEANS
            and self.seeds
            and not all(_same(self.seeds[0], x) for x in self.seeds)
        ):
            cause, text = "mean-of-means", self._means()
        elif (
            twin
            and 0 < node.terms < twin.terms
            and not kinds.is_product(node.name)
            and not node.where.in_backward
        ):
            cause, text = (
                "local-statistic",
                f"rank {rank} takes {node.op} over {node.terms:,} of {twin.terms:,} elements, and the ranks never combine their results rightly.",
            )
        elif (
            stands_for
            and stands_for.name in kinds.SOFTMAXES
            and any(0 < x.terms < stands_for.terms and x.is_move for x in operands)
        ):
            cause, text = (
                "local-statistic",
                f"rank {rank} shifts by the maximum of its own shard, and never corrects for it.",
            )
        elif copies := [at for at in peers if self._are_copies(node, self.site[node][at])]:
            cause, text = (
                "replicas-differ",
                f"rank {rank} has the same operands as ranks {copies}, but another result of {node.op}.",
            )
        if stands_for and not twin:
            text += f" The dense run goes on with {stands_for.op} ({stands_for.where.line})."
        yield self.blame(node, cause, text)

    def _are_copies(self, *nodes: Node) -> bool:
        return (
            len(
                {
                    tuple(self.found[x].probe for x in self.operands(each) if x in self.found)
                    for each in nodes
                }
            )
            == 1
        )

    def omission(self, ends: set[Node], right: set[Node]) -> Iterator[Blame]:
        probes = {each.probe for own in self.matches.values() for each in own}
        held = right | {self.dense.nodes[i] for probe in probes for i in probe.holders}
        for node in self.ours.leading(ends, held.__contains__):
            if not node.is_move and is_computed(fingerprints(node.values, node.floor)):
                operands = self.ours.parents[node]
                if (
                    node.name == "add"
                    and node.where.in_backward
                    and len(operands) == 2
                    and set(operands) <= held
                ):
                    cause, text = (
                        "missing-reduce",
                        "the ranks have both terms of this gradient, but none has their sum.",
                    )
                else:
                    cause, text = "unknown", f"no rank has the result of the dense run's {node.op}."
                yield Blame((self.index[node], 1), cause, node.op, node.where, text)

    def first(
        self, wrong: set[Node], dense_wrong: set[Node], dense_right: set[Node]
    ) -> Blame | None:
        """Given the nodes that the results come from."""
        blames = list(self.omission(dense_wrong, dense_right))
        for node in wrong & self.found.keys():
            blames += self.unsettled(node)
        for node in self.theirs.leading(wrong, self.found.__contains__) & self.absent:
            if (operands := self.operands(node)) and not self.absent.intersection(operands):
                blames += self.departure(node, operands)
        return min(blames, key=lambda each: (each.order, each.rank), default=None)
