"""A kernel or a reference, run on its own copies of the inputs."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map

from goldshard import _core
from goldshard._arrays import to_tensor, to_torch

Tensors = dict[str, torch.Tensor]
Function = Callable[..., Any]
PLAIN = (Number, np.generic, str, bytes, torch.dtype, torch.device, type(None))


def leaves_of(name: str, tree: Any) -> Iterator[tuple[str, Any]]:
    for path, leaf in tree_flatten_with_path(tree)[0]:
        place = _core.printable(name + keystr(path))
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            for field in dataclasses.fields(leaf):
                yield from leaves_of(f"{place}.{field.name}", getattr(leaf, field.name))
        else:
            yield place, leaf


def local(x: torch.Tensor) -> torch.Tensor:
    """The plain tensor within a wrapper, such as a DTensor's shard."""
    x = x.wait() if type(x).__name__ == "AsyncCollectiveTensor" else x
    return (
        local(getattr(x, x.__tensor_flatten__()[0][0])) if hasattr(x, "__tensor_flatten__") else x
    )


def copied(tree: Any) -> Any:
    return tree_map(_copy, tree)


def _copy(x: Any) -> Any:
    """Tensors keep their strides and offset, since kernels get those wrong."""
    if isinstance(x, torch.Tensor) and (
        local(x) is not x or x.is_conj() or x.layout != torch.strided
    ):
        return x.detach().clone().requires_grad_(x.requires_grad)
    if isinstance(x, torch.Tensor):
        place = x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride()
        return x.new_empty(0).set_(*place).requires_grad_(x.requires_grad)
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        x = copy.copy(x)
        for field in dataclasses.fields(x):  # It may be frozen.
            object.__setattr__(x, field.name, copied(getattr(x, field.name)))
    return x


def by_name(reference: Function, inputs: tuple[Any, ...]) -> dict[str, Any]:
    names: list[str] = []
    with suppress(TypeError, ValueError):  # Built-in functions have no signature.
        parameters = inspect.signature(getattr(reference, "forward", reference)).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return {
        names[i] if i < len(names) and names[i] != "out" else f"input{i}": x
        for i, x in enumerate(inputs)
    }


def _trained(outputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The leaves that their gradients reach."""
    nodes = [each.grad_fn for each in outputs if each.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        for each, _ in node.next_functions:
            if each is not None and each not in seen:
                seen.add(each)
                nodes.append(each)
    return [node.variable for node in nodes if node.name() == "torch::autograd::AccumulateGrad"]


class Run:
    def __init__(
        self, function: Function, inputs: Mapping[str, Any], keywords: Mapping[str, Any]
    ) -> None:
        self.function = function
        self.args, self.keywords = copied((dict(inputs), dict(keywords)))
        given = (self.args | self.keywords).items()
        leaves = (each for name, value in given for each in leaves_of(name, value))
        self.inputs = {name: x for name, x in leaves if isinstance(x, torch.Tensor)}
        self.versions = {name: x._version for name, x in self.inputs.items()}
        self.outputs: Tensors = {}
        self.gradients: Tensors = {}
        self.plain: dict[str, Any] = {}  # The results that are no tensors.

    def forward(self) -> None:
        self.take(self.function(*self.args.values(), **self.keywords))

    def take(self, result: Any) -> None:
        for name, x in leaves_of("out", result):
            if isinstance(x, torch.Tensor | np.ndarray):
                self.outputs[name] = x if isinstance(x, torch.Tensor) else to_torch(to_tensor(x))
            elif isinstance(x, PLAIN):
                self.plain[name] = x
            else:
                kind = type(x).__name__
                raise _core.InputError(f"cannot judge {name}, a {kind}; return its tensors instead")

    def written(self, storages: Container[torch.UntypedStorage]) -> Tensors:
        """The version counter misses writes through `.data`, and to running statistics."""
        return {
            name: x
            for name, x in self.inputs.items()
            if x._version != self.versions[name] or local(x).untyped_storage() in storages
        }

    def leaves(self) -> Tensors:
        return {name: x for name, x in self.inputs.items() if x.requires_grad}

    def parameters(self) -> Tensors:
        """What it trains besides its inputs. A module's go by their names."""
        module = getattr(self.function, "__self__", self.function)
        named = module.named_parameters() if isinstance(module, torch.nn.Module) else ()
        names = {id(x): _core.printable(name) for name, x in named}
        given = set(map(id, self.inputs.values()))
        found = [x for x in _trained(self.outputs.values()) if id(x) not in given]
        return {
            f"parameter {names.get(id(x), f'{i} {list(x.shape)}')}": x for i, x in enumerate(found)
        }

    def backward(self, leaves: Tensors, upstream: Tensors) -> Tensors:
        ends = [name for name in upstream if self.outputs[name].requires_grad]
        if not leaves or not upstream:
            return {}
        if not ends:
            raise AssertionError("the kernel's results have no gradient, and the reference's do")
        gradients = torch.autograd.grad(
            [self.outputs[name] for name in ends],
            list(leaves.values()),
            [upstream[name] for name in ends],
            materialize_grads=True,
        )
        self.gradients = {f"{name}.grad": x for name, x in zip(leaves, gradients, strict=True)}
        return self.gradients


def counterparts(ours: Tensors, theirs: Tensors) -> Tensors:
    """For the reference's parameters, the kernel's: the same tensor, name, or values."""
    found = {}
    for name, x in ours.items():
        equal = {
            key: each
            for key, each in theirs.items()
            if each.shape == x.shape and torch.equal(each.to(x), x)
        }
        same = [each for each in equal.values() if each is x]
        named = [equal[name]] if name in equal and not name.endswith("]") else []
        if len(choices := same or named or list(equal.values())) == 1:
            found[name] = choices[0]
    return found
