"""The verdict on one call, from its own inputs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import e, inf, log2

import torch

from goldshard import _core
from goldshard._arrays import to_tensor
from goldshard._ops import Verdict, judge, tensors_of
from goldshard._options import words as flags
from goldshard.torch import attention, draws, forms, grants, kinds, ties
from goldshard.torch.calls import (
    Call,
    has_floats,
    is_random,
    mapped,
    same_bytes,
    schema_of,
    tensors_in,
    words,
)
from goldshard.torch.grants import Terms
from goldshard.torch.inquiry import Inquiry
from goldshard.torch.modes import afresh
from goldshard.torch.table import entry_for
from goldshard.torch.tape import Result, Tape, as_reals
from goldshard.torch.wide import Wide, recorded

LARGEST = 1 << 26  # Elements of a tensor in a call that does not fall into blocks.
PASS = Verdict({}, "PASS: rounding explains every difference.", "pass")
# They give a Python number or truth value.
READERS = ("_local_scalar_dense", "allclose", "equal", "is_nonzero")
UNEQUAL = "Its integers differ in their last digits."
# The first of an op's results that is a workspace, and means something only to its backward.
WORKSPACES = {
    "_ctc_loss": 1,
    "log_sigmoid_forward": 1,
    "_embedding_bag": 1,
    "_embedding_bag_forward_only": 1,
}
# A vector's sign, or a pivot, may be chosen otherwise.
NOT_UNIQUE = words("""
    _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd geqrf linalg_eig
    linalg_ldl_factor_ex linalg_lu linalg_lu_factor_ex linalg_qr _linalg_eigvals linalg_eigvals
