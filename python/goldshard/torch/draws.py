"""A random draw has no right value, but it must be written, in range and not too improbable."""

from collections.abc import Callable
from math import inf, log, nan
from typing import Any

import torch

from goldshard.torch.calls import Call, words

# In place, they fill their first argument without reading it.
FILLS = words("bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ uniform_")
# They draw, and compute nothing else.
DRAWS = words("""
    _sample_dirichlet _standard_gamma bernoulli binomial cauchy exponential geometric log_normal
    multinomial normal poisson rand rand_like randint randint_like randn randn_like random randperm
    uniform
""")
# Of a share, for the coarse grid of a 16-bit draw.
SLACK = 0.02


def is_draw(call: Call) -> bool:
    return call.name in DRAWS


def prepare(op: Any, given: list[torch.Tensor]) -> None:
    """Lets it show if a draw in place leaves elements as they were."""
    if op._opname in FILLS and len(given) == 1 and given[0].is_floating_point():
        given[0].data.fill_(nan)


def _is_improbable(hits: torch.Tensor, chance: float, slack: float = 0) -> bool:
    """By Chernoff's bound, whether a right kernel would give such a share once in 10¹⁰ calls."""
    share = hits.double().mean().item()
    chance = min(max(share, chance - slack), chance + slack)
    pairs = ((share, chance), (1 - share, 1 - chance))
    divergence = sum(a * (log(a / b) if b > 0 else inf) for a, b in pairs if a > 0)
    return bool(hits.numel() * divergence > 23)


def _law(call: Call, x: torch.Tensor) -> tuple[Any, Any, Callable[[float], Any] | None]:
    """The least and the largest value, and the quantiles if they are known."""

    def arg(*names: str, default: Any = None) -> Any:
        found = next((call.args[key] for key in names if call.args.get(key) is not None), default)
        return found.double() if isinstance(found, torch.Tensor) else found

    name = call.name.removesuffix("_like")
    if name in ("normal", "randn"):
        mean, std = arg("mean", default=0), arg("std", default=1)
        return -inf, inf, lambda p: mean + std * torch.special.ndtri(torch.tensor(p)).item()
    if name in ("uniform", "rand"):
        low, high = arg("from", default=0), arg("to", default=1)
        return low, high, lambda p: low + p * (high - low)
    if name in ("randint", "random") and arg("high", "to") is not None:
        low, high = arg("low", "from", default=0), arg("high", "to")
        return low, high - 1, lambda p: low + p * (high - low) - 0.5
    if name == "exponential":
        return 0, inf, lambda p: -log(1 - p) / arg("lambd")
    if name in ("multinomial", "randperm"):
        return 0, (x.numel() if name == "randperm" else call.args["self"].shape[-1]) - 1, None
    return -inf if name in ("cauchy", "random") else 0, inf, None


def problem_with(call: Call) -> str | None:
    """What is wrong with a draw on the CPU, or with the mask that fused dropout drew."""
    if call.name == "native_dropout":
        x, chance = call.results[1], 1 - call.args["p"] if call.args["train"] is not False else 1
    else:
        x, chance = call.outputs()[0], call.args.get("p", call.args.get("self"))
    if x.numel() == 0 or not all(each.isfinite().all() for each in _parameters(call)):
        return None
    if x.cfloat().isnan().any():
        return "Some of its elements are NaN, or were never written."
    if x.is_complex():
        return None
    values = x.double()
    if call.name in ("bernoulli", "native_dropout"):
        chance = torch.as_tensor(chance, dtype=torch.float64).mean().item()
        if ((values != 0) & (values != 1)).any():
            return "It has other values than 0 and 1."
        if _is_improbable(values, chance, SLACK if 0 < chance < 1 else 0):
            return f"It is 1 in {values.mean():.1%} of its places, where {chance:.1%} are expected."
        return None

    def stored(edge: Any) -> torch.Tensor:
        edge = torch.as_tensor(edge, dtype=torch.float64)
        return edge.to(x.dtype).double() if x.is_floating_point() else edge

    least, most, quantile = _law(call, x)
    if ((values < stored(least)) | (values > stored(most))).any():
        return f"It has values outside [{least}, {most}]."
    if call.name == "randperm" and not x.is_floating_point() and len(x.unique()) < len(x):
        return "It repeats a value."
    if quantile is None:
        return None
    # Unless the dtype is coarse beside the distribution, hardly two values are equal.
    is_fine = x.is_floating_point() and (stored(quantile(0.49)) != stored(quantile(0.51))).all()
    if is_fine and x.numel() >= 8 and values.min() == values.max():
        return "All its values are equal."
    reach = 0.5 if "int" in call.name or call.name == "random" else 0
    for p in (0.1, 0.3, 0.5, 0.7, 0.9):
        edge = stored(quantile(p))
        for hits, chance in ((values < edge - reach, p), (values > edge + reach, 1 - p)):
            if hits.double().mean() > chance and _is_improbable(hits, chance, SLACK):
                return "Its values are grossly improbable for its distribution."
    return None


def _parameters(call: Call) -> list[torch.Tensor]:
    is_filled = call.op._opname in FILLS or call.name.endswith("_like") or call.name == "uniform"
    tensors = {key: x for key, x in call.args.items() if isinstance(x, torch.Tensor)}
    return [x for key, x in tensors.items() if not (is_filled and key == "self")]
