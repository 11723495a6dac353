"""In `watch`, the calls of custom ops and autograd Functions that the user has a reference for."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, Protocol
from unittest.mock import patch

import torch
from torch.autograd.function import BackwardCFunction

from goldshard._core import InputError
from goldshard._ops import Verdict
from goldshard.torch import unseen, verdicts
from goldshard.torch.calls import label, tensors_in
from goldshard.torch.grants import Terms
from goldshard.torch.like import require_shapes
from goldshard.torch.memory import Snapshots
from goldshard.torch.modes import afresh
from goldshard.torch.reference import Reference
from goldshard.torch.runs import Function, Run, by_name, copied


class Watcher(Protocol):
    terms: Terms
    trusted: int  # While it is above 0, calls are parts of one that has a reference.

    def is_on(self) -> bool: ...
    def conclude(
        self, op: str, judge: Callable[[], Verdict], given: list[Any], made: list[Any]
    ) -> None: ...


def name_of(key: Any) -> str:
    """A Function's is that of its class, and a custom op's is as in "mine.relu"."""
    if isinstance(key, type) and issubclass(key, torch.autograd.Function):
        return key.__name__
    op = getattr(key, "_opoverload", key)
    if not isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        raise InputError(
            f"the keys of references are ops or autograd.Function classes, not {key!r}"
        )
    return label(op)


class ReferencedCall:
    """Forward is judged at once. Backward is judged once autograd's node is known."""

    def __init__(
        self, watcher: Watcher, name: str, function: Function, args: Any, kwargs: Any
    ) -> None:
        self.watcher, self.name, self.function = watcher, name, function
        self.given = tensors_in((args, kwargs))
        self.top_level = [x for x in args if isinstance(x, torch.Tensor)]
        self.reference: Reference | None = None
        with afresh():
            self.run = Run(
                function, by_name(function, args), kwargs
            )  # It keeps the inputs' values.
            named = dict(zip(self.run.inputs, self.given, strict=False))
            self.memory, self.inputs = Snapshots(named.items()), named

    @contextmanager
    def trusted(self) -> Iterator[None]:
        self.watcher.trusted += 1
        try:
            yield
        finally:
            self.watcher.trusted -= 1

    def _faults(self, memory: Snapshots, written: list[torch.Tensor]) -> list[tuple[str, str, str]]:
        return [] if "overwrite" in self.watcher.terms.allow else memory.faults(written)

    def forward(self, result: Any) -> None:
        def judge() -> Verdict:
            reference = self.reference = Reference(self.function, self.run.args, self.run.keywords)
            self.run.take(result)
            if list(reference.run.outputs) == ["out"] and "out[0]" in self.run.outputs:
                self.run.outputs["out"] = self.run.outputs["out[0]"]
            # A kernel may give more than its reference, such as statistics for its backward.
            theirs = {
                name: x for name, x in self.run.outputs.items() if name in reference.run.outputs
            }
            try:
                require_shapes(theirs, reference.run.outputs)
            except AssertionError as error:
                self.reference = None
                return verdicts.refuted("shape", f"T{str(error)[1:]}.")
            written = {name: self.inputs[name] for name in reference.written}
            faults = self._faults(self.memory, [*written.values()])
            return reference.verdict(theirs | written, self.watcher.terms, faults)

        self.watcher.conclude(self.name, judge, self.given, tensors_in(result))
        self.run.outputs, self.memory, self.inputs = {}, Snapshots([]), {}

    def attach(self, node: Any) -> None:
        names = {id(x): name for name, x in zip(self.run.inputs, self.given, strict=False)}
        edges = [names.get(id(x)) for x in self.top_level]
        self.given, self.top_level = [], []
        if self.reference and any(node.needs_input_grad) and self.reference.run.leaves():
            node.register_prehook(self._before_backward)
            node.register_hook(lambda gradients, _: self._after_backward(edges, gradients))

    def _before_backward(self, upstream: tuple[Any, ...]) -> None:
        self.watcher.trusted += 1
        with afresh():
            named = {f"out[{i}]": x for i, x in enumerate(upstream) if x is not None}
            self.upstream = copied(named | ({"out": named["out[0]"]} if "out[0]" in named else {}))
            self.memory = Snapshots((f"{name}.grad", x) for name, x in named.items())
            self.given = list(named.values())

    def _after_backward(self, edges: list[str | None], gradients: tuple[Any, ...]) -> None:
        self.watcher.trusted -= 1

        def judge() -> Verdict:
            reference = Reference(self.function, self.run.args, self.run.keywords)
            outputs = reference.run.outputs
            reference.backward(
                [],
                {
                    name: x
                    for name, x in self.upstream.items()
                    if name in outputs and outputs[name].requires_grad
                },
            )
            theirs = {
                f"{name}.grad": torch.zeros_like(reference.run.inputs[name]) if x is None else x
                for name, x in zip(edges, gradients, strict=False)
                if f"{name}.grad" in reference.results and name
            }
            return reference.verdict(theirs, self.watcher.terms, self._faults(self.memory, []))

        if self.watcher.is_on():
            self.watcher.conclude(self.name, judge, self.given, tensors_in(gradients))


def node_on_the_stack() -> Any:
    """Autograd's node for the custom op that is being dispatched, if it is written in Python."""
    for frame in unseen.frames():
        if (
            frame.f_code.co_name == "forward"
            and frame.f_globals["__name__"] == "torch._library.autograd"
        ):
            return next(
                (x for x in frame.f_locals.values() if isinstance(x, BackwardCFunction)), None
            )
    return None


def intercept(watcher: Watcher, references: Mapping[Any, Function], cleanup: ExitStack) -> None:
    """Lets the watcher see the forward of each Function among the keys."""
    for kind, function in references.items():
        if isinstance(kind, type):
            _intercept(watcher, kind, function, cleanup)


def _intercept(watcher: Watcher, kind: Any, function: Function, cleanup: ExitStack) -> None:
    forward, set_up = kind.forward, kind.setup_context
    takes_node = set_up is torch.autograd.Function.setup_context
    latest: list[ReferencedCall] = []

    @wraps(forward)
    def judged(*args: Any, **kwargs: Any) -> Any:
        if watcher.trusted or not watcher.is_on():
            return forward(*args, **kwargs)
        call = ReferencedCall(watcher, name_of(kind), function, args[takes_node:], kwargs)
        with call.trusted():
            result = forward(*args, **kwargs)
        call.forward(result)
        call.attach(args[0]) if takes_node else latest.append(call)
        return result

    def attaching(ctx: Any, inputs: Any, output: Any) -> None:
        set_up(ctx, inputs, output)
        if latest:
            latest.pop().attach(ctx)

    cleanup.enter_context(patch.object(kind, "forward", staticmethod(judged)))
    if not takes_node:
        cleanup.enter_context(patch.object(kind, "setup_context", staticmethod(attaching)))
