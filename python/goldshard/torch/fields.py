"""`Bounded` values from tensors, and moved about as tensors are."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod

import torch

from goldshard import _core
from goldshard._arrays import to_tensor, to_torch
from goldshard._core import Bounded


def exact(x: torch.Tensor | float) -> Bounded:
    tensor = (
        x if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=torch.float64, device="cpu")
    )
    return Bounded(to_tensor(tensor))


def fields_of(x: Bounded) -> list[torch.Tensor]:
    """The true values, and then the four kinds of error. Nobody may write to them."""
    return [to_torch(field, copy=False) for field in x.fields()]


def value_of(x: Bounded) -> torch.Tensor:
    return to_torch(x.fields()[0], copy=False)


def from_fields(fields: Sequence[torch.Tensor]) -> Bounded:
    return Bounded([to_tensor(field) for field in fields])


def viewed(x: Bounded, move: Callable[[torch.Tensor], torch.Tensor]) -> Bounded:
    """After something that only moves elements, or pads them with zeros."""
    if x.is_exact:
        return exact(move(value_of(x)))
    return from_fields([move(field) for field in fields_of(x)])


def with_errors(x: Bounded, *others: Bounded) -> Bounded:
    return reduce(_core.with_errors, others, x)


def rounding_of(x: Bounded) -> Bounded:
    """The error of one f32 operation whose result is as large as `x`."""
    return _core.exactly(x) * 1.0


def square(x: Bounded) -> Bounded:
    return _core.function("square", x)


def axes_of(dims: int | Sequence[int] | None, ndim: int) -> list[int]:
    """None, or none at all, means all."""
    dims = [dims] if isinstance(dims, int) else dims or range(ndim)
    return sorted(dim % ndim for dim in dims) if ndim else []


def as_rows(x: Bounded, axes: Sequence[int]) -> Bounded:
    """[the other axes, those axes]"""
    order = [axis for axis in range(len(x.shape)) if axis not in axes] + list(axes)
    moved = x if order == sorted(order) else viewed(x, lambda t: t.permute(order))
    return moved.reshape([-1, prod(x.shape[axis] for axis in axes)])


def reduced_shape(x: Bounded, axes: Sequence[int]) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(x.shape)]


def total(x: Bounded, axes: Sequence[int], accumulator: str = "f32") -> Bounded:
    """The sum over `axes`, which stay, with size 1."""
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    if len(x.shape) - 1 in others:  # Rows stay rows, and keep what they share.
        return _core.total(as_rows(x, others), 0, accumulator).reshape(reduced_shape(x, axes))
    return _core.total(as_rows(x, axes), 1, accumulator).reshape(reduced_shape(x, axes))


def mean(x: Bounded, axes: Sequence[int]) -> Bounded:
    return total(x, axes) / float(prod(x.shape[axis] for axis in axes))


def places(shape: Sequence[int]) -> torch.Tensor:
    """Each element's row-major index."""
    return torch.arange(prod(shape), device="cpu").view(tuple(shape))
