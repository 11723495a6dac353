"""Which module a call belongs to, in forward, in backward and in the optimizer."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch

from goldshard.torch.calls import tensors_in

LABEL = "goldshard.module"


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


@dataclass(frozen=True)
class Hook:
    """In a copy of the model, where nobody would remove it, it does nothing."""

    action: Callable[[object], None] | None = None

    def __call__(self, _: object, *tensors: object) -> None:
        if self.action:
            self.action(tensors)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hook, ()


class Whereabouts:
    """Autograd numbers its nodes as it makes them, so a node's number says which module did.

    A GPU's backward has a thread with numbers of its own, so the nodes that checkpointing makes
    there are labelled instead.

    Other threads may call the model too, so a call counts only if it `is_here`.
    """

    def __init__(
        self, model: torch.nn.Module, cleanup: ExitStack, is_here: Callable[[], bool]
    ) -> None:
        self.is_here = is_here
        self.entered: list[tuple[str, bool]] = []  # Each with whether backward was under way.
        self.numbers, self.names = [0], [""]
        self.outer, self.first = None, 0  # The node that is recomputing, and its first new number.
        self.owners: dict[int, str] = {}
        for name, module in model.named_modules():
            for parameter in module.parameters(recurse=False):
                self.owners.setdefault(id(parameter), name)
            if not isinstance(module, torch.jit.ScriptModule):  # Those take no hooks.
                enter, leave = Hook(partial(self._enter, name)), Hook(self._leave)
                cleanup.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                cleanup.enter_context(module.register_forward_hook(leave, always_call=True))

    def _enter(self, name: str, tensors: object) -> None:
        if self.is_here():
            self._label(tensors)
            self.entered.append((name, is_in_backward()))
            self._mark()

    def _leave(self, tensors: object) -> None:
        if self.entered and self.is_here():
            self._label(tensors)
            self.entered.pop()
            self._mark()

    def _current(self) -> str:
        return self.entered[-1][0] if self.entered else ""

    def _mark(self) -> None:
        number = torch._C._autograd._get_sequence_nr()
        if not is_in_backward() and number >= self.numbers[-1]:
            self.numbers.append(number)
            self.names.append(self._current())

    def _label(self, tensors: object) -> None:
        """The nodes that lead to them, if they have been made while recomputing."""
        if not is_in_backward():
            return
        number, node = torch._C._autograd._get_sequence_nr(), torch._C._current_autograd_node()
        if node is not self.outer:
            self.outer, self.first = node, number
        nodes = [x.grad_fn for x in tensors_in(tensors)]
        for each in nodes:
            if each and self.first <= each._sequence_nr() < number and LABEL not in each.metadata:
                each.metadata[LABEL] = self._current()
                nodes += [node for node, _ in each.next_functions]

    def now(self, tensors: Iterable[torch.Tensor]) -> str:
        """Outside the model, it is the owner of a parameter among `tensors`, or else the root."""
        if self.entered and self.entered[-1][1] == is_in_backward():
            return self.entered[-1][0]
        node = torch._C._current_autograd_node()
        if node is not None and LABEL in node.metadata:
            return str(node.metadata[LABEL])
        if node is not None and not hasattr(node, "variable"):
            return self.names[bisect_right(self.numbers, node._sequence_nr()) - 1]
        owned = [node.variable] if node is not None else tensors
        return next((self.owners[id(each)] for each in owned if id(each) in self.owners), "")
