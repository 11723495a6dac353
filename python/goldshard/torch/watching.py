"""Judges every ATen call that a model makes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import ceil
from typing import Any
from weakref import WeakSet

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from goldshard._arrays import OUR_NAMES
from goldshard._core import InputError
from goldshard._ops import Verdict
from goldshard.torch import calls, grants
from goldshard.torch.blocks import blocks
from goldshard.torch.calls import Call, label, tensors_in
from goldshard.torch.modules import Whereabouts, is_in_backward
from goldshard.torch.report import Failure, Report
from goldshard.torch.table import is_attention
from goldshard.torch.verdicts import judge_call, judge_copy


@contextmanager
def watch(model: torch.nn.Module, *, sample: float = 1, strict: bool = False) -> Iterator[Report]:
    """Judges each call within the block on that call's own inputs, and changes no result.

    `sample` is the share of the work to do. The first call of each op and shape is always among it.
    With `strict`, PyTorch's own careless kernels fail too.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"watch takes a torch.nn.Module, not a {type(model).__name__}")
    if not 0 < sample <= 1:
        raise InputError(f"sample must be above 0 and at most 1, not {sample}")
    with ExitStack() as cleanup:
        watcher = Watcher(Whereabouts(model, cleanup), sample, strict)
        with watcher:
            yield watcher.report


def _is_readable(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    is_lazy = tensor._is_zerotensor() or tensor.is_neg()
    return is_dense and not is_lazy and str(tensor.dtype).removeprefix("torch.") in OUR_NAMES


def _dispatches_itself(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


class Watcher(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, whereabouts: Whereabouts, sample: float, strict: bool) -> None:
        super().__init__()
        self.whereabouts, self.sample, self.strict = whereabouts, sample, strict
        self.report = Report()
        self.seen: Counter[object] = Counter()
        self.spoiled: WeakSet[object] = WeakSet()  # The storages of wrong results of attention.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_plain = isinstance(op, torch._ops.OpOverload)
        if is_plain and any(map(_dispatches_itself, types)):
            return NotImplemented  # A subclass such as DTensor comes back with plain tensors.
        given = tensors_in((args, kwargs))
        if any(map(torch.nn.parameter.is_lazy, given)):  # It has no values yet.
            return op(*args, **kwargs)
        if not is_plain or not all(map(_is_readable, given)):
            self._give_up(op)
            return op(*args, **kwargs)
        if calls.is_composite(op):
            with self:
                return calls.open_up(op, args, kwargs)
        if calls.is_idle(op) and not op.is_view:
            return op(*args, **kwargs)

        # Modes beneath this one see the call itself, and nothing of how it is judged.
        with _disable_current_modes():
            pending = calls.Pending(op, args, kwargs, torch.clone)
        result = op(*args, **kwargs)
        with _disable_current_modes():
            made = [call for call in pending.calls(result) if call.outputs()]
            try:
                if not all(map(_is_readable, tensors_in(result))) or self._inherits_fault(made):
                    self._give_up(op)
                elif op.is_view:
                    self._check_view(made, given, tensors_in(op(*args, **kwargs)))
                elif made:
                    self._check(made, given)
            except (InputError, NotImplementedError):
                self._give_up(op)
        return result

    def _give_up(self, op: Any) -> None:
        self.report.unjudged[label(op)] = self.report.unjudged.get(label(op), 0) + 1

    def _inherits_fault(self, made: list[Call]) -> bool:
        """Attention's backward is judged from q, k and v, so it must be given the right result."""
        return any(
            is_attention(call)
            and "out" in call.args
            and call.args["out"].untyped_storage() in self.spoiled
            for call in made
        )

    def _check_view(self, made: list[Call], given: list[Any], ours: list[Any]) -> None:
        """It counts as a call only if it is not the view that it should be."""
        if made and list(map(_place, made[0].outputs())) != list(map(_place, ours)):
            self.report.judged += 1
            self._record(made[0], "", judge_copy(made[0], ours), given)

    def _check(self, made: list[Call], given: list[Any]) -> None:
        chosen = [
            (block, place)
            for call in made
            for block, place in blocks(call)
            if self._is_sampled(block)
        ]
        for block, place in chosen:
            if not self._record(block, place, self._judge(block.mapped(torch.Tensor.cpu)), given):
                if is_attention(block):
                    self.spoiled.add(block.results[0].untyped_storage())
                break
        self.report.judged += bool(chosen)
        self.report.skipped += not chosen

    def _is_sampled(self, call: Call) -> bool:
        kind = (call.op, *((each.shape, each.dtype) for each in call.inputs()))
        self.seen[kind] += 1
        return ceil(self.seen[kind] * self.sample) > ceil((self.seen[kind] - 1) * self.sample)

    def _judge(self, call: Call) -> Verdict:
        """A careless kernel is granted its habit only once it has shown it."""
        habit = None if self.strict else grants.carelessness(call)
        is_known = habit is not None and label(call.op) in self.report.granted
        verdict = judge_call(call, is_known)
        if verdict or habit is None or is_known:
            return verdict
        if verdict := judge_call(call, True):
            self.report.granted[label(call.op)] = habit
        return verdict

    def _record(self, call: Call, place: str, verdict: Verdict, given: list[Any]) -> bool:
        if verdict.cause is not None:
            inputs = ", ".join(f"{str(x.dtype)[6:]}{list(x.shape)}" for x in given[:8])
            details = (
                f"  Its inputs are {inputs}.{f' This is of {place}.' * bool(place)}\n{verdict}"
            )
            module = self.whereabouts.now(given)
            self.report.failures.append(
                Failure(label(call.op), module, verdict.cause, is_in_backward(), details)
            )
        return verdict.passed
