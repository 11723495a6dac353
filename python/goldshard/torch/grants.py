"""The precisions at which a kernel is judged: its reference's own, and then ever wider ones."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from goldshard._arrays import dtype_name
from goldshard.torch import kinds
from goldshard.torch.calls import Call, label, tensors_in, words

TF32, OPERANDS, ACCUMULATOR = WAYS = "tf32", "narrow-operands", "narrow-accumulator"
ANY = 1 << 62


@dataclass(frozen=True)
class Habit:
    """How one of PyTorch's own kernels keeps fewer digits than a careful one would."""

    cause: str
    words: str
    parts: int = 0  # How many parts of a sum it may round.


ADDS = Habit(ACCUMULATOR, "adds its terms in 16 bits", ANY)
SPLITS = Habit(ACCUMULATOR, "rounds parts of its sums to 16 bits", 64)
CUTS = Habit(TF32, "cuts its operands to TF32, as torch.backends lets it")

# docs/kernels.md lists these too. So does the backward of an op that spreads its input.
ADD_ANYWHERE = kinds.SCATTERS | words("col2im cumprod prod unfold_backward _embedding_bag")
SPREAD = ("pool", "_pad", "upsample", "grid_sampler", "embedding_bag")
ADD_ON = {
    "cpu": kinds.CONVOLUTIONS | words("_adaptive_avg_pool3d addbmm native_layer_norm_backward"),
    "cuda": words("cumsum logcumsumexp"),
}
# No known kernel of these rounds its steps or has another algorithm, so `watch` grants neither.
CAREFUL = (
    kinds.BASICS
    | kinds.PRODUCTS
    | words("""
    _fused_adam _fused_adamw _fused_rms_norm _safe_softmax _softmax cos erf exp gelu gelu_backward
    linalg_vector_norm log mean native_layer_norm sigmoid silu silu_backward sin std sum tanh var
    var_mean
""")
)


def narrow_dtype(tensors: Iterable[Any]) -> torch.dtype | None:
    dtypes = (each.dtype for each in tensors)
    return next((each for each in dtypes if each in (torch.bfloat16, torch.float16)), None)


def allows_tf32(call: Call) -> bool:
    settings = torch.backends.cudnn.conv if "conv" in call.name else torch.backends.cuda.matmul
    return call.device == "cuda" and settings.fp32_precision == "tf32"


def habit_of(call: Call) -> Habit | None:
    """What this kernel is known to do, with the switches in `torch.backends` as they are now."""
    name, half = call.name, narrow_dtype(call.outputs())
    is_product = kinds.is_product(name)
    if half is None:  # A product that was asked for f32 may not round to 16 bits on the way.
        is_f32 = all(x.dtype == torch.float32 for x in tensors_in(call.results))
        if not is_product:
            half = narrow_dtype(call.inputs()[:1])
        elif is_f32 and not narrow_dtype(call.inputs()) and allows_tf32(call):
            return CUTS
    if half is None or kinds.is_move(call):
        return None
    if is_product and call.device == "cuda":
        matmul = torch.backends.cuda.matmul
        if half == torch.float16 and matmul.allow_fp16_accumulation:
            return ADDS
        kind = "fp16" if half == torch.float16 else "bf16"
        may_split = getattr(matmul, f"allow_{kind}_reduced_precision_reduction")
        return SPLITS if may_split or name in kinds.CONVOLUTIONS else None
    spreads = name.endswith("_backward") and any(word in name for word in SPREAD)
    return ADDS if spreads or name in ADD_ANYWHERE or name in ADD_ON.get(call.device, ()) else None


@dataclass(frozen=True)
class Precision:
    """The errors that a noisy run makes, beyond those of the reference's own dtypes."""

    half: str = "bf16"  # The 16-bit dtype that the rest is about.
    is_loose: bool = False  # The terms of sums and of loops may meet another algorithm.
    narrows: bool = False  # Operands and steps that come from 16 bits may have only as many.
    has_habits: bool = False
    allow: frozenset[str] = frozenset()
    lacks_f64: bool = False

    def parts(self, habit: Habit | None) -> int:
        """Of a sum, that may be rounded to 16 bits."""
        return ANY if ACCUMULATOR in self.allow else habit.parts if habit and self.has_habits else 0

    def cuts_to_tf32(self, habit: Habit | None) -> bool:
        return TF32 in self.allow or (self.has_habits and habit is CUTS)


@dataclass(frozen=True)
class Level:
    precision: Precision
    algorithm: str | None = None  # The dtype in which the kernel may have another one.
    words: str = ""  # What a kernel that needs this level does.
    granted: str = ""  # Its cause, if it is given unasked and so stops at 5%.
    gap: str = ""  # What was not shown, if it does not make a pass.

    @property
    def is_own(self) -> bool:
        return self == Level(Precision(self.precision.half))


@dataclass(frozen=True)
class Terms:
    """What the user has asked for."""

    allow: frozenset[str] = frozenset()
    strict: bool = False
    is_free: bool = True  # Whether the kernel may have other steps than the reference.

    def levels(self, half: torch.dtype | None, habits: list[Habit], has_f64: bool) -> list[Level]:
        """Each has all that the one before it has, except that steps are tried without habits."""
        name = dtype_name(half or torch.bfloat16)
        levels = [Level(Precision(name))]

        def widen(words: str, algorithm: str | None = None, cause: str = "", **more: Any) -> None:
            precision = replace(levels[-1].precision, **more)
            levels.append(Level(precision, algorithm or levels[-1].algorithm, words, cause))

        is_free = self.is_free and not self.strict
        habit = habits[0] if habits and not self.strict else None
        if is_free:
            widen("has the errors of another algorithm", "f64" if has_f64 else "f32", is_loose=True)
        if habit:
            widen(habit.words, None, habit.cause, has_habits=True)
        if is_free and half:
            steps = f"rounds operands or steps to {name}"
            widen(steps, name, OPERANDS, narrows=True, has_habits=False)
            if habit:
                widen(f"{steps}, and {habit.words}", None, habit.cause, has_habits=True)
        if ways := self.allow.intersection(WAYS):
            narrows = levels[-1].precision.narrows or OPERANDS in ways
            of_tf32 = "f16" if TF32 in ways and not half else None  # It has the same digits.
            widen("", name if OPERANDS in ways else of_tf32, allow=ways, narrows=narrows)
        return levels


def without_a_pass(last: Level, has_f64: bool, lost: list[str]) -> list[Level]:
    """The levels after the `last` one, at which a result is not shown to be right or wrong."""
    levels = []
    if has_f64:
        gap = "is f64, but was verified only to the precision of f32. If that is enough, use f32."
        levels.append(Level(replace(last.precision, lacks_f64=True), "f32", gap=gap))
    if lost:
        gap = f"is close, but the reference's own errors in {lost[0]} are not known. Use plain ops."
        precision = replace(last.precision, allow=frozenset(WAYS), lacks_f64=True)
        levels.append(Level(precision, "bf16", granted="unknown", gap=gap))
    return levels


def allowed(allow: Any) -> frozenset[str]:
    """Names, from a list of names, ops or classes, or from one string with commas."""
    names = allow.split(",") if isinstance(allow, str) else allow or ()
    return frozenset(x.__name__ if isinstance(x, type) else label(x).strip() for x in names)