""")


def refuted(cause: str, explanation: str) -> Verdict:
    return Verdict.of(_core.verdict_of([], [("the result", cause, explanation)]))


def are_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    if same_bytes(a, b):
        return True
    a, b = (x.view(torch.uint8) if x.itemsize == 1 else as_reals(x) for x in (a, b))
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


def _named(call: Call, results: Sequence[object]) -> dict[str, object]:
    names = dict(enumerate(each.name for each in call.op._schema.returns))
    return {
        "result" if len(call.results) == 1 else names.get(i) or f"result {i}": x
        for i, x in enumerate(results[: WORKSPACES.get(call.name)])
        if x is not None
    }


def _inquiry(call: Call, tape: Tape, truths: Sequence[Result | None], terms: Terms) -> Inquiry:
    theirs = {
        name: x
        for name, x in _named(call, call.results).items()
        if isinstance(x, torch.Tensor) and x.numel()
    }
    results = {
        name: x
        for name, x in _named(call, truths).items()
        if isinstance(x, Result) and name in theirs
    }
    for name, x in results.items():
        if x.truth.shape != as_reals(theirs[name]).shape:
            raise call.refuse("on the CPU, its result has another shape")
    inquiry = Inquiry(tape, results, theirs, terms)
    inquiry.settle(list(results))
    return inquiry


def _verdict(call: Call, inquiry: Inquiry) -> Verdict:
    before = tensors_in(call.args.get("self")) if "self" in schema_of(call.op).written else []

    def unchanged(_: object) -> dict[str, _core.Tensor]:
        return dict.fromkeys(inquiry.claims, to_tensor(as_reals(before[0]).float()))

    return inquiry.verdict(
        more=[("unchanged", "the op changes nothing", unchanged)] if before else []
    )


def _as_theirs_where_free(call: Call, ours: list[torch.Tensor]) -> list[torch.Tensor]:
    """Where the op does not say what the result is, theirs is as good as any."""
    theirs, args, name = call.outputs(), call.args, call.name
    if kinds.is_choice(call):
        if not ties.chooses_alike(call, args["self"], theirs[-1], ours[-1], torch.zeros(())):
            return ours
        return [ties.picked(call, args["self"], theirs[-1]), theirs[-1]][-len(ours) :]
    source = args.get("src", args.get("source", args.get("values", args.get("self"))))
    if name in kinds.CASTS and source.is_floating_point() and not has_floats(ours[0]):
        if ours[0].dtype == torch.bool or ours[0].is_floating_point():
            return ours
        limits, whole = torch.iinfo(ours[0].dtype), source.double().trunc()
        return [torch.where((whole >= limits.min) & (whole < limits.max + 1.0), ours[0], theirs[0])]
    places = torch.arange(ours[0].numel()).view(ours[0].shape)
    if name == "scatter" and "src" in args:  # Of several values for one place, any may win.
        targets = places.gather(args["dim"], args["index"])
        source = source[tuple(map(slice, targets.shape))]
    elif name in ("index_put", "_index_put_impl", "_unsafe_index_put"):
        targets = torch.ops.aten.index(places, args["indices"])
    elif name in ("index_copy", "put"):
        targets = (
            places.take(args["index"])
            if name == "put"
            else places.index_select(args["dim"], args["index"])
        )
        source = source.reshape(targets.shape)
    else:
        return ours
    won = targets[theirs[0].take(targets) == source]
    return [ours[0].put(won, theirs[0].take(won))]


def judge_copy(call: Call, ours: Sequence[torch.Tensor]) -> Verdict:
    """For results that must equal `ours`."""
    theirs = call.outputs()
    ours = [mine.to(real.dtype) for real, mine in zip(theirs, ours, strict=False)]
    if all(map(are_equal, theirs, ours)):
        return PASS
    if any(a.shape != b.shape for a, b in zip(theirs, ours, strict=False)):
        return refuted(
            "shape",
            f"It is {[list(x.shape) for x in theirs]}, and not {[list(x.shape) for x in ours]}.",
        )
    ours = _as_theirs_where_free(call, ours)
    if all(map(are_equal, theirs, ours)):
        return PASS
    if any(map(differ_unseen, theirs, ours)):
        return refuted("unknown", UNEQUAL)
    truths = [Result(as_reals(x).double(), x.dtype.to_real()) for x in ours]
    call = replace(call, results=theirs)
    return _verdict(call, _inquiry(call, Tape(), truths, Terms(strict=True)))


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
    args = mapped(call.args, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"))
    try:
        wanted = call.run(args | {"device": "meta"} if "device" in args else args)
    except RuntimeError:  # It has no kernel for meta tensors.
        return None
    for i, (real, right) in enumerate(zip(call.results, wanted, strict=False)):
        # Devices differ in whether they keep statistics in the inputs' dtype.
        if not isinstance(real, torch.Tensor) or right is None or (i > 0 and real.dtype in floats):
            continue
        are_floats = real.is_floating_point() and right.is_floating_point()
        if are_floats and torch.finfo(real.dtype).eps > torch.finfo(right.dtype).eps:
            advice = _core.advice_to_allow("narrow-result")
            return refuted("narrow-result", f"It is {real.dtype}, not {right.dtype}. {advice}")
    return None


def _with_random_signs(call: Call) -> Call:
    """Its sums no longer cancel. A backward op is linear in its gradient."""
    generator = torch.Generator("cpu").manual_seed(0)
    floats = [x for x in call.inputs() if has_floats(x) and x.itemsize > 1]
    gradients = tensors_in([x for key, x in call.args.items() if key.startswith("grad")])
    chosen = set(map(id, gradients or floats))

    def flip(x: torch.Tensor) -> torch.Tensor:
        heads = torch.rand(x.shape, generator=generator) < 0.5
        return torch.where(heads, x, -x) if id(x) in chosen else x

    return replace(call, args=mapped(call.args, flip))


def _by_tape(call: Call, terms: Terms, skips_first: bool = False) -> Verdict:
    if call.name == "_grouped_mm" and call.args["offs"] is not None and call.results[0].ndim == 2:
        out = call.results[0].clone()  # Beyond the last group it is not written.
        (out if call.args["self"].ndim == 2 else out.T)[int(call.args["offs"][-1]) :] = 0
        call = replace(call, results=[out])
    tape, truths = recorded(call)
    truths = [None, *truths[1:]] if skips_first else truths
    inquiry = _inquiry(call, tape, truths, replace(terms, is_free=call.name not in grants.CAREFUL))
    found = inquiry.findings
    cancelling = [
        name for name, x in found.items() if x.status == "inconclusive" or x.test == "grant"
    ]
    infinite = [
        name for name, x in found.items() if x.test == "finite" and not is_finite(call.inputs())
    ]
    with suppress(RuntimeError):  # The CPU may have no kernel for it, or none for these values.
        for name, x in _named(
            call, recorded(_with_random_signs(call))[1] if cancelling else ()
        ).items():
            if name in cancelling and isinstance(x, Result):
                inquiry.claims[name].uncancelled = to_tensor(x.truth)
        for name, x in _named(call, call.run() if infinite else ()).items():
            if name in infinite and isinstance(x, torch.Tensor):
                inquiry.claims[name].reference = to_tensor(as_reals(x))
    inquiry.settle(cancelling + infinite)
    if call.name in NOT_UNIQUE and inquiry.failing():
        if (verdict := _verdict(call, inquiry)).cause in ("scaled", "non-finite", "zeroed"):
            return verdict
        raise call.refuse("its results are not unique, and differ from those in f64")
    return _verdict(call, inquiry)


def _judge_attention(call: Call, terms: Terms) -> Verdict:
    parts = attention.attention_of(call)
    verdict, mask = _judge_parts(parts, terms), parts.inputs["mask"]
    # Kernels multiply the scores by log2(e), which turns the lowest finite ones into -inf.
    if not verdict and mask is not None and mask.is_floating_point():
        overflows = mask.float() * log2(e) == -inf
        parts.inputs["mask"] = mask.masked_fill(overflows, -inf)
        if (overflows & mask.isfinite()).any() and (masked := _judge_parts(parts, terms)):
            return masked
    return verdict


def _judge_parts(parts: attention.Attention, terms: Terms) -> Verdict:
    """By the table if it can, since that knows the usual mistakes."""

    def by_table(results: Mapping[str, torch.Tensor], **changed: None) -> Verdict:
        options = {"layout": "bhtd", "mask": parts.causality, "scale": parts.scale}
        return judge("attention", parts.inputs | changed, results, allow=terms.allow, **options)

    if parts.inputs["q"].dtype != torch.float64:
        verdict = by_table(parts.results)
        if (
            verdict.status != "fail"
            or not parts.given
            or by_table(parts.given, **{"out.grad": None})
        ):
            return verdict
    mode = Wide()
    with afresh(), torch.no_grad(), mode.entered():
        ours = parts.in_steps()
    results = {name: mode.result(ours[name]) for name in parts.results}
    inquiry = Inquiry(mode.tape, results, parts.results, terms)
    inquiry.settle(list(results))
    return inquiry.verdict()


def _is_replaced(call: Call) -> bool:
    """A kernel that was registered from Python would be its own truth."""
    name = call.op.name().replace("::", "/")
    return call.name not in forms.FORMS and f"{name}/CPU" in torch.library._impls


def judge_call(call: Call, terms: Terms) -> Verdict:
    """Of a call whose tensors are on the CPU. Raises InputError if it cannot be judged."""
    if call.op.namespace != "aten":
        raise call.refuse(
            "it takes the values of other ranks"
            if "c10d" in call.op.namespace
            else "it has no reference; give one in `references`"
        )
    if max(
        each.numel() for each in (*call.inputs(), *call.outputs())
    ) > LARGEST and not kinds.rounds_nothing(call):
        raise call.refuse("it is too large")
    if call.name in attention.NAMES | attention.PACKED:
        return _judge_attention(call, terms)
    if is_random(call) and call.name != "native_dropout":
        raise call.refuse("it is random")
    if entry := entry_for(call):
        if entry.op == "matmul" and _core.plainly_passes(
            entry.op,
            tensors_of(entry.inputs, False),
            to_tensor(entry.results["out"], False),
            flags(entry.options),
        ):
            return PASS
        verdict = judge(entry.op, entry.inputs, entry.results, allow=terms.allow, **entry.options)
        habit = grants.habit_of(call)
        if (
            verdict.status == "fail"
            and habit
            and not terms.strict
            and habit.cause not in terms.allow
        ):
            granted = _by_tape(call, terms)
            return verdict if granted.status == "fail" and verdict.cause != "unknown" else granted
        if not verdict or not entry.has_more or _is_replaced(call):
            return verdict
    if _is_replaced(call):
        raise call.refuse("its kernel for the CPU has been replaced; give another in `references`")
    if not kinds.rounds_nothing(call):
        return _by_tape(call, terms, skips_first=bool(entry))
    placed = {key: None for key in ("device", "pin_memory") if key in call.args}
    try:
        ours = call.run({**call.args, **placed})
    except RuntimeError:  # Other devices take more dtypes.
        ours = forms.compute(call, forms.widened(call) | {"self": call.inputs()[0].double()})
    return judge_copy(call, tensors_in(ours))
