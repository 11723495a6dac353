"""A search for inputs on which a kernel differs from its reference."""

import random
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from goldshard import _core
from goldshard._core import InputError
from goldshard._ops import TensorVerdict, Verdict
from goldshard._status import Outcome
from goldshard.torch import doubts, grants
from goldshard.torch.calls import UnsupportedError
from goldshard.torch.hardening import LAYOUTS, Values, is_plain, placed
from goldshard.torch.like import judge_run, terms_of
from goldshard.torch.reference import Reference
from goldshard.torch.runs import Function, Run, by_name, leaves_of

EXAMPLES = 8  # How often the inputs are made, to learn what their values have in common.
REPEATS = 3
# With two such inputs, correct algorithms lose very different numbers of digits. A case has one.
EXTREME = "huge", "raised", "lowered", "far_raised", "far_lowered", "rising"


@dataclass(frozen=True, repr=False)
class Sweep(Outcome):
    """It prints as a report. Unless it failed, the fields about the failing case are None."""

    status: str
    report: str
    counted: int  # The cases that passed.
    uncounted: int  # Those that could show nothing.
    sizes: dict[str, Any] | None = None
    inputs: tuple[Any, ...] | None = None
    verdict: Verdict | None = None
    case: str | None = None  # Give it to `sweep` to run just that case.

    def __repr__(self) -> str:
        return self.report


class _Sizes:
    """The user's ranges and lists, as knobs of the search."""

    def __init__(self, sizes: Mapping[str, Iterable[Any]]) -> None:
        self.knobs: list[_core.Knob] = []
        self.choices: list[str] = []
        self.options: dict[str, dict[str, Any]] = {}
        self.numbers: dict[str, Sequence[int]] = {}
        for name, given in sizes.items():
            if not name.isidentifier() or name in ("case", "cases", "seed"):
                raise InputError(f"{name!r} cannot be the name of a size")
            if not isinstance(given, range | list | tuple) or not given:
                raise InputError(f"{name} needs a range or a list that is not empty, not {given!r}")
            ends = (given[0], given[-1]) if isinstance(given, range) else given
            if all(type(each) is int and each >= 0 for each in ends):
                self._add_numbers(name, given)
            elif isinstance(given, range) and len(given) > 64:
                raise InputError(
                    f"{name} has negative sizes; subtract from it when you make inputs"
                )
            else:
                self._add_options(name, given)

    def _add_numbers(self, name: str, given: Sequence[int]) -> None:
        if isinstance(given, range):
            self.numbers[name] = rising = given if given.step > 0 else given[::-1]
            self.choices.append(f"{name}={rising[0]}..{rising[-1]}/{rising.step}")
        else:
            self.numbers[name] = sorted(given)
            self.choices.append(f"{name}={'|'.join(map(str, given))}")
        self.knobs.append(_core.Knob.of_sizes(name))

    def _add_options(self, name: str, given: Sequence[Any]) -> None:
        words = [str(each) for each in given]
        if len(set(words)) < len(words) or any(len(x.split()) != 1 or "|" in x for x in words):
            words = [f"#{i}" for i in range(len(words))]
        self.options[name] = dict(zip(words, given, strict=True))
        self.knobs.append(_core.Knob.of_options(name, words))

    def example(self, number: int) -> dict[str, Any]:
        """Small sizes, and each option in turn."""
        least = 16 if len(self.numbers) < 5 else 6
        sizes = {
            name: next((x for x in known if x >= least), known[-1])
            for name, known in self.numbers.items()
        }
        options = {name: list(known.values()) for name, known in self.options.items()}
        return sizes | {name: known[number % len(known)] for name, known in options.items()}

    def of(self, words: Mapping[str, str]) -> dict[str, Any]:
        for name, known in self.options.items():
            if words[name] not in known:
                raise InputError(f"{name} takes {', '.join(known)}, not {words[name]!r}")
        numbers = {name: int(words[name]) for name in self.numbers}
        return numbers | {name: known[words[name]] for name, known in self.options.items()}


