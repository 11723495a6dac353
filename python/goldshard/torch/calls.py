"""A call of an ATen op in one form, whether it was in place, `out=`, or on lists of tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from goldshard import _core
from goldshard._core import InputError

aten = torch.ops.aten

# They compute nothing, though their schemas do not say so.
IDLE = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh", "record_stream"}
IDLE |= {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
IDLE |= {"_efficientzerotensor", "wait_tensor", "_wrap_tensor_autograd"}
# PyTorch's own ops that are written in Python, in terms of others.
IN_PYTHON = ("fsdp", "torch_attn", "torch_nn")
FLOATS = {torch.float64, torch.float32, torch.float16, torch.bfloat16}
FLOATS |= {
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.complex128,
    torch.complex64,
    torch.complex32,
}
HIGHER_ORDER = "it calls functions in a way that no mode can follow"
IMPLICIT = "CompositeImplicitAutograd"
BRANCHES = (list, tuple, dict)
RUNNING_STATISTICS = ("running_mean", "running_var")
ON_LISTS = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")


class UnsupportedError(InputError):
    """A call cannot be followed in f64. The message names the op."""

    def __init__(self, op: str, reason: str) -> None:
        super().__init__(f"cannot follow {op}: {reason}")
        self.op, self.reason = op, reason


@dataclass(frozen=True)
class Schema:
    name: str  # Of the plain form: "add" for add_ and for _foreach_add.
    defaults: dict[str, Any]  # Of all its arguments, in order.
    named: frozenset[str]  # Those that are not given by position,
    outs: frozenset[str]  # that are only written,
    written: tuple[str, ...]  # that are written at all,
    lists: frozenset[str]  # and that have an item for each of several calls.
    returns_more: bool  # Than what it writes.


@cache
def schema_of(op: Any) -> Schema:
    name, arguments = op._opname, op._schema.arguments
    is_on_lists = name.startswith(ON_LISTS)
    # Most of batch norm's schemas keep quiet about these.
    quiet = RUNNING_STATISTICS if "batch_norm" in name and "backward" not in name else ()
    name = name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_")
    return Schema(
        name.removeprefix("_foreach_") if op.namespace == "aten" else label(op),
        {x.name: x.default_value for x in arguments},
        frozenset(x.name for x in arguments if x.kwarg_only),
        frozenset(x.name for x in arguments if x.is_out),
        tuple(x.name for x in arguments if x.is_write or x.name in quiet),
        frozenset(x.name for x in arguments if is_on_lists and isinstance(x.type, torch.ListType)),
        any(not (x.alias_info and x.alias_info.is_write) for x in op._schema.returns),
    )


@dataclass(slots=True)
class Call:
    op: Any  # As it was dispatched: aten.add_.Tensor.
    name: str  # Of its plain form: "add".
    args: Mapping[str, Any]  # By their names in the schema, with the values from before the call.
    results: Sequence[Any]  # What it returned, and then what it wrote. Any may be None.
    device: str

    def inputs(self) -> list[torch.Tensor]:
        return tensors_in(self.args)

    def outputs(self) -> list[torch.Tensor]:
        return tensors_in(self.results)

    def mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Call":
        return replace(self, args=mapped(self.args, change), results=mapped(self.results, change))

    def run(self, args: Mapping[str, Any] | None = None, function: Any = None) -> list[Any]:
        """The results on these arguments, which stay as they are. `function` stands for the op."""
        schema, args = schema_of(self.op), args or self.args
        if schema.returns_more and not (schema.written or schema.lists or function):
            result = self.op._op(**args) if schema.named else self.op._op(*args.values())
            return _flat(result) if isinstance(result, BRANCHES) else [result]
        given = dict(args)
        for key in schema.lists - schema.outs:
            given[key] = [] if given[key] is None else [given[key]]
        if schema.outs and not function:
            function = getattr(getattr(torch.ops, self.op.namespace), self.op._opname)
        written = [key for key in schema.written if key not in schema.outs]
        given |= {key: mapped(given[key], torch.clone) for key in written}
        result = (function or self.op)(
            *(value for key, value in given.items() if key not in schema.named),
            **{key: value for key, value in given.items() if key in schema.named},
        )
        returned = _flat([result]) if schema.returns_more or schema.outs else []
        return returned + _flat(
            [given[key] or None if key in schema.lists else given[key] for key in written]
        )

    def refuse(self, reason: str) -> UnsupportedError:
        return UnsupportedError(label(self.op), reason)


def words(text: str) -> set[str]:
    return set(text.split())


def label(op: Any) -> str:
    """As in "aten.mm"."""
    return str(getattr(op, "overloadpacket", op))


def _flat(values: Any, kind: type = object, flat: list[Any] | None = None) -> list[Any]:
    flat = [] if flat is None else flat
    for x in values.values() if isinstance(values, dict) else values:
        if isinstance(x, BRANCHES):
            _flat(x, kind, flat)
        elif isinstance(x, kind):
            flat.append(x)
    return flat


def tensors_in(tree: Any, kind: type = torch.Tensor) -> list[Any]:
    return _flat(tree if isinstance(tree, BRANCHES) else (tree,), kind)


def mapped(tree: Any, change: Callable[[Any], Any], kind: Any = torch.Tensor) -> Any:
    """With each leaf of that `kind` changed. It is many times quicker than PyTorch's trees."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, dict):
        return {
            key: change(x)
            if isinstance(x, kind)
            else mapped(x, change, kind)
            if isinstance(x, BRANCHES)
            else x
            for key, x in tree.items()
        }
    return [mapped(x, change, kind) for x in tree] if type(tree) in (list, tuple) else tree


