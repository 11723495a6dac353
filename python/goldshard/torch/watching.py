"""Judges every ATen call that a model makes."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from math import ceil
from typing import Any
from weakref import WeakSet

import torch
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map_only

from goldshard import _core
from goldshard._arrays import OUR_NAMES
from goldshard._core import InputError
from goldshard._ops import Verdict
from goldshard.torch import calls, draws, grants, unseen, verdicts
from goldshard.torch.blocks import blocks
from goldshard.torch.calls import Call, label, tensors_in
from goldshard.torch.memory import Snapshots
from goldshard.torch.modes import Mode
from goldshard.torch.modules import Whereabouts, is_in_backward
from goldshard.torch.report import Failure, Report
from goldshard.torch.table import is_attention


@contextmanager
def watch(
    model: torch.nn.Module, *, sample: float = 1, strict: bool = False, allow: Iterable[Any] = ()
) -> Iterator[Report]:
    """Judges each call within the block on that call's own inputs, and changes no result.

    `sample` is the share of the work to do. The first call of each op and shape is always among it.
    With `strict`, PyTorch's own careless kernels fail too. `allow` accepts behaviours by their
    causes' names, and ops that may go unjudged.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"watch takes a torch.nn.Module, not a {type(model).__name__}")
    if not 0 < sample <= 1:
        raise InputError(f"sample must be above 0 and at most 1, not {sample}")
    with ExitStack() as cleanup:
        watcher = Watcher(model, cleanup, sample, strict, grants.allowed(allow))
        with watcher.entered():
            yield watcher.report


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)


def _is_readable(tensor: torch.Tensor) -> bool:
    is_lazy = tensor._is_zerotensor() or tensor.is_neg()
    return _is_dense(tensor) and not is_lazy and str(tensor.dtype)[6:] in OUR_NAMES


def _has_values(tensor: torch.Tensor) -> bool:
    """Autograd's lazy zeros have no memory, and reading them inside a mode crashes."""
    return _is_dense(tensor) and not (tensor._is_zerotensor() or tensor.is_quantized)


