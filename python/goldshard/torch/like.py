"""A fused kernel against plain PyTorch code for the same thing."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

from goldshard import _core
from goldshard._arrays import dtype_name, to_tensor
from goldshard._core import Bounded, InputError
from goldshard._ops import Verdict
from goldshard.torch import grants
from goldshard.torch.carry import Carry

Tensors = dict[str, torch.Tensor]
Function = Callable[..., Any]


def _named(name: str, tree: Any) -> Tensors:
    leaves = tree_flatten_with_path(tree)[0]
    return {name + keystr(path): x for path, x in leaves if isinstance(x, torch.Tensor)}


def _copy(x: torch.Tensor) -> torch.Tensor:
    """With the same strides and offset, since kernels get those wrong."""
    copy = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


class Run:
    """One function's results, on copies of the inputs."""

    def __init__(self, inputs: Mapping[str, Any], keywords: Mapping[str, Any]) -> None:
        self.args, self.keywords = tree_map_only(
            torch.Tensor, _copy, (dict(inputs), dict(keywords))
        )
        named = (_named(name, value) for name, value in (self.args | self.keywords).items())
        self.inputs = {name: x for each in named for name, x in each.items()}
        self.versions = {name: x._version for name, x in self.inputs.items()}

    def forward(self, function: Function) -> Tensors:
        return _named("out", function(*self.args.values(), **self.keywords))

    def overwritten(self) -> Tensors:
        return {name: x for name, x in self.inputs.items() if x._version != self.versions[name]}

    def backward(self, outputs: Tensors, upstream: Tensors) -> Tensors:
        leaves = {name: x for name, x in self.inputs.items() if x.requires_grad}
        ends = [name for name in upstream if outputs[name].requires_grad]
        if not leaves or not upstream:
            return {}
        if not ends:
            raise AssertionError("the kernel's results have no gradient, and the reference's do")
        starts = [upstream[name].to(outputs[name]) for name in ends]
        gradients = torch.autograd.grad(
            [outputs[name] for name in ends], list(leaves.values()), starts, materialize_grads=True
        )
        return {f"{name}.grad": x for name, x in zip(leaves, gradients, strict=True)}


@contextmanager
def _plain_attention() -> Iterator[None]:
    """Step by step in the inputs' dtype, which grants what fused kernels round."""
    backend = torch.backends.cuda
    before = backend.fp16_bf16_reduction_math_sdp_allowed()
    backend.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        backend.allow_fp16_bf16_reduction_math_sdp(before)


def _upstream(theirs: Tensors, ours: Tensors) -> Tensors:
    """Random gradients that both dtypes hold."""
    found, wanted = ({name: list(x.shape) for name, x in each.items()} for each in (theirs, ours))
    if found != wanted:
        raise AssertionError(f"the kernel gives {found}, but the reference gives {wanted}")
    generator = torch.Generator("cpu").manual_seed(0)
    return {
        name: torch.randn(x.shape, generator=generator, device="cpu")
        .to(theirs[name].dtype)
        .to(x)
        .contiguous()
        for name, x in ours.items()
        if x.requires_grad
    }


def _by_name(reference: Function, inputs: tuple[Any, ...]) -> dict[str, Any]:
    names: list[str] = []
    with suppress(TypeError, ValueError):  # Built-in functions have no signature.
        parameters = inspect.signature(getattr(reference, "forward", reference)).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return {
        names[i] if i < len(names) and names[i] != "out" else f"input{i}": x
        for i, x in enumerate(inputs)
    }


def _verdict(carry: Carry, theirs: Tensors, ours: Tensors) -> tuple[Verdict, bool]:
    """And whether the reference itself fails where the kernel does."""

    def expected(name: str) -> Bounded:
        value, dtype = carry.shadows.read(ours[name]), theirs[name].dtype
        is_wider = dtype.itemsize > ours[name].element_size()
        return (
            value
            if dtype == ours[name].dtype or is_wider
            else _core.written(value, dtype_name(dtype))
        )

    def judged(results: Tensors) -> _core.Verdict:
        return _core.judge_by([(name, to_tensor(x), expected(name)) for name, x in results.items()])

    verdict = judged({name: theirs[name] for name in ours})
    failed = [each.name for each in verdict.tensors if not each.passed]
    own = judged({name: ours[name] for name in failed})
    shared = [each.name for each in own.tensors if not each.passed]
    notes = [grants.note(*habit) for habit in carry.careless.items() if carry.is_lenient]
    if failed and carry.choices:
        notes.append(
            f"The reference decides by rounded values in {', '.join(sorted(carry.choices))}. "
            "At a near tie, a correct kernel may decide otherwise."
        )
    if shared:
        notes.append(f"The reference's own {shared[0]} fails too, so the kernel may be right.")
    return Verdict.of(verdict, "".join(f"Note: {note}\n" for note in notes)), bool(shared)


def judge_like(kernel: Function, reference: Function, /, *inputs: Any, **keywords: Any) -> Verdict:
    """`assert_like`, with a failure returned and not raised."""
    named = _by_name(reference, inputs)
    with torch.inference_mode(False), torch.enable_grad():
        run = Run(named, keywords)
        theirs = run.forward(kernel)
        for is_lenient in (False, True):
            plain, carry = Run(named, keywords), Carry(is_lenient)
            with _plain_attention(), carry:
                ours = plain.forward(reference)
            if not is_lenient:
                upstream = _upstream(theirs, ours)
                theirs |= run.backward(theirs, upstream) | run.inputs
            with carry:
                ours |= plain.backward(ours, upstream) | plain.overwritten()
            if not ours:
                raise InputError("the reference returns no tensor, and writes to none")
            with _disable_current_modes():
                verdict, is_shared = _verdict(carry, theirs, ours)
            # Carelessness scatters its errors, and does not explain a factor.
            if not (is_shared and carry.careless) or verdict.cause == "scaled":
                break
    return verdict


def assert_like(kernel: Function, reference: Function, /, *inputs: Any, **keywords: Any) -> Verdict:
    """Raises AssertionError unless rounding explains how `kernel` differs from `reference`.

    Both are called on copies of the inputs. Their results are judged, with the gradients of the
    inputs that require one, and any inputs that the reference writes to. The kernel may round
    wherever the reference does. An op without a formula raises UnsupportedError.
    """
    __tracebackhide__ = True
    return judge_like(kernel, reference, *inputs, **keywords).require()
