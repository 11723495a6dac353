"""Runs a call in f64 on the CPU. The ops that have no kernel there get a plain form."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch._decomp import decomposition_table

from goldshard.torch import kinds
from goldshard.torch.calls import (
    FLOATS,
    Call,
    aten,
    has_floats,
    has_kernel,
    is_dense,
    mapped,
    schema_of,
    tensors_in,
)
from goldshard.torch.modes import afresh

Args = dict[str, Any]
Form = Callable[[Call, Args], list[Any]]
# Those of a `GradScaler`, which must be f32.
SCALES = ("found_inf", "grad_scale", "inv_scale")


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype not in FLOATS else torch.complex128 if dtype.is_complex else torch.float64


def widened(call: Call) -> Args:
    """Its arguments, with those that name a dtype or a device changed."""
    args: Args = mapped(call.args, wide_dtype, torch.dtype)
    args |= {key: None for key in ("device", "pin_memory") if key in args}
    made = [x.dtype for x in call.outputs()[:1] if has_floats(x)]
    if made and "dtype" in args and "layout" in args:  # By default a new tensor would be f32.
        args["dtype"] = wide_dtype(made[0])
    if made and kinds.is_pointwise(call):  # So would a function of integers.
        args |= {
            key: x.double()
            for key, x in args.items()
            if key == "self" and isinstance(x, torch.Tensor) and not has_floats(x)
        }
    if "half_to_float" in args:
        args["half_to_float"] = False
    return args


def grouped_product(_: Call, args: Args) -> list[Any]:
    """Whatever lies beyond the last group is zero."""
    a, b = args["self"], args["mat2"]
    if args["offs"] is None:
        return [a @ b]
    groups = [slice(*ends) for ends in pairwise([0, *args["offs"].tolist()])]
    if a.ndim == b.ndim:
        return [torch.stack([a[:, each] @ b[each] for each in groups])]
    out = a.new_zeros(a.shape[-2], b.shape[-1])
    for i, each in enumerate(groups):
        if a.ndim == 2:
            out[each] = a[each] @ b[i]
        else:
            out[:, each] = a[i] @ b[:, each]
    return [out]


def scaled_product(_: Call, args: Args) -> list[Any]:
    out = (args["self"] * args["scale_a"]) @ (args["mat2"] * args["scale_b"])
    return [out if args["bias"] is None else out + args["bias"]]


def product(call: Call, args: Args) -> list[Any]:
    if "out_dtype" not in args:
        return call.run(args)
    return call.run({k: x for k, x in args.items() if k != "out_dtype"}, getattr(aten, call.name))


def dropout(call: Call, args: Args) -> list[Any]:
    """On the mask that the kernel drew."""
    factor = 1 if args["train"] is False else 1 / (1 - args["p"]) if args["p"] < 1 else 0
    return [args["input"] * call.results[1] * factor, None]


def finite(call: Call, args: Args) -> list[Any]:
    most = torch.finfo(call.results[0].dtype).max
    limits = {key: by for key, by in (("posinf", most), ("neginf", -most)) if args[key] is None}
    return call.run(args | limits)


def batch_norm(call: Call, args: Args) -> list[Any]:
    """That of cuDNN or MIOpen. Only in training do they give statistics."""
    x, weight, bias, mean, variance, is_training, *rest = mapped(list(args.values()), torch.clone)
    out, *statistics = aten.native_batch_norm(x, weight, bias, mean, variance, is_training, *rest)
    unused = [None] * (len(call.results) - (5 if is_training else 3))
    return [out, *(statistics if is_training else ()), *unused, mean, variance]


def batch_norm_backward(_: Call, args: Args) -> list[Any]:
    x, dy, *rest = list(args.values())[:7]
    return list(aten.native_batch_norm_backward(dy, x, *rest, True, args["epsilon"], [True] * 3))


def rms_norm(call: Call, args: Args) -> list[Any]:
    x, axes = args["input"], list(range(-len(args["normalized_shape"]), 0))
    default = torch.finfo(torch.promote_types(call.results[0].dtype, torch.float32)).eps
    scale = (
        x.square().mean(axes, True) + (default if args["eps"] is None else args["eps"])
    ).rsqrt()
    return [x * scale * (1 if args["weight"] is None else args["weight"]), scale]


def lstm(args: list[Any], is_reversed: bool) -> list[torch.Tensor]:
    x, of_input, of_state, bias, other_bias, h, c = args
    outs = []
    for row in x.flip(0) if is_reversed else x:
        i, f, g, o = (row @ of_input.T + h @ of_state.T + bias + other_bias).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        outs.append(h := o.sigmoid() * c.tanh())
    return [torch.stack(outs[::-1] if is_reversed else outs), h, c]


def lstm_layer(call: Call, args: Args) -> list[Any]:
    """oneDNN's, which is what `nn.LSTM` runs on the CPU."""
    given = list(args.values())[:7]
    if not args["has_biases"]:
        given[3:5] = [given[1].new_zeros(len(given[1])) for _ in range(2)]
    if "backward" not in call.name:
        return [*lstm(given, args["reverse"]), None]
    with afresh():
        given = [x.detach().requires_grad_() for x in given]
        upstream = (args[key] for key in ("grad_output", "grad_hy", "grad_cy"))
        pairs = zip(lstm(given, args["reverse"]), upstream, strict=True)
        total = sum((y * dy).sum() for y, dy in pairs if dy is not None)
        gradients: list[Any] = list(torch.autograd.grad(total, given))
    return gradients if args["has_biases"] else [*gradients[:3], None, None, *gradients[5:]]


