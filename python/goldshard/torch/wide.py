"""A mode that computes in f64 beneath the declared dtypes.

Each storage of floats has a shadow in f64. An op runs on the shadows, and the real tensors get the
rounding of its results, so dtypes, aliasing and assertions are as they would be without the mode.
Integer results, such as top-k's, follow from the shadows too. Every call goes on a tape.
"""

import os
import sys
from math import prod
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch

from goldshard import _core
from goldshard.torch import calls, forms, grants, kinds, ties
from goldshard.torch.calls import (
    Call,
    UnsupportedError,
    as_stored,
    aten,
    has_floats,
    label,
    mapped,
    tensors_in,
)
from goldshard.torch.kinds import Kind
from goldshard.torch.modes import Mode, Unseen
from goldshard.torch.tape import BACKWARD, RANDOM, Result, Step, Tape, as_reals
from goldshard.torch.values import Place, Slot, Values, copy_of

RESULT_BYTES = 128  # For each element: its truth, its samples and its tolerances.
PRODUCTS = aten.mm.default, aten.addmm.default, aten.bmm.default
OUTSIDE = "code outside ATen"
LIBRARIES = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))


class Recorder:
    """Puts calls on a tape, and computes their true results."""

    def __init__(self) -> None:
        self.tape, self.values = Tape(), Values()

    def slot(self, dtype: torch.dtype, size: int, initial: torch.Tensor | None = None) -> Slot:
        is_half = dtype in (torch.float16, torch.bfloat16)
        self.tape.half = self.tape.half or (dtype if is_half else None)
        return Slot(dtype, size, initial, is_half=is_half)

    def step(self, call: Call, args: dict[str, Any], writes: list[Place | None]) -> Step:
        """`args` are the call's, widened and with places."""
        reads = tensors_in(args, Place)
        dtype = next(x.dtype for x in (*writes, *reads) if x)
        kind = kinds.kind_of(call)
        # Of the real results, only the dtypes and a dropout's mask are needed again.
        results = mapped(call.results, lambda x: torch.empty(0, dtype=x.dtype))
        if call.name == "native_dropout":
            results[1] = call.results[1].to("cpu", copy=True)
        if (size := max(x.slot.size for x in (*writes, *reads) if x)) > 1 << 20:
            _core.require_memory(8 * (sum(x.size for x in self.values) + 3 * size), label(call.op))
        habit = grants.habit_of(call) if kind is Kind.SUM else None
        is_half = (all if call.name in kinds.ADDITIVE else any)(x.slot.is_half for x in reads)
        return Step(
            Call(call.op, call.name, args, results, call.device),
            kind,
            reads,
            writes,
            dtype,
            is_half,
            habit,
        )

    def add(self, step: Step, results: list[Any]) -> None:
        is_exact = all(x.slot.is_exact for x in step.reads)
        widens = step.call.name in kinds.CASTS and all(
            x.dtype.itemsize < step.dtype.itemsize or x.dtype == step.dtype for x in step.reads
        )
        for place, x in zip(step.writes, results, strict=False):
            if place and x is not None:
                place.write(self.values, x)
                slot = place.slot
                slot.writer = len(self.tape.steps)
                slot.is_half |= step.is_half
                slot.is_exact &= is_exact and (step.kind is Kind.MOVE or widens)
        self.tape.steps.append(step)
        self.values.spare(step.reads)

    def result_at(self, place: Place) -> Result:
        _core.require_memory(RESULT_BYTES * prod(place.shape), "judging such a result")
        truth, slot = as_reals(place.read(self.values)), place.slot
        result = Result(truth, slot.dtype, place, slot.writer, slot.is_exact)
        # Later steps may write to its place. A part of a slot must not keep all of it.
        result.held(copy=not place.is_whole())
        self.values.lent.add(slot)
        return result


def recorded(call: Call) -> tuple[Tape, list[Result | None]]:
    """One call whose tensors are on the CPU, with the truth about each of its results."""
    recorder = Recorder()

    def place(x: torch.Tensor, is_read: bool = True) -> Any:
        if not has_floats(x):
            return x if is_read else None
        x = x.contiguous()
        row = as_reals(x).view(-1)
        slot = recorder.slot(row.dtype, len(row), row if is_read else None)
        return Place(slot, x.shape, x.stride(), 0, x.dtype)

    writes = [
        place(x, False) if isinstance(x, torch.Tensor) and x.numel() else None for x in call.results
    ]
    step = recorder.step(call, mapped(forms.widened(call), place), writes)
    results = step.compute(step.arguments(recorder.values))
    recorder.add(step, results)
    return recorder.tape, [
        None
        if not isinstance(x, torch.Tensor)
        else recorder.result_at(at)
        if at
        else None
        if has_floats(x)
        else Result(x.double(), x.dtype)
        for at, x in zip(writes, results, strict=False)
    ]


