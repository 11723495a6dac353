"""Work that no dispatch mode sees, but that leaves a trace."""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any
from weakref import WeakSet

import torch

from goldshard.torch.calls import tensors_in
from goldshard.torch.moves import MAKERS

COMPILED, OUTSIDE, THREAD = "torch.compile", "kernels outside ATen", "other threads"
REASONS = {
    COMPILED: "it runs eagerly here, so judge its kernels with assert_like",
    OUTSIDE: "ATen read memory that it never wrote; judge such a kernel with assert_like",
    THREAD: "the model ran in a thread that was not watched; enter watch in that thread",
}


def is_in_compiled_code() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    return frame is not None


class Unwritten:
    """The storages that ATen has allocated and not yet written, as for a Triton kernel's result."""

    def __init__(self) -> None:
        self.storages: WeakSet[torch.UntypedStorage] = WeakSet()

    def add(self, result: Any) -> None:
        self.storages.update(x.untyped_storage() for x in tensors_in(result) if x.numel())

    def forget(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Returns whether any of them was among these."""
        dense = {x.untyped_storage() for x in tensors if x.layout == torch.strided}
        found = [each for each in dense if each in self.storages]
        self.storages.difference_update(found)
        return bool(found)

    def is_read(self, op: Any, given: Sequence[torch.Tensor], written: Any) -> bool:
        if not self.storages or op._opname in MAKERS or op._opname.endswith("_like"):
            return False
        self.forget(tensors_in(written))
        return self.forget(given) and op.namespace == "aten"
