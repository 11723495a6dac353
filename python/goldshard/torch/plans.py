"""Loops make the same small calls again and again, so what is decided for one serves the rest.

A plain call has only floats on the CPU among its tensors, and makes one new tensor. Its step is the
model for later calls of that op with the same layouts and numbers. Those run only in f64.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from goldshard import _core
from goldshard.torch import calls, forms, kinds, ties
from goldshard.torch.calls import Call
from goldshard.torch.modes import Unseen
from goldshard.torch.tape import Step
from goldshard.torch.values import LARGE, NAMES, Place, Slot
from goldshard.torch.wide import Wide

VARYING = {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape}


@dataclass(slots=True)
class Model:
    step: Step
    function: Callable[..., torch.Tensor]  # Of its operands in f64.
    place: Place  # Of its result, with the slot as it was made.


@cache
def _may_repeat(op: Any) -> bool:
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
        return False
    schema, returned = calls.schema_of(op), [str(x.type) for x in op._schema.returns]
    reads = not (calls.is_idle(op) or calls.is_composite(op) or schema.name in kinds.MAKERS)
    return reads and returned == ["Tensor"] and not schema.written and VARYING.isdisjoint(op.tags)


class Planning(Wide):
    def __init__(self, steer: ties.Steer | None = None) -> None:
        super().__init__(steer)
        self.models: dict[tuple[object, ...], Model] = {}

    def dispatch(self, op: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        if not given or not _may_repeat(op):
            return super().dispatch(op, args, kwargs, given)
        with Unseen():
            key, reads = self._signature(op, args, kwargs, given)
            if (model := self.models.get(key)) and (real := self._repeat(model, reads)) is not None:
                return real
        count = len(self.tape.steps)
        real = super().dispatch(op, args, kwargs, given)
        if key and len(self.tape.steps) == count + 1 and isinstance(real, torch.Tensor):
            step = self.tape.steps[-1]
            at, function = step.writes[0], forms.of_operands(step.call, step.call.args, len(reads))
            is_plain = at and at.dtype in NAMES and at.is_whole() and step.call.device == "cpu"
            is_plain = is_plain and at and all(at.slot is not x.slot for x in reads)
            if at and function and is_plain and step.reads == reads and not step.decided:
                self.models[key] = Model(step, function, replace(at, slot=replace(at.slot)))
        return real

    def _signature(
        self, op: Any, args: Any, kwargs: Any, given: list[torch.Tensor]
    ) -> tuple[tuple[object, ...], list[Place]]:
        """It is empty unless the call starts with its tensors, and they are plain."""
        key, reads = [op], []
        for x, first in zip(given, args, strict=False):
            is_plain = x is first and x.dtype in NAMES and x.is_cpu and x.layout is torch.strided
            if not is_plain or x.is_nested or x.numel() > LARGE or x._is_zerotensor() or x.is_neg():
                break
            reads.append(at := self.shadows.operand(x))
            key += at.shape, at.strides, at.dtype, at.slot.is_exact, at.slot.is_half
            if at.slot.writer < 0:
                self.read[x.untyped_storage()] = at.dtype
        if len(reads) < len(given):
            return (), []
        if kwargs or len(args) > len(reads):  # As text, since 1, 1.0 and True are equal.
            key.append(repr((args[len(reads) :], kwargs)))
        return tuple(key), reads

    def _repeat(self, model: Model, reads: list[Place]) -> torch.Tensor | None:
        values, steps, first, at = self.shadows.values, self.tape.steps, model.step, model.place
        try:
            x = model.function(*[each.read(values) for each in reads])
        except RuntimeError:  # The real call has the right message.
            return None
        layout = x.shape, x.stride(), x.storage_offset(), x.dtype
        if layout != (at.shape, at.strides, 0, torch.float64):
            return None
        slot = Slot(at.dtype, at.slot.size, None, at.slot.is_exact, False, at.slot.is_half)
        values[slot], slot.writer = x, len(steps)
        real = torch.empty_strided(at.shape, at.strides, dtype=at.dtype)
        _core.convert(x.data_ptr(), "f64", real.data_ptr(), NAMES[at.dtype], slot.size)
        self.shadows.attach(storage := real.untyped_storage(), slot)
        self.written.add(storage)

        call, args = first.call, dict(first.call.args)
        args.update(zip(call.args, reads, strict=False))
        call = Call(call.op, call.name, args, call.results, "cpu")
        writes: list[Place | None] = [Place(slot, at.shape, at.strides, 0, at.dtype)]
        step = Step(call, first.kind, reads, writes, at.dtype, first.is_half, first.habit)
        step.line, step.model = self.line(), first
        steps.append(step)
        return real
