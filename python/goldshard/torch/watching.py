"""Judges every ATen call that a model makes."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from math import ceil
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from goldshard import _core
from goldshard._arrays import OUR_NAMES
from goldshard._core import InputError
from goldshard._ops import Verdict
from goldshard.torch import calls, draws, grants, kinds, referenced, unseen, verdicts
from goldshard.torch.blocks import blocks
from goldshard.torch.calls import Call, label, mapped, tensors_in
from goldshard.torch.memory import Snapshots
from goldshard.torch.modes import Mode, Unseen, afresh
from goldshard.torch.modules import Whereabouts, is_in_backward
from goldshard.torch.report import Failure, Report
from goldshard.torch.runs import Function, local

NOT_DENSE = "its tensors are not dense"


@contextmanager
def watch(
    model: torch.nn.Module,
    *,
    sample: float = 1,
    strict: bool = False,
    allow: Iterable[Any] = (),
    references: Mapping[Any, Function] | None = None,
) -> Iterator[Report]:
    """Judges each call within the block on that call's own inputs, and changes no result.

    `sample` is the share of the work to do. The first call of each op and shape is always among it.
    With `strict`, PyTorch's own careless kernels fail too. `allow` accepts behaviours by their
    causes' names, and ops that may go unjudged. `references` has plain PyTorch code for custom ops
    and autograd Functions, by which they are judged as in `assert_like`.

    A large call counts as its blocks in `sample`. Views, moves, indexing and integer ops must equal
    a run on the CPU, except in ties, an unsorted order, repeated indices and casts that are out of
    range. A cast to fp8 may saturate or not. A call that belongs to no module has the module "".

    Unseen work is listed in `unjudged` only if it leaves a trace. It is named "kernels outside
    ATen" if a tensor has changed since ATen last saw it, or if ATen reads one that it never wrote.
    It is named "torch.compile" if compiled code is called; test that with `assert_like`. It is
    named "other threads" if the model is called in a thread without a `watch`.

    A reference takes the same arguments as its key, and checkpointed calls are judged too. A call
    is unjudged if its reference raises an exception, and so is a backward whose reference has no
    gradient. So is the backward of an autograd Function that has none, unless it is PyTorch's or
    transformers' own. One that writes to a view goes unseen, as does a backward pass without any
    ATen call.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"watch takes a torch.nn.Module, not a {type(model).__name__}")
    if not 0 < sample <= 1:
        raise InputError(f"sample must be above 0 and at most 1, not {sample}")
    with ExitStack() as cleanup:
        watcher = Watcher(model, cleanup, sample, strict, grants.allowed(allow), references or {})
        with watcher.entered():
            yield watcher.report
        with Unseen():
            if watcher.prints.any_has_changed():
                watcher.notice(unseen.OUTSIDE)


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)


def _has_values(tensor: torch.Tensor) -> bool:
    """Autograd's lazy zeros have no memory, and reading them inside a mode crashes."""
    return _is_dense(tensor) and not (tensor._is_zerotensor() or tensor.is_quantized)


def _is_readable(tensor: torch.Tensor) -> bool:
    return _has_values(tensor) and (tensor.is_complex() or str(tensor.dtype)[6:] in OUR_NAMES)


def _on_the_cpu(x: torch.Tensor) -> torch.Tensor:
    stored = calls.as_stored(x).cpu()
    stored = stored.conj_physical() if x.is_conj() else stored
    return -stored if x.is_neg() else stored


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


