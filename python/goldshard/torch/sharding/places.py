"""Where a call comes from, in a process whose models nobody has shown us."""

import sys
import sysconfig
import threading
from bisect import bisect_right
from pathlib import Path
from typing import Any, NamedTuple

import torch

from goldshard.torch.modules import is_in_backward
from goldshard.torch.wide import LIBRARIES

WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
PYTHON = sysconfig.get_path("stdlib")


class Where(NamedTuple):
    module: str = ""
    in_backward: bool = False
    line: str = ""  # In backward, that of the forward call.
    is_recomputed: bool = False

    def __str__(self) -> str:
        direction = ", in backward" if self.in_backward else ""
        return (
            (self.module or "Outside the layers") + direction + f" ({self.line})" * bool(self.line)
        )


def unwrapped(name: str) -> str:
    """Without what DDP, FSDP, checkpointing and the compiler add to it."""
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def user_line() -> str:
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_run_users_function":
        file = frame.f_code.co_filename
        is_python = file.startswith(PYTHON) and "-packages" not in file
        if not is_python and not file.startswith((*LIBRARIES, "<frozen")):
            return f"{Path(file).name}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


class Places(threading.local):
    """Autograd numbers its nodes as it makes them, so a node's number says which call did.

    Each thread has numbers of its own, and on the CPU it runs its own backward.
    """

    def __init__(self) -> None:
        self.names: dict[torch.nn.Module, str] = {}
        self.entered: list[
            tuple[torch.nn.Module, bool]
        ] = []  # With whether backward was under way.
        self.numbers, self.makers = [0], [Where()]
        self.last = Where()

    def enter(self, module: torch.nn.Module) -> None:
        self.mark()
        if module not in self.names:
            self._name(module)
        self.entered.append((module, is_in_backward()))

    def leave(self) -> None:
        self.mark()
        self.entered.pop()

    def _name(self, module: torch.nn.Module) -> None:
        """After the largest model that holds it, among its callers' variables."""
        models = {module}
        frame: Any = sys._getframe()
        while frame is not None and frame.f_code.co_name != "_run_users_function":
            models.update(
                x for x in frame.f_locals.values() if issubclass(type(x), torch.nn.Module)
            )
            frame = frame.f_back
        for names in sorted((dict(x.named_modules()) for x in models), key=len, reverse=True):
            if any(x is module for x in names.values()):
                self.names = {x: unwrapped(name) for name, x in names.items()} | self.names
        if self.entered and not self.names[module]:  # It was made on the fly, or is wrapped.
            self.names[module] = self.names[self.entered[-1][0]]

    def mark(self) -> None:
        """Ascribes the nodes that have been made since the last mark to the present call."""
        if (number := torch._C._autograd._get_sequence_nr()) > self.numbers[-1]:
            self.numbers.append(number)
            self.makers.append(self._forward())

    def _forward(self) -> Where:
        return Where(self.names[self.entered[-1][0]] if self.entered else "", False, user_line())

    def now(self) -> Where:
        node = torch._C._current_autograd_node()
        if not is_in_backward():
            return self._forward()
        if self.entered and self.entered[-1][1]:
            return self._forward()._replace(in_backward=True, is_recomputed=True)
        elif node is None:
            self.last = Where(line=user_line())
        elif not hasattr(node, "variable"):
            after = bisect_right(self.numbers, node._sequence_nr())
            self.last = self.makers[after] if after < len(self.makers) else Where()
        # A parameter's own node runs right after the one that made its gradient.
        return self.last._replace(in_backward=True)
