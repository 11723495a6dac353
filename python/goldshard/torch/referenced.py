"""In `watch`, the calls of custom ops and autograd Functions that the user has a reference for."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import wraps
from typing import Any, Protocol
from unittest.mock import patch

import torch
from torch.autograd.function import BackwardCFunction

from goldshard._core import InputError
from goldshard._ops import Verdict
from goldshard.torch import unseen, verdicts
from goldshard.torch.calls import UnsupportedError, label, tensors_in
from goldshard.torch.grants import Terms
from goldshard.torch.like import require_shapes
from goldshard.torch.memory import Snapshots
from goldshard.torch.modes import afresh
from goldshard.torch.reference import Fault, Reference
from goldshard.torch.report import Report
from goldshard.torch.runs import Function, Run, Tensors, by_name, copied, local

# In a node's metadata: that it has a reference, and the last backward pass that met it.
REFERENCED, MET = "goldshard.referenced", "goldshard.met"


class Watcher(Protocol):
    terms: Terms
    report: Report
    # The calls within a forward that has a reference are not judged, nor those of its node.
    trusted: int
    trusted_node: Any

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


def _under_this_autocast(function: Function, tensors: list[torch.Tensor]) -> Function:
    device = tensors[0].device.type if tensors else "cpu"
    if not torch.amp.is_autocast_available(device) or not torch.is_autocast_enabled(device):
        return function
    cast: Function = torch.autocast(device, torch.get_autocast_dtype(device))(function)
    return cast


class ReferencedCall:
    """Forward is judged at once. Backward is judged once autograd's node is known."""

    def __init__(
        self, watcher: Watcher, name: str, function: Function, args: Any, kwargs: Any
    ) -> None:
        self.watcher, self.name = watcher, name
        self.is_judged = self.has_gradients = False
        given = tensors_in((args, kwargs))
        with afresh():
            self.run = Run(
                function, by_name(function, args), kwargs
            )  # It keeps the inputs' values.
            self.inputs = dict(zip(self.run.inputs, given, strict=False))
            self.memory = Snapshots((name, local(x)) for name, x in self.inputs.items())
        self.function = _under_this_autocast(function, given)
        names = {id(x): name for name, x in self.inputs.items()}
        self.edges = [names.get(id(x)) for x in args if isinstance(x, torch.Tensor)]

    def _reference(self) -> Reference:
        try:
            reference = Reference(self.function, self.run.args, self.run.keywords)
        except Exception as error:
            raise UnsupportedError(self.name, f"its reference raised {error!r}") from error
        if reference.run.parameters():
            raise UnsupportedError(self.name, "its reference trains a tensor that is no argument")
        return reference

    def _faults(self, written: Tensors) -> list[Fault]:
        is_allowed = "overwrite" in self.watcher.terms.allow
        return [] if is_allowed else self.memory.faults([*map(local, written.values())])

    def forward(self, result: Any) -> None:
        def judge() -> Verdict:
            reference = self._reference()
            ours = reference.run.outputs
            # A kernel may give more than its reference, such as statistics for its backward.
            self.run.take(result[0] if "out" in ours and isinstance(result, tuple) else result)
            theirs = {name: x for name, x in self.run.outputs.items() if name in ours}
            try:
                require_shapes(theirs, ours)
            except AssertionError as error:
                return verdicts.refuted("shape", f"T{str(error)[1:]}.")
            self.has_gradients = any(x.requires_grad for x in ours.values())
            self.is_judged = True
            written = {name: self.inputs[name] for name in reference.written}
            return reference.verdict(theirs | written, self.watcher.terms, self._faults(written))

        self.watcher.conclude(self.name, judge, [*self.inputs.values()], tensors_in(result))
        self.run.outputs, self.memory, self.inputs = {}, Snapshots([]), {}

    def attach(self, node: Any) -> None:
        node.metadata[REFERENCED] = True
        if not self.is_judged or not any(node.needs_input_grad):
            return
        if not self.has_gradients:
            reason = "its backward ran, but its reference has no gradient"
            node.register_prehook(lambda _: self.watcher.report.leave(self.name, reason))
        else:
            node.register_prehook(self._before_backward)
            node.register_hook(self._after_backward)

    def _before_backward(self, upstream: tuple[Any, ...]) -> None:
        self.watcher.trusted_node = torch._C._current_autograd_node()
        with afresh():
            self.inputs = {f"out[{i}]": x for i, x in enumerate(upstream) if x is not None}
            self.memory = Snapshots((f"{name}.grad", local(x)) for name, x in self.inputs.items())
            self.upstream = copied(self.inputs | {"out": self.inputs.get("out[0]")})

    def _after_backward(self, gradients: tuple[Any, ...], _: object) -> None:
        def judge() -> Verdict:
            reference = self._reference()
            ends = (name for name, x in reference.run.outputs.items() if x.requires_grad)
            reference.backward(
                [], {x: self.upstream[x] for x in ends if self.upstream.get(x) is not None}
            )
            theirs = {
                f"{name}.grad": torch.zeros_like(self.run.inputs[name]) if x is None else x
                for name, x in zip(self.edges, gradients, strict=False)
                if name and f"{name}.grad" in reference.results
            }
            return reference.verdict(theirs, self.watcher.terms, self._faults({}))

        self.watcher.trusted_node = None
        if self.watcher.is_on():
            self.watcher.conclude(self.name, judge, [*self.inputs.values()], tensors_in(gradients))