class Watcher(Mode):
    def __init__(
        self,
        model: torch.nn.Module,
        cleanup: ExitStack,
        sample: float,
        strict: bool,
        allow: frozenset[str],
        references: Mapping[Any, Function],
    ) -> None:
        super().__init__()
        self.sample, self.terms = sample, grants.Terms(allow & set(_core.allowable), strict)
        self.report = Report(excused=set(allow))
        self.seen: Counter[object] = Counter()
        self.prints, self.status = unseen.Prints(), _core.StatusLine()
        cleanup.callback(self.status.show, "")
        self.whereabouts = Whereabouts(model, cleanup, self._is_here)
        self.references = {referenced.name_of(key): each for key, each in references.items()}
        self.trusted, self.trusted_node = 0, None
        referenced.intercept(self, references, cleanup)

    def is_on(self) -> bool:
        return self in _get_current_dispatch_mode_stack()

    def notice(self, work: str) -> None:
        self.report.leave(work, unseen.REASONS[work])

    def _is_here(self) -> bool:
        """Whether it watches the thread in which a module has been called."""
        modes = _get_current_dispatch_mode_stack()
        if not any(isinstance(each, Watcher) for each in modes):
            self.notice(unseen.THREAD)
        return self in modes

    def dispatch(self, op: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        if self.trusted or (
            self.trusted_node and self.trusted_node is torch._C._current_autograd_node()
        ):
            self.prints.forget(filter(_has_values, given))
            return op(*args, **kwargs)
        referenced.notice_others(self.report)
        if label(op) in self.references:
            return self._run_referenced(op, args, kwargs)
        if not all(map(_is_readable, given)):
            return self._run_unread(op, args, kwargs, NOT_DENSE)
        if calls.is_composite(op, given):
            with self:
                return calls.open_up(op, args, kwargs)
        if not isinstance(op, torch._ops.OpOverload):
            return self._run_unread(op, args, kwargs, calls.HIGHER_ORDER)
        if calls.is_idle(op):
            return self._run_idle(op, args, kwargs, given)

        # Modes beneath this one see the call itself, and nothing of how it is judged.
        with Unseen():
            pending = calls.Pending(op, args, kwargs, torch.clone)
            written = tensors_in(pending.written)
            self._notice_unseen(op, given, pending)
            draws.prepare(op, given)
            scratch = pending.before.get("workspace", pending.before.get("reserve"))
            memory = Snapshots((f"input {i}", x) for i, x in enumerate(given) if x is not scratch)
        result = op(*args, **kwargs)
        with Unseen():
            made = [x for x in pending.calls(result) if x.outputs() or x.name in verdicts.READERS]
            if not all(map(_is_readable, tensors_in(result))):
                self._give_up(op, given, result, NOT_DENSE)
            elif made:
                self._check(made, given, memory, written)
            outputs = filter(_has_values, [*tensors_in(result), *written])
            if op.namespace == "aten":
                self.prints.take(outputs)
            else:  # A collective, for one, writes later and without saying so.
                self.prints.forget([*given, *outputs])
        return result

    def _run_referenced(self, op: Any, args: Any, kwargs: Any) -> Any:
        call = referenced.ReferencedCall(self, label(op), self.references[label(op)], args, kwargs)
        result = op(*args, **kwargs)
        call.forward(result)
        if (node := referenced.node_on_the_stack()) is not None:
            call.attach(node)
        return result

    def conclude(
        self, op: str, judge: Callable[[], Verdict], given: list[Any], made: list[Any]
    ) -> None:
        """Counts a call that has a reference."""
        self.prints.forget(map(local, (*given, *made)))
        try:
            with afresh():
                verdict = judge()
        except calls.UnsupportedError as error:
            return self.report.leave(op, error.reason if error.op == op else str(error))
        self._record(op, verdict, given)
        if verdict.status == "inconclusive":
            return self.report.leave(op, verdict.report.rpartition("found. ")[2].rstrip("."))
        self.report.judged += 1

    def _run_unread(self, op: Any, args: Any, kwargs: Any, reason: str) -> Any:
        given = tensors_in((args, kwargs))
        self.prints.forget(filter(_has_values, given))
        result = op(*args, **kwargs)
        # Views compute nothing, and meta tensors have no values.
        if not calls.is_idle(op) and not all(x.is_meta for x in given):
            with Unseen():
                self._give_up(op, given, result, reason)
        return result

    def _run_idle(self, op: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        """A view counts as a call only if it is not the view that it should be."""
        result = op(*args, **kwargs)
        if not all(map(_is_readable, tensors_in(result))):
            return result
        with Unseen():
            if "empty" in op._opname:
                self.prints.take(tensors_in(result), is_written=False)
            ours = tensors_in(op(*args, **kwargs) if op.is_view else result)
            if list(map(_place, tensors_in(result))) != list(map(_place, ours)):
                call = calls.Pending(op, args, kwargs, torch.clone).calls(result)[0]
                self.report.judged += 1
                verdict = verdicts.judge_copy(call.mapped(_on_the_cpu), mapped(ours, _on_the_cpu))
                self._record(label(op), verdict, given)
        return result

    def _notice_unseen(self, op: Any, given: list[torch.Tensor], pending: calls.Pending) -> None:
        name = pending.schema.name
        written = tensors_in(pending.written)
        ignored = given[:1] if pending.before.get("beta") == 0 and name in kinds.PRODUCTS else []
        if op.namespace == "aten" and name not in kinds.MAKERS and not name.endswith("_like"):
            read = [x for x in given if all(x is not other for other in (*written, *ignored))]
            updated = [] if pending.schema.outs or name in ("copy", "fill") else written
            if self.prints.were_written(read, updated):
                self.notice(unseen.OUTSIDE)
        if unseen.is_in_compiled_code():
            self.notice(unseen.COMPILED)

    def _give_up(self, op: Any, inputs: list[torch.Tensor], result: Any, reason: str) -> None:
        """Whatever it computes, finite inputs should give no NaN."""
        self.report.leave(label(op), reason)
        if "c10d" in op.namespace:  # Its results may not have come yet.
            return
        outputs = [x for x in tensors_in(result) if _has_values(x) and x.dtype.is_signed]
        has_nan = any(x.itemsize > 1 and x.cpu().isnan().any() for x in outputs)
        if has_nan and all(map(_has_values, inputs)) and verdicts.is_finite(inputs):
            verdict = verdicts.refuted("non-finite", "It has NaNs, but the inputs are finite.")
            self._record(label(op), verdict, inputs)

    def _check(
        self, made: list[Call], given: list[Any], memory: Snapshots, written: list[torch.Tensor]
    ) -> None:
        op = made[0].op
        # Other ops, such as collectives, do not always declare what they write.
        faults = memory.faults(written) if op.namespace == "aten" else []
        if faults:
            made = [replace(x, args=mapped(x.args, memory.original)) for x in made]
        try:
            if draws.is_draw(made[0]):
                self.report.leave(label(op), "it is random")
                self.report.excused.add(label(op))
                self._record(label(op), verdicts.judge_draw(made[0].mapped(_on_the_cpu)), given)
            else:
                self._judge_blocks(made, given)
        except InputError as error:
            reason = getattr(error, "reason", str(error).partition("\n")[0])
            results = [call.results for call in made]
            self._give_up(op, [x for call in made for x in call.inputs()], results, reason)
            return  # It may have a workspace among its inputs.
        if faults and "overwrite" not in self.terms.allow:
            self._record(label(op), Verdict.of(_core.verdict_of([], faults)), given)

    def _judge_blocks(self, made: list[Call], given: list[Any]) -> None:
        op = label(made[0].op)
        if made[0].name in verdicts.READERS:
            chosen = [(made[0], "")]
        else:
            chosen = [each for call in made for each in blocks(call) if self._is_sampled(each[0])]
        if self.status.is_due():
            self.status.show(f"watch: {self.report.judged:,} calls judged")
        is_blind = False
        for block, place in chosen:
            verdict = self._judge(block.mapped(_on_the_cpu))
            self._record(op, verdict, given, place)
            if verdict.status == "fail":
                break
            is_blind |= not all(verdict.tensors.values())
        if is_blind:
            is_wide = any(x.dtype == torch.float64 for x in made[0].outputs())
            blind = "its true values are NaN, or even zeros would pass"
            self.report.leave(op, "it is accurate only to f32" if is_wide else blind)
        self.report.judged += bool(chosen) and not is_blind
        self.report.skipped += not chosen

    def _is_sampled(self, call: Call) -> bool:
        kind = (call.op, *((each.shape, each.dtype) for each in call.inputs()))
        self.seen[kind] += 1
        return ceil(self.seen[kind] * self.sample) > ceil((self.seen[kind] - 1) * self.sample)

    def _judge(self, call: Call) -> Verdict:
        if call.name in verdicts.READERS:
            return verdicts.judge_reading(call)
        if (
            "narrow-result" not in self.terms.allow
            and (narrow := verdicts.narrowed(call)) is not None
        ):
            return narrow
        if call.name == "native_dropout" and not (mask := verdicts.judge_draw(call)):
            return mask
        return verdicts.judge_call(call, self.terms)

    def _record(self, op: str, verdict: Verdict, given: list[Any], place: str = "") -> None:
        self.report.granted.update((op, x.granted) for x in verdict.tensors.values() if x.granted)
        if verdict.cause is None:
            return
        inputs = ", ".join(f"{str(x.dtype)[6:]}{list(x.shape)}" for x in given[:8])
        details = f"  Its inputs are {inputs or 'no tensors'}."
        details += f" This is of {place}.\n{verdict}" if place else f"\n{verdict}"
        module = self.whereabouts.now(given)
        self.report.failures.append(Failure(op, module, verdict.cause, is_in_backward(), details))
