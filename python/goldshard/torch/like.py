"""A fused kernel against plain PyTorch code for the same thing."""

from collections.abc import Iterable, Mapping
from math import isclose, isnan
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from goldshard import _core
from goldshard._arrays import dtype_name, to_tensor
from goldshard._core import InputError
from goldshard._ops import Verdict
from goldshard.torch import grants, verdicts
from goldshard.torch.attention import AttentionInSteps
from goldshard.torch.carry import Carry
from goldshard.torch.memory import Snapshots
from goldshard.torch.runs import Function, Run, Tensors, by_name, counterparts


def _upstream(theirs: Tensors, ours: Tensors) -> Tensors:
    """Random gradients that both dtypes hold."""
    found, wanted = ({name: list(x.shape) for name, x in each.items()} for each in (theirs, ours))
    if found != wanted:
        raise AssertionError(f"the kernel gives {found}, but the reference gives {wanted}")
    generator = torch.Generator("cpu").manual_seed(0)
    return {
        name: torch.randn(x.shape, generator=generator, device="cpu").to(theirs[name].dtype).to(x)
        for name, x in ours.items()
        if x.requires_grad
    }


def _agree(theirs: Any, ours: Any) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float | int):
        return isclose(theirs, ours, rel_tol=2**-20) or (isnan(theirs) and isnan(ours))
    return bool(theirs == ours)


class Reference:
    """Its run, with the true values and a correct kernel's errors beside its tensors."""

    def __init__(self, run: Run, is_lenient: bool, allow: frozenset[str]) -> None:
        self.run = run
        self.carry = Carry(is_lenient, allow, grants.narrow_dtype(run.inputs.values()))
        with AttentionInSteps(), self.carry.entered():
            run.forward()
        self.written = run.written(self.carry.written)
        self.results = run.outputs | self.written
        if not self.results:
            raise InputError("the reference returns no tensor, and writes to none")

    def backward(self, parameters: Iterable[str], upstream: Tensors) -> None:
        own = self.run.parameters()
        leaves = self.run.leaves() | {name: own[name] for name in parameters}
        copies = {name: x.clone() for name, x in upstream.items()}
        with self.carry.entered():
            self.results |= self.run.backward(leaves, copies)

    def surroundings(self) -> list[tuple[str, torch.Tensor]]:
        """What it read and did not write, such as a module's weights."""
        names = {x.untyped_storage(): name for name, x in self.run.parameters().items()}
        return [
            (
                names.get(storage, "a shared tensor"),
                torch.empty(0, dtype=dtype, device=storage.device).set_(storage),
            )
            for storage, dtype in list(self.carry.read.items())
            if storage not in self.carry.written
            and all(storage is not x.untyped_storage() for x in self.run.inputs.values())
        ]

    def claim(self, name: str, theirs: torch.Tensor, granted: str = "") -> _core.Claim:
        ours = self.results[name]
        value = self.carry.shadows.read(ours)
        if theirs.is_floating_point() and not ours.is_floating_point():
            theirs = theirs.cpu().double()  # Integers are granted no rounding.
        elif theirs.dtype != ours.dtype and theirs.itemsize <= ours.itemsize:
            value = _core.written(value, dtype_name(theirs.dtype))
        may_be_narrow = "narrow-result" in self.carry.allow and theirs.itemsize <= ours.itemsize
        dtype = dtype_name(theirs.dtype if may_be_narrow else ours.dtype)
        return _core.Claim(name, to_tensor(theirs), value, dtype, to_tensor(ours), None, granted)


