"""The verdict on one call, from its own inputs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from goldshard import _core
from goldshard._arrays import dtype_name, to_tensor
from goldshard._core import Bounded
from goldshard._ops import Verdict, judge
from goldshard.torch import draws, grants, moves
from goldshard.torch.calls import Call, is_random, tensors_in
from goldshard.torch.carry import Carry
from goldshard.torch.fields import exact
from goldshard.torch.table import entry_for

LARGEST = 1 << 26  # Elements of a tensor in a call that does not fall into blocks.
PASS = Verdict({}, "PASS: the values are equal.", "pass")
# They give a Python number or truth value.
READERS = ("_local_scalar_dense", "allclose", "equal", "is_nonzero")
UNEQUAL = "Its integers differ in their last digits."
Results = Sequence[torch.Tensor | None]


def refuted(cause: str, explanation: str) -> Verdict:
    return Verdict.of(_core.judge_by([], [("the result", cause, explanation)]))


def _by(
    call: Call,
    expected: Sequence[tuple[torch.Tensor | None, Bounded | None]],
    granted: str = "",
    references: Results = (),
    uncancelled: Results = (),
) -> Verdict:
    def like(others: Results, i: int, real: torch.Tensor) -> _core.Tensor | None:
        other = others[i] if i < len(others) else None
        return to_tensor(other) if other is not None and other.shape == real.shape else None

    names = dict(enumerate(each.name for each in call.op._schema.returns))
    before = tensors_in(call.args.get("self")) if call.op._schema.is_mutable else []
    claims = [
        _core.Claim(
            "result" if len(expected) == 1 else names.get(i) or f"result {i}",
            to_tensor(real),
            value,
            dtype_name(real.dtype),
            like(references, i, real),
            like(uncancelled, i, real),
            granted,
            like(before, i, real),
        )
        for i, (real, value) in enumerate(expected)
        if real is not None and value is not None and real.numel()
    ]
    return Verdict.of(_core.judge_by(claims))


def are_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(
        a.shape == b.shape and (torch.equal(a, b) or ((a == b) | ((a != a) & (b != b))).all())
    )


def differ_unseen(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether 64-bit integers differ, though not in the f64 that holds true values."""
    if a.dtype != b.dtype or a.dtype not in (torch.int64, torch.uint64):
        return False
    return not torch.equal(a.cpu(), b.cpu()) and torch.equal(a.cpu().double(), b.cpu().double())


def is_finite(tensors: Sequence[torch.Tensor]) -> bool:
    return all((x.cpu().float() if x.itemsize == 1 else x.cpu()).isfinite().all() for x in tensors)


def judge_copy(call: Call, ours: Sequence[torch.Tensor]) -> Verdict:
    """For results that must equal `ours`. Of equal elements, a choice may take any."""
    pairs = [(real, mine.to(real.dtype)) for real, mine in zip(call.outputs(), ours, strict=False)]
    if moves.is_choice(call) and not are_equal(*pairs[-1]):
        x, (theirs, mine) = call.args["self"], pairs[-1]
        with suppress(IndexError, RuntimeError):  # Places out of range stay, and fail.
            pairs[-1] = (moves.picked(call, x, theirs), moves.picked(call, x, mine))
    if all(are_equal(*pair) for pair in pairs):
        return PASS
    if any(differ_unseen(*pair) for pair in pairs):
        return refuted("unknown", UNEQUAL)
    return _by(call, [(real, exact(mine)) for real, mine in pairs])


def judge_reading(call: Call) -> Verdict:
    """Of `item()` and the like."""
    is_item = call.name == "_local_scalar_dense"
    theirs, ours = call.results[0], call.args["self"].flatten().tolist() if is_item else call.run()
    if theirs == ours[0] or (theirs != theirs and ours[0] != ours[0]):
        return PASS
    return refuted("unknown", f"It is {theirs!r}, and not {ours[0]!r}.")


def judge_draw(call: Call) -> Verdict:
    problem = draws.problem_with(call)
    return refuted("improbable", problem) if problem else PASS


