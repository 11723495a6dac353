"""ATen calls that are ops of our own table, which knows their usual mistakes too."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch

from goldshard.torch.calls import Call


@dataclass(frozen=True)
class Entry:
    op: str
    inputs: Mapping[str, Any]
    results: Mapping[str, Any]
    options: Mapping[str, object] = field(default_factory=dict)
    has_more: bool = False  # Whether results after the first are left to the tape.


def product(call: Call) -> Entry | None:
    *added, a, b = call.inputs()
    is_plain = call.args.get("alpha", 1) == call.args.get("beta", 1) == 1
    if not is_plain or (added and added[0].shape != b.shape[-1:]):
        return None
    inputs = {"a": a, "b": b, "bias": next(iter(added), None)}
    return Entry(
        "matmul", inputs, {"out": call.results[0]}, {"out_dtype": call.args.get("out_dtype")}
    )


def grouped_product(call: Call) -> Entry | None:
    a, b, offsets, y = call.args["self"], call.args["mat2"], call.args["offs"], call.results[0]
    if call.args["bias"] is not None:
        return None
    if offsets is None:
        return Entry("matmul", {"a": a, "b": b}, {"out": y}, {"out_dtype": y.dtype})
    if a.ndim == b.ndim:  # The groups share out the summed axis, as in the gradient of b.
        inputs = {"a": a.mT, "b": torch.zeros_like(y), "offsets": offsets, "out.grad": b}
        return Entry("grouped_matmul", inputs, {"b.grad": y})
    if a.ndim == 3:  # They share out the columns.
        a, b, y = b.mT, a.mT, y.mT
    inputs = {"a": a, "b": b, "offsets": offsets}
    return Entry("grouped_matmul", inputs, {"out": y}, {"out_dtype": y.dtype})


def activation(call: Call) -> Entry:
    name = call.name.removesuffix("_backward")
    if call.args.get("approximate") == "tanh":
        name += "_tanh"
    dy = call.args.get("grad_output")
    result = {"out" if dy is None else "x.grad": call.results[0]}
    return Entry(name, {"x": call.args["self"], "out.grad": dy}, result)


def softplus(call: Call) -> Entry | None:
    return activation(call) if (call.args["beta"], call.args["threshold"]) == (1, 20) else None


def over_rows(call: Call) -> Entry | None:
    x, dim, y = call.args["self"], call.args.get("dim"), call.results[0]
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    if x.ndim == 0 or x.element_size() > y.element_size():
        return None
    last = tuple(range(-len(dims), 0))
    rows = x.movedim(tuple(dims), last).flatten(last[0])
    if call.name == "sum":
        return Entry(
            "sum", {"x": rows}, {"out": y.reshape(rows.shape[:-1])}, {"out_dtype": y.dtype}
        )
    return Entry("softmax", {"x": rows}, {"out": y.movedim(dim, -1)}, {"out_dtype": y.dtype})


def embedding_backward(call: Call) -> Entry | None:
    ids, dy, gradient = call.args["indices"], call.args["grad_output"], call.results[0]
    if call.args["scale_grad_by_freq"]:
        return None
    dy = dy.masked_fill((ids == call.args["padding_idx"]).unsqueeze(-1), 0)
    inputs = {"weight": torch.zeros_like(gradient), "ids": ids, "out.grad": dy}
    return Entry("embedding", inputs, {"weight.grad": gradient})


def layer_norm(call: Call) -> Entry:
    width = prod(call.args["normalized_shape"])
    inputs = {
        key: call.args[key].flatten()
        for key in ("weight", "bias")
        if call.args.get(key) is not None
    }
    inputs["x"] = call.args["input"].reshape(-1, width)
    result = {"out": call.results[0].reshape(-1, width)}
    return Entry("layer_norm", inputs, result, {"eps": call.args["eps"]}, has_more=True)


def adam(call: Call) -> Entry | None:
    args = call.args
    is_adamw = call.name == "_fused_adamw" or args["weight_decay"] == 0
    is_scaled = args["grad_scale"] is not None or args["found_inf"] is not None
    if not is_adamw or is_scaled or args["amsgrad"] or args["maximize"]:
        return None
    names = ("weight", "grad", "exp_avg", "exp_avg_sq")
    weight, _, exp_avg, exp_avg_sq, _ = call.results
    options = {key: float(args[key]) for key in ("lr", "eps", "weight_decay")}
    return Entry(
        "adamw",
        dict(zip(names, args.values(), strict=False)),
        {"out": weight, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq},
        {**options, "betas": (args["beta1"], args["beta2"]), "step": int(args["state_steps"])},
    )


ENTRIES: dict[str, Callable[[Call], Entry | None]] = {
    **dict.fromkeys(("mm", "addmm", "bmm"), product),
    **dict.fromkeys(("gelu", "gelu_backward", "silu", "silu_backward"), activation),
    **dict.fromkeys(("softplus", "softplus_backward"), softplus),
    **dict.fromkeys(("sum", "_softmax", "_safe_softmax"), over_rows),
    "_grouped_mm": grouped_product,
    "native_layer_norm": layer_norm,
    "embedding_dense_backward": embedding_backward,
    **dict.fromkeys(("_fused_adam", "_fused_adamw"), adam),
}


def entry_for(call: Call) -> Entry | None:
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    operands = [*call.inputs()[: 1 if "embedding" in call.name else 2], *call.outputs()[:1]]
    is_on_lists = call.op._opname.startswith("_foreach")
    if (
        call.name not in ENTRIES
        or is_on_lists
        or any(each.dtype not in dtypes or not each.numel() for each in operands)
    ):
        return None
    return ENTRIES[call.name](call)
