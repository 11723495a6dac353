"""Whether a kernel has changed memory that it should have left alone."""

from collections.abc import Iterable, Sequence

import torch

from goldshard import _core
from goldshard.torch.calls import as_stored, same_bytes
from goldshard.torch.values import copy_of

MARGIN = 4096  # Bytes on either side of a view, where a last tile that is not masked would land.


def _span(x: torch.Tensor) -> tuple[int, int]:
    """In bytes of its storage."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.storage_offset() * x.itemsize, (x.storage_offset() + last + 1) * x.itemsize


class Snapshot:
    """The bytes of some tensors of one storage, with those between and around them."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        widest = max(tensors, key=lambda each: each.itemsize)
        widest = as_stored(widest.detach() if widest.requires_grad else widest)
        self.storage, self.size = widest.untyped_storage(), widest.untyped_storage().nbytes()
        begins, ends = zip(*map(_span, tensors), strict=True)
        first = max(min(begins) - MARGIN, 0) // widest.itemsize
        count = min(max(ends) + MARGIN, self.size) // widest.itemsize - first
        is_all = widest.is_contiguous() and widest.numel() >= count
        self.region = widest if is_all else widest.as_strided([count], [1], first)
        self.start, self.before = first * widest.itemsize, copy_of(self._bytes())

    def _bytes(self) -> torch.Tensor:
        return self.region.cpu().as_strided([self.region.numel()], [1]).view(torch.uint8)

    def _part(self, region: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """What `x` covers of a tensor with an element for each byte. It has one more axis."""
        strides = [stride * x.itemsize for stride in x.stride()]
        return region.as_strided([*x.shape, x.itemsize], [*strides, 1], _span(x)[0] - self.start)

    def has_changed(self, written: Iterable[torch.Tensor]) -> bool:
        """Outside the `written` tensors."""
        if self.storage.nbytes() != self.size or same_bytes(now := self._bytes(), self.before):
            return False
        differs = now != self.before
        for x in written:
            if x.untyped_storage() is self.storage and x.numel():
                self._part(differs, x).fill_(False)
        return bool(differs.any())

    def original(self, x: torch.Tensor) -> torch.Tensor:
        return self._part(self.before, x).view(x.dtype).squeeze(-1)


class Snapshots:
    """One for each storage of the named tensors."""

    def __init__(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        groups: dict[torch.UntypedStorage, list[torch.Tensor]] = {}
        self.names: dict[torch.UntypedStorage, str] = {}
        for name, x in tensors:
            if x.numel():
                groups.setdefault(x.untyped_storage(), []).append(x)
                self.names.setdefault(x.untyped_storage(), name)
        self.by_storage = {storage: Snapshot(group) for storage, group in groups.items()}

    def faults(
        self, written: Sequence[torch.Tensor], advice: str = ""
    ) -> list[tuple[str, str, str]]:
        """As `verdict_of` takes them."""
        words = "The kernel changed it, or the memory around it, where the reference does not. "
        words += advice or _core.advice_to_allow("overwrite")
        return [
            (f"the memory of {self.names[storage]}", "overwrite", words)
            for storage, snapshot in self.by_storage.items()
            if snapshot.has_changed(written)
        ]

    def original(self, x: torch.Tensor) -> torch.Tensor:
        snapshot = self.by_storage.get(x.untyped_storage())
        return snapshot.original(x) if snapshot and x.numel() else x