def as_stored(x: torch.Tensor) -> torch.Tensor:
    """Without the signs that PyTorch applies lazily, and that kernels within a dispatch ignore."""
    x = x.conj() if x.is_conj() else x
    return x._neg_view() if x.is_neg() else x


def same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A quick test. It is also false unless both are on the CPU, and dense alike."""
    if (
        a.shape != b.shape
        or a.stride() != b.stride()
        or a.dtype != b.dtype
        or a.is_conj() != b.is_conj()
        or a.is_neg() != b.is_neg()
    ):
        return False
    is_here = a.is_cpu and b.is_cpu and a.data_ptr() != 0 != b.data_ptr()
    return is_here and is_dense(a) and _core.same_bytes(a.data_ptr(), b.data_ptr(), a.nbytes)


def is_dense(x: torch.Tensor) -> bool:
    """Whether its elements fill their memory, in any order."""
    return bool(x.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense(x))


def has_floats(x: torch.Tensor) -> bool:
    """Formats of scales and of packed codes count as integers: their rounding is their meaning."""
    return x.dtype in FLOATS


@cache
def is_idle(op: Any) -> bool:
    if isinstance(op, torch._ops.HigherOrderOperator):
        return False
    return op.is_view or torch.Tag.inplace_view in op.tags or op._opname in IDLE


@cache
def is_view(op: Any) -> bool:
    """Whether it never copies, as `reshape` may."""
    return is_idle(op) and op.is_view and op.namespace == "aten" and not has_kernel(op, IMPLICIT)


def is_random(call: Call) -> bool:
    return torch.Tag.nondeterministic_seeded in call.op.tags and call.args.get("dropout_p") != 0


@cache
def has_kernel(op: Any, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def is_composite(op: Any, tensors: Sequence[torch.Tensor] = ()) -> bool:
    """Whether it only calls other ops. Autograd opens these up, except in inference mode.

    A backend may have a kernel of its own for such an op, as MPS has for `linear`.
    """
    if isinstance(op, torch._ops.HigherOrderOperator):  # The others refuse to run under a mode.
        return bool(op.name().startswith("flex_attention"))
    if not has_kernel(op, IMPLICIT):
        return op.namespace in IN_PYTHON
    devices = {each.device.type for each in tensors} or {"cpu"}
    return not any(has_kernel(op, torch._C._dispatch_key_for_device(each)) for each in devices)


def open_up(op: Any, args: Any, kwargs: Any) -> Any:
    """A composite op, or `flex_attention`, by the ops that it calls."""
    if isinstance(op, torch._ops.HigherOrderOperator):
        return op.dispatch(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
    if has_kernel(op, IMPLICIT):
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    device = torch._C._dispatch_key_for_device(tensors_in((args, kwargs))[0].device.type)
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, device))
    return op.redispatch(keys, *args, **kwargs)


class Pending:
    """A call that is about to be made. `keep` saves a tensor that it will overwrite."""

    def __init__(
        self, op: Any, args: Any, kwargs: Any, keep: Callable[[torch.Tensor], Any]
    ) -> None:
        self.op, self.schema = op, schema_of(op)
        given = self.schema.defaults | dict(zip(self.schema.defaults, args, strict=False)) | kwargs
        self.written = [given[key] for key in self.schema.written]
        self.before = {key: x for key, x in given.items() if key not in self.schema.outs}
        if changing := {x.untyped_storage() for x in tensors_in(self.written)}:
            self.before = mapped(
                self.before, lambda x: keep(x) if x.untyped_storage() in changing else x
            )

    def calls(self, result: Any) -> list[Call]:
        """One for each tensor of an op on lists, and otherwise one."""
        schema = self.schema
        results = [result, *self.written] if schema.returns_more else self.written
        devices = (x.device.type for x in tensors_in((self.before, results)))
        device = next((each for each in devices if each != "cpu"), "cpu")
        if not schema.lists:
            return [Call(self.op, schema.name, self.before, _flat(results), device)]

        def item(key: str, value: Any, i: int) -> Any:
            if key in schema.lists:
                return value[i] if value else None
            return value[i : i + 1] if key == "scalars" else value

        return [
            Call(
                self.op,
                schema.name,
                {key: item(key, value, i) for key, value in self.before.items()},
                [each[i] if each else None for each in results],
                device,
            )
            for i in range(len(results[0]))
        ]
