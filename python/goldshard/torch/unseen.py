"""Work that no dispatch mode sees, but that leaves a trace."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch

COMPILED, OUTSIDE, THREAD = "torch.compile", "kernels outside ATen", "other threads"
REASONS = {
    COMPILED: "it runs eagerly here, so judge its kernels with assert_like",
    OUTSIDE: "something else wrote to a tensor; give its autograd.Function in `references`",
    THREAD: "the model ran in a thread that was not watched; enter watch in that thread",
}


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_in_compiled_code() -> bool:
    """Eager `flex_attention` and `cond` compile only to capture their arguments."""
    wrapped = (x.f_locals.get("fn") for x in frames() if x.f_code.co_name == "compile_wrapper")
    return any(
        not getattr(each, "__name__", "").endswith(("_hop_wrapper", "_op_wrapper"))
        for each in wrapped
    )


@dataclass
class Print:
    """A sum of the bytes of a part of a storage."""

    begin: int
    end: int
    is_written: bool
    total: int = 0

    def of(self, storage: torch.UntypedStorage) -> int:
        words = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)[
            self.begin : self.end
        ]
        whole = len(words) // 8 * 8
        return int(words[:whole].view(torch.int64).sum()) + int(words[whole:].sum())


class Prints:
    """What ATen last left in each storage, to see whether something else writes there."""

    def __init__(self) -> None:
        self.prints: WeakKeyDictionary[torch.UntypedStorage, Print] = WeakKeyDictionary()

    @staticmethod
    def _watched(tensors: Iterable[torch.Tensor]) -> Iterator[tuple[torch.Tensor, Any]]:
        return (
            (x, x.untyped_storage())
            for x in tensors
            if x.numel() and x.untyped_storage().data_ptr()
        )

    def take(self, tensors: Iterable[torch.Tensor], is_written: bool = True) -> None:
        for x, storage in self._watched(tensors):
            # A loop over the slices of a large tensor must not add it all up at each turn.
            is_small = 16 * x.numel() * x.itemsize < storage.nbytes()
            begin = x.storage_offset() * x.itemsize // 8 * 8 if is_small else 0
            new = Print(
                begin, begin + x.numel() * x.itemsize if is_small else storage.nbytes(), is_written
            )
            new.total = new.of(storage)
            self.prints[storage] = new

    def forget(self, tensors: Iterable[torch.Tensor]) -> None:
        for x in tensors:
            self.prints.pop(x.untyped_storage(), None)

    def _has_changed(self, storage: torch.UntypedStorage) -> bool:
        known = self.prints[storage]
        return known.end <= storage.nbytes() and known.of(storage) != known.total

    def were_written(self, read: list[torch.Tensor], updated: list[torch.Tensor]) -> bool:
        """By something else. Memory that ATen reads, and has never written, counts too."""
        found = False
        for x, storage in self._watched(read + updated):
            if (known := self.prints.get(storage)) is not None:
                is_cheap = 16 * x.numel() * x.itemsize >= known.end - known.begin
                is_unwritten = not known.is_written and any(x is each for each in read)
                if not is_unwritten and not (is_cheap and self._has_changed(storage)):
                    continue
                found = True
            self.take([x])
        return found

    def any_has_changed(self) -> bool:
        return any(map(self._has_changed, list(self.prints)))
