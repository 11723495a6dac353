"""A fused kernel against plain PyTorch code for the same thing."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from math import isclose, isnan
from typing import Any

import torch

from goldshard import _core
from goldshard._core import InputError
from goldshard._ops import Verdict
from goldshard.torch import grants
from goldshard.torch.memory import Snapshots
from goldshard.torch.reference import Fault, Reference
from goldshard.torch.runs import Function, Run, Tensors, by_name, counterparts, local

# A loss's gradient. It is not 1, which a kernel could ignore; nor larger, since a kernel that finds
# its gradient in forward then magnifies the rounding of that.
OF_A_NUMBER = -0.75
UNSTEADY = (
    "The kernel was right on these inputs at first, and wrong when it was called again. "
    "It reads memory that nobody wrote, or has a race."
)


def require_shapes(theirs: Tensors, ours: Tensors) -> None:
    found, wanted = ({name: list(x.shape) for name, x in each.items()} for each in (theirs, ours))
    if found != wanted:
        raise AssertionError(f"the kernel gives {found}, but the reference gives {wanted}")


def _upstream(theirs: Tensors, ours: Tensors) -> Tensors:
    """Random gradients that both dtypes hold."""
    # With a usual seed they would equal the user's first input, and a norm's gradient would vanish.
    generator = torch.Generator("cpu").manual_seed(0x9E3779B9)
    upstream = {
        name: torch.empty_like(x, memory_format=torch.contiguous_format)
        for name, x in ours.items()
        if x.requires_grad
    }
    for name, x in upstream.items():
        dtype = torch.complex64 if x.is_complex() else torch.float32
        drawn = torch.randn(local(x).shape, generator=generator, dtype=dtype, device="cpu")
        local(x).copy_(drawn.to(theirs[name].dtype) if x.numel() > 1 else OF_A_NUMBER)
    return upstream


def _unequal_numbers(theirs: dict[str, Any], ours: dict[str, Any], unit: float) -> list[Fault]:
    def agree(a: Any, b: Any) -> bool:
        if isinstance(b, float) and isinstance(a, float | int):
            return isclose(a, b, rel_tol=max(2 * unit, 2**-20)) or (isnan(a) and isnan(b))
        return bool(a == b)

    return [
        (name, "unknown", f"It is {theirs.get(name)!r}, and not {ours.get(name)!r}.")
        for name in ours | theirs
        if not agree(theirs.get(name), ours.get(name))
    ]


def _differ(a: torch.Tensor, b: torch.Tensor) -> bool:
    a, b = (local(x).detach().resolve_conj().flatten().contiguous() for x in (a, b))
    return not torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def judge_run(
    make_run: Callable[[], Run],
    reference: Reference,
    terms: grants.Terms,
    again: Sequence[Callable[[], AbstractContextManager[Any]]] = (),
    arrange: Callable[[torch.Tensor], torch.Tensor] = lambda x: x,
) -> Verdict:
    """After a pass, the kernel runs within each of `again`, and any other bits are judged too.

    `arrange` may give the gradients of its results other strides.
    """
    ours, run, random_state = reference.run, make_run(), torch.get_rng_state()
    written = {name: run.inputs[name] for name in reference.written}
    memory = [Snapshots((name, local(x)) for name, x in run.inputs.items())]
    surroundings = Snapshots(reference.surroundings())

    def results_so_far() -> Tensors:
        """Backward may reuse their memory."""
        results = run.outputs | {name: run.inputs[name] for name in written}
        return {name: x.detach().clone() for name, x in results.items()}

    def copies_of_upstream() -> Tensors:
        return {name: arrange(x.to(run.outputs[name], copy=True)) for name, x in upstream.items()}

    with reference.rewound():  # They may share a module.
        run.forward()
        require_shapes(run.outputs, ours.outputs)
        upstream = _upstream(run.outputs, ours.outputs)
        theirs = results_so_far()

        is_trained = run.leaves() or any(x.requires_grad for x in run.outputs.values())
        wanted = ours.parameters() if is_trained else {}
        parameters = counterparts(wanted, run.parameters())
        copies = copies_of_upstream()
        memory.append(Snapshots((f"{name}.grad", local(x)) for name, x in copies.items()))
        theirs |= run.backward(run.leaves() | parameters, copies)
    detached = [name for name in upstream if is_trained and not run.outputs[name].requires_grad]
    upstream = {name: x for name, x in upstream.items() if name not in detached}
    # The reference needs these again, so a change cannot be allowed.
    faults = surroundings.faults([], advice="Pass it as an input.")
    overwritten = [x for each in memory for x in each.faults([*map(local, written.values())])]
    plain, storages = (
        run.plain,
        {name: local(x).untyped_storage() for name, x in run.outputs.items()},
    )
    del run, memory, copies, surroundings  # They may be large.
    if not faults:
        reference.backward(parameters, upstream)

    faults += _unequal_numbers(plain, ours.plain, reference.mode.number_unit)
    faults += [] if "overwrite" in terms.allow else overwritten
    gaps = [
        f"The reference trains {name}, and the kernel has no gradient that is plainly its own. "
        "Pass the weights as inputs, or freeze them."
        for name in wanted
        if name not in parameters
    ][:1]
    gaps += [
        f"The kernel's {name} is memory that the reference wrote. Pass that buffer as an input."
        for name, storage in storages.items()
        if storage in reference.mode.written
    ]
    advice = "If that is meant, detach it in the reference too."
    gaps += [f"The kernel's {name} has no gradient. {advice}" for name in detached]
    verdict = reference.verdict(theirs, terms, faults, gaps)
    for surrounding in again if verdict else ():
        run = make_run()
        torch.set_rng_state(random_state)
        with reference.rewound(), surrounding():
            run.forward()
            other, copies = results_so_far(), copies_of_upstream()
            other |= run.backward(run.leaves() | counterparts(wanted, run.parameters()), copies)
        differs = any(map(_differ, other.values(), theirs.values()))
        if differs and (second := reference.verdict(other, terms)).status == "fail":
            return second.noting([UNSTEADY])
    failed = [name for name, x in verdict.tensors.items() if x.cause == "unknown"]
    if len(upstream) > 1 and failed and all(name.endswith(".grad") for name in failed):
        return verdict.noting([f"Each result gets a gradient. The kernel may ignore one. {advice}"])
    return verdict


def terms_of(allow: Iterable[str], strict: bool) -> grants.Terms:
    terms = grants.Terms(grants.allowed(allow), strict)
    if unknown := sorted(terms.allow.difference(_core.allowable)):
        raise InputError(f"allow takes {', '.join(_core.allowable)}, not {unknown[0]!r}")
    return terms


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
    terms = terms_of(allow, strict)
    named = by_name(reference, inputs)
    with torch.inference_mode(False), torch.enable_grad():
        ours = Reference(reference, named, keywords)
        return judge_run(lambda: Run(kernel, named, keywords), ours, terms)


def assert_like(kernel: Function, reference: Function, /, *inputs: Any, **keywords: Any) -> Verdict:
    """Raises AssertionError unless rounding explains how `kernel` differs from `reference`.

    Both are called on copies of the inputs, with any keywords but `allow` and `strict`. Their
    results are judged, with the gradients of the inputs and parameters that require one, and any
    inputs that the reference writes to. The kernel may use another algorithm, and 16-bit operands
    if the reference has 16-bit values. It may change no other memory. `allow` accepts behaviours by
    their causes' names. With `strict`, the kernel may round only where the reference does.

    The reference may use loops, complex numbers, solves, FFTs or `flex_attention`, but sparse
    tensors raise UnsupportedError. Its `scaled_dot_product_attention` counts as that op's steps in
    the inputs' dtype. The copies keep the inputs' strides. Numbers and the fields of dataclasses
    are results too, and backward starts from random gradients of the results.

    The verdict is inconclusive if the kernel detaches a result and the reference does not, or if it
    lacks one of the reference's parameters. Detaching all results raises AssertionError.
    Parameters' gradients are not judged if neither an input nor the kernel's results require a
    gradient.
    """
    __tracebackhide__ = True
    return judge_like(kernel, reference, *inputs, **keywords).require()
