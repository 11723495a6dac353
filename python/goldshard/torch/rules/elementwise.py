"""Arithmetic, functions, comparisons and casts."""

from collections.abc import Callable
from functools import partial
from math import prod

import torch

from goldshard import _core
from goldshard._arrays import dtype_name
from goldshard._core import Bounded, choose, exceeds, maximum
from goldshard.torch.fields import exact, square, value_of, with_errors
from goldshard.torch.rules.step import Rule, Step

ZERO, ONE = exact(0.0), exact(1.0)


def minimum(a: Bounded, b: Bounded) -> Bounded:
    return -maximum(-a, -b)


def opposite(truth: Bounded) -> Bounded:
    return choose(truth, ZERO, ONE)


def whole(x: Bounded, rounding: Callable[[torch.Tensor], torch.Tensor]) -> Bounded:
    """Rounded to an integer, which may be the next one if `x` is near the edge."""
    value = value_of(x)
    edge = value.floor() + 0.5 if rounding is torch.round else value.round()
    return with_errors(exact(rounding(value)), exceeds(x, exact(edge)), x)


def add(s: Step) -> Bounded:
    first, second = ("other", "self") if s.call.name == "rsub" else ("self", "other")
    a, b = s.operand(first), s.times("alpha", s.operand(second))
    result = a + b if s.call.name == "add" else a - b
    constants = [x for x in (a, b) if prod(x.shape) == 1 < prod(result.shape)]
    return _core.offset_by(result, constants[0], dtype_name(s.dtype)) if constants else result


def multiply(s: Step) -> Bounded:
    if s.arg("self") is s.arg("other"):
        return square(s["self"])
    return s.operand("self") * s.operand("other")


def divide(s: Step) -> Bounded:
    quotient = s.operand("self") / s.operand("other")
    if not s.has("rounding_mode"):
        return quotient
    stored = _core.written(quotient, dtype_name(s.dtype))
    return whole(stored, getattr(torch, s.arg("rounding_mode")))


def power(s: Step) -> Bounded:
    if not isinstance(s.arg("exponent"), torch.Tensor) and s.arg("exponent") == 2:
        return square(s.operand("self"))
    return s.keep(_core.power(s.operand("self"), s.operand("exponent")))


def interpolate(s: Step) -> Bounded:
    """Kernels start from whichever end is nearer, and then take the weight from 1."""
    start, end, weight = s["self"], s["end"], s["weight"]
    gap = s.keep(end - start)
    from_end = _core.exactly(gap) * (ONE - _core.exactly(weight))
    near_end = exact(value_of(weight).abs() >= 0.5)
    return with_errors(start + s.keep(weight * gap), choose(near_end, from_end, ZERO))


def clamp(s: Step) -> Bounded:
    x = s.operand("self")
    x = maximum(x, s.operand("min")) if s.has("min") else x
    return minimum(x, s.operand("max")) if s.has("max") else x


def sign(s: Step) -> Bounded:
    return choose(exceeds(s["self"], ZERO), ONE, -exceeds(ZERO, s["self"]))


def cast(s: Step) -> Bounded:
    name = "src" if s.has("src") else "self"
    if s.dtype.is_floating_point:
        return s.operand(name)
    return whole(s[name], torch.trunc) if s.arg(name).is_floating_point() else s[name]


def dropout(s: Step) -> list[Bounded | None]:
    """On the mask that the kernel drew."""
    factor = 1 / (1 - s.arg("p")) if s.arg("p") < 1 else 0
    kept = s["input"] * s.constant(factor if s.arg("train", True) else 1)
    return [choose(exact(s.call.results[1]), kept, ZERO), None]


def truth(s: Step, name: str) -> Bounded:
    if s.arg(name).dtype == torch.bool:
        return s[name]
    return exceeds(_core.function("abs", s[name]), ZERO)


def function(name: str, s: Step) -> Bounded:
    return _core.function(name, s["self"])


def to_whole(rounding: Callable[[torch.Tensor], torch.Tensor], s: Step) -> Bounded:
    if s.arg("decimals"):
        raise s.call.refuse("it rounds to decimals")
    return whole(s["self"], rounding)


COMPARISONS: dict[str, Rule] = {
    "gt": lambda s: exceeds(s.operand("self"), s.operand("other")),
    "lt": lambda s: exceeds(s.operand("other"), s.operand("self")),
    "le": lambda s: opposite(exceeds(s.operand("self"), s.operand("other"))),
    "ge": lambda s: opposite(exceeds(s.operand("other"), s.operand("self"))),
    "logical_not": lambda s: opposite(truth(s, "self")),
    "logical_and": lambda s: choose(truth(s, "self"), truth(s, "other"), ZERO),
    "logical_or": lambda s: choose(truth(s, "self"), ONE, truth(s, "other")),
}


def on_booleans(rule: Rule, s: Step) -> Bounded | list[Bounded | None]:
    if any(each.dtype != torch.bool for each in s.call.inputs()):
        raise s.call.refuse("it works on the bits of rounded values")
    return rule(s)


COMPARISONS |= {
    f"bitwise_{word}": partial(on_booleans, COMPARISONS[f"logical_{word}"])
    for word in ("not", "and", "or")
}
SELECTIONS: dict[str, Rule] = {
    "neg": lambda s: -s["self"],
    "abs": partial(function, "abs"),
    "relu": lambda s: maximum(s["self"], ZERO),
    "maximum": lambda s: maximum(s.operand("self"), s.operand("other")),
    "minimum": lambda s: minimum(s.operand("self"), s.operand("other")),
    "where": lambda s: choose(s["condition"], s.operand("self"), s.operand("other")),
    "masked_fill": lambda s: choose(s["mask"], s.operand("value"), s["self"]),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), clamp),
    **dict.fromkeys(("sign", "sgn"), sign),
    **dict.fromkeys(("_to_copy", "copy"), cast),
    **{
        name: partial(to_whole, getattr(torch, name))
        for name in ("floor", "ceil", "round", "trunc")
    },
}
RULES: dict[str, Rule] = {
    **{name: partial(function, name) for name in _core.function_names},
    **dict.fromkeys(("add", "sub", "rsub"), add),
    "mul": multiply,
    "div": divide,
    "reciprocal": lambda s: ONE / s["self"],
    "pow": power,
    "lerp": interpolate,
    "native_dropout": dropout,
    **SELECTIONS,
    **COMPARISONS,
}
LOGICAL = set(COMPARISONS)
UNROUNDED = {*SELECTIONS, *COMPARISONS}
