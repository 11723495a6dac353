"""A user's ordinary inputs made hard: other values, other strides, and NaNs around them."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from math import inf

import torch

from goldshard import _core
from goldshard._arrays import to_tensor, to_torch
from goldshard.torch.memory import MARGIN
from goldshard.torch.runs import copied

FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
LAYOUTS = ["as_made", "transposed", "padded_rows", "every_other", "unaligned"]


def is_plain(x: object) -> bool:
    kinds = torch.Tensor, torch.nn.Parameter
    return isinstance(x, torch.Tensor) and type(x) in kinds and x.layout == torch.strided


def _has_form(x: torch.Tensor) -> bool:
    """Whether its rows are normalized, or hold each value twice as a rotary table's do."""
    if x.ndim == 0 or x.shape[-1] < 2:
        return False
    twins = x.chunk(2, -1), (x[..., ::2], x[..., 1::2])
    totals = (f(x.double()).sum(-1) for f in (torch.clone, torch.square, torch.exp))
    return any(torch.equal(*each) for each in twins) or any(
        (total - 1).abs().max() < 8 * max(torch.finfo(x.dtype).eps, 1e-5) for total in totals
    )


def _are_distinct(ids: torch.Tensor) -> bool:
    """Negative ones are padding."""
    return bool(ids[ids >= 0].unique().numel() == (ids >= 0).sum())


def _kinds_of_mask(examples: Sequence[torch.Tensor]) -> list[str]:
    """A fixed mask, such as a causal one, has none. In one of lengths, a row changes only once."""
    if all(torch.equal(x, examples[0]) for x in examples):
        return []
    has_lengths = all(x.diff().sum(-1).max() <= 1 for x in examples)
    return ["false_rows", "true_rows", *([] if has_lengths else ["false_start", "true_start"])]


@dataclass(frozen=True)
class Values:
    """The kinds of values that an input may be given, and the open interval of its floats."""

    kinds: Sequence[str] = ("normal",)
    least: float = -inf
    most: float = inf

    @classmethod
    def like(cls, examples: Sequence[torch.Tensor], axes: Sequence[Container[int]]) -> "Values":
        """What all the examples have in common is taken to be required of the input.

        `axes` has the sizes of all the inputs that were made with each example.
        """
        pairs = [
            (x.detach().cpu(), own) for x, own in zip(examples, axes, strict=True) if x.numel()
        ]
        dtype = examples[0].dtype
        if not pairs or dtype not in (*FLOATS, torch.int32, torch.int64, torch.bool):
            return cls()
        examples = [x for x, _ in pairs]
        values = torch.cat([x.double().flatten() for x in examples])
        least, most = values.min().item(), values.max().item()
        if dtype in FLOATS:
            if least == most:
                return cls(["normal", "varied"][: 1 + (examples[0].numel() > 1)])
            bounds = (0, 1 if most <= 1 else inf) if least >= 0 else (-inf, 0 if most <= 0 else inf)
            return cls() if all(map(_has_form, examples)) else cls(_core.kinds_of_floats, *bounds)
        if examples[0].ndim == 0:
            return cls()
        if dtype == torch.bool:
            return cls(["normal", *_kinds_of_mask(examples)])
        if all(x.ndim == 1 and x.sum().item() in own for x, own in pairs):
            return cls(["normal", "empty_counts"])
        if least == most:
            return cls()
        if all(
            x.ndim == 1 and x.equal(x.sort().values) and x[-1].item() in own for x, own in pairs
        ):
            return cls(["normal", "empty_groups"])
        # A permutation or a table of pages must not repeat a value, nor a top-k within a row.
        if all(_are_distinct(x) for x in examples):
            return cls()
        are_choices = all(
            x.ndim > 1 and all(map(_are_distinct, x.flatten(0, -2))) for x in examples
        )
        return cls(["normal", "repeated", "ends"][: 3 - are_choices], 0 if least == 0 else -inf)

    def of(self, x: torch.Tensor, kind: str, seed: int) -> torch.Tensor:
        if kind == "normal":
            return x.detach()
        if kind == "empty_counts":
            return self.of(x.cumsum(0), "empty_groups", seed).diff(prepend=x.new_zeros(1)).to(x)
        return to_torch(_core.hardened(to_tensor(x), kind, seed, self.least, self.most)).to(x)


def _strides(x: torch.Tensor, layout: str) -> list[int]:
    if layout in ("as_made", "unaligned"):
        return list(x.stride())
    order = list(reversed(range(x.ndim)))
    if layout == "transposed":
        order[:2] = order[:2][::-1]
    strides, step = [0] * x.ndim, 2 if layout == "every_other" else 1
    for axis in order:
        strides[axis] = step
        step *= x.shape[axis] + (16 if layout == "padded_rows" and axis == order[0] else 0)
    return strides


def placed(values: torch.Tensor, made: torch.Tensor, layout: str) -> torch.Tensor:
    """`values` in the place of the input that was `made`, in memory that is otherwise NaN."""
    strides = _strides(made, layout)
    overlaps = any(size > 1 and not step for size, step in zip(made.shape, strides, strict=True))
    if overlaps or not made.numel() or made.is_conj():
        return made
    span = 1 + sum((size - 1) * step for size, step in zip(made.shape, strides, strict=True))
    if layout == "as_made" and made.untyped_storage().nbytes() > span * made.itemsize:
        # It is a view, and the kernel may rely on what lies beside it.
        return copied(made.detach()).copy_(values).requires_grad_(made.requires_grad)
    # An integer out of range could crash the process, so zeros lie around those.
    poison = 0xFF if made.is_floating_point() or made.is_complex() else 0
    size = 2 * MARGIN + span * made.itemsize
    memory = torch.full([size], poison, dtype=torch.uint8, device=made.device).view(made.dtype)
    x = memory.as_strided(made.shape, strides, MARGIN // made.itemsize + (layout == "unaligned"))
    return x.copy_(values).detach().requires_grad_(made.requires_grad)