@contextmanager
def _poisoning() -> Iterator[None]:
    """In its deterministic mode, PyTorch fills whatever it allocates with NaN."""
    before = torch._C._get_deterministic_algorithms()
    only_warns = torch._C._get_deterministic_algorithms_warn_only()
    torch._C._set_deterministic_algorithms(True, warn_only=only_warns or not before)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*deterministic")
            yield
    finally:
        torch._C._set_deterministic_algorithms(before, warn_only=only_warns)


@contextmanager
def _own_random_state() -> Iterator[None]:
    plain, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            yield
    finally:
        random.setstate(plain)
        np.random.set_state(of_numpy)


def _raised(error: Exception) -> Verdict:
    words = "".join(traceback.format_exception(error, limit=-3)).rstrip()
    out = TensorVerdict("out", "fail", "bits", inf, inf, "exception", words)
    return Verdict(
        {"out": out}, f"FAIL: the kernel gave no usable result (exception).\n{words}", "fail"
    )


def _tensors(inputs: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """By names that have no spaces."""
    leaves = (leaf for each in inputs.items() for leaf in leaves_of(*each))
    return (("".join(name.split()), x) for name, x in leaves if is_plain(x))


class _Trials:
    def __init__(
        self,
        kernel: Function,
        reference: Function,
        make: Callable[..., Any],
        sizes: _Sizes,
        terms: grants.Terms,
    ) -> None:
        self.kernel, self.reference, self.make = kernel, reference, make
        self.sizes, self.terms = sizes, terms
        self.values: dict[str, Values] = {}
        self.failures: dict[str, tuple[Mapping[str, str], int, Verdict]] = {}
        self.refusal: Exception | None = None  # The reference's, while it has taken no case.
        self.has_run = False

    def _made(self, sizes: Mapping[str, Any], seed: int) -> dict[str, Any]:
        for seed_of in (torch.manual_seed, random.seed, np.random.seed):
            seed_of(seed)
        try:
            made = self.make(**sizes)
        except Exception as error:
            error.add_note(f"The inputs were being made for {sizes}.")
            raise
        return by_name(self.reference, tuple(made) if isinstance(made, tuple | list) else (made,))

    def knobs(self, keep: Sequence[int], layouts: Sequence[str]) -> list[_core.Knob]:
        examples = [self._made(self.sizes.example(i), i) for i in range(EXAMPLES)]
        count = max(map(len, examples))
        if wrong := [i for i in keep if i not in range(count)]:
            raise InputError(
                f"keep has {wrong[0]!r}, and not an input's number from 0 to {count - 1}"
            )
        found: dict[str, list[tuple[torch.Tensor, set[int]]]] = {}
        kept: set[str] = set()
        for made in examples:
            tensors = dict(_tensors(made))
            axes = {size for x in tensors.values() for size in x.shape}
            kept |= dict(_tensors(dict(x for i, x in enumerate(made.items()) if i in keep))).keys()
            for name, x in tensors.items():
                found.setdefault(name, []).append((x, axes))
        knobs = [_core.Knob.of_values("out.grad.strides", layouts)]
        for name, pairs in found.items():
            self.values[name] = Values() if name in kept else Values.like(*zip(*pairs, strict=True))
            knobs.append(_core.Knob.of_values(f"{name}.values", self.values[name].kinds))
            knobs.append(_core.Knob.of_values(f"{name}.strides", layouts))
        return knobs

    def inputs(self, words: Mapping[str, str], seed: int) -> dict[str, Any]:
        made = self._made(self.sizes.of(words), seed)
        hard, kinds = {}, list[str]()
        for name, x in _tensors(made):
            if name in self.values:
                kind = words[f"{name}.values"]
                kinds.append("normal" if kind in EXTREME and {*EXTREME} & {*kinds} else kind)
                values = self.values[name].of(x, kinds[-1], 64 * seed + len(kinds))
                hard[id(x)] = placed(values, x, words[f"{name}.strides"])
        return dict(tree_map(lambda x: hard.get(id(x), x), made))

    def _verdict(self, words: Mapping[str, str], seed: int) -> Verdict:
        inputs, runs = self.inputs(words, seed), list[Run]()
        is_hardened = any(words[f"{name}.values"] != "normal" for name in self.values)
        try:
            ours = Reference(self.reference, inputs, {})
        except Exception as error:
            self.refusal = None if self.has_run else self.refusal or error
            return Verdict({}, f"The reference raised {error!r}.", "inconclusive")
        self.has_run, self.refusal = True, None

        def run() -> Run:
            runs.append(Run(self.kernel, inputs, {}))
            return runs[-1]

        def arrange(x: torch.Tensor) -> torch.Tensor:
            return placed(x, x, words["out.grad.strides"]) if is_plain(x) else x

        again: list[Any] = [_poisoning, *[nullcontext] * (REPEATS - 1)]
        try:
            verdict = judge_run(run, ours, self.terms, again, arrange)
        except UnsupportedError as error:
            if is_hardened:
                return Verdict({}, str(error), "inconclusive")
            raise
        except (MemoryError, InputError):
            raise
        except Exception as error:
            return _raised(error)
        if is_hardened and verdict.cause != "overwrite" and doubts.overflows(ours):
            return Verdict({}, "The reference's results are not finite.", "inconclusive")
        is_open = verdict.status == "fail" and not self.terms.strict
        if is_open and doubts.is_doubtful(verdict, runs[-1], ours, is_hardened):
            return replace(verdict, status="inconclusive")
        return verdict

    def __call__(self, words: Mapping[str, str], seed: int, line: str) -> tuple[Any, ...]:
        verdict = self._verdict(words, seed)
        if verdict.status == "fail":
            self.failures[line] = words, seed, verdict
        found = [(x.name, x.status, x.ratio, x.cause) for x in verdict.tensors.values()]
        return verdict.status, verdict.report, found


def sweep(
    kernel: Function,
    reference: Function,
    make: Callable[..., Any],
    sizes: Mapping[str, Iterable[Any]],
    *,
    seconds: float = 10,
    strides: bool = False,
    keep: Sequence[int] = (),
    seed: int = 0,
    case: str | None = None,
    allow: Iterable[str] = (),
    strict: bool = False,
) -> Sweep:
    """Looks for inputs on which `assert_like(kernel, reference, *make(**sizes))` fails.

    Each of `sizes` is a range, which is searched, or a list of choices. The values that `make`
    gives are made hard too, apart from those of the inputs whose numbers are in `keep`. With
    `strides`, inputs need not be contiguous. A failure is shrunk to a small case, and `case` takes
    the line that names one.

    `seconds` starts after the first case, which may have to compile the kernel. `case="cases=200"`
    runs that many cases, however long they take. `strides` also applies to the results' gradients.

    Hard values keep to what the inputs always have in common. Those of one sign, or between 0 and
    1, stay inside that range, and zeros and infinities stay. A constant, such as a weight of ones,
    also gets values down to half of it. Offsets and counts that add up to an axis also get empty
    groups. Other integers and booleans get repeated rows and extreme ids, or masked rows and first
    tiles. Use `keep` where values must fit each other in any other way.
    """
    if not 0 < seconds < inf:
        raise InputError(f"seconds must be above 0 and finite, not {seconds!r}")
    space = _Sizes(sizes)
    trials = _Trials(kernel, reference, make, space, terms_of(allow, strict))
    choices = " ".join([*space.choices, f"seed={seed}", str(case or "")])
    with _own_random_state(), torch.inference_mode(False), torch.enable_grad():
        knobs = space.knobs + trials.knobs(keep, LAYOUTS if strides else LAYOUTS[:1])
        status, report, line, counted, uncounted = _core.sweep(knobs, choices, seconds, trials)
        if trials.refusal:
            raise trials.refusal
        if not line:
            return Sweep(status, report.rstrip(), counted, uncounted)
        words, case_seed, verdict = trials.failures[line]
        inputs = tuple(trials.inputs(words, case_seed).values())
    report += f"\nTo run just this case, give case={line!r}."
    if ".values=" in line:
        report += " If the kernel need not take such values, list that input's number in `keep`."
    return Sweep(status, report, counted, uncounted, space.of(words), inputs, verdict, line)
