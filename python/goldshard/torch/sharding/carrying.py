"""Shadows that survive when floats travel as bytes, as in FSDP's gathers and in `deepcopy`."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from goldshard.torch.calls import has_floats, mapped, tensors_in
from goldshard.torch.values import Slot, flat
from goldshard.torch.wide import Shadows


def is_bytes(x: torch.Tensor) -> bool:
    return bool(x.dtype == torch.uint8)


class Carrying(Shadows):
    """A storage may also have an f64 for each byte: the true value of a float that starts there.

    Such a value counts only if it rounds to that float. `on_loss` hears of shadows that are gone.
    """

    def __init__(self, on_loss: Callable[[str, torch.dtype], None]) -> None:
        super().__init__()
        self.on_loss = on_loss
        self.carried: WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = WeakKeyDictionary()

    def rounded(self, x: torch.Tensor) -> Slot | None:
        """The slot of its storage, in whatever dtype, if that holds more than the storage does."""
        storage = x.untyped_storage()
        slot, _ = self.slots.get(id(storage), (None, None))
        fits = slot and slot.size * slot.dtype.itemsize == storage.nbytes()
        return slot if slot and fits and not slot.is_exact and slot.dtype.itemsize < 8 else None

    def by_byte(self, x: torch.Tensor) -> torch.Tensor:
        storage = x.untyped_storage()
        if len(self.carried.get(storage, ())) != storage.nbytes() or not storage.nbytes():
            self.carried[storage] = torch.full([storage.nbytes()], torch.nan, dtype=torch.float64)
        row = self.carried[storage]
        if slot := self.rounded(x):
            wide, starts = flat(self.values[slot]), row[:: slot.dtype.itemsize]
            starts.copy_(wide.where(wide.to(slot.dtype).double() != wide, starts))
        return row.as_strided(x.shape, x.stride(), x.storage_offset()) if is_bytes(x) else row

    def forget(self, storage: torch.UntypedStorage) -> None:
        if id(storage) in self.slots:
            self.values.pop(self.slots.pop(id(storage))[0], None)

    def bind(self, x: torch.Tensor, is_new: bool = False) -> Slot:
        carries = not is_new and (self.rounded(x) or x.untyped_storage() in self.carried)
        row = self.by_byte(x) if carries else None
        slot = super().bind(x, is_new)
        if row is not None and slot.initial is not None:
            wide, real = row[:: slot.dtype.itemsize][: slot.size], slot.initial.double()
            slot.initial = wide.where(wide.to(slot.dtype).double() == real, real)
            slot.is_exact = False
        return slot

    def lose(self, x: torch.Tensor) -> Slot:
        self.on_loss("a tensor was written by code that does not run in f64", x.dtype)
        return super().lose(x)

    def operand(self, x: torch.Tensor) -> Any:
        if not has_floats(x) and (slot := self.rounded(x)):
            self.on_loss("the bits of floats were read as integers", slot.dtype)
        return super().operand(x)

    def move(self, op: Any, args: Any, kwargs: Any, written: list[torch.Tensor]) -> Any:
        """Makes a call that only moves bytes, on the bytes and on what they carry."""
        given = tensors_in((args, kwargs))
        result = op(*args, **kwargs)
        if any(self.rounded(x) or x.untyped_storage() in self.carried for x in given):
            kwargs = {key: x for key, x in kwargs.items() if key != "dtype"}
            twins = op(*mapped(args, self.by_byte), **mapped(kwargs, self.by_byte))
            for x, twin in zip(
                () if written else tensors_in(result), tensors_in(twins), strict=False
            ):
                self.by_byte(x).copy_(twin)
        for x in written:
            self.forget(x.untyped_storage())
        return result
