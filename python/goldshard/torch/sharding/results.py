"""What the functions return, and how far from a dense result a rank's may be.

The tolerance is a multiple of what a replay with noise of f64's size changes in that result.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor

from goldshard import _core
from goldshard.torch.kinds import Kind
from goldshard.torch.noise import perturb
from goldshard.torch.sharding.recording import MASK, Recording
from goldshard.torch.tape import Replay, Result, Step, as_reals

EPSILON = 2.0**-52
# Another order of addition changes a tensor by up to some 2⁴ such units, and one rounding to f32
# by 2²⁸. This lies halfway.
MARGIN = 2.0**16
# A pass must show 20 bits of a result's typical value, however much the noise changes it.
LOOSEST = 2.0**-20
NAN = 2 * MASK
LARGE = 8192  # Values beyond it may be masks, and are not typical.


class Shaken(Replay):
    def store(self, step: Step | None, x: torch.Tensor, dtype: torch.dtype) -> None:
        self.seed = getattr(self, "seed", 0) + 1
        if step and step.kind is not Kind.MOVE and x.numel() and not step.decided:
            row = as_reals(x.as_strided([x.numel()], [1])).numpy()
            # A mask absorbs what is added to it. With noise, it would choose among a row of them.
            masks = row[at := np.abs(row) >= MASK]
            perturb(x, x, _core.Source.terms, "f64", 1, self.seed)
            row[at] = masks


def top(x: np.ndarray) -> float:
    """The largest magnitude that is not a mask's."""
    if (most := max(x.max(initial=0), -x.min(initial=0))) < MASK:
        return float(most)
    return float(np.abs(x).max(initial=0, where=np.abs(x) < MASK))


def _leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, x in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        if isinstance(x, Mapping | list | tuple):
            yield from _leaves(x, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", x


def collect(recording: Recording, returned: Any, who: str) -> dict[str, Result | None]:
    """Within the mode, since a DTensor is gathered. Ranks do that in the order of the names."""
    if not isinstance(returned, Mapping):
        raise _core.InputError(f"{who} must return a dict, not {type(returned).__name__}")
    flat = dict(_leaves(returned))
    results: dict[str, Result | None] = dict.fromkeys(flat)
    for key, x in sorted(flat.items(), key=lambda item: item[0]):
        x = x.detach().full_tensor() if isinstance(x, DTensor) else x
        x = x.wait() if isinstance(x, AsyncCollectiveTensor) else x
        if isinstance(x, Real | np.bool_):
            number = torch.tensor(float(x), dtype=torch.float64)
            results[key] = recording.numbers.get(float(x)) or Result(number, torch.float64)
        elif torch.is_tensor(x) and not x.is_meta:
            results[key] = recording.result(x)
        elif x is not None:
            kind = "a tensor without values" if torch.is_tensor(x) else type(x).__name__
            raise _core.InputError(
                f"{who} returned {kind} as {key!r}; give a tensor, a DTensor, a number or None"
            )
    return results


def finite(x: np.ndarray) -> np.ndarray:
    """With one value for all masks and infinities of a sign, and one for NaN."""
    is_plain = max(x.max(initial=0), -x.min(initial=0)) < MASK
    return x if is_plain else np.asarray(np.nan_to_num(np.clip(x, -MASK, MASK), nan=NAN))


@dataclass
class Expected:
    values: np.ndarray
    unit: float = 0.0
    typical: float = np.inf  # Of its values, or of the other results' if it is all noise.

    def tolerance(self, slack: float = 0) -> float:
        """That of a pass. With `slack`, it is what that many times the noise can explain."""
        if not slack:
            return min(MARGIN * self.unit, LOOSEST * self.typical)
        return max(MARGIN * self.unit, min(slack * self.unit, top(self.values) / 8))

    def excess(self, x: np.ndarray, truth: np.ndarray, near: float) -> float:
        """The largest error. A large element may be off by its own rounding beyond `near`."""
        errors = np.abs(x - truth)
        if errors.max() > near and self.unit:
            errors *= errors > MARGIN * EPSILON * np.abs(truth)
        return float(errors.max())


def _typical(x: np.ndarray, change: np.ndarray | None) -> float:
    step = x.size // 4096 | 1
    x = np.abs(x.reshape(-1)[::step])
    noise = 0 if change is None or not x.any() else np.median(change.reshape(-1)[::step][x > 0])
    x = x[(x > MARGIN * noise) & (x < MASK)]
    x = x[x < LARGE] if (x < LARGE).any() else x
    return float(np.quantile(x, 0.9)) if len(x) else 0.0


def expect(results: Mapping[str, Result | None]) -> dict[str, Expected]:
    """Where the dense run has None, as for a gradient that nothing reached, zeros are right too."""
    return {
        name: Expected(finite(x.truth.numpy()) if x else np.zeros(1)) for name, x in results.items()
    }


def measure_noise(
    recording: Recording, results: Mapping[str, Result | None], expected: Mapping[str, Expected]
) -> dict[str, tuple[float, float]]:
    """The `unit` and the `typical` value of each result of floats."""
    given = {name: x for name, x in results.items() if x and x.dtype.to_real().is_floating_point}
    found = {name: (EPSILON * top(expected[name].values), 0.0) for name in given}
    unmoved = set(given)
    for name, noisy in recording.tape.replay(given, Shaken()):
        values = expected[name].values
        change = np.abs(finite(noisy.numpy()).reshape(values.shape) - values)
        found[name] = max(found[name][0], top(change)), _typical(values, np.asarray(change))
        unmoved.discard(name)
    found |= {name: (found[name][0], _typical(expected[name].values, None)) for name in unmoved}
    usual = float(np.median([typical for _, typical in found.values() if typical] or [0]))
    return {name: (unit, typical or usual) for name, (unit, typical) in found.items()}


def set_noise(expected: Mapping[str, Expected], noise: Mapping[str, tuple[float, float]]) -> None:
    for name, own in noise.items():
        expected[name].unit, expected[name].typical = own