def notice_others(report: Report) -> None:
    """The Functions of this backward pass that have no reference. Some make no call at all.

    A forward cannot stand in for one, since many a backward is meant not to be its derivative.
    """
    node, task = torch._C._current_autograd_node(), torch._C._current_graph_task_id()
    if node is None or node.metadata.get(MET) == task:
        return
    callers = (x.f_locals for x in unseen.frames() if x.f_code.co_name == "_engine_run_backward")
    ends = tensors_in(next(callers, {}).get("t_outputs"))  # A GPU's thread has no such caller.
    roots = [node, *(x.grad_fn for x in ends)]
    nodes = list(roots)
    for each in nodes:
        if each is None or each.metadata.get(MET) == task:
            continue
        each.metadata[MET] = task
        nodes += [later for later, _ in each.next_functions]
        if not isinstance(each, BackwardCFunction) or REFERENCED in each.metadata:
            continue
        kind = type(each)._forward_cls
        library = kind.__module__.partition(".")[0]
        if library != "torch" and (each in roots or torch._C._will_engine_execute_node(each)):
            if library == "transformers":
                report.functions.add(each.name())
            else:
                report.leave(name_of(kind), "its backward's formula needs one of `references`")


def node_on_the_stack() -> Any:
    """Autograd's node for the custom op that is being dispatched, if it is written in Python."""
    frames = (x for x in unseen.frames() if x.f_code.co_name == "forward")
    own = next(
        (x for x in frames if x.f_globals.get("__name__") == "torch._library.autograd"), None
    )
    return own.f_locals["ctx"] if own else None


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
        if any(
            x.f_globals.get("__name__", "").startswith("torch._functorch") for x in unseen.frames()
        ):
            watcher.report.leave(name_of(kind), "it was called within a transform of torch.func")
            return forward(*args, **kwargs)
        call = ReferencedCall(watcher, name_of(kind), function, args[takes_node:], kwargs)
        watcher.trusted += 1
        try:
            result = forward(*args, **kwargs)
        finally:
            watcher.trusted -= 1
        call.forward(result)
        if takes_node:
            call.attach(args[0])
        else:
            latest.append(call)
        return result

    def attaching(ctx: Any, inputs: Any, output: Any) -> None:
        set_up(ctx, inputs, output)
        if latest:
            latest.pop().attach(ctx)

    cleanup.enter_context(patch.object(kind, "forward", staticmethod(judged)))
    if not takes_node:
        cleanup.enter_context(patch.object(kind, "setup_context", staticmethod(attaching)))
