"""The C++ module, from src/python. Dtypes go by their names: "f32", "bf16" and so on."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

version: str
full_samples: int
allowable: list[str]

class Error(RuntimeError): ...
class InputError(Error, ValueError): ...

class Tensor:
    dtype: str
    shape: list[int]
    def __init__(self, array: object, dtype: str = ..., is_copy: bool = ..., /) -> None: ...
    @staticmethod
    def empty(shape: Sequence[int], dtype: str, /) -> Tensor: ...
    def bytes(self, copy: bool) -> NDArray[np.uint8]: ...

class StatusLine:
    def is_due(self) -> bool: ...
    def show(self, line: str, /) -> None: ...

class TensorVerdict:
    name: str
    status: str
    test: str
    ratio: float
    resolution: float
    cause: str
    explanation: str

class Verdict:
    tensors: list[TensorVerdict]
    status: str
    report: str

def evaluate(
    op: str, inputs: Mapping[str, Tensor], options: Mapping[str, str], /
) -> dict[str, Tensor]: ...
def judge(
    op: str,
    inputs: Mapping[str, Tensor],
    results: Mapping[str, Tensor],
    options: Mapping[str, str],
    /,
) -> Verdict: ...
def plainly_passes(
    op: str, inputs: Mapping[str, Tensor], out: Tensor, options: Mapping[str, str], /
) -> bool: ...
def advice_to_allow(cause: str, /) -> str: ...
def printable(text: str, /) -> str: ...
def require_memory(size: float, work: str, /) -> None: ...

# The headers in src/judge/cases explain these.

gross_ratio: float
kinds_of_floats: list[str]

class Knob:
    @staticmethod
    def of_sizes(name: str, /) -> Knob: ...
    @staticmethod
    def of_options(name: str, words: Sequence[str], /) -> Knob: ...
    @staticmethod
    def of_values(name: str, words: Sequence[str], /) -> Knob: ...

def hardened(x: Tensor, kind: str, seed: int, least: float, most: float, /) -> Tensor: ...
def sweep(
    knobs: Sequence[Knob], choices: str, seconds: float, trial: Callable[..., object], /
) -> tuple[str, str, str, int, int]: ...

# The headers in src/judge/sampling explain the rest.
class Source(Enum):
    storing = ...
    constant = ...
    argument = ...
    near_one = ...
    terms = ...
    total = ...
    product = ...
    algorithm = ...
    tf32 = ...

class Errors:
    def __init__(self, each: Sequence[tuple[Source, str, float]], /) -> None: ...
    def add(self, read: int, write: int, count: int, first: int, seed: int, /) -> None: ...

def convert(read: int, given: str, write: int, wanted: str, count: int, /) -> None: ...
def rounds_to(wide: int, real: int, dtype: str, count: int, /) -> bool: ...
def same_bytes(a: int, b: int, count: int, /) -> bool: ...

# A cause, a claim, and the results that follow from it, given any epsilon to try.
_Hypothesis = tuple[str, str, Callable[[float | None], dict[str, Tensor]]]

def mistakes(
    op: str, inputs: Mapping[str, Tensor], options: Mapping[str, str], /
) -> list[_Hypothesis]: ...

class Finding:
    status: str
    test: str
    ratio: float
    lean: float
    resolution: float
    cause: str
    gap: str

class Claim:
    is_exact: bool
    errors: Sequence[Tensor]
    jumps: Tensor | None
    ties: float
    selects: bool
    cancelling: float
    own_resolution: float | None
    granted: str
    reference: Tensor | None
    uncancelled: Tensor | None
    def __init__(self, name: str, theirs: Tensor, truth: Tensor, dtype: str, /) -> None: ...
    def error_of(self, noisy: Tensor, /) -> Tensor: ...
    def may_use(self, algorithm: str | None, /) -> None: ...
    def judge(self) -> Finding: ...
    def diagnose(self, hypotheses: Sequence[_Hypothesis], /) -> Finding: ...

# A fault is a name, a cause and an explanation. A gap is a sentence about what was not shown.
def verdict_of(
    findings: Sequence[Finding],
    faults: Sequence[tuple[str, str, str]] = (),
    gaps: Sequence[str] = (),
) -> Verdict: ...
def release_memory() -> None: ...

# Made before the ranks are forked. src/comm/shared_world.hpp and pending_call.hpp explain these.
class World:
    def __init__(self, ranks: int, /) -> None: ...

class Endpoint:
    def __init__(self, world: World, rank: int, /) -> None: ...
    def finish(self) -> None: ...

class PendingCall:
    def __init__(
        self,
        channel: str,
        group: str,
        members: Sequence[int],
        number: int,
        name: str,
        arguments: str,
        line: str,
        /,
    ) -> None: ...
    def begin(self, endpoint: Endpoint, to_each: Sequence[Tensor], /) -> None: ...
    def wait(self, endpoint: Endpoint, /) -> list[Tensor]: ...

class Fingerprints:
    def __init__(self, values: NDArray[np.float64], /) -> None: ...
    def find(
        self, x: NDArray[np.float64], ratios: bool, /
    ) -> tuple[NDArray[np.int32], NDArray[np.float64]]: ...
