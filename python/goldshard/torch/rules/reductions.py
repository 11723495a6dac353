"""Sums over axes, matrix products, and sums that are scattered."""

from collections.abc import Callable
from functools import partial
from math import inf, nan, prod

import torch

from goldshard import _core
from goldshard._arrays import dtype_name
from goldshard._core import Bounded, function
from goldshard.torch import fields
from goldshard.torch.calls import aten
from goldshard.torch.fields import exact, places, square, total, value_of, viewed, with_errors
from goldshard.torch.rules.step import Rule, Step

LONGEST_CUMSUM = 4096  # Its formula is a product with a square matrix.


def axes(s: Step) -> list[int]:
    return fields.axes_of(s.arg("dim"), s.arg("self").ndim)


def count(s: Step) -> float:
    return float(prod(s.arg("self").shape[axis] for axis in axes(s)))


def add_up(s: Step) -> Bounded:
    return total(s.operand("self"), axes(s), s.accumulator)


def largest(x: Bounded, over: list[int]) -> Bounded:
    rows = fields.as_rows(x, over)
    chosen = value_of(rows).argmax(1, keepdim=True)
    return viewed(rows, lambda field: field.gather(1, chosen)).reshape(
        fields.reduced_shape(x, over)
    )


def extreme(s: Step) -> Bounded:
    return largest(s["self"], axes(s)) if "max" in s.call.name else -largest(-s["self"], axes(s))


def moments(x: Bounded, over: list[int]) -> tuple[Bounded, Bounded]:
    """Mean and variance. Deviations add up to 0, so the mean's error counts as its square."""
    mean = fields.mean(x, over)
    deviations = with_errors(x - _core.exactly(mean), fields.rounding_of(x))
    return mean, fields.mean(square(deviations), over) + square(_core.error_of(mean))


def spread(s: Step) -> list[Bounded | None]:
    mean, variance = moments(s["self"], axes(s))
    freedom = count(s) - s.arg("correction", s.arg("unbiased", 1))
    variance = variance * (count(s) / freedom if freedom > 0 else nan)
    return [function("sqrt", variance) if "std" in s.call.name else variance, mean]


def vector_norm(s: Step) -> Bounded:
    sizes, order = function("abs", s["self"]), float(s.arg("ord", s.arg("p", 2)))
    if order == 0:
        raise s.call.refuse("it counts the elements that are not zero")
    if abs(order) == inf:
        return largest(sizes, axes(s)) if order > 0 else -largest(-sizes, axes(s))
    if order == 2:
        return function("sqrt", total(square(sizes), axes(s)))
    return _core.power(total(_core.power(sizes, exact(order)), axes(s)), Bounded(1 / order))


def softmax(s: Step) -> Bounded:
    x, dim = s["self"].reshape(s.arg("self").shape or [1]), s.arg("dim")
    shares = viewed(
        _core.softmax(viewed(x, lambda t: t.movedim(dim, -1))), lambda t: t.movedim(-1, dim)
    )
    if s.call.name == "_safe_softmax":
        return shares
    return _core.choose(exact(value_of(x).amax(dim, keepdim=True) == -inf), exact(nan), shares)


def log_sum(s: Step) -> tuple[Bounded, Bounded]:
    """The maximum, which has no error since any shift would do, and the rest of log Σ exp."""
    top = exact(value_of(largest(s["self"], axes(s))).nan_to_num(nan, 0, 0))
    powers = s.keep(function("exp", s.keep(s["self"] - top)))
    return top, s.keep(function("log", s.keep(total(powers, axes(s)))))


def log_softmax(s: Step) -> Bounded:
    top, rest = log_sum(s)
    result = with_errors(s.keep(s["self"] - top) - rest, fields.rounding_of(top + rest))
    return _core.offset_by(result, top + rest, dtype_name(s.dtype))


def log_sum_exp(s: Step) -> Bounded:
    top, rest = log_sum(s)
    return top + rest


def running_sum(s: Step) -> Bounded:
    shape, dim = s.arg("self").shape or [1], s.arg("dim")
    if shape[dim] > LONGEST_CUMSUM:
        raise s.call.refuse(f"its axis is longer than {LONGEST_CUMSUM}")
    x = viewed(s.operand("self").reshape(shape), lambda t: t.movedim(dim, -1))
    ones = torch.ones(shape[dim], shape[dim], device="cpu").triu()
    sums = s.product(x.reshape([-1, shape[dim]]), exact(ones)).reshape(x.shape)
    return viewed(sums, lambda t: t.movedim(-1, dim))


