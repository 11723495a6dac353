"""Runs PyTorch code, and carries true values and a correct kernel's errors along beside it."""

from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import _disable_current_modes

from goldshard import _core
from goldshard._arrays import dtype_name
from goldshard._core import Bounded
from goldshard.torch import calls, grants, moves
from goldshard.torch.calls import Call, aten
from goldshard.torch.modes import Mode
from goldshard.torch.rules import DECOMPOSED, LOGICAL, RULES, UNROUNDED
from goldshard.torch.rules.step import Step
from goldshard.torch.shadows import Shadows

# For each result of a call. None means that the real one is exact, or means nothing.
Expected = list[Bounded | None]


class Carry(Mode):
    """If it `is_lenient`, careless kernels are granted what they do.

    Any kernel may do what `allow` names. `half` is the 16-bit dtype for that.
    """

    def __init__(
        self, is_lenient: bool, allow: frozenset[str], half: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.is_lenient, self.allow, self.half = is_lenient, allow, half or torch.bfloat16
        # The storages that calls have read, each with its dtype, and those that they have written.
        self.read: WeakKeyDictionary[torch.UntypedStorage, torch.dtype] = WeakKeyDictionary()
        self.written: WeakSet[torch.UntypedStorage] = WeakSet()
        self.shadows = Shadows()
        self.careless: dict[str, str] = {}  # The careless kernels that it met.
        self.choices: set[str] = set()  # Ops that drew a sharp conclusion from rounded values.
        self.narrow: str | None = None  # Inside a careless kernel, the dtype of its steps.

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prims":  # Some of PyTorch's decompositions use these.
            with self:
                return op.impl_aten(*args, **kwargs)
        given = calls.tensors_in((args, kwargs))
        if calls.is_composite(op, given):
            with self:
                return calls.open_up(op, args, kwargs)
        if calls.is_idle(op):
            return op(*args, **kwargs)
        with _disable_current_modes():
            pending = calls.Pending(op, args, kwargs, self.shadows.clone)
        result = op(*args, **kwargs)
        with _disable_current_modes():
            self.read.update((each.untyped_storage(), each.dtype) for each in given)
            for call in pending.calls(result):
                self.written.update(each.untyped_storage() for each in call.outputs())
                for tensor, value in zip(call.results, self.expect(call), strict=False):
                    if isinstance(tensor, torch.Tensor):
                        self.shadows.write(tensor, value)
        return result

    def expect(self, call: Call) -> Expected:
        """Raises UnsupportedError if there is no formula."""
        carried = [each for each in call.inputs() if each in self.shadows]
        exact: Expected = [None] * len(call.results)
        if not call.outputs() and any(each.is_floating_point() for each in carried):
            raise call.refuse("a Python number cannot hold them; keep it a tensor")
        if calls.is_random(call) and call.name not in RULES:
            raise call.refuse("it is random or fused")
        if not any(each.numel() for each in call.outputs()) or call.name in moves.MAKERS:
            return exact
        if not carried and moves.rounds_nothing(call):
            return exact
        self._require_memory(call)
        if moves.is_move(call):
            if any(each in self.shadows for each in calls.tensors_in(call.args.get("indices"))):
                self.choices.add(calls.label(call.op))
            return list(moves.carry_move(call, self.shadows.read))

        is_logical = call.outputs()[0].dtype == torch.bool
        if call.name in (
            LOGICAL if is_logical else RULES.keys() | DECOMPOSED
        ) and not moves.is_choice(call):
            return self._formula(call)
        self.choices.add(calls.label(call.op))
        if moves.is_choice(call) and len(call.results) == 2:
            return [moves.carry_choice(call, self.shadows.read(call.args["self"])), None]
        if moves.rounds_nothing(call) and not call.outputs()[0].is_floating_point():
            return exact
        if calls.has_kernel(call.op, "CompositeImplicitAutograd"):  # A backend's own kernel for it.
            return self._by_steps(call, lambda *args, **more: calls.open_up(call.op, args, more))
        raise call.refuse()

    def _require_memory(self, call: Call) -> None:
        """A value with its errors takes 40 bytes, and a rule holds about five at once."""
        largest = max(each.numel() for each in (*call.inputs(), *call.outputs()))
        if largest > 1 << 20:
            _core.require_memory(40 * (self.shadows.count() + 5 * largest), calls.label(call.op))

    def _formula(self, call: Call) -> Expected:
        outer = self.narrow
        if habit := grants.carelessness(call):
            self.careless[calls.label(call.op)] = habit
            if self.is_lenient or grants.CAUSES[habit] in self.allow:
                dtype = grants.narrow_dtype((*call.outputs(), *call.inputs()))
                self.narrow = dtype_name(dtype) if dtype else "tf32"
        try:
            return self._by_rule(call) if call.name in RULES else self._by_decomposition(call)
        finally:
            self.narrow = outer

    def _by_rule(self, call: Call) -> Expected:
        step = Step(call, self.shadows.read, self.narrow, self.allow, dtype_name(self.half))
        found = RULES[call.name](step)
        expected: Expected = []
        for tensor, value in zip(
            call.results, found if isinstance(found, list) else [found], strict=False
        ):
            if tensor is None or value is None or tensor.numel() == 0:
                expected.append(None)
                continue
            value = (
                value.reshape(tensor.shape)
                if step.fits(value, tensor)
                else value.broadcast(tensor.shape)
            )
            if call.name not in UNROUNDED:
                value = _core.written(step.keep(value), dtype_name(tensor.dtype))
            expected.append(value)
        return expected

    def _by_decomposition(self, call: Call) -> Expected:
        packet = getattr(aten, call.name)
        overloads = (getattr(packet, name) for name in packet.overloads())
        plain = (each for each in overloads if not each._schema.is_mutable)
        function = next(
            (decomposition_table[each] for each in plain if each in decomposition_table), None
        )
        if function is None:
            raise call.refuse()
        return self._by_steps(call, function)

    def _by_steps(self, call: Call, function: Any) -> Expected:
        with self:
            steps = [
                None if real is None or made is None else made.to(real.dtype)
                for real, made in zip(call.results, call.run(function), strict=False)
            ]
        return [
            self.shadows.read(made) if made is not None and made.shape == real.shape else None
            for real, made in zip(call.results, steps, strict=False)
        ]
