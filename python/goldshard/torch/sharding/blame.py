"""Where the ranks first leave the dense run, and why.

Correct code also makes tensors that the dense run lacks, as in a split softmax, but a later tensor
makes up for them. So a *departure* is a tensor that was not found, although its operands were, and
from which only such tensors lead to a wrong result. If an operand was found only as a partial sum
or times a factor, the fault lies where that began. Departures are ordered by the dense step that
they stand for, and the first is blamed. A dense step that no rank made at all competes with them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from goldshard.torch import kinds
from goldshard.torch.calls import words
from goldshard.torch.sharding.matching import NO_BIAS, fingerprints, is_computed
from goldshard.torch.sharding.pairing import Pairing, same
from goldshard.torch.sharding.report import Fault
from goldshard.torch.sharding.trace import Node

VAGUE = words("replicas-differ unknown wrong-group")
MEANS = words("div mean mse_loss nll_loss2d_forward nll_loss_forward sum")


@dataclass
class Blame:
    order: tuple[float, ...]
    fault: Fault
    node: Node | None = None  # Unless no rank has it.
    rank: int = 0
    is_weak: bool = False  # Whether correct code does so too.


class Inquest(Pairing):
    def first(
        self, wrong: set[Node], dense_wrong: set[Node], dense_right: set[Node]
    ) -> Blame | None:
        """Given the nodes that the results come from."""
        blames = list(self._omissions(dense_wrong, dense_right))
        for node in wrong & self.found.keys():
            blames += [*self._unsettled(node), *self._rearranged([node])]
        for node in self.ranks.leading(wrong, self.found.__contains__) & self.absent:
            operands = self.operands(node)
            is_first = not self.derived.intersection(self.ranks.parents[node])
            if (operands or is_first) and not self.absent.intersection(operands):
                blames += self._departure(node, operands)
        blame = min(blames, key=lambda each: (each.order, each.rank), default=None)
        if not blame or blame.fault.cause not in VAGUE:
            return blame
        # The dense run's own call goes wrong only if something that was found is not what it seems.
        shuffles: list[Blame] = []
        for node in (x.node for x in blames if x.node and x.order[0] == blame.order[0]):
            if node.origin or self.counterpart(node)[1]:
                is_mixed = node.has_indices or not all(map(self._is_shuffled, self.operands(node)))
                shuffles += self._rearranged(self.ranks.parents[node], is_mixed)
        return min(shuffles, key=lambda each: each.order, default=blame)

    def _blame(self, node: Node, cause: str, text: str) -> Blame:
        position, twin = self.counterpart(node)
        is_partial = cause == "missing-reduce"
        if own := [x for x in self.holders(node) if is_partial or self.is_in_phase(node, x)]:
            position, twin = self.index[own[0]], own[0] if is_partial else None
        module = twin.where.module if twin else self.module(node)
        if not any(f"{each}.".startswith(f"{module}.") for each in self.modules) and module:
            module = (
                self.steps[int(position)].where.module if position < len(self.steps) else module
            )
        # Of two that stand for one step, a call that the dense run or other ranks lack is likelier.
        alike = sum(x in self.absent for x in self.site[node].values())
        order = position, -(node in self.found), bool(twin) > (node in self.found), alike, node.step
        fault = Fault.at(node.where._replace(module=module), node.op, cause, text)
        return Blame(order, fault, node, self.ranks.rank[node])

    def _start(self, node: Node, is_alike: Callable[[Node], bool]) -> Node:
        """The first of the found ancestors that are like it."""
        rank = self.ranks.rank
        while earlier := [x for x in self.operands(node) if x in self.found and is_alike(x)]:
            node = min(earlier, key=lambda x: (rank[x] != rank[node], x.step))
        return node

    def _unsettled(
        self, node: Node, is_taken: bool = True, clashes: bool = False
    ) -> Iterator[Blame]:
        """Of a tensor that was found. It `is_taken` for the dense one, or may be on a detour.
        Its factor `clashes` if it is added to a tensor with another, which no division undoes."""
        group, is_usual = self.found[node].group, self.is_usual(node)
        if group and is_taken:
            first = self._start(node, lambda x: bool(self.found[x].group))
            what = "gradient" if first.where.in_backward else "sum"
            text = f"each rank holds only its part of this {what}. It was never summed over"
            blame = self._blame(first, "missing-reduce", f"{text} ranks {list(group)}.")
            if local := self._local(first, self.counterpart(first)[1]):
                blame.fault = replace(blame.fault, cause="local-statistic", details=local)
            yield blame
        if same(self.found[node].factor, 1) or (is_usual and not is_taken):
            return
        first = self._start(
            node, lambda x: not same(self.found[x].factor, 1) and self.is_usual(x) == is_usual
        )
        blame = self._blame(first, *self._factor(first, node))
        if is_usual and not (self._means() or clashes):  # Correct code divides it out later.
            last = max((i for x, i in self.index.items() if x.where.in_backward), default=0)
            blame.order, blame.is_weak = (last + 0.75,), True
        yield blame

    def _factor(self, first: Node, last: Node) -> tuple[str, str]:
        operands = self.operands(first)
        rank, factor = self.ranks.rank[first], self.found[first].factor
        has = f"rank {rank} has {factor:.6g} times the dense values."
        if first.origin and len(operands) > 1 == len({x.values.tobytes() for x in operands}):
            ranks = list(first.origin[1])
            return (
                "double-counted",
                f"ranks {ranks} each held all of this tensor, and summed it again.",
            )
        if self.is_usual(first) and self._means():
            return "mean-of-means", self._means()
        peers = [x for x in self.site[last].values() if x in self.found and not self.is_usual(x)]
        if len({f"{self.found[x].factor:.6g}" for x in peers}) > 1 and self.absent & set(operands):
            return "local-statistic", f"each rank takes this from its own shards alone, so {has}"
        return "scaled", f"from here on, {has}"

    def _local(self, node: Node, twin: Node | None) -> str:
        is_statistic = not (node.where.in_backward or kinds.is_product(node.name) or not node.shape)
        if not (is_statistic and twin and 0 < node.terms < twin.terms):
            return ""
        return (
            f"rank {self.ranks.rank[node]} takes {node.op} over {node.terms:,} of {twin.terms:,} "
            "elements, and nothing makes up for the rest."
        )

    def _means(self) -> str:
        if all(same(x, self.seeds[0]) for x in self.seeds):
            return ""
        return (
            "ranks or micro-batches take means over unequal counts, so their gradients have "
            f"{min(self.seeds):.4g} to {max(self.seeds):.4g} times the dense weight."
        )

    def _is_shuffled(self, node: Node) -> bool:
        own = self.found.get(node)
        is_told = own and (own.is_whole or is_computed(own.probe.values))
        return bool(own and is_told and own.is_shuffled and not own.is_in_order)

    def _rearranged(self, nodes: list[Node], is_mixed: bool = True) -> Iterator[Blame]:
        """The moves that put these out of order. Once tensors have met rightly in some order, that
        order is taken as meant, unless it `is_mixed` with the dense order in the end."""
        todo = list(nodes)
        for node in todo:
            parents, is_shuffled = self.ranks.parents[node], self._is_shuffled(node)
            if node in self.absent:
                continue
            if (
                is_shuffled
                and node.is_move
                and parents
                and not any(map(self._is_shuffled, parents))
                # Weights are in no order of the dense run's.
                and (
                    is_computed(node.values)
                    or any(x in self.found and self.found[x].is_in_order for x in parents)
                )
            ):
                rank = self.ranks.rank[node]
                text = f"after {node.op}, rank {rank} has the dense values in another order."
                yield self._blame(node, "permuted", text)
            if node in self.found and self.found[node].is_in_order:
                parents = [x for x in parents if x.size > node.size]  # It may be a part of one.
            if node.is_move or (is_shuffled and (is_mixed or len(self.operands(node)) == 1)):
                todo += [x for x in parents if x not in todo]

    def _departure(self, node: Node, operands: list[Node]) -> Iterator[Blame]:
        if any(each.probe.has_more_bias for each in self.matches.get(node, ())) and any(
            x.origin and own[0].probe.has_more_bias for x, own in self.matches.items()
        ):
            yield self._blame(
                node, "bias-per-rank", "each rank adds the bias before the ranks' parts are summed."
            )
            return
        position, twin = self.counterpart(node)
        is_linear = (
            node.name in kinds.ADDITIONS and sum(bool(self.found[x].group) for x in operands) > 1
        )
        factors = {f"{self.found[x].factor:.6g}" for x in operands}
        clashes = bool(twin) and node.name in kinds.ADDITIONS and len(factors) > 1
        earlier: list[Blame] = []
        for operand in operands:
            is_cut = node.size < operand.size  # Each rank keeps another part of its partial sum.
            lacks_bias = NO_BIAS in self.found[operand].holders.values() and node.name == "add"
            is_taken = (twin and not is_linear) or lacks_bias or (node.is_move and is_cut)
            earlier += self._unsettled(operand, bool(is_taken), clashes)
        # Parts of a sum do not add up once one of them has a factor.
        scaled = {
            x.node
            for x in earlier
            if x.fault.cause in ("scaled", "double-counted") and not x.is_weak
        }
        yield from [x for x in earlier if x.node in scaled] or earlier
        step = self.steps[int(position)] if position < len(self.steps) else None
        cause, text = self._cause(node, operands, step, twin)
        if step and not twin:
            text += f" The dense run has {step.op} here ({step.where.line})."
        yield self._blame(node, cause, text)

    def _cause(
        self, node: Node, operands: list[Node], step: Node | None, twin: Node | None
    ) -> tuple[str, str]:
        rank = f"rank {self.ranks.rank[node]}"
        if node in self.wiped:
            return "zeroed", f"after {node.op}, {rank} has zeros where the dense run has values."
        if node.origin and "reduce" in node.op:
            return (
                "wrong-group",
                f"ranks {list(node.origin[1])} combine tensors that are not the parts of one sum.",
            )
        if node.name in MEANS and self._means():
            return "mean-of-means", self._means()
        if local := self._local(node, twin):
            return "local-statistic", local
        if (
            step
            and step.name in kinds.SOFTMAXES
            and any(x.is_move and 0 < x.terms < step.terms for x in operands)
        ):
            return (
                "local-statistic",
                f"{rank} shifts by the maximum of its own shard, and nothing corrects for that.",
            )
        probes = {self.found[x].probe for x in operands}
        copies = [
            at
            for at, peer in self.site[node].items()
            if peer in self.found
            and {self.found[x].probe for x in self.operands(peer) if x in self.found} == probes
        ]
        if copies:
            return (
                "replicas-differ",
                f"{rank} gets another result of {node.op} than ranks {copies}, which are right.",
            )
        return (
            "unknown",
            f"on {rank}, the result of {node.op} is not in the dense run. An operand may be the "
            "wrong slice, a multiple, a partial sum or another random draw.",
        )

    def _omissions(self, ends: set[Node], right: set[Node]) -> Iterator[Blame]:
        probes = {each.probe for own in self.matches.values() for each in own}
        held = right | {self.steps[i] for probe in probes for i in probe.holders}
        for node in self.dense.leading(ends, held.__contains__):
            if node.is_move or not is_computed(fingerprints(node.values, node.floor)[0]):
                continue
            cause, text = "unknown", f"no rank has the result of the dense run's {node.op}."
            if (
                node.name == "add"
                and node.where.in_backward
                and set(self.dense.parents[node]) <= held
            ):
                cause, text = (
                    "missing-reduce",
                    "the ranks have both terms of this gradient, but none has their sum.",
                )
            yield Blame((self.index[node], 1), Fault.at(node.where, node.op, cause, text))
