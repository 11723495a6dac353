"""What a wrong kernel may have done, as changes to the tape of its reference."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from goldshard import _core
from goldshard._arrays import to_tensor, to_torch
from goldshard._ops import tensors_of
from goldshard._options import words
from goldshard.torch import kinds
from goldshard.torch.calls import Call, label
from goldshard.torch.kinds import Kind
from goldshard.torch.table import entry_for
from goldshard.torch.tape import Replay, Result, Step, Tape
from goldshard.torch.values import Place

Args = dict[str, Any]
# The results of a step on those arguments, with an epsilon to try.
Edit = Callable[[Step, Args, float | None], list[Any]]
Hypothesis = tuple[str, str, Callable[[float | None], dict[str, _core.Tensor]]]
# All the replays for one verdict touch about so many elements. A step costs as much as some do.
BUDGET, STEP = 3 << 26, 1 << 13
MASKS = {"masked_fill": "mask", "where": "condition"}


@dataclass
class Edited(Replay):
    steps: list[Step]
    edit: Edit
    epsilon: float | None

    def run(self, step: Step, args: Args) -> list[Any]:
        return self.edit(step, args, self.epsilon) if step in self.steps else step.compute(args)


def _of_table(step: Step, args: Args) -> tuple[Call, Any, list[Hypothesis]]:
    """The step in f32 with its right results, its entry, and that entry's mistakes."""
    call = replace(step.call, args=args, results=step.compute(args))
    call = call.mapped(lambda x: x.float() if x.is_floating_point() else x)
    if (entry := entry_for(call)) is None:
        return call, None, []
    options = words({key: x for key, x in entry.options.items() if key != "out_dtype"})
    return call, entry, _core.mistakes(entry.op, tensors_of(entry.inputs), options)


def _as_table_says(claim: str, step: Step, args: Args, epsilon: float | None) -> list[Any]:
    call, entry, mistakes = _of_table(step, args)
    for _, own, outcome in mistakes:
        for name, x in outcome(epsilon).items() if own == claim else ():
            if name in entry.results and list(entry.results[name].shape) == x.shape:
                entry.results[name].copy_(to_torch(x))
    return [
        x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x
        for x in call.results
    ]


def _changing(key: str, change: Callable[[Any, Any], Any]) -> Edit:
    return lambda step, args, epsilon: step.compute(args | {key: change(args[key], epsilon)})


def _passing_on(key: str) -> Edit:
    return lambda _, args, __: [args[key].clone(memory_format=torch.contiguous_format)]


def _shifted(by: int, mask: Any, _: object) -> Any:
    if isinstance(mask, int):  # A diagonal.
        return mask + by
    return mask[..., (torch.arange(mask.shape[-1]) + by).clamp(0, mask.shape[-1] - 1)]


def _where(step: Step) -> str:
    return f"{label(step.call.op)} {step.line}".strip()


def _of_one_step(step: Step) -> Iterator[tuple[str, str, Edit]]:
    """Those of any reference: another small constant, a mask that is off, a step left out."""
    name, args = step.call.name, step.call.args
    where = _where(step)
    for key, x in args.items():
        is_added = (name, key) in (("add", "other"), ("clamp_min", "min"), ("clamp", "min"))
        if isinstance(x, float) and (key == "eps" or (is_added and 0 < x <= 1e-3)):
            yield (
                "epsilon",
                f"the epsilon of {where} is {{}}",
                _changing(key, lambda x, eps: x if eps is None else eps),
            )
    is_mask = name in ("tril", "triu") or (name in MASKS and args[MASKS[name]].ndim > 1)
    for by in (-1, 1) if is_mask else ():
        edit = _changing(MASKS.get(name, "diagonal"), partial(_shifted, by))
        yield "attention-mask", f"the mask of {where} is off by {by:+}", edit
    if len(step.writes) != 1 or (at := step.writes[0]) is None or name in (*kinds.CASTS, "clone"):
        return
    if is_mask or kinds.is_pointwise(step.call) or step.kind is Kind.FUNCTION:
        places = {key: x for key, x in args.items() if isinstance(x, Place)}
        is_bias = name == "add" and any(len(x.shape) == 1 < len(at.shape) for x in places.values())
        cause = "attention-mask" if is_mask else "missing-bias" if is_bias else "missing-step"
        for key, x in places.items():
            if (x.shape, x.dtype.is_complex) == (at.shape, at.dtype.is_complex):
                yield (
                    cause,
                    f"{where} is left out, so that its operand `{key}` goes on unchanged",
                    _passing_on(key),
                )


def hypotheses(tape: Tape, results: Mapping[str, Result]) -> list[Hypothesis]:
    """Each is a cause, a claim, and what the results would be. Large tapes get only the first."""
    steps = [tape.steps[i] for i, _ in tape.needed(results.values())]
    found: list[tuple[str, str, list[Step], Edit]] = []
    families: dict[tuple[str, str, str], list[Step]] = {}

    class Looks(Replay):
        def run(self, step: Step, args: Args) -> list[Any]:
            if not step.is_in_loop and step.line:
                # An activation's backward makes the same mistake as its forward.
                line = "" if step.kind is Kind.FUNCTION else f"in {_where(step)}, "
                for cause, claim, _ in _of_table(step, args)[2]:
                    families.setdefault((cause, line, claim), []).append(step)
            return step.compute(args)

    work = sum(STEP + sum(torch.Size(x.shape).numel() for x in step.reads) for step in steps)
    if 8 * work <= BUDGET:
        list(tape.replay(results, Looks()))
    for (cause, line, claim), family in families.items():
        found.append((cause, line + claim, family, partial(_as_table_says, claim)))
    for step in steps:
        if not step.is_in_loop:
            found += [(cause, claim, [step], edit) for cause, claim, edit in _of_one_step(step)]

    def outcome(family: list[Step], edit: Edit, epsilon: float | None) -> dict[str, _core.Tensor]:
        made = tape.replay(results, Edited(family, edit, epsilon))
        return {name: to_tensor(x.float()) for name, x in made}

    # The ladder takes the first of equals, and tells mistakes apart by their claims.
    found.sort(key=lambda each: each[0] == "missing-step")
    seen: dict[str, int] = {}
    named: list[Hypothesis] = []
    for cause, claim, family, edit in found[: max(BUDGET // max(work, 1), 4)]:
        seen[claim] = seen.get(claim, 0) + 1
        suffix = f" (call {seen[claim]} of that kind)" if seen[claim] > 1 else ""
        named.append((cause, claim + suffix, partial(outcome, family, edit)))
    return named
