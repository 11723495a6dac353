"""A call of an ATen op in one form, whether it was in place, `out=`, or on lists of tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from goldshard._core import InputError

aten = torch.ops.aten

# They compute nothing, though their schemas do not say so.
IDLE = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh", "record_stream"}
IDLE |= {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
NO_FORMULA = "there is no formula for it"
RUNNING_STATISTICS = ("running_mean", "running_var")


class UnsupportedError(InputError):
    """There is no formula for a call. The message names the op."""

    reason = NO_FORMULA


@dataclass(frozen=True)
class Call:
    op: Any  # As it was dispatched: aten.add_.Tensor.
    name: str  # Of its plain form: "add".
    args: Mapping[str, Any]  # By their names in the schema, with the values from before the call.
    results: Sequence[Any]  # What it returned or wrote. Any may be None.
    device: str

    def inputs(self) -> list[torch.Tensor]:
        return tensors_in(list(self.args.values()))

    def outputs(self) -> list[torch.Tensor]:
        return tensors_in(self.results)

    def mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Call":
        args, results = tree_map_only(torch.Tensor, change, (self.args, self.results))
        return replace(self, args=args, results=results)

    def run(self, function: Any = None, /, **changed: Any) -> list[Any]:
        """The results of the plain op, or of a function like it, with some arguments changed."""
        named = {each.name for each in self.op._schema.arguments if each.kwarg_only}
        if self.name in ("addcmul", "addcdiv"):  # Their _foreach forms take it by position.
            named.add("value")
        args = {**self.args, **changed}
        result = (function or getattr(aten, self.name))(
            *(value for key, value in args.items() if key not in named),
            **{key: value for key, value in args.items() if key in named},
        )
        return list(result) if isinstance(result, tuple | list) else [result]

    def refuse(self, reason: str = NO_FORMULA) -> UnsupportedError:
        error = UnsupportedError(f"cannot carry errors through {label(self.op)}: {reason}")
        error.reason = reason
        return error


def words(text: str) -> set[str]:
    return set(text.split())


def label(op: Any) -> str:
    """As in "aten.mm"."""
    return str(getattr(op, "overloadpacket", op))


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_idle(op: Any) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags or op._opname in IDLE


def is_random(call: Call) -> bool:
    return torch.Tag.nondeterministic_seeded in call.op.tags


def has_kernel(op: Any, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def is_composite(op: Any, tensors: Sequence[torch.Tensor] = ()) -> bool:
    """Whether it only calls other ops. Autograd opens these up, except in inference mode.

    A backend may have a kernel of its own for such an op, as MPS has for `linear`.
    """
    if not has_kernel(op, "CompositeImplicitAutograd"):
        return False
    devices = {each.device.type for each in tensors} or {"cpu"}
    return not any(has_kernel(op, torch._C._dispatch_key_for_device(each)) for each in devices)


def open_up(op: Any, args: Any, kwargs: Any) -> Any:
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


class Pending:
    """A call that is about to be made. `keep` copies a tensor that it will overwrite."""

    def __init__(
        self, op: Any, args: Any, kwargs: Any, keep: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        self.op = op
        self.before: dict[str, Any] = {}
        self.written: list[Any] = []
        self.returns_results = not op._schema.is_mutable or "batch_norm" in op._opname
        for place, each in enumerate(op._schema.arguments):
            value = args[place] if place < len(args) else kwargs.get(each.name, each.default_value)
            if not each.is_out:
                self.before[each.name] = value
            if "batch_norm" in op._opname and each.name in RUNNING_STATISTICS:
                self.written.append(value)  # Most of these schemas keep quiet about it.
            elif each.is_write:
                self.written.append(value)
        changing = {each.untyped_storage() for each in tensors_in(self.written)}
        if changing:
            self.before = tree_map_only(
                torch.Tensor,
                lambda each: keep(each) if each.untyped_storage() in changing else each,
                self.before,
            )

    def calls(self, result: Any) -> list[Call]:
        """One for each tensor of an op on lists, and otherwise one."""
        name = self.op._opname
        if self.op.namespace != "aten":
            name = label(self.op)
        elif name.startswith("__"):
            name = name.replace("__i", "__")
        else:
            name = name.removesuffix("_")
        returned = list(result) if isinstance(result, tuple | list) else [result]
        devices = [each.device.type for each in tensors_in((self.before, returned))]
        device = next((each for each in devices if each != "cpu"), "cpu")
        if not name.startswith(("_foreach_", "_fused_adam")):
            results = [*returned, *self.written] if self.returns_results else self.written
            return [Call(self.op, name, self.before, results, device)]

        lists = self.written or [returned]
        name, keys = _single_form(name, list(self.before))
        return [
            Call(
                self.op,
                name,
                {
                    key: _item(value, i)
                    for key, value in zip(keys, self.before.values(), strict=True)
                },
                [_item(each, i) for each in lists],
                device,
            )
            for i in range(len(lists[0]))
        ]


def _item(value: Any, index: int) -> Any:
    if isinstance(value, list | tuple):
        return value[index] if value else None
    return value


def _single_form(name: str, keys: list[str]) -> tuple[str, list[str]]:
    """The op that one on lists stands for, and its names for the same arguments."""
    name = name.removeprefix("_foreach_")
    others = {"lerp": ["end", "weight"], "clamp_min": ["min"], "clamp_max": ["max"]}
    others |= {key: ["tensor1", "tensor2", "value"] for key in ("addcmul", "addcdiv")}
    if name in others:
        return name, ["self", *others[name]]
    keys = ["other" if key in ("scalar", "scalars") else key for key in keys]
    return "linalg_vector_norm" if name == "norm" else name, keys
