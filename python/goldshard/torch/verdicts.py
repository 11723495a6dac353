"""The verdict on one call, from its own inputs."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from goldshard import _core
from goldshard._arrays import to_tensor
from goldshard._core import Bounded
from goldshard._ops import Verdict, judge
from goldshard.torch import moves
from goldshard.torch.calls import Call, is_random
from goldshard.torch.carry import Carry
from goldshard.torch.fields import exact
from goldshard.torch.table import entry_for

LARGEST = 1 << 26  # Elements of a tensor in a call that does not fall into blocks.
PASS = Verdict({}, "PASS: the values are equal.")


def _by(call: Call, expected: Sequence[tuple[torch.Tensor | None, Bounded | None]]) -> Verdict:
    returns = [each.name for each in call.op._schema.returns]
    named = [
        (
            "result" if len(expected) == 1 else dict(enumerate(returns)).get(i) or f"result {i}",
            to_tensor(real),
            value,
        )
        for i, (real, value) in enumerate(expected)
        if real is not None and value is not None
    ]
    return Verdict.of(_core.judge_by(named))


def are_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(
        a.shape == b.shape and (torch.equal(a, b) or ((a == b) | ((a != a) & (b != b))).all())
    )


def judge_copy(call: Call, ours: Sequence[torch.Tensor]) -> Verdict:
    """For results that must equal `ours`. Of equal elements, a choice may take any."""
    pairs = [(real, mine.to(real.dtype)) for real, mine in zip(call.outputs(), ours, strict=False)]
    if moves.is_choice(call) and not are_equal(*pairs[-1]):
        x, (theirs, mine) = call.args["self"], pairs[-1]
        with suppress(IndexError, RuntimeError):  # Places out of range stay, and fail.
            pairs[-1] = (moves.picked(call, x, theirs), moves.picked(call, x, mine))
    if all(are_equal(*pair) for pair in pairs):
        return PASS
    return _by(call, [(real, exact(mine)) for real, mine in pairs])


def judge_call(call: Call, is_lenient: bool) -> Verdict:
    """Of a call whose tensors are on the CPU. Raises InputError if there is no formula."""
    entry = None if is_lenient else entry_for(call)
    if entry is None and not is_random(call) and moves.rounds_nothing(call):
        placed = {key: None for key in ("device", "pin_memory") if key in call.args}
        with torch.device("cpu"):
            return judge_copy(call, call.run(**placed))
    if max(each.numel() for each in (*call.inputs(), *call.outputs())) > LARGEST:
        raise call.refuse("it is too large")
    if entry is not None:
        verdict = judge(entry.op, entry.inputs, entry.results, **entry.options)
        if not verdict or not entry.has_more:
            return verdict
    expected = Carry(is_lenient).expect(call)
    if entry is not None:
        expected[0] = None
    return _by(call, list(zip(call.results, expected, strict=False)))