def narrowed(call: Call) -> Verdict | None:
    """A failure, if a result has fewer digits than the op should give it."""
    floats = [x.dtype for x in call.inputs() if x.is_floating_point()]
    asked = [each for each in call.args.values() if isinstance(each, torch.dtype)]
    made = [x.dtype for x in call.outputs() if x.is_floating_point()]
    usual = floats + asked or [torch.get_default_dtype()]
    is_plain = call.op.namespace == "aten" and not call.op._schema.is_mutable
    if not made or len({*usual, *made}) == 1 or not is_plain:
        return None
    args: dict[str, Any] = tree_map_only(
        torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), dict(call.args)
    )
    try:
        wanted = call.run(**args | {"device": "meta"} if "device" in args else args)
    except RuntimeError:  # It has no kernel for meta tensors.
        return None
    for i, (real, right) in enumerate(zip(call.results, wanted, strict=False)):
        # Devices differ in whether they keep statistics in the inputs' dtype.
        if real is None or right is None or (i > 0 and real.dtype in floats):
            continue
        are_floats = real.is_floating_point() and right.is_floating_point()
        if are_floats and torch.finfo(real.dtype).eps > torch.finfo(right.dtype).eps:
            advice = _core.advice_to_allow("narrow-result")
            return refuted("narrow-result", f"It is {real.dtype}, not {right.dtype}. {advice}")
    return None


def _on_the_cpu(call: Call) -> Results:
    with suppress(RuntimeError):  # It has no kernel there, or none for these values.
        return call.mapped(torch.clone).run()
    return ()


def is_outside_domain(call: Call) -> bool:
    """Whether an elementwise function has NaNs, but only where it also has them in f64."""
    is_pointwise = call.op.namespace == "aten" and torch.Tag.pointwise in call.op.tags
    if not is_pointwise or not (nans := call.outputs()[0].cpu().isnan()).any():
        return False
    wide = call.mapped(lambda x: x.cpu().double() if x.is_floating_point() else x.cpu())
    return any(x.isnan()[nans].all() for x in tensors_in(_on_the_cpu(wide)))


def _with_random_signs(call: Call) -> Call:
    """Its sums no longer cancel. A backward op is linear in its first argument, the gradient."""
    generator = torch.Generator("cpu").manual_seed(0)
    floats = [x for x in tensors_in(list(call.args.values())) if x.is_floating_point()]
    chosen = set(map(id, floats[:1] if "backward" in call.name else floats))

    def flip(x: torch.Tensor) -> torch.Tensor:
        heads = torch.rand(x.shape, generator=generator, device="cpu") < 0.5
        return torch.where(heads, x, -x) if id(x) in chosen else x

    return replace(call, args=tree_map_only(torch.Tensor, flip, call.args))


def judge_call(call: Call, allow: frozenset[str], granted: str = "") -> Verdict:
    """Of a call whose tensors are on the CPU. Raises InputError if there is no formula.

    If a cause is `granted`, a careless kernel may do what it is known to do, up to a limit.
    """
    habit = grants.carelessness(call)
    # The table does not know the habits of particular kernels, apart from the embedding's.
    is_habitual = habit and grants.CAUSES[habit] in allow and "embedding" not in call.name
    entry = None if granted else entry_for(call)
    if entry is None and not is_random(call) and moves.rounds_nothing(call):
        placed = {key: None for key in ("device", "pin_memory") if key in call.args}
        with torch.device("cpu"):
            return judge_copy(call, call.run(**placed))
    if max(each.numel() for each in (*call.inputs(), *call.outputs())) > LARGEST:
        raise call.refuse("it is too large")
    if entry is not None:
        verdict = judge(entry.op, entry.inputs, entry.results, allow=allow, **entry.options)
        if verdict.status == "fail" and is_habitual:
            entry = None
        elif not verdict or not entry.has_more:
            return verdict
    half = grants.narrow_dtype(call.inputs())
    expected = Carry(bool(granted), allow, half).expect(call)
    if entry is not None:
        expected[0] = None
    pairs = list(zip(call.results, expected, strict=False))
    verdict = _by(call, pairs, granted)
    if any(x.status == "inconclusive" or x.test == "grant" for x in verdict.tensors.values()):
        return _by(call, pairs, granted, (), _on_the_cpu(_with_random_signs(call)))
    if verdict.cause == "non-finite" and not is_finite(call.inputs()):
        return _by(call, pairs, granted, _on_the_cpu(call))
    return verdict
