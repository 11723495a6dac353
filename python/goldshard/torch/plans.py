"""Loops make the same small calls again and again, so what is decided for one serves the rest.

A plain call has only floats on the CPU among its tensors, and makes one new tensor. Its step is the
plan for later calls of that op with the same layouts and numbers. Those run only in f64.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import torch

from goldshard.torch import calls, ties
from goldshard.torch.calls import Call
from goldshard.torch.modes import Unseen
from goldshard.torch.tape import Step
from goldshard.torch.values import LARGE, NAMES, Place, Slot
from goldshard.torch.wide import Wide

VARYING = {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape}


@cache
def _may_repeat(op: Any) -> bool:
    return (
        isinstance(op, torch._ops.OpOverload)
        and op.namespace == "aten"
        and not (calls.is_idle(op) or calls.is_composite(op) or calls.schema_of(op).written)
        and VARYING.isdisjoint(op.tags)
    )


class Planning(Wide):
    def __init__(self, steer: ties.Steer | None = None) -> None:
        super().__init__(steer)
        # Each with the names of its operands, and its result's slot as it was made.
        self.plans: dict[tuple[object, ...], tuple[Step, list[str], Slot]] = {}

    def dispatch(self, op: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        key = None
        if given and _may_repeat(op):
            with Unseen():
                key, reads = self._signature(op, args, kwargs)
                if plan := self.plans.get(key):
                    result = self._repeat(*plan, reads)
                    if result is not None:
                        return result
        count = len(self.tape.steps)
        result = super().dispatch(op, args, kwargs, given)
        if key and len(self.tape.steps) == count + 1 and isinstance(result, torch.Tensor):
            with Unseen():
                self._plan(key, self.tape.steps[-1], result, reads)
        return result

    def _signature(self, op: Any, args: Any, kwargs: Any) -> tuple[tuple[object, ...], list[Place]]:
        """It is empty unless the call is plain."""
        if kwargs and calls.tensors_in(kwargs):
            return (), []
        key, reads = [op, repr(kwargs)], []
        for x in args:
            if not isinstance(x, torch.Tensor):
                if calls.tensors_in(x):
                    return (), []
                key.append(repr(x))
                continue
            is_plain = x.dtype in NAMES and x.is_cpu and x.layout is torch.strided
            if not is_plain or x.is_nested or x.numel() > LARGE or x._is_zerotensor():
                return (), []
            reads.append(at := self.shadows.operand(x))
            slot = at.slot
            key += at.shape, at.strides, at.dtype, slot.is_exact, slot.is_half
            if slot.writer < 0:
                self.read[x.untyped_storage()] = at.dtype
        return tuple(key), reads

    def _plan(
        self, key: tuple[object, ...], step: Step, result: torch.Tensor, reads: list[Place]
    ) -> None:
        at = step.writes[0]
        if at and at.dtype in NAMES and at.is_whole() and result.is_cpu and not step.decided:
            names = [name for name, x in step.call.args.items() if isinstance(x, Place)]
            if step.reads == reads and not at.is_negative:
                self.plans[key] = step, names, replace(at.slot)

    def _repeat(
        self, plan: Step, names: list[str], like: Slot, reads: list[Place]
    ) -> torch.Tensor | None:
        shadows, call, at = self.shadows, plan.call, plan.writes[0]
        assert at
        args = dict(call.args)
        args.update(zip(names, reads, strict=True))
        slot = Slot(at.dtype, like.size, None, like.is_exact, False, like.is_half)
        at = Place(slot, at.shape, at.strides, 0, at.dtype)
        call = Call(call.op, call.name, args, call.results, "cpu")
        step = Step(call, plan.kind, reads, [at], plan.dtype, plan.is_half, plan.habit, self.line())
        step.plan = plan.plan
        try:
            (x,) = step.compute(step.arguments(shadows.values))
        except calls.UnsupportedError:  # The op itself may have a better message.
            return None
        real = torch.empty_strided(at.shape, at.strides, dtype=at.dtype)
        at.round_into(real, x)
        at.write(shadows.values, x)
        shadows.attach(storage := real.untyped_storage(), slot)
        self.written.add(storage)
        slot.writer = len(self.tape.steps)
        self.tape.steps.append(step)
        return real
