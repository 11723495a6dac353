"""Where each kind of step gets which of the errors in src/judge/sampling/noise.hpp."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

import torch

from goldshard import _core
from goldshard._arrays import dtype_name, to_torch
from goldshard._core import Source
from goldshard.torch import grants, kinds
from goldshard.torch.calls import has_floats, is_dense, mapped, tensors_in
from goldshard.torch.grants import Precision
from goldshard.torch.kinds import Kind
from goldshard.torch.tape import Place, Replay, Step

# No kernel gains by keeping fewer values than this in 16 bits.
LEAST_NARROWED = 32
# A recurrent layer stores its gates and its state, at each of the steps that it remembers.
RNN_STEPS = 64
CAST_OPERANDS = ("self", "other", "alpha", "value", "weight", "scalar", "scalars", "exponent")


def perturb(x: torch.Tensor, out: torch.Tensor, *how: Any) -> torch.Tensor:
    """Both are dense, and have the same strides. `how` is as `_core.perturb` takes it."""
    if x.dtype not in (torch.float64, torch.complex128) or not x.is_cpu:
        raise TypeError(f"noise needs f64 on the CPU, not {x.dtype} on {x.device}")
    _core.perturb(x.data_ptr(), out.data_ptr(), x.nbytes // 8, *how)
    return out


def _room_for(x: torch.Tensor) -> torch.Tensor:
    """Our allocator keeps large blocks, where PyTorch's gets new pages each time."""
    if x.numel() < 1 << 16 or x.is_complex():
        return torch.empty_like(x)
    row = to_torch(_core.Tensor.empty([x.numel()], "f64"), copy=False)
    return row.as_strided(x.shape, x.stride())


@lru_cache(1024)
def _held(x: float, dtype: str, seed: int) -> float:
    number = torch.tensor(x, dtype=torch.float64)
    return float(perturb(number, number, Source.constant, dtype, 0, seed))


