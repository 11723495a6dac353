"""Where each kind of step gets which of the errors in src/judge/sampling/noise.hpp."""

from dataclasses import dataclass
from typing import Any

import torch

from goldshard import _core
from goldshard._arrays import dtype_name
from goldshard._core import Source
from goldshard.torch import grants, kinds
from goldshard.torch.calls import has_floats, mapped, tensors_in
from goldshard.torch.grants import Precision
from goldshard.torch.kinds import Kind
from goldshard.torch.tape import Replay, Step, as_reals

# No kernel gains by keeping fewer values than this in 16 bits.
LEAST_NARROWED = 32
CAST_OPERANDS = ("self", "other", "alpha", "value", "weight", "scalar", "scalars", "exponent")


@dataclass
class Noise(Replay):
    """One sample of a kernel with that precision."""

    precision: Precision
    seed: int

    def add(self, x: torch.Tensor, source: Source, dtype: str, terms: int = 0) -> torch.Tensor:
        """In place, to a dense tensor."""
        row = as_reals(x)
        _core.perturb(row.as_strided([row.numel()], [1]).numpy(), source, dtype, terms, self.seed)
        return x

    def added(self, args: Any, source: Source, dtype: str, terms: int = 0) -> Any:
        """To copies of the floats among these."""
        return mapped(
            args, lambda x: self.add(x.clone(), source, dtype, terms) if has_floats(x) else x
        )

    def name_of(self, dtype: torch.dtype) -> str:
        name = dtype_name(dtype.to_real())
        return "f32" if name == "f64" and self.precision.lacks_f64 else name

    def run(self, step: Step, args: dict[str, Any]) -> list[Any]:
        if step.kind in (Kind.BASIC, Kind.FUNCTION) and step.dtype.itemsize in (2, 4):
            args = args | self._promoted(step, args)
        if step.kind in (Kind.MOVE, Kind.BASIC):
            return step.compute(args)
        name, precision = step.call.name, self.precision
        wide = "f64" if self.name_of(step.dtype) == "f64" else "f32"
        is_product = name in kinds.PRODUCTS or name in kinds.CONVOLUTIONS
        # Only the terms of a scatter have errors, and not what they are added to.
        kept = {key: x for key, x in args.items() if key == "self" and name in kinds.SCATTERS}
        kept |= step.decided | {key: x for key, x in args.items() if key == "is_target"}
        terms = 0
        if step.kind is Kind.SUM:
            terms = kinds.terms_of(
                name, args, [torch.Size(x.shape).numel() for x in step.writes if x]
            )
        noisy = self._operands(step, {k: x for k, x in args.items() if k not in kept}, is_product)
        if step.kind is Kind.FUNCTION or name in kinds.SOFTMAXES:
            noisy = self.added(noisy, Source.argument, wide)
        else:
            noisy = self.added(noisy, Source.terms, wide, terms)
        if parts := min(terms, precision.parts(step.habit)):
            floats = [key for key, x in noisy.items() if any(map(has_floats, tensors_in(x)))]
            for key in floats[-1:] if name in kinds.PRODUCTS else floats[:1]:
                noisy[key] = self.added(noisy[key], Source.terms, precision.half, parts)

        results = step.compute(args | noisy)
        for place, x in zip(step.writes, results, strict=False):
            if place is None or x is None:
                continue
            if terms and not kept:
                self.add(x, Source.product if is_product else Source.total, wide, terms)
            if parts:
                self.add(x, Source.total, precision.half, parts)
            if is_product and args.get("beta"):  # The product may be stored before it is added to.
                self._through(x, x - args["beta"] * args["self"], self.name_of(step.dtype))
            if name == "_log_softmax":  # So may what is taken from the row.
                is_narrow = precision.narrows and step.dtype.itemsize == 2
                self._through(
                    x, (args["self"] - x).nan_to_num(0, 0, 0), precision.half if is_narrow else wide
                )
            near_one = precision.half if grants.OPERANDS in precision.allow else wide
            if name in kinds.NEAR_ONE:
                self.add(x, Source.near_one, near_one)
            elif name in kinds.TIMES_NEAR_ONE:
                x.addcmul_(self.added(x, Source.near_one, near_one).sub_(x), tensors_in(args)[0])
        return results

    def _through(self, x: torch.Tensor, term: torch.Tensor, dtype: str) -> None:
        """Gives `x` the error of storing one of its terms."""
        x += self.added(term, Source.storing, dtype) - term

    def _promoted(self, step: Step, args: dict[str, Any]) -> dict[str, Any]:
        """The numbers and the wider tensors that an elementwise op may cast to its own dtype."""
        dtype, found = self.name_of(step.dtype), {}
        for key, x in args.items():
            if key not in CAST_OPERANDS or key in step.decided or step.call.name in kinds.CASTS:
                continue
            if isinstance(x, float | int):
                held = self.add(torch.tensor(x, dtype=torch.float64), Source.constant, dtype).item()
                found[key] = x if held == x else held
            elif (
                isinstance(x, torch.Tensor)
                and step.call.args[key].dtype.itemsize > step.dtype.itemsize
                and not x.is_complex()
            ):
                found[key] = self.add(x.to(torch.float64, copy=True), Source.storing, dtype)
        return found

    def _operands(self, step: Step, args: dict[str, Any], is_product: bool) -> Any:
        """With the digits that the precision may drop before the step begins."""
        precision = self.precision
        if is_product and precision.cuts_to_tf32(step.habit):
            args = self.added(args, Source.tf32, "f32")
        narrows = precision.narrows and step.is_half
        if is_product and (narrows or grants.OPERANDS in precision.allow):
            return self.added(args, Source.storing, precision.half)
        if narrows and step.dtype.itemsize == 2:  # The steps within a fused op.
            return self.added(args, Source.terms, precision.half)
        return (
            self.added(args, Source.storing, precision.half)
            if narrows and step.kind is Kind.SUM
            else args
        )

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
