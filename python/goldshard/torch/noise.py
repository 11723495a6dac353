"""Where each kind of step gets which of the errors in src/judge/sampling/noise.hpp.

That is decided once, as a recipe, for all the blocks of a large step and all the turns of a loop.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from math import inf, prod
from typing import Any

import torch

from goldshard import _core
from goldshard._arrays import dtype_name
from goldshard._core import Source
from goldshard.torch import forms, grants, kinds
from goldshard.torch.calls import has_floats, is_dense, mapped, tensors_in
from goldshard.torch.grants import Precision
from goldshard.torch.kinds import Kind
from goldshard.torch.tape import Replay, Step
from goldshard.torch.values import LARGE, Place, Slot, Values, room

# No kernel gains by keeping fewer values than this in 16 bits.
LEAST_NARROWED = 32
# A recurrent layer stores its gates and its state, at each of the steps that it remembers.
RNN_STEPS = 64
CAST_OPERANDS = ("self", "other", "alpha", "value", "weight", "scalar", "scalars", "exponent")
SHAPED_BY_SELF = ("nll_loss_backward", "nll_loss2d_backward")  # They do not read it.
Error = tuple[Source, str, int]  # With its dtype, and the terms of its sum.
CANCELLING = kinds.TIMES_NEAR_ONE | kinds.RAMPS | kinds.OF_LOGITS | {"_softmax_backward_data"}
Shortcut = Callable[[Step, Values], torch.Tensor]


@lru_cache(1024)
def _errors(*each: Error) -> _core.Errors:
    return _core.Errors(each)


def _add(errors: _core.Errors, x: torch.Tensor, out: torch.Tensor, first: int, seed: int) -> None:
    """Both are dense, and have the same strides."""
    if x.dtype not in (torch.float64, torch.complex128) or not x.is_cpu:
        raise TypeError(f"noise needs f64 on the CPU, not {x.dtype} on {x.device}")
    errors.add(x.data_ptr(), out.data_ptr(), x.nbytes // 8, first & 0xFFFFFFFF, seed)


def perturb(
    x: torch.Tensor, out: torch.Tensor, source: Source, dtype: str, terms: int, seed: int
) -> None:
    _add(_errors((source, dtype, terms)), x, out, 0, seed)


@lru_cache(1024)
def _held(x: float, dtype: str, seed: int) -> float:
    number = torch.tensor(x, dtype=torch.float64)
    perturb(number, number, Source.constant, dtype, 0, seed)
    return float(number)


@dataclass(slots=True)
class Recipe:
    """The errors of all the steps that have one model."""

    numbers: dict[str, Any] = field(default_factory=dict)  # As they are held.
    cast: list[str] = field(default_factory=list)  # The operands that are stored first.
    operands: list[tuple[str, _core.Errors]] = field(default_factory=list)
    results: list[Error] = field(default_factory=list)
    cancels: bool = False


@dataclass
class Noise(Replay):
    """One sample of a kernel with that precision."""

    precision: Precision
    seed: int
    recipes: dict[object, Recipe] = field(default_factory=dict)
    shortcuts: dict[object, Shortcut | None] = field(default_factory=dict)

    def added(self, x: Any, errors: _core.Errors, first: int = 0) -> Any:
        """To a copy of a tensor of floats, or of each in a list."""
        if not isinstance(x, torch.Tensor):
            return mapped(x, lambda each: self.added(each, errors))
        if not has_floats(x):
            return x
        if x.is_conj() or x.is_neg() or not is_dense(x):
            x = out = x.clone()
        elif x.numel() > LARGE and not x.is_complex():
            out = room(x.shape, x.stride())
        else:
            out = torch.empty_like(x)
        _add(errors, x, out, first, self.seed)
        return out

    def name_of(self, dtype: torch.dtype) -> str:
        name = dtype_name(dtype.to_real())
        return "f32" if name == "f64" and self.precision.lacks_f64 else name

    def run(self, step: Step, args: dict[str, Any]) -> list[Any]:
        recipe = self.recipes.get(step.model or step) or self._recipe(step, args)
        if recipe.numbers or recipe.cast:
            args = args | recipe.numbers
            for key in recipe.cast:
                storing = _errors((Source.storing, self.name_of(step.dtype), 0))
                args[key] = self.added(args[key].double(), storing)
        if self.precision.is_loose and step.entering:
            args = args | self._entering(step, args)
        if not (recipe.operands or recipe.results or recipe.cancels):
            return step.compute(args)

        def work(part: dict[str, Any], out: torch.Tensor | None) -> list[Any]:
            noisy, first = dict(part), 0 if out is None else out.storage_offset()
            for key, errors in recipe.operands:  # One that is broadcast errs alike in all blocks.
                noisy[key] = self.added(noisy[key], errors, first * (part[key] is not args[key]))
            results = step.run(noisy, out)
            del noisy  # They may be large.
            for at, x in zip(step.writes, results, strict=False):
                if at and x is not None:
                    if recipe.results:
                        _add(_errors(*recipe.results), x, x, first, self.seed)
                    if recipe.cancels:
                        self._cancel(step, part, x)
            return results

        return step.compute(args, work)

    def shortcut(self, step: Step, values: Values, dead: set[Slot]) -> torch.Tensor | None:
        if self.precision.is_loose and step.entering:
            return None
        if not step.model:
            return self._cast(step, values, dead) if step.call.name == "_to_copy" else None
        if (key := (step.model, step.is_in_loop)) not in self.shortcuts:
            self.shortcuts[key] = self._shortcut(step, step.arguments(values))
        try:
            return shortcut(step, values) if (shortcut := self.shortcuts[key]) else None
        except RuntimeError:  # The noise may leave the op's domain.
            return None

    def _cast(self, step: Step, values: Values, dead: set[Slot]) -> torch.Tensor | None:
        """In f64 it changes nothing, so it takes over an operand that nobody else needs."""
        if step.decided or not step.reads or not (to := step.writes[0]):
            return None
        at = step.reads[0]
        is_plain = not (at.dtype.is_complex or to.dtype.is_complex or at.is_negative)
        is_alike = at.is_whole() and to.is_whole() and at.strides == to.strides
        if not (is_plain and is_alike and at.slot in dead):
            return None
        self.store(step, x := at.read(values), to.dtype)
        return x

    def _shortcut(self, model: Step, args: dict[str, Any]) -> Shortcut | None:
        """It puts the noisy operands of every such step into the same tensors."""
        recipe, seed = self._recipe(model, args), self.seed
        function = forms.of_operands(model.call, args | recipe.numbers, len(model.reads))
        before = dict(recipe.operands)
        is_plain = len(before) == len(recipe.operands) and not (recipe.cancels or recipe.cast)
        if not (function and is_plain and all(is_dense(args[key]) for key in before)):
            return None
        copies = [
            (torch.empty_like(args[key]), before[key]) if key in before else None for key in args
        ]
        size = model.writes[0].slot.size  # type: ignore[union-attr]
        errors = recipe.results + self._storing(model, model.dtype, size)
        after = _errors(*errors) if errors else None

        def shortcut(step: Step, values: Values) -> torch.Tensor:
            operands = []
            for at, copy in zip(step.reads, copies, strict=False):
                operands.append(x := copy[0] if copy else at.read(values))
                if copy:
                    first = values[at.slot].data_ptr() + 8 * at.offset
                    copy[1].add(first, x.data_ptr(), x.numel(), 0, seed)
            x = function(*operands)
            if after:
                after.add(x.data_ptr(), x.data_ptr(), size, 0, seed)
            return x

        return shortcut

    def _recipe(self, step: Step, args: dict[str, Any]) -> Recipe:
        recipe = self.recipes[step.model or step] = Recipe()
        name, precision, wide = step.call.name, self.precision, self.wide(step)
        if step.kind in (Kind.BASIC, Kind.FUNCTION) and step.dtype.itemsize in (2, 4):
            self._promote(step, args, recipe)
        if args.get("rounding_mode") or name == "floor_divide":
            # The quotient may be stored before it becomes an integer.
            recipe.operands = [("self", _errors((Source.terms, self.name_of(step.dtype), 0)))]
        if step.kind in (Kind.MOVE, Kind.BASIC):
            return recipe
        terms = 0
        if step.kind is Kind.SUM:
            terms = kinds.terms_of(name, args, [prod(x.shape) for x in step.writes if x])
        parts = min(terms, precision.parts(step.habit))

        # Only the terms of a scatter have errors, and not what they are added to.
        is_scatter = name in kinds.SCATTERS
        kept = {"self"} if is_scatter or name in SHAPED_BY_SELF else {"is_target", *step.decided}
        floats = [
            k for k, x in args.items() if k not in kept and any(map(has_floats, tensors_in(x)))
        ]
        own = [(Source.terms, wide, terms), *[(Source.algorithm, wide, 0)] * precision.is_loose]
        if step.kind is Kind.FUNCTION or name in kinds.SOFTMAXES:
            own = [(Source.argument, wide, 0)]
        narrowed = self._narrowed(step, floats, parts)
        recipe.operands += [(key, _errors(*narrowed[key], *own)) for key in floats]

        total = Source.product if kinds.is_product(name) else Source.total
        recipe.results = [
            *[(total, wide, terms)] * bool(terms and not is_scatter),
            *[(Source.algorithm, wide, 0)] * (precision.is_loose and name in kinds.SOFTMAXES),
            *[(Source.total, precision.half, parts)] * bool(parts),
            *[(Source.near_one, self._near_one(step), 0)] * (name in kinds.NEAR_ONE),
        ]
        recipe.cancels = name in CANCELLING or bool(kinds.is_product(name) and args.get("beta"))
        return recipe

    def _near_one(self, step: Step) -> str:
        return self.precision.half if grants.OPERANDS in self.precision.allow else self.wide(step)

    def wide(self, step: Step) -> str:
        """What it computes in."""
        return "f64" if self.name_of(step.dtype) == "f64" else "f32"

    def _cancel(self, step: Step, args: dict[str, Any], x: torch.Tensor) -> None:
        """Adds the errors of terms that may be much larger than the result."""
        name, precision = step.call.name, self.precision

        def error_of(term: torch.Tensor, source: Source, dtype: str) -> Any:
            return self.added(term, _errors((source, dtype, 0))).sub_(term)

        if name in kinds.TIMES_NEAR_ONE:
            x.addcmul_(error_of(x, Source.near_one, self._near_one(step)), tensors_in(args)[0])
        elif name in kinds.RAMPS and x.numel():
            x += error_of(x, Source.near_one, self.wide(step)) * x.abs().max()
        if kinds.is_product(name) and args.get("beta"):  # It may be stored before it is added to.
            added = args["beta"] * args["self"]
            for term in (x - added, added.contiguous()):
                x += error_of(term, Source.storing, self.name_of(step.dtype))
        is_half = step.dtype.itemsize == 2 or (precision.narrows and step.is_half)
        if name == "_softmax_backward_data" and is_half and x.ndim:
            # Fused attention takes Σ p · dp from its stored result, in terms of about this size.
            p, dp = (
                args[key].norm(dim=args["dim"], keepdim=True) for key in ("output", "grad_output")
            )
            size = p * dp / x.size(args["dim"]) ** 0.5
            x += args["output"] * error_of(size, Source.storing, precision.half)
        is_narrow = precision.narrows and step.dtype.itemsize == 2
        if name == "_log_softmax" and is_narrow and x.numel():
            # A row's sum may be stored before its logarithm is taken, as PyTorch's is on the CPU.
            total = x.amax(args["dim"], keepdim=True).neg().exp()
            x -= error_of(total, Source.storing, precision.half) / total
        if name in kinds.OF_LOGITS and x.shape == args["self"].shape:  # And the logits' part.
            taken = (args["self"] - x).nan_to_num(0, 0, 0)
            x += error_of(taken, Source.storing, precision.half if is_narrow else self.wide(step))

    def _entering(self, step: Step, args: dict[str, Any]) -> dict[str, Any]:
        """A loop keeps its state in f32, so only what enters it may lose digits."""
        found = {}
        for key, place in step.call.args.items():
            if isinstance(place, Place) and place in step.entering and key not in step.decided:
                errors = [(Source.algorithm, self.wide(step), 0)]
                if self.precision.narrows and place.slot.is_half:
                    errors.append((Source.terms, self.precision.half, 0))
                found[key] = self.added(args[key], _errors(*errors))
        return found

    def _promote(self, step: Step, args: dict[str, Any], recipe: Recipe) -> None:
        """The numbers and the wider tensors that an elementwise op may cast to its own dtype."""
        dtype = self.name_of(step.dtype)
        for key, x in args.items():
            if key not in CAST_OPERANDS or key in step.decided or step.call.name in kinds.CASTS:
                continue
            if isinstance(x, float | int) and (held := _held(x, dtype, self.seed)) != x:
                recipe.numbers[key] = held
            elif (
                isinstance(x, torch.Tensor)
                and step.call.args[key].dtype.itemsize > step.dtype.itemsize
                and not x.is_complex()
            ):
                recipe.cast.append(key)

    def _narrowed(self, step: Step, floats: list[str], parts: int) -> dict[str, list[Error]]:
        """For each operand, the errors of what the precision lets it keep in 16 bits."""
        precision, name, half = self.precision, step.call.name, self.precision.half
        narrows, is_product = precision.narrows and step.is_half, kinds.is_product(name)
        errors: list[Error] = []
        if is_product and precision.cuts_to_tf32(step.habit):
            errors.append((Source.tf32, "f32", 0))
        has_16_bits = step.dtype.itemsize == 2 or name in kinds.RECURRENT
        if narrows and has_16_bits and not is_product:  # The steps within a fused op.
            errors.append((Source.terms, half, RNN_STEPS if name in kinds.RECURRENT else 0))
        elif (narrows and step.kind is Kind.SUM) or (
            is_product and grants.OPERANDS in precision.allow
        ):
            errors.append((Source.storing, half, 0))
        found = dict.fromkeys(floats, errors)
        # Rounding each part of a product once is like rounding each term.
        if parts or (narrows and is_product and all(x.slot.is_exact for x in step.reads)):
            for key in floats[-1:] if name in kinds.PRODUCTS else floats[:1]:
                found[key] = [*errors, (Source.terms, half, parts)]
        return found

    def store(self, step: Step | None, x: torch.Tensor, dtype: torch.dtype) -> None:
        if errors := self._storing(step, dtype, x.numel()):
            _add(_errors(*errors), x, x, 0, self.seed)

    def _storing(self, step: Step | None, dtype: torch.dtype, count: int) -> list[Error]:
        if step and step.kind is Kind.MOVE and "value" not in step.call.args:
            return []
        if step and dtype.itemsize > 2 and count >= LEAST_NARROWED and self._is_narrow(step):
            return [(Source.storing, self.precision.half, 0)]
        if step and step.call.name == "masked_fill" and step.call.args["value"] in (0, -inf):
            return []
        is_cast = step and step.call.name == "_to_copy" and dtype == torch.float32
        if step and is_cast and [x.dtype.itemsize for x in step.reads] == [2]:
            return []  # It holds what has been stored in 16 bits.
        return [(Source.storing, self.name_of(dtype), 0)]

    def _is_narrow(self, step: Step) -> bool:
        """Sums stay in f32 unless that is allowed, and so does the state of a loop."""
        name, precision = step.call.name, self.precision
        if name in kinds.ADDITIONS:
            return grants.ACCUMULATOR in precision.allow
        is_sum = step.kind is Kind.SUM and name not in kinds.PRODUCTS
        return precision.narrows and step.is_half and not is_sum and not step.is_in_loop