def _dispatches_itself(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


class Watcher(Mode):
    supports_higher_order_operators = True

    def __init__(
        self,
        model: torch.nn.Module,
        cleanup: ExitStack,
        sample: float,
        strict: bool,
        allow: frozenset[str],
    ) -> None:
        super().__init__()
        self.sample, self.strict, self.allow = sample, strict, allow & set(_core.allowable)
        self.report = Report(excused=set(allow))
        self.seen: Counter[object] = Counter()
        self.spoiled: WeakSet[object] = WeakSet()  # The storages of wrong results of attention.
        self.unwritten = unseen.Unwritten()
        self.whereabouts = Whereabouts(model, cleanup, self._is_here)

    def _is_here(self) -> bool:
        """Whether it watches the thread in which a module has been called."""
        modes = _get_current_dispatch_mode_stack()
        if not any(isinstance(each, Watcher) for each in modes):
            self.report.leave(unseen.THREAD, unseen.REASONS[unseen.THREAD])
        return self in modes

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_plain = isinstance(op, torch._ops.OpOverload)
        if is_plain and any(map(_dispatches_itself, types)):
            return NotImplemented  # A subclass such as DTensor comes back with plain tensors.
        given = tensors_in((args, kwargs))
        if any(map(torch.nn.parameter.is_lazy, given)):  # It has no values yet.
            return op(*args, **kwargs)
        if not is_plain or not all(map(_is_readable, given)):
            return self._run_unread(op, args, kwargs, given)
        if calls.is_composite(op, given):
            with self:
                return calls.open_up(op, args, kwargs)
        if calls.is_idle(op):
            return self._run_idle(op, args, kwargs, given)

        # Modes beneath this one see the call itself, and nothing of how it is judged.
        with _disable_current_modes():
            pending = calls.Pending(op, args, kwargs, torch.clone)
            self._notice_unseen(op, given, pending)
            draws.prepare(op, given)
            memory = Snapshots((f"input {i}", x) for i, x in enumerate(given))
        result = op(*args, **kwargs)
        with _disable_current_modes():
            made = [
                call
                for call in pending.calls(result)
                if call.outputs() or call.name in verdicts.READERS
            ]
            if not all(map(_is_readable, tensors_in(result))):
                self._give_up(op, given, result, "its tensors are not dense and real")
            elif self._inherits_fault(made):
                self.report.leave(label(op), "it was given a wrong result")
            elif made:
                self._check(made, given, memory, tensors_in(pending.written))
        return result

    def _run_unread(self, op: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        self.unwritten.forget([x for x in given if _is_dense(x)])
        result = op(*args, **kwargs)
        is_plain = isinstance(op, torch._ops.OpOverload)
        # Views compute nothing, and meta tensors have no values.
        if not (is_plain and calls.is_idle(op)) and not (given and all(x.is_meta for x in given)):
            with _disable_current_modes():
                reason = "its tensors are not dense and real" if is_plain else calls.NO_FORMULA
                self._give_up(op, given, result, reason)
        return result

    def _run_idle(self, op: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        """A view counts as a call only if it is not the view that it should be."""
        result = op(*args, **kwargs)
        if "empty" in op._opname and all(map(_is_readable, tensors_in(result))):
            self.unwritten.add(result)
        if op.is_view and all(map(_is_readable, tensors_in(result))):
            with _disable_current_modes():
                ours = tensors_in(op(*args, **kwargs))
                if list(map(_place, tensors_in(result))) != list(map(_place, ours)):
                    call = calls.Pending(op, args, kwargs, torch.clone).calls(result)[0]
                    self.report.judged += 1
                    ours = [each.cpu() for each in ours]
                    self._record(
                        op, verdicts.judge_copy(call.mapped(torch.Tensor.cpu), ours), given
                    )
        return result

    def _notice_unseen(self, op: Any, given: list[torch.Tensor], pending: calls.Pending) -> None:
        ignores_first = op._opname in grants.PRODUCTS and pending.before.get("beta") == 0
        if self.unwritten.is_read(op, given[1:] if ignores_first else given, pending.written):
            self.report.leave(unseen.OUTSIDE, unseen.REASONS[unseen.OUTSIDE])
        if unseen.is_in_compiled_code():
            self.report.leave(unseen.COMPILED, unseen.REASONS[unseen.COMPILED])

    def _give_up(self, op: Any, inputs: list[torch.Tensor], result: Any, reason: str) -> None:
        """Whatever it computes, finite inputs should give no NaN."""
        self.report.leave(label(op), reason)
        outputs = [x for x in tensors_in(result) if _has_values(x) and x.dtype.is_signed]
        if label(op) == "aten._ctc_loss":  # Its other result is a workspace, written only in part.
            outputs = outputs[:1]
        has_nan = any(x.itemsize > 1 and x.cpu().isnan().any() for x in outputs)
        if has_nan and all(map(_has_values, inputs)) and verdicts.is_finite(inputs):
            self._record(
                op,
                verdicts.refuted("non-finite", "It has NaNs, but the inputs are finite."),
                inputs,
            )

    def _inherits_fault(self, made: list[Call]) -> bool:
        """Attention's backward is judged from q, k and v, so it must be given the right result."""
        return any(
            is_attention(call)
            and "out" in call.args
            and call.args["out"].untyped_storage() in self.spoiled
            for call in made
        )

    def _check(
        self, made: list[Call], given: list[Any], memory: Snapshots, written: list[torch.Tensor]
    ) -> None:
        op = made[0].op
        # Other ops, such as collectives, do not always declare what they write.
        faults = memory.faults(written) if op.namespace == "aten" else []
        if faults:
            original = memory.original
            made = [replace(x, args=tree_map_only(torch.Tensor, original, x.args)) for x in made]
        try:
            if draws.is_draw(made[0]):
                self.report.leave(label(op), "it is random")
                self.report.excused.add(label(op))
                self._record(op, verdicts.judge_draw(made[0].mapped(torch.Tensor.cpu)), given)
            else:
                self._judge_blocks(made, given)
        except (InputError, NotImplementedError) as error:
            inputs = [x for call in made for x in call.inputs()]
            reason = getattr(error, "reason", str(error).partition("\n")[0])
            results = [call.results for call in made if not verdicts.is_outside_domain(call)]
            self._give_up(op, inputs, results, reason)
            return  # It may have a workspace among its inputs.
        if faults and "overwrite" not in self.allow:
            self._record(op, Verdict.of(_core.judge_by([], faults)), given)

    def _judge_blocks(self, made: list[Call], given: list[Any]) -> None:
        op = made[0].op
        if made[0].name in verdicts.READERS:
            chosen = [(made[0], "")]
        else:
            chosen = [each for call in made for each in blocks(call) if self._is_sampled(each[0])]
        is_blind = False
        for block, place in chosen:
            verdict = self._judge(block.mapped(torch.Tensor.cpu))
            self._record(op, verdict, given, place)
            if verdict.status == "fail":
                if is_attention(block):
                    self.spoiled.add(block.results[0].untyped_storage())
                break
            is_blind |= not all(verdict.tensors.values())
        if is_blind:
            is_wide = any(x.dtype == torch.float64 for x in made[0].outputs())
            blind = "its true values are NaN, or rounding could explain even zeros"
            self.report.leave(
                label(op), "it showed only the precision of f32" if is_wide else blind
            )
        self.report.judged += bool(chosen) and not is_blind
        self.report.skipped += not chosen

    def _is_sampled(self, call: Call) -> bool:
        kind = (call.op, *((each.shape, each.dtype) for each in call.inputs()))
        self.seen[kind] += 1
        return ceil(self.seen[kind] * self.sample) > ceil((self.seen[kind] - 1) * self.sample)

    def _judge(self, call: Call) -> Verdict:
        if call.name in verdicts.READERS:
            return verdicts.judge_reading(call)
        if "narrow-result" not in self.allow and (narrow := verdicts.narrowed(call)) is not None:
            return narrow
        if call.name == "native_dropout" and not (mask := verdicts.judge_draw(call)):
            return mask
        verdict = self._judge_granting(call)
        is_new = all(each.op != label(call.op) for each in self.report.failures)
        if is_new and verdict.status == "fail" and "allow=" not in verdict.report:
            for way in grants.to_try(self.allow, verdict.cause):
                if verdicts.judge_call(call, self.allow | {way}):
                    return verdict.advising(way)
        return verdict

    def _judge_granting(self, call: Call) -> Verdict:
        """A careless kernel is granted its habit only once it has shown it."""
        habit = None if self.strict else grants.carelessness(call)
        if habit is None or grants.CAUSES[habit] in self.allow:
            return verdicts.judge_call(call, self.allow)
        leniently = cache(lambda: verdicts.judge_call(call, self.allow, grants.CAUSES[habit]))
        if label(call.op) in self.report.granted and leniently():
            return leniently()
        verdict = verdicts.judge_call(call, self.allow)
        if verdict.status != "fail":
            return verdict
        lenient = leniently()
        if lenient.status != "fail":
            self.report.granted[label(call.op)] = habit
        return verdict if lenient.status == "fail" and verdict.cause != "unknown" else lenient

    def _record(self, op: Any, verdict: Verdict, given: list[Any], place: str = "") -> None:
        if verdict.cause is None:
            return
        inputs = ", ".join(f"{str(x.dtype)[6:]}{list(x.shape)}" for x in given[:8])
        details = f"  Its inputs are {inputs or 'no tensors'}."
        details += f" This is of {place}.\n{verdict}" if place else f"\n{verdict}"
        module = self.whereabouts.now(given)
        self.report.failures.append(
            Failure(label(op), module, verdict.cause, is_in_backward(), details)
        )