FORMS: dict[str, Form] = {
    "_grouped_mm": grouped_product,
    "_scaled_mm": scaled_product,
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm"), product),
    "native_dropout": dropout,
    "nan_to_num": finite,
    "_amp_update_scale": lambda call, args: call.run(
        mapped(args, lambda x: x.float() if has_floats(x) else x)
    ),
    "log_sigmoid_backward": lambda _, args: [args["grad_output"] * (-args["self"]).sigmoid()],
    **dict.fromkeys(("cudnn_batch_norm", "miopen_batch_norm"), batch_norm),
    **dict.fromkeys(
        ("cudnn_batch_norm_backward", "miopen_batch_norm_backward"), batch_norm_backward
    ),
    "_fused_rms_norm": rms_norm,
    **dict.fromkeys(("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"), lstm_layer),
}


@cache
def _with_out(op: Any) -> tuple[Any, str] | None:
    """The overload that writes its result in place on the CPU, and its name for that."""
    wanted = [(x.name, str(x.type)) for x in op._schema.arguments]
    for each in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        if each._schema.is_mutable and each._schema.arguments[-1].is_out:
            *given, out = each._schema.arguments
            if [(x.name, str(x.type)) for x in given] == wanted and has_kernel(each, "CPU"):
                return each, out.name
    return None


def of_operands(call: Call, args: Mapping[str, Any], count: int) -> Callable[..., Any] | None:
    """The op as a function of its first `count` arguments, unless it needs a form."""
    if FORMS.get(call.name) not in (None, product) or "out_dtype" in args:
        return None
    usual = schema_of(call.op).defaults
    rest = list(args.items())[count:]
    given = {key: x for key, x in rest if x is None or repr(x) != repr(usual[key])}
    function: Callable[..., Any] = partial(call.op._op, **given) if given else call.op._op
    return function


def compute_into(call: Call, args: Args, out: torch.Tensor) -> list[Any]:
    """`compute` for one result. That is `out` if the op can write there."""
    fits = out.is_contiguous() or (kinds.is_pointwise(call) and is_dense(out))
    if fits and call.name in (*kinds.CASTS, "clone"):
        return [out.copy_(tensors_in(args)[-1])]
    if fits and FORMS.get(call.name) in (None, product) and (found := _with_out(call.op)):
        with suppress(RuntimeError, IndexError):
            return [found[0](**args, **{found[1]: out})]
    return compute(call, args)


def compute(call: Call, args: Args) -> list[Any]:
    """On `widened` arguments. Raises UnsupportedError if nothing can."""
    form = FORMS.get(call.name, Call.run)
    try:
        return form(call, args)
    except (RuntimeError, IndexError) as error:
        problem = str(error).partition("\n")[0].partition(". ")[0]
    if scales := {key: args[key].float() for key in SCALES if args.get(key) is not None}:
        return form(call, args | scales)
    if call.op in decomposition_table:
        with suppress(RuntimeError, AssertionError):
            return call.run(args, decomposition_table[call.op])
    raise call.refuse(f"it does not run in f64 on the CPU ({problem})")
