"""Large calls in pieces, since a value and its errors in f64 take many times its memory."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from goldshard.torch import kinds
from goldshard.torch.calls import Call

BLOCK = 1 << 20  # Elements of a result. The operands of a product may have eight times as many.
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
ALONG_DIM = (
    "_softmax",
    "_safe_softmax",
    "_log_softmax",
    "_softmax_backward_data",
    "_log_softmax_backward_data",
)


def free_axes(call: Call, ndim: int) -> list[int]:
    """Axes of the result along which the call falls apart, counted from the end."""
    if call.name in ALONG_DIM:
        return [axis for axis in range(-ndim, 0) if (axis - call.args["dim"]) % ndim]
    if call.name == "nll_loss_backward":
        return [-2] if ndim == 2 else []
    is_pointwise = kinds.is_pointwise(call) or call.name.startswith("_fused_adam")
    return list(range(-ndim, 0)) if is_pointwise or call.name in PRODUCTS else []


def _cut(name: str, args: Mapping[str, Any], axis: int, begin: int, size: int) -> dict[str, Any]:
    axes: dict[str, int | None] = {}
    if name in PRODUCTS:
        *_, a, b = (key for key, value in args.items() if isinstance(value, torch.Tensor))
        axes = {a: None} if axis == -1 else {b: None} if axis == -2 else {}
    if name == "nll_loss_backward":
        axes = {"grad_output": -1, "target": -1}
    return {key: _part(x, axes.get(key, axis), begin, size) for key, x in args.items()}


def _part(x: Any, axis: int | None, begin: int, size: int) -> Any:
    spans = isinstance(x, torch.Tensor) and axis and x.ndim >= -axis and x.shape[axis] > 1
    return x.narrow(axis, begin, size) if spans else x


def pieces(
    name: str, args: dict[str, Any], out: torch.Tensor, axes: list[int], most: int
) -> Iterator[tuple[dict[str, Any], torch.Tensor]]:
    """The arguments for parts of `out` of at `most` so many elements, if those axes allow it."""
    if not axes or out.numel() <= most:
        yield args, out
        return
    length = out.shape[axes[0]]
    step = max(most * length // out.numel(), 1)
    for begin in range(0, length, step):
        part = axes[0], begin, min(step, length - begin)
        yield from pieces(name, _cut(name, args, *part), out.narrow(*part), axes[1:], most)


def _used_rows(call: Call) -> Call:
    """An embedding's gradient, with one row that stands for all that no token looked up."""
    used, ids = call.args["indices"].unique(return_inverse=True)
    gradient = call.results[0]
    others = gradient.index_fill(0, used.long(), 0).abs().amax(0, keepdim=True)
    padding = (used == call.args["padding_idx"]).nonzero()
    args = {
        "indices": ids,
        "num_weights": len(used) + 1,
        "padding_idx": int(padding) if len(padding) else -1,
    }
    return replace(call, args={**call.args, **args}, results=[torch.cat([gradient[used], others])])


def blocks(call: Call, place: tuple[slice, ...] = ()) -> Iterator[tuple[Call, str]]:
    """Each with words for where it lies, unless it is the whole."""
    result = call.outputs()[0]
    share = 8 if call.name in PRODUCTS else 1
    is_large = max([result.numel(), *(x.numel() // share for x in call.inputs())]) > BLOCK
    if is_large and call.name == "embedding_dense_backward":
        yield _used_rows(call), "the rows in use"
        return
    free = free_axes(call, result.ndim) if is_large else []
    axes = [axis for axis in free if result.shape[axis] > 1]
    if not axes:
        yield (
            call,
            f"the block [{', '.join(f'{s.start}:{s.stop}' for s in place)}]" if place else "",
        )
        return
    axis = max(axes, key=lambda each: result.shape[each])
    box = list(place or (slice(0, size) for size in result.shape))
    length, start = result.shape[axis], box[axis].start
    for begin, end in ((0, length // 2), (length // 2, length)):
        box[axis] = slice(start + begin, start + end)
        part = axis, begin, end - begin
        args, results = _cut(call.name, call.args, *part), [_part(x, *part) for x in call.results]
        yield from blocks(replace(call, args=args, results=results), tuple(box))
