"""What the runs show apart from their results: faults that f64 hides, and a test that is weak."""

from collections.abc import Mapping, Sequence
from itertools import permutations

import numpy as np

from goldshard.torch.sharding.placement import Piece, numbered
from goldshard.torch.sharding.places import Where
from goldshard.torch.sharding.recording import MASK, Remarks
from goldshard.torch.sharding.report import Fault
from goldshard.torch.sharding.results import EPSILON, NAN, Expected, top


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def fault(dense: Remarks, ranks: Sequence[Remarks]) -> Fault | None:
    drawn: dict[bytes, tuple[int, list[bytes]]] = {}
    for rank, own in enumerate(ranks):
        if own.overflow and not dense.overflow:
            op, where = own.overflow
            return Fault.at(
                where,
                op,
                "non-finite",
                f"on rank {rank}, {op} overflows in f16. The dense run does not. "
                "If a loss scale is the reason, lower it.",
            )
        for key, masks in own.masks.items():
            first = [mask for mask, where in masks if not where.in_backward]
            other, theirs = drawn.setdefault(key, (rank, first))
            for mask, where in masks:
                if where.in_backward and first and mask not in first:
                    text = f"rank {rank} recomputes a dropout with another mask."
                elif not where.in_backward and theirs and mask not in theirs:
                    text = f"ranks {other} and {rank} drop different elements of one tensor."
                else:
                    continue
                return Fault.at(where, "aten.dropout", "replicas-differ", text)
    return None


def excuses(wrong: Mapping[str, Expected], runs: Sequence[Remarks]) -> tuple[float, list[str]]:
    """Why these may differ in a correct run, and by how many times their noise."""
    losses = {what: unit for each in runs for what, unit in each.losses.items()}
    lines = []
    if losses:
        lines = ["They differ by no more than rounding can explain, since f64 was lost:"]
        lines += [f"  {what}" for what in losses][:4]
    if noisy := [name for name, x in wrong.items() if x.tolerance(1) > x.tolerance()]:
        lines.append(
            f"Even f64's rounding changes {_some(noisy)} by that much, as it does at a tie, at the "
            "sign of a zero, or under a large finite mask. Avoid that, or return earlier tensors."
        )
    # A rounding that f64 did not follow is carried to the results as f64's own are.
    return 16 * max(losses.values(), default=EPSILON) / EPSILON, lines


def other_draws(dense: Remarks, ranks: Sequence[Remarks]) -> str:
    for where, digest in dense.draws.items():
        if any(own.draws.get(where, digest) != digest for own in ranks):
            return (
                f"{where}: the ranks draw other random numbers than the dense run. Turn that off."
            )
    return ""


def other_weights(dense: Remarks, ranks: Sequence[Remarks]) -> str:
    """Only if that is so on every rank: replicas that start apart are a fault of the sharding."""
    known = np.concatenate([np.empty(0, np.float32), *dense.weights.values()])
    strange: list[str] = []
    for own in ranks:
        drawn = {name: x for name, x in own.weights.items() if len(x) and np.ptp(x)}
        strange = [
            name
            for name, x in drawn.items()
            if not _are_in(x, dense.weights.get(name, known), known)
        ]
        if 2 * len(strange) <= len(drawn):
            return ""
    return (
        f"The runs start from different weights ({_some(strange)}), which is no fault of the "
        "sharding. Make the whole model from one seed or one file in both, and then shard it."
    )


def misplaced_weight(dense: Remarks, ranks: Sequence[Remarks]) -> Fault | None:
    """What is computed from it would all be found, but in another module."""
    for rank, own in enumerate(ranks):
        for name, x in own.weights.items():
            if name in dense.weights and len(set(x)) > 4 and not _are_in(x, dense.weights[name]):
                kin = numbered(name)[0]  # A stage may number its layers anew.
                homes = [other for other, pool in dense.weights.items() if _are_in(x, pool)]
                if homes and all(numbered(other)[0] != kin for other in homes):
                    text = f"on rank {rank}, {name} holds values of the dense {homes[0]}."
                    return Fault.at(Where(name.rpartition(".")[0]), "", "permuted", text)
    return None


def _are_in(x: np.ndarray, *pools: np.ndarray) -> bool:
    return any(all((pool == value).any() for value in x[x != 0]) for pool in pools)


def gaps(expected: Mapping[str, Expected], ranks: Sequence[list[Piece]]) -> list[str]:
    found = []
    if extra := list(dict.fromkeys(x.key for pieces in ranks for x in pieces if not x.name)):
        found.append(f"No dense result has the name or the values of {_some(extra)}.")
    if broken := [name for name, x in expected.items() if x.values.max(initial=0) == NAN]:
        found.append(f"The dense run has NaN in {_some(broken)}. New memory is filled with NaN.")
    elif broken := [
        name
        for name, x in expected.items()
        if x.values.size and (abs(x.values.flat[0]) == MASK) and not top(x.values)
    ]:
        found.append(f"The dense run has only infinities in {_some(broken)}.")
    elif not any(x.typical and top(x.values) > x.tolerance() for x in expected.values()):
        found.append("The dense run returned nothing that differs from zero or from noise.")
    return found


def unchecked_replicas(
    expected: Mapping[str, Expected], ranks: Sequence[list[Piece]], runs: Sequence[Remarks]
) -> list[str]:
    """A stage, or the owner of a parameter, returns what no other rank does. A rank that does not,
    and that makes another's collectives, is its replica and should have all of its results."""
    held = [
        {(x.name, np.concatenate(x.fits[0]).tobytes()) for x in pieces if x.fits and not x.is_zero}
        for pieces in ranks
    ]
    roles = [[call.role(rank) for call in own.collectives] for rank, own in enumerate(runs)]
    for rank, other in permutations(range(len(ranks)), 2):
        if not held[rank] < held[other] or roles[rank] != roles[other]:
            continue
        lacking = {x[0] for x in held[other]} - {x.name for x in ranks[rank]} - runs[rank].empty
        # One rank often logs the loss.
        if lacking := {x for x in lacking if expected[x].values.size > 1 or not held[rank]}:
            return [
                f"Rank {rank} is a replica of rank {other}, but did not return "
                f"{_some(sorted(lacking))}, so its copy went unchecked. Return each result on "
                "every rank that has it."
            ]
    return []


def weaknesses(
    expected: Mapping[str, Expected], dense: Remarks, ranks: Sequence[Remarks]
) -> list[str]:
    notes = []
    weights = dense.weights
    constant = [name for name, x in weights.items() if len(x) > 1 and x.min() == x.max()]
    # A norm's are constant in most models, so those beside random weights come first.
    constant = sorted(constant, key=lambda name: name.replace("bias", "weight") in constant)
    if constant:
        notes.append(
            f"{_some(constant)} start constant, which hides some faults: a zero bias may be added "
            "by every rank, and equal gains may be swapped. Random values make a stronger test."
        )
    if all(x.values.size <= 1 for x in expected.values()):
        notes.append(
            "Only single numbers were returned. Most faults leave the first loss unchanged, so "
            "return the gradients too."
        )
    if not any(own.has_shared for own in ranks):
        notes.append(
            "The ranks exchanged no floats that differ between them. If they all had the same "
            "data, a missing average cannot show."
        )
    if dense.overflow:
        notes.append(f"{dense.overflow[1]}: {dense.overflow[0]} overflows in f16, which f64 hides.")
    return notes