class Shadows(Recorder):
    """A slot for each storage that is alive."""

    def __init__(self) -> None:
        super().__init__()
        self.slots: dict[int, tuple[Slot, ref[torch.UntypedStorage]]] = {}

    def bind(self, x: torch.Tensor, is_new: bool = False) -> Slot:
        """Unless it `is_new`, it starts from the storage's real values."""
        storage, dtype = x.untyped_storage(), x.dtype.to_real()
        initial = (
            None if is_new else copy_of(torch.empty(0, dtype=dtype, device=x.device).set_(storage))
        )
        slot = self.slot(dtype, storage.nbytes() // dtype.itemsize, initial)
        self.attach(storage, slot)
        return slot

    def attach(self, storage: torch.UntypedStorage, slot: Slot) -> None:
        key, slots, values = id(storage), self.slots, self.values
        slots[key] = slot, ref(storage, lambda _: (slots.pop(key, None), values.pop(slot, None)))

    def find(self, x: torch.Tensor) -> Slot | None:
        storage, dtype = x.untyped_storage(), x.dtype.to_real()
        slot, _ = self.slots.get(id(storage), (None, None))
        fits = slot and slot.dtype is dtype and slot.size == storage.nbytes() // dtype.itemsize
        return slot if fits else None

    def lose(self, x: torch.Tensor) -> Slot:
        slot = self.bind(x)
        slot.is_lost, slot.is_exact = True, False
        return slot

    def operand(self, x: torch.Tensor) -> Any:
        """Its place. A shadow counts only while it rounds to the real values."""
        if x._is_zerotensor():
            x = torch.zeros(x.shape, dtype=x.dtype)
        if not has_floats(x):
            return x.to("cpu", copy=True)
        if (slot := self.find(x)) is None:
            return Place.of(x, self.bind(x))
        place = Place.of(x, slot)
        if place.agrees(x, self.values):
            return place
        self.tape.lost[OUTSIDE] = "it wrote to a tensor of the reference's"
        return Place.of(x, self.lose(x))


class Wide(Mode):
    def __init__(self, steer: ties.Steer | None = None, shadows: Shadows | None = None) -> None:
        super().__init__()
        self.shadows, self.steer = shadows or Shadows(), steer
        self.tape = self.shadows.tape
        # The storages that calls have read, each with its dtype, and those that they have written.
        self.read: WeakKeyDictionary[torch.UntypedStorage, torch.dtype] = WeakKeyDictionary()
        self.written: WeakSet[torch.UntypedStorage] = WeakSet()
        self.allocated: WeakSet[torch.UntypedStorage] = WeakSet()
        # What those that it did not make held before, such as a module's running statistics.
        self.before: WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage] = (
            WeakKeyDictionary()
        )
        self.decisions: list[Step] = []
        # For a storage of places that were chosen, the number of that decision.
        self.chosen: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self.number_unit = 0.0  # The coarsest rounding of a value that became a Python number.

    def dispatch(self, op: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        if calls.is_view(op):
            return op._op(*args, **kwargs)
        if calls.is_composite(op, given):
            with self:
                return calls.open_up(op, args, kwargs)
        if not isinstance(op, torch._ops.OpOverload):
            result = op(*args, **kwargs)
            with Unseen():
                self._lose(UnsupportedError(label(op), calls.HIGHER_ORDER), tensors_in(result))
            return result
        if calls.is_idle(op) or any(x.is_meta for x in given):
            result = op(*args, **kwargs)
            if "empty" in op._opname and result.layout == torch.strided:
                self.allocated.add(result.untyped_storage())
            return result
        if any(x.layout != torch.strided or x.is_nested for x in given):
            raise UnsupportedError(label(op), "its tensors are not dense")
        with Unseen():
            pending = calls.Pending(op, args, kwargs, self.shadows.operand)
            for storage in {x.untyped_storage() for x in tensors_in(pending.written)}:
                if storage not in self.written and storage not in self.allocated:
                    self.before[storage] = storage.clone()
        result = self.run(op, args, kwargs)
        with Unseen():
            self.read.update(
                (x.untyped_storage(), x.dtype) for x in given if not x._is_zerotensor()
            )
            if op is aten._local_scalar_dense.default:
                return self._number(args[0], result)
            for call in pending.calls(result):
                self._follow(call, tensors_in(pending.written))
        return result

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        """In the declared dtypes. A product's values will come from f64, so it needs no terms."""
        if op in PRODUCTS and has_floats(args[-1]):
            *rest, a, b = args
            if a.ndim == b.ndim > 1 and a.size(-1) == b.size(-2):
                args = *rest, a[..., :0], b[..., :0, :]
        return op(*args, **kwargs)

    def line(self) -> str:
        frame: Any = sys._getframe() if torch._C._current_graph_task_id() == -1 else None
        while frame is not None and frame.f_code.co_filename.startswith(LIBRARIES):
            frame = frame.f_back
        if frame is None:
            return BACKWARD
        return f"at {frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}"

    def _number(self, x: torch.Tensor, real: Any) -> Any:
        place = self.shadows.operand(x)
        if not has_floats(x) or place.slot.is_exact:
            return real
        self.number_unit = max(self.number_unit, torch.finfo(x.dtype).eps)
        return place.read(self.shadows.values).item()

    def _follow(self, call: Call, written: list[torch.Tensor]) -> None:
        outputs = [x for x in call.outputs() if not x.is_meta and not x._is_zerotensor()]
        if any(x.layout != torch.strided for x in outputs):
            raise call.refuse("its tensors are not dense")
        self.written.update(x.untyped_storage() for x in outputs)
        if not outputs or (call.name in kinds.MAKERS and not written):
            return
        for source in call.inputs()[-1:] if call.name in (*kinds.CASTS, "clone") else ():
            if source.untyped_storage() in self.chosen:
                self.chosen[outputs[0].untyped_storage()] = self.chosen[source.untyped_storage()]
        if calls.is_random(call) and call.args.get("train") is not False:
            self.tape.lost[label(call.op)] = RANDOM
            if call.name != "native_dropout":
                for x in filter(has_floats, outputs):
                    self.shadows.bind(x)
                return
        try:
            self._compute(call, written)
        except UnsupportedError as error:
            self._lose(error, outputs)

    def _lose(self, error: UnsupportedError, outputs: list[torch.Tensor]) -> None:
        self.tape.lost[error.op] = error.reason
        for x in filter(has_floats, outputs):
            self.shadows.lose(x)

    def _compute(self, call: Call, written: list[torch.Tensor]) -> None:
        shadows = self.shadows
        if "c10d" in call.op.namespace:
            raise call.refuse("it takes the values of other ranks")
        args = mapped(forms.widened(call), shadows.operand)
        reads = tensors_in(args, Place)
        is_exact = all(x.slot.is_exact for x in reads)
        decided = ties.decided_by(call, args, is_exact)
        if not decided and not any(map(has_floats, call.outputs())):
            return

        def place(x: Any) -> Place | None:
            if not isinstance(x, torch.Tensor) or not has_floats(x):
                return None
            return Place.of(
                x, shadows.find(x) or shadows.bind(x, all(x is not each for each in written))
            )

        step = shadows.step(call, args, [place(x) for x in call.results])
        step.line = self.line()
        wide = step.arguments(shadows.values)
        step.decided = {key: wide[key].clone() for key in decided}
        results = step.compute(wide)
        if decided:
            if self.steer:
                results = self.steer(len(self.decisions), step, wide, results)
            if kinds.is_choice(call):
                self.chosen[call.results[-1].untyped_storage()] = len(self.decisions)
            self.decisions.append(step)
        # A result that means nothing in f64, such as a workspace, stays as it is.
        for i, (real, at) in enumerate(zip(call.results, step.writes, strict=True)):
            x = results[i] if i < len(results) else None
            if x is not None and torch.is_tensor(real) and x.shape == real.shape:
                at.round_into(real, x) if at else as_stored(real).copy_(x)
            elif at:
                step.writes[i] = None
                shadows.bind(real)
        shadows.add(step, results)

    def result(self, x: torch.Tensor) -> Result:
        with Unseen():
            if not has_floats(x):
                return Result(x.detach().cpu().double(), x.dtype)
            return self.shadows.result_at(self.shadows.operand(x.detach()))