class Trial:
    """The kernel runs once. The reference runs first, and again for each wider tolerance."""

    def __init__(
        self,
        kernel: Function,
        reference: Function,
        inputs: Mapping[str, Any],
        keywords: Mapping[str, Any],
        allow: frozenset[str],
    ) -> None:
        self.call, self.allow = (reference, inputs, keywords), allow
        self.reference = Reference(Run(*self.call), False, allow)
        ours, run = self.reference.run, Run(kernel, inputs, keywords)
        written = {name: run.inputs[name] for name in self.reference.written}
        memory = [Snapshots(run.inputs.items())]
        surroundings = Snapshots(self.reference.surroundings())
        run.forward()
        self.upstream = _upstream(run.outputs, ours.outputs)
        # Backward may reuse their memory.
        self.theirs = {name: x.detach().clone() for name, x in (run.outputs | written).items()}

        is_trained = run.leaves() or any(x.requires_grad for x in run.outputs.values())
        wanted = ours.parameters() if is_trained else {}
        self.parameters = counterparts(wanted, run.parameters())
        copies = {name: x.to(run.outputs[name], copy=True) for name, x in self.upstream.items()}
        memory.append(Snapshots((f"{name}.grad", x) for name, x in copies.items()))
        self.theirs |= run.backward(run.leaves() | self.parameters, copies)
        # The reference needs these again, so a change cannot be allowed.
        self.faults = surroundings.faults([], advice="Pass it as an input.")
        if not self.faults:
            self.reference.backward(self.parameters, self.upstream)

        self.faults += [
            (name, "unknown", f"It is {run.plain.get(name)!r}, and not {ours.plain.get(name)!r}.")
            for name in ours.plain | run.plain
            if not _agree(run.plain.get(name), ours.plain.get(name))
        ]
        self.faults += [
            (f"the exact value of {name}", "unknown", verdicts.UNEQUAL)
            for name, x in (ours.outputs | self.reference.written).items()
            if x not in self.reference.carry.shadows
            and verdicts.differ_unseen(self.theirs[name], x)
        ]
        if "overwrite" not in allow:
            self.faults += [fault for each in memory for fault in each.faults([*written.values()])]
        self.gaps = [
            f"The reference trains {name}, and the kernel has no gradient that is plainly its own. "
            "Pass the weights as inputs, or freeze them."
            for name in wanted
            if name not in self.parameters
        ][:1]
        self.gaps += [
            f"The kernel's {name} is memory that the reference wrote. Pass that buffer as an input."
            for name, x in run.outputs.items()
            if x.untyped_storage() in self.reference.carry.written
        ]

    def again(self, is_lenient: bool, allow: frozenset[str]) -> Reference:
        reference = Reference(Run(*self.call), is_lenient, allow)
        reference.backward(self.parameters, self.upstream)
        return reference

    def verdict(self, reference: Reference, granted: Mapping[str, str]) -> tuple[Verdict, bool]:
        """And whether the reference itself fails where the kernel does."""
        with _disable_current_modes():
            # An empty result beside others, such as an idle expert's, has nothing to show.
            claims = [
                reference.claim(name, self.theirs[name], granted.get(name, ""))
                for name, x in reference.results.items()
                if x.numel() or not any(each.numel() for each in reference.run.outputs.values())
            ]
            verdict = _core.judge_by(claims, self.faults, self.gaps)
            failed = [x.name for x in verdict.tensors if x.cause and x.name in reference.results]
            own = _core.judge_by([reference.claim(x, reference.results[x]) for x in failed])
        shared = [each.name for each in own.tensors if each.cause]
        carry = reference.carry
        notes = [grants.note(*habit) for habit in carry.careless.items() if carry.is_lenient]
        if failed and carry.choices:
            notes.append(
                f"The reference decides by rounded values in {', '.join(sorted(carry.choices))}. "
                "At a near tie, a correct kernel may decide otherwise."
            )
        if shared:
            notes.append(f"The reference's own {shared[0]} fails too, so the kernel may be right.")
        return Verdict.of(verdict, "".join(f"Note: {note}\n" for note in notes)), bool(shared)


def _judge(trial: Trial, strict: bool) -> Verdict:
    verdict, is_shared = trial.verdict(trial.reference, {})
    habits = trial.reference.carry.careless.values()
    cause = verdict.cause
    # Carelessness scatters its errors, and does not explain a factor.
    if trial.faults:
        return verdict
    if is_shared and habits and not strict and cause != "scaled":
        granted = min(grants.CAUSES[habit] for habit in habits)
        failed = {name: granted for name, each in verdict.tensors.items() if each.cause}
        lenient, _ = trial.verdict(trial.again(True, trial.allow), failed)
        if lenient.status != "fail" or cause == "unknown":
            verdict = lenient
    for way in grants.to_try(trial.allow, verdict.cause):
        if trial.verdict(trial.again(False, trial.allow | {way}), {})[0]:
            return verdict.advising(way)
    return verdict


def judge_like(
    kernel: Function,
    reference: Function,
    /,
    *inputs: Any,
    allow: Iterable[str] = (),
    strict: bool = False,
    **keywords: Any,
) -> Verdict:
    """`assert_like`, with the verdict returned whatever it is."""
    allowed = grants.allowed(allow)
    if unknown := sorted(allowed.difference(_core.allowable)):
        raise InputError(f"allow takes {', '.join(_core.allowable)}, not {unknown[0]!r}")
    with torch.inference_mode(False), torch.enable_grad():
        trial = Trial(kernel, reference, by_name(reference, inputs), keywords, allowed)
        return _judge(trial, strict)


def assert_like(kernel: Function, reference: Function, /, *inputs: Any, **keywords: Any) -> Verdict:
    """Raises AssertionError unless rounding explains how `kernel` differs from `reference`.

    Both are called on copies of the inputs, with any keywords but `allow` and `strict`. Their
    results are judged, with the gradients of the inputs and parameters that require one, and any
    inputs that the reference writes to. The kernel may round wherever the reference does, and may
    change no other memory. `allow` accepts behaviours by their causes' names. With `strict`,
    nothing is granted unasked. An op without a formula raises UnsupportedError.
    """
    __tracebackhide__ = True
    return judge_like(kernel, reference, *inputs, **keywords).require()