def product(s: Step) -> Bounded:
    """Of the last two tensors. If there are three, the first is added."""
    *added, a, b = (key for key, value in s.call.args.items() if isinstance(value, torch.Tensor))
    left = s[a] if len(s[a].shape) > 1 else s[a].reshape([1, -1])
    right = s[b] if len(s[b].shape) > 1 else s[b].reshape([-1, 1])
    result = s.times("alpha", s.product(left, right).reshape(s.call.results[0].shape))
    if not added or s.arg("beta") == 0:
        return result
    return _core.written(result, dtype_name(s.dtype)) + s.times("beta", s["self"])


def added_to_self(s: Step, terms: Bounded, targets: torch.Tensor) -> Bounded:
    shape = s.arg("self").shape
    both = zip(fields.fields_of(s["self"]), fields.fields_of(terms), strict=True)
    joined = fields.from_fields([torch.cat([a.flatten(), b.flatten()]) for a, b in both])
    return s.scattered(joined, torch.cat([places(shape).flatten(), targets.flatten()]), shape)


def index_put(s: Step) -> Bounded:
    indices = [None if each is None else each.cpu() for each in s.arg("indices")]
    targets = aten.index(places(s.arg("self").shape), indices)
    values = s["values"]
    fits = s.fits(values, targets)
    return added_to_self(s, values if fits else values.broadcast(targets.shape), targets)


def index_add(s: Step) -> Bounded:
    targets = places(s.arg("self").shape).index_select(s.arg("dim"), s.arg("index").cpu())
    return added_to_self(s, s.times("alpha", s["source"]), targets)


def scatter_add(s: Step) -> Bounded:
    index = s.arg("index").cpu()
    if not s.has("src") or s.arg("reduce", "add") != "add":
        raise s.call.refuse()
    terms = viewed(s["src"], lambda t: t[tuple(map(slice, index.shape[: t.ndim]))])
    return added_to_self(s, terms, places(s.arg("self").shape).gather(s.arg("dim"), index))


def embedding_backward(s: Step) -> Bounded:
    ids, shape = s.arg("indices").cpu().long().reshape(-1, 1), s.call.results[0].shape
    terms = s["grad_output"].reshape([-1, shape[1]])
    if s.arg("scale_grad_by_freq"):
        terms = s.keep(terms / s.keep(exact(ids.flatten().bincount()[ids])))
    targets = (ids * shape[1] + places(shape[1:])).masked_fill(ids == s.arg("padding_idx"), -1)
    return s.scattered(terms, targets, shape)


def undo(move: Callable[[Step, torch.Tensor], torch.Tensor], s: Step) -> Bounded:
    """The backward of a move, which adds each gradient where its element came from."""
    shape = s.call.results[0].shape
    gradient = next(iter(s.call.args))
    return s.scattered(s[gradient], move(s, places(shape).double() + 1).long() - 1, shape)


def forward_of(s: Step, x: torch.Tensor) -> torch.Tensor:
    """For the ops whose backward has the same arguments, after the gradient."""
    rest = [v for key, v in s.call.args.items() if key not in ("grad_output", "self", "input_size")]
    return getattr(aten, s.call.name.removesuffix("_backward"))(x, *rest)


def pooled(s: Step, x: torch.Tensor) -> torch.Tensor:
    first = -3 if "3d" in s.call.name else -2
    return x.flatten(first).gather(-1, s.arg("indices").cpu().flatten(first))


def unfolded(s: Step, x: torch.Tensor) -> torch.Tensor:
    if s.call.name == "col2im":
        return aten.im2col(x, *list(s.call.args.values())[2:])
    return x.unfold(s.arg("dim"), s.arg("size"), s.arg("step"))


RULES: dict[str, Rule] = {
    "sum": add_up,
    "mean": lambda s: s.keep(add_up(s)) / count(s),
    **dict.fromkeys(("amax", "amin", "max", "min"), extreme),
    **dict.fromkeys(("var", "var_mean", "std", "std_mean"), spread),
    **dict.fromkeys(("linalg_vector_norm", "norm"), vector_norm),
    **dict.fromkeys(("_softmax", "_safe_softmax"), softmax),
    "_log_softmax": log_softmax,
    "logsumexp": log_sum_exp,
    "cumsum": running_sum,
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"), product),
    **dict.fromkeys(("index_put", "_index_put_impl", "_unsafe_index_put"), index_put),
    "index_add": index_add,
    **dict.fromkeys(("scatter_add", "scatter"), scatter_add),
    "embedding_dense_backward": embedding_backward,
    **dict.fromkeys(("col2im", "unfold_backward"), partial(undo, unfolded)),
    **{
        f"{kind}{n}d_backward": partial(undo, forward_of)
        for kind in (
            "reflection_pad",
            "replication_pad",
            "upsample_nearest",
            "_upsample_nearest_exact",
        )
        for n in (1, 2, 3)
    },
    **{
        form.format(n): partial(undo, pooled)
        for form in ("max_pool{}d_with_indices_backward", "adaptive_max_pool{}d_backward")
        for n in (2, 3)
    },
}
