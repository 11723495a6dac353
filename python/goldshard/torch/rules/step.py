"""What a rule is given."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from goldshard import _core
from goldshard._arrays import dtype_name, to_tensor
from goldshard._core import Bounded
from goldshard.torch.calls import Call
from goldshard.torch.fields import exact


@dataclass(frozen=True)
class Step:
    """`step["self"]` is an argument with its errors, and `step.arg("dim")` one as it was given."""

    call: Call
    read: Callable[[torch.Tensor], Bounded]
    narrow: str | None  # What a careless kernel computes in: a 16-bit dtype, or "tf32".
    allow: frozenset[str]  # The causes that the user accepts,
    half: str  # and the 16-bit dtype that they are about.

    def arg(self, name: str, default: Any = None) -> Any:
        value = self.call.args.get(name)
        return default if value is None else value

    def has(self, name: str) -> bool:
        return self.arg(name) is not None

    def __getitem__(self, name: str) -> Bounded:
        value = self.arg(name)
        return self.read(value) if isinstance(value, torch.Tensor) else self.constant(value)

    @property
    def dtype(self) -> torch.dtype:
        """Of the first result, or of the operands if they are compared."""
        dtype = self.call.outputs()[0].dtype
        if dtype == torch.bool and self.has("other"):
            return torch.result_type(self.arg("self"), self.arg("other"))
        return dtype

    def constant(self, value: float) -> Bounded:
        """Kernels may hold it in the result's dtype."""
        if not self.dtype.is_floating_point:
            return exact(float(value))
        return _core.held_as(float(value), self.steps if self.narrow else dtype_name(self.dtype))

    def operand(self, name: str) -> Bounded:
        """An argument, once it has been cast to the result's dtype."""
        value, dtype = self.arg(name), self.dtype
        if not isinstance(value, torch.Tensor) or value.dtype in (dtype, torch.bool):
            return self[name]
        if value.is_floating_point() and value.element_size() < dtype.itemsize:
            return self[name]
        return _core.written(self[name], dtype_name(dtype))

    def times(self, name: str, x: Bounded) -> Bounded:
        """By a factor such as `alpha`, which is usually 1."""
        factor = self.arg(name, 1)
        return (
            x if not isinstance(factor, torch.Tensor) and factor == 1 else self.keep(x * self[name])
        )

    @property
    def steps(self) -> str:
        return self.narrow if self.narrow in ("bf16", "f16") else "f32"

    @property
    def accumulator(self) -> str:
        return self.half if "narrow-accumulator" in self.allow else self.steps

    def keep(self, x: Bounded) -> Bounded:
        """An inner step, which only a careless kernel stores."""
        return x if self.steps == "f32" else _core.written(x, self.steps)

    def product(self, a: Bounded, b: Bounded, parts: int = 2) -> Bounded:
        """A careless kernel adds so many rounded `parts`."""
        if self.dtype == torch.float32 and "narrow-operands" in self.allow:
            a, b = _core.written(a, self.half), _core.written(b, self.half)
        elif self.dtype == torch.float32 and (self.narrow == "tf32" or "tf32" in self.allow):
            a, b = _core.as_tf32(a), _core.as_tf32(b)
        if "narrow-accumulator" in self.allow:  # A running sum has a third of the mean square.
            parts = max(parts, a.shape[-1] // 3)
        if self.accumulator == "f32":
            return _core.product(a, b)
        return _core.product_in_parts(a, b, self.accumulator, parts)

    def scattered(self, terms: Bounded, targets: torch.Tensor, shape: Any) -> Bounded:
        """Each term is added at its row-major index in `targets`, unless that is -1."""
        return _core.scatter_sum(terms, to_tensor(targets), shape, self.accumulator)

    @staticmethod
    def fits(value: Bounded, tensor: torch.Tensor) -> bool:
        return bool(prod(value.shape) == tensor.numel())


# It gives each result before its last rounding, in any shape that fits or broadcasts. A result that
# means nothing is None.
Rule = Callable[[Step], Bounded | list[Bounded | None]]