@dataclass
class Noise(Replay):
    """One sample of a kernel with that precision."""

    precision: Precision
    seed: int

    def add(self, x: torch.Tensor, source: Source, dtype: str, terms: int = 0) -> torch.Tensor:
        """In place, to a dense tensor."""
        return perturb(x, x, source, dtype, terms, self.seed)

    def added(self, args: Any, source: Source, dtype: str, terms: int = 0) -> Any:
        """To copies of the floats among these."""

        def noisy(x: torch.Tensor) -> torch.Tensor:
            if not has_floats(x):
                return x
            if x.is_conj() or x.is_neg() or not is_dense(x):
                return self.add(x.clone(), source, dtype, terms)
            return perturb(x, _room_for(x), source, dtype, terms, self.seed)

        return mapped(args, noisy)

    def name_of(self, dtype: torch.dtype) -> str:
        name = dtype_name(dtype.to_real())
        return "f32" if name == "f64" and self.precision.lacks_f64 else name

    def run(self, step: Step, args: dict[str, Any]) -> list[Any]:
        if step.kind in (Kind.BASIC, Kind.FUNCTION) and step.dtype.itemsize in (2, 4):
            args = args | self._promoted(step, args)
        if self.precision.is_loose and step.entering:
            args = args | self._entering(step, args)
        if args.get("rounding_mode") or step.call.name == "floor_divide":
            # The quotient may be stored before it becomes an integer.
            args = args | self.added({"self": args["self"]}, Source.terms, self.name_of(step.dtype))
        if step.kind in (Kind.MOVE, Kind.BASIC):
            return step.compute(args)
        name, precision, wide = step.call.name, self.precision, self.wide(step)
        terms = 0
        if step.kind is Kind.SUM:
            terms = kinds.terms_of(name, args, [prod(x.shape) for x in step.writes if x])
        parts = min(terms, precision.parts(step.habit))

        # Only the terms of a scatter have errors, and not what they are added to.
        kept = {"self"} if name in kinds.SCATTERS else {"is_target", *step.decided}
        noisy = self._narrowed(step, {key: x for key, x in args.items() if key not in kept}, parts)
        if step.kind is Kind.FUNCTION or name in kinds.SOFTMAXES:
            noisy = self.added(noisy, Source.argument, wide)
        else:
            noisy = self.added(noisy, Source.terms, wide, terms)
            noisy = self.added(noisy, Source.algorithm, wide) if precision.is_loose else noisy

        results = step.compute(args | noisy)
        del noisy  # They may be large.
        for x in (x for at, x in zip(step.writes, results, strict=False) if at and x is not None):
            if terms and name not in kinds.SCATTERS:
                self.add(x, Source.product if kinds.is_product(name) else Source.total, wide, terms)
            if precision.is_loose and name in kinds.SOFTMAXES:
                self.add(x, Source.algorithm, wide)
            if parts:
                self.add(x, Source.total, precision.half, parts)
            self._cancel(step, args, x)
        return results

    def wide(self, step: Step) -> str:
        """What it computes in."""
        return "f64" if self.name_of(step.dtype) == "f64" else "f32"

    def _cancel(self, step: Step, args: dict[str, Any], x: torch.Tensor) -> None:
        """Adds the errors of terms that may be much larger than the result."""
        name, precision = step.call.name, self.precision

        def error_of(term: torch.Tensor, source: Source, dtype: str) -> Any:
            return self.added(term, source, dtype).sub_(term)

        near_one = precision.half if grants.OPERANDS in precision.allow else self.wide(step)
        if name in kinds.NEAR_ONE:
            self.add(x, Source.near_one, near_one)
        elif name in kinds.TIMES_NEAR_ONE:
            x.addcmul_(error_of(x, Source.near_one, near_one), tensors_in(args)[0])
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
                found[key] = self.added(args[key], Source.algorithm, self.wide(step))
                if self.precision.narrows and place.slot.is_half:
                    self.add(found[key], Source.terms, self.precision.half)
        return found

    def _promoted(self, step: Step, args: dict[str, Any]) -> dict[str, Any]:
        """The numbers and the wider tensors that an elementwise op may cast to its own dtype."""
        dtype, found = self.name_of(step.dtype), {}
        for key, x in args.items():
            if key not in CAST_OPERANDS or key in step.decided or step.call.name in kinds.CASTS:
                continue
            if isinstance(x, float | int):
                held = _held(x, dtype, self.seed)
                found[key] = x if held == x else held
            elif (
                isinstance(x, torch.Tensor)
                and step.call.args[key].dtype.itemsize > step.dtype.itemsize
                and not x.is_complex()
            ):
                found[key] = self.add(x.to(torch.float64, copy=True), Source.storing, dtype)
        return found

    def _narrowed(self, step: Step, args: dict[str, Any], parts: int) -> Any:
        """The operands, with the errors of what the precision lets it keep in 16 bits."""
        precision, name, half = self.precision, step.call.name, self.precision.half
        narrows, is_product = precision.narrows and step.is_half, kinds.is_product(name)
        floats = [key for key, x in args.items() if any(map(has_floats, tensors_in(x)))]
        if is_product and precision.cuts_to_tf32(step.habit):
            args = self.added(args, Source.tf32, "f32")
        has_16_bits = step.dtype.itemsize == 2 or name in kinds.RECURRENT
        if narrows and has_16_bits and not is_product:  # The steps within a fused op.
            args = self.added(args, Source.terms, half, RNN_STEPS if name in kinds.RECURRENT else 0)
        elif (narrows and step.kind is Kind.SUM) or (
            is_product and grants.OPERANDS in precision.allow
        ):
            args = self.added(args, Source.storing, half)
        # Rounding each part of a product once is like rounding each term.
        if parts or (narrows and is_product and all(x.slot.is_exact for x in step.reads)):
            for key in floats[-1:] if name in kinds.PRODUCTS else floats[:1]:
                args = args | {key: self.added(args[key], Source.terms, half, parts)}
        return args

    def store(self, step: Step | None, x: torch.Tensor, dtype: torch.dtype) -> None:
        if step and step.kind is Kind.MOVE and "value" not in step.call.args:
            return
        is_narrow = (
            step and dtype.itemsize > 2 and self._is_narrow(step) and x.numel() >= LEAST_NARROWED
        )
        self.add(x, Source.storing, self.precision.half if is_narrow else self.name_of(dtype))

    def _is_narrow(self, step: Step) -> bool:
        """Sums stay in f32 unless that is allowed, and so does the state of a loop."""
        name, precision = step.call.name, self.precision
        if name in kinds.ADDITIONS:
            return grants.ACCUMULATOR in precision.allow
        is_sum = step.kind is Kind.SUM and name not in kinds.PRODUCTS
        return precision.narrows and step.is_half and not is_sum and not step.is_in_loop
