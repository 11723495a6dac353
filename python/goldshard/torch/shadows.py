"""The true values and errors that stand beside real tensors."""

from weakref import WeakKeyDictionary

import torch

from goldshard._core import Bounded
from goldshard.torch.calls import UnsupportedError
from goldshard.torch.fields import exact, fields_of, from_fields, viewed


class Shadows:
    """One for each storage, so that views and writes in place need no rules.

    A tensor without one is exact.
    """

    def __init__(self) -> None:
        self.by_storage: WeakKeyDictionary[object, tuple[torch.dtype, Bounded]]
        self.by_storage = WeakKeyDictionary()

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self.by_storage

    def count(self) -> int:
        """Of the values that it holds."""
        return sum(whole.shape[0] for _, whole in self.by_storage.values())

    def read(self, tensor: torch.Tensor) -> Bounded:
        if tensor not in self:
            return exact(tensor)
        dtype, whole = self.by_storage[tensor.untyped_storage()]
        if dtype != tensor.dtype:
            raise UnsupportedError("cannot carry errors through aten.view to another dtype")
        if tensor.is_contiguous() and [tensor.numel()] == whole.shape:
            return whole.reshape(tensor.shape)
        strides, offset = tensor.stride(), tensor.storage_offset()
        distinct = [
            n if stride else min(n, 1) for n, stride in zip(tensor.shape, strides, strict=True)
        ]
        part = viewed(whole, lambda field: field.as_strided(distinct, strides, offset))
        return part.broadcast(tensor.shape)

    def write(self, tensor: torch.Tensor, value: Bounded | None) -> None:
        """None says that the tensor's own values are exact."""
        if value is None and tensor not in self:
            return
        storage = tensor.untyped_storage()
        size = storage.nbytes() // tensor.element_size()
        value = exact(tensor) if value is None else value
        if not tensor.is_contiguous() or tensor.numel() != size:
            fields = [
                each.clone() for each in fields_of(self.read(tensor.as_strided([size], [1], 0)))
            ]
            for whole, part in zip(fields, fields_of(value), strict=True):
                whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(part)
            value = from_fields(fields)
        self.by_storage[storage] = (tensor.dtype, value.reshape([size]))

    def clone(self, tensor: torch.Tensor) -> torch.Tensor:
        copy = tensor.clone(memory_format=torch.contiguous_format)
        self.write(copy, self.read(tensor) if tensor in self else None)
        return copy
