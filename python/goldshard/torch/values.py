"""The memory of a run in f64. Each storage of floats is a slot, and each tensor a place in one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import torch

from goldshard import _core
from goldshard._arrays import to_torch
from goldshard.torch.calls import as_stored

LARGE = 1 << 17  # Elements. Fewer stay in the cache.
HUGE = 1 << 23  # Elements of an input that is widened again, rather than kept in f64.
NAMES = {torch.float64: "f64", torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


def room(shape: Sequence[int], strides: Sequence[int] | None = None) -> torch.Tensor:
    """Dense f64. Our allocator keeps large blocks, where PyTorch's gets new pages each time."""
    x: torch.Tensor = to_torch(_core.Tensor.empty(shape, "f64"), copy=False)
    return x if strides is None else x.as_strided(shape, strides)


def copy_of(x: torch.Tensor) -> torch.Tensor:
    """Of a row, on the CPU. A large one is in our memory too."""
    if x.numel() <= LARGE or not x.is_cpu:
        return x.to("cpu", copy=True)
    return to_torch(_core.Tensor.empty([x.nbytes], "u8"), copy=False).view(x.dtype).copy_(x)


def flat(x: torch.Tensor) -> torch.Tensor:
    """A dense tensor, in the order of its memory."""
    return x.as_strided([x.numel()], [1])


@lru_cache(1024)
def extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    """The number of elements, and how far they reach."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return prod(shape), 0 if 0 in shape else last + 1


@dataclass(eq=False, slots=True)
class Slot:
    dtype: torch.dtype  # As declared. Complex numbers are pairs of it.
    size: int
    initial: torch.Tensor | None = None  # Unless a step makes it.
    is_exact: bool = True  # Whether nothing has rounded its values.
    is_lost: bool = False  # Whether `initial` was rounded by something that is not on the tape.
    is_half: bool = False  # Whether it comes from 16-bit values.
    writer: int = -1  # The last step that wrote to it.


class Values(dict[Slot, torch.Tensor]):
    """The f64 values of each slot, as a dense tensor of any shape."""

    def __init__(self) -> None:
        self.lent: set[Slot] = set()  # Results share these, so a write goes to a copy.

    def __missing__(self, slot: Slot) -> torch.Tensor:
        x, size = slot.initial, slot.size
        if x is None:
            row = torch.zeros(size, dtype=torch.float64)
        elif size > LARGE and x.dtype in NAMES and x.is_contiguous() and not x.is_neg():
            row = room([size])
            _core.convert(x.data_ptr(), NAMES[x.dtype], row.data_ptr(), "f64", size)
        else:
            row = x.to(torch.float64, copy=True)
        self[slot] = row
        return row

    def own(self, slot: Slot) -> torch.Tensor:
        """To write to."""
        if slot in self.lent:
            self[slot] = self[slot].clone()
            self.lent.remove(slot)
        return self[slot]

    def spare(self, places: Sequence["Place"]) -> None:
        """Drops the huge inputs that a step has read whole."""
        for x in places:
            slot = x.slot
            if slot.size > HUGE and slot.writer < 0 and slot.is_exact and x.is_whole():
                self.pop(slot, None)


@dataclass(unsafe_hash=True, slots=True)  # Freezing it would triple the cost of making one.
class Place:
    slot: Slot
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    is_conjugate: bool = False
    is_negative: bool = False

    @classmethod
    def of(cls, x: torch.Tensor, slot: Slot) -> "Place":
        return cls(slot, x.shape, x.stride(), x.storage_offset(), x.dtype, x.is_conj(), x.is_neg())

    def is_whole(self) -> bool:
        return extent(self.shape, self.strides) == (self.slot.size, self.slot.size)

    def stored(self, row: torch.Tensor) -> torch.Tensor:
        if self.dtype.is_complex:
            row = torch.view_as_complex(flat(row)[: row.numel() // 2 * 2].view(-1, 2))
        elif row.shape == self.shape and row.stride() == self.strides and not self.offset:
            return row
        return row.as_strided(self.shape, self.strides, self.offset)

    def signed(self, x: torch.Tensor) -> torch.Tensor:
        x = x.conj_physical() if self.is_conjugate else x
        return -x if self.is_negative else x

    def read(self, values: Values) -> torch.Tensor:
        x = self.stored(values[self.slot])
        return self.signed(x) if self.is_conjugate or self.is_negative else x

    def write(self, values: Values, x: torch.Tensor) -> None:
        """`x` is dense, and may become the slot."""
        slot = self.slot
        if x.numel() == slot.size and x.stride() == self.strides and not self.dtype.is_complex:
            values[slot] = -x if self.is_negative else x
            return
        self.stored(values.own(slot)).copy_(self.signed(x))

    def round_into(self, real: torch.Tensor, x: torch.Tensor) -> None:
        """`real` lies at this place, and `x` is dense."""
        is_plain = self.dtype in NAMES and real.is_cpu and not self.is_negative
        if is_plain and x.stride() == self.strides:
            _core.convert(x.data_ptr(), "f64", real.data_ptr(), NAMES[self.dtype], x.numel())
        else:
            as_stored(real).copy_(self.signed(x))

    def agrees(self, real: torch.Tensor, values: Values) -> bool:
        """Whether its values round to those of the tensor that lies there."""
        count, span = extent(self.shape, self.strides)
        is_near = span <= min(4 * count, self.slot.size - self.offset)
        if self.dtype in NAMES and is_near and real.is_cpu:  # With any gaps.
            wide = values[self.slot].data_ptr() + 8 * self.offset
            if _core.rounds_to(wide, real.data_ptr(), NAMES[self.dtype], span):
                return True
        real, rounded = as_stored(real).cpu(), self.stored(values[self.slot]).to(self.dtype)
        if real.itemsize == 1:
            real, rounded = real.float(), rounded.float()
        return torch.equal(real, rounded) or bool(((real == rounded) | (real != real)).all())
