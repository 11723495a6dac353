"""Judges a kernel's results by a tape of its reference.

Each result is held to the reference's own precision first, and then to each wider level that is
granted or allowed. A level starts with two noisy samples, and takes more only if those do not
settle it. What still fails is tried again with near ties set aside, and is then given a cause.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from goldshard import _core
from goldshard._arrays import dtype_name, to_tensor
from goldshard._core import Claim, Finding
from goldshard._ops import Verdict
from goldshard.torch import grants, kinds, mistakes, ties
from goldshard.torch.grants import Level, Precision, Terms
from goldshard.torch.kinds import Kind
from goldshard.torch.noise import Noise
from goldshard.torch.tape import RANDOM, Result, Tape, as_reals

# So many samples settle a failure whose error is more than so many times its tolerance: at a level
# that has a wider one after it, and at the last. A σ from two samples is rarely 30 times too small.
ROUNDS = ((2, 2.5, 30), (6, 1.5, 5), (_core.full_samples, 0, 0))


class Inquiry:
    def __init__(
        self,
        tape: Tape,
        results: Mapping[str, Result],
        theirs: Mapping[str, torch.Tensor],
        terms: Terms,
    ) -> None:
        self.tape, self.results, self.terms = tape, results, terms
        self.theirs, self.status = theirs, _core.StatusLine()
        self.errors: dict[tuple[Precision, str], list[_core.Tensor]] = {}
        self.claims: dict[str, Claim] = {}
        self.findings: dict[str, Finding] = {}
        self.own: dict[str, float] = {}  # The resolutions at the reference's own precision.
        self.shown: dict[str, Level] = {}  # The level at which each was last judged.
        self.has_f64 = any(each.dtype == torch.float64 for each in results.values())
        self.levels = self._levels(terms)
        cancelling = tape.cancelling()
        for name, result in results.items():
            x, truth = as_reals(theirs[name]), result.held()
            if x.is_floating_point() and not result.dtype.is_floating_point:
                x = x.cpu().double()  # Integers are granted no rounding.
            may_be_narrow = "narrow-result" in terms.allow and x.itemsize <= result.dtype.itemsize
            dtype = x.dtype if may_be_narrow and result.place else result.dtype
            claim = self.claims[name] = Claim(name, to_tensor(x, False), truth, dtype_name(dtype))
            claim.is_exact = result.is_exact
            claim.cancelling = cancelling.get(result.place.slot, 0) if result.place else 0

    def _levels(self, terms: Terms) -> list[Level]:
        habits = [step.habit for step in self.tape.steps if step.habit]
        return terms.levels(self.tape.half, habits, self.has_f64)

    def failing(self) -> list[str]:
        return [name for name, each in self.findings.items() if each.status == "fail"]

    def settle(self, names: Sequence[str], levels: list[Level] | None = None) -> None:
        """Finds the first level at which each does not fail, or else the last."""
        lost = [op for op, why in self.tape.lost.items() if why != RANDOM]
        levels = levels or self.levels + grants.without_a_pass(self.levels[-1], self.has_f64, lost)
        for i, level in enumerate(levels):
            self._try(names, level, all(each.gap for each in levels[i + 1 :]))
            names = [x for x in self.failing() if x in names and not self.results[x].is_exact]
        for key in [key for key in self.errors if key[1] not in names]:
            del self.errors[key]
        self.status.show("")

    def _try(self, names: Sequence[str], level: Level, is_last: bool) -> None:
        # The noise of one elementwise step is often within that of storing its result.
        is_simple = len(self.tape.steps) == 1 and self.tape.steps[0].kind is not Kind.SUM
        for count, *limits in ((0, torch.inf, torch.inf), *ROUNDS) if is_simple else ROUNDS:
            self._sample(names, level.precision, count)
            for name in names:
                finding = self.findings[name] = self._claim(name, level).judge()
                self.shown[name] = level
                if level.is_own and self.claims[name].jumps is None:
                    self.own[name] = finding.resolution
                if level.gap:
                    finding.gap = f"{name} {level.gap}"
            limit = limits[is_last]
            names = [name for name in names if self._is_open(name, level, limit)]

    def _is_open(self, name: str, level: Level, limit: float) -> bool:
        """Whether more samples could change its verdict."""
        finding = self.findings[name]
        if self.results[name].is_exact:
            return False
        if finding.status == "fail":
            return finding.ratio < limit or limit == torch.inf
        # By chance, a few samples may also make the tolerance too wide for a small factor.
        is_close = 3 * finding.lean > finding.resolution and not level.gap
        return is_close or (finding.status == "inconclusive" and not level.gap)

    def _sample(self, names: Sequence[str], precision: Precision, count: int) -> None:
        for seed in range(count):
            if self.status.is_due():
                self.status.show(f"judging: noisy run {seed + 1} of {count}")
            lacking = {
                name: self.results[name]
                for name in names
                if len(self.errors.setdefault((precision, name), [])) == seed
                and self.results[name].writer >= 0
            }
            for name, x in self.tape.replay(lacking, Noise(precision, seed)) if lacking else ():
                self.errors[precision, name].append(self.claims[name].error_of(to_tensor(x, False)))
                del x  # The replay goes on without it.

    def _claim(self, name: str, level: Level) -> Claim:
        claim = self.claims[name]
        claim.errors = self.errors.get((level.precision, name), [])
        place, algorithm = self.results[name].place, level.algorithm
        if (
            place
            and algorithm in ("bf16", "f16")
            and not (place.slot.is_half or level.precision.allow)
        ):
            algorithm = "f32"
        claim.may_use(algorithm if place else None)
        is_plain = level.is_own and claim.jumps is None
        claim.own_resolution = None if is_plain or level.gap else self.own[name]
        claim.granted = level.granted
        return claim

    def reaches(self) -> list[dict[str, torch.Tensor]]:
        precision = self.levels[-1].precision
        return ties.reaches(self.tape, (Noise(precision, seed) for seed in range(8)))

    def set_ties_aside(self, flips: list[ties.Flips], others: list[dict[str, Result]]) -> None:
        """`others` are the reference's results under those flips."""
        names = self.failing()
        count = sum(each.count for each in flips)
        for name in names if count else ():
            result, claim = self.results[name], self.claims[name]
            moves = [
                x[name].truth - result.truth
                for x in others
                if name in x and x[name].truth.shape == result.truth.shape
            ]
            if moves and (jumps := torch.stack(moves).nan_to_num(0, 0, 0).norm(dim=0)).any():
                claim.jumps, claim.ties = to_tensor(jumps), count
                claim.selects = any(each.selects for each in flips)
        self.settle([name for name in names if self.claims[name].jumps is not None])

    def verdict(
        self,
        faults: Sequence[tuple[str, str, str]] = (),
        gaps: Sequence[str] = (),
        more: Sequence[mistakes.Hypothesis] = (),
    ) -> Verdict:
        """`more` are mistakes that the tape does not show."""
        way = None
        if names := self.failing():
            self._diagnose(names, more)
            way = self._way_to_allow(names)
        # Infinities may rightly make all of a result NaN. A kernel that agrees has shown that much.
        for name, finding in self.findings.items():
            if finding.status == "inconclusive" and self.tape.starts_from_infinities():
                both = (
                    self.theirs[name].cpu().isnan().all() & self.results[name].truth.isnan().all()
                )
                finding.resolution = 0 if both else finding.resolution
        # A factor of two roundings to 16 bits would still pass at a wider level.
        if self.tape.half and self.levels[-1].precision.narrows:
            for name, finding in self.findings.items():
                result = self.results[name]
                if (
                    finding.resolution
                    and not result.is_exact
                    and result.place
                    and result.place.slot.is_half
                ):
                    finding.resolution = max(finding.resolution, torch.finfo(self.tape.half).eps)
        verdict = Verdict.of(
            _core.verdict_of(list(self.findings.values()), faults, gaps), self.granted()
        )
        return verdict.advising(way) if way else verdict

    def _diagnose(self, names: list[str], more: Sequence[mistakes.Hypothesis]) -> None:
        failed = {name: self.results[name] for name in names}
        known = [*more, *mistakes.hypotheses(self.tape, failed)]
        for name in names:
            # A cause that fits within the tightest tolerance is the surest.
            widest = self.levels[0 if failed[name].is_exact else -1]
            for level in dict.fromkeys((self.levels[0], widest)):
                self._sample([name], level.precision, ROUNDS[0][0])
                finding = self._claim(name, level).diagnose(known)
                if finding.status == "fail":
                    self.findings[name] = finding
                if finding.cause not in ("", "unknown"):
                    break

    def _way_to_allow(self, names: list[str]) -> str | None:
        found, shown = dict(self.findings), dict(self.shown)
        causes = {found[name].cause for name in names}
        way = None
        has_products = any(kinds.is_product(step.call.name) for step in self.tape.steps)
        for each in grants.WAYS if has_products and not self.tape.half else grants.WAYS[1:]:
            if way is None and each not in self.terms.allow and causes <= {each, "unknown"}:
                terms = replace(self.terms, allow=self.terms.allow | {each})
                self.settle(names, self._levels(terms)[-1:])
                way = each if all(self.findings[name].status == "pass" for name in names) else None
        self.findings, self.shown = found, shown
        return way

    def granted(self) -> dict[str, str]:
        """For each result that passed only by a grant, what the kernel does."""
        return {
            name: x.words
            for name, x in self.shown.items()
            if x.words and self.findings[name].status != "fail"
        }

    def notes(self) -> list[str]:
        names: dict[str, list[str]] = {}
        for name, words in self.granted().items():
            names.setdefault(words, []).append(name)
        notes = [
            f"In {', '.join(x)}, the kernel {does}, which was granted." for does, x in names.items()
        ]
        if any(claim.jumps is not None for claim in self.claims.values()):
            notes.append("The reference decides some near ties, which may fall either way.")
        return notes + [
            f"The results of {op} count as true, since {why}." for op, why in self.tape.lost.items()
        ]
