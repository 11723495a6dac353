"""A call of each op, as PyTorch makes it, on about `rows` × `width` elements."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import goldshard
import torch
from peers import ops
from torch.nn import functional

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Case:
    function: Callable[..., torch.Tensor | Tensors]
    """It takes the inputs in their order."""
    inputs: Tensors
    trained: int = 0
    """So many of the first inputs get a gradient."""
    options: dict[str, object] = field(default_factory=dict)
    has_peer: bool = True
    multiplies: bool = False

    def kernel(self, *inputs: torch.Tensor) -> torch.Tensor | Tensors:
        """On most processors PyTorch's 16-bit products take minutes, so these run in f32."""
        if not self.multiplies:
            return self.function(*inputs)
        out = self.function(*(ops.wide(x) if x.is_floating_point() else x for x in inputs))
        return torch.as_tensor(out, dtype=inputs[0].dtype)

    def leaves(self, dtype: torch.dtype, inputs: Tensors | None = None) -> Tensors:
        """The inputs in a dtype. Integers and 8-bit codes keep their own."""
        return {
            name: x.detach().to(dtype).requires_grad_(place < self.trained)
            if x.is_floating_point() and x.itemsize > 1
            else x
            for place, (name, x) in enumerate((inputs or self.inputs).items())
        }

    def results(self, inputs: Tensors, upstream: torch.Tensor | None) -> Tensors:
        out = self.kernel(*inputs.values())
        if isinstance(out, dict):
            return out
        if upstream is None:
            return {"out": out}
        trained = {f"{name}.grad": x for name, x in inputs.items() if x.requires_grad}
        gradients = torch.autograd.grad(out, list(trained.values()), upstream.to(out.dtype))
        return {"out": out.detach(), **dict(zip(trained, gradients, strict=True))}


def mma(a: torch.Tensor, b: torch.Tensor) -> Tensors:
    return goldshard.op("mma", {"a": a, "b": b}, hardware="h100")


def cases(rows: int, width: int) -> dict[str, Case]:
    x, y, z = torch.randn(3, rows, width)
    b = torch.randn(width, width // 2)
    norm = dict(zip(("weight", "bias"), torch.randn(2, width), strict=True))
    qkv = dict(zip("qkv", torch.randn(3, 1, rows, 4, 64), strict=True))
    grouped = {"a": x, "b": torch.randn(4, width, width // 8)}
    grouped["offsets"] = torch.arange(1, 5, dtype=torch.int32) * rows // 4
    mixture = {
        "x": x,
        "gate_up": torch.randn(4, width // 8, width) / width**0.5,
        "down": torch.randn(4, width, width // 16) / width**0.5,
        "indices": torch.rand(rows, 4).topk(2).indices,
        "weights": torch.rand(rows, 2),
    }
    quantized = ops.quantize(b.T.contiguous())
    quantized = {"w": quantized.pop("out")} | quantized
    scaled = {"a": x.to(torch.float8_e4m3fn), "b": b.to(torch.float8_e4m3fn)}
    scaled |= {"scale_a": torch.rand(rows, 1), "scale_b": torch.rand(1, width // 2)}
    moments = {"weight": x, "grad": y, "exp_avg": z, "exp_avg_sq": z.flip(0).square()}
    ranks = {"x": x[: rows // 16 * 16].view(4, -1, width)}
    return {
        "matmul": Case(torch.matmul, {"a": x, "b": b}, 2, multiplies=True),
        "grouped_matmul": Case(ops.grouped_matmul, grouped, 2, multiplies=True),
        "experts": Case(ops.experts, mixture, 5, multiplies=True),
        "attention": Case(partial(ops.attention, is_causal=True), qkv, 3),
        "rms_norm": Case(
            lambda x, weight: functional.rms_norm(x, [width], weight, 1e-6),
            {"x": x, "weight": norm["weight"]},
            2,
        ),
        "layer_norm": Case(ops.layer_norm, {"x": x} | norm, 3),
        "softmax": Case(lambda x: x.softmax(-1), {"x": x}, 1),
        **{
            name: Case(getattr(functional, name), {"x": x}, 1)
            for name in ("relu", "sigmoid", "silu", "softplus", "gelu")
        },
        "gelu_tanh": Case(partial(functional.gelu, approximate="tanh"), {"x": x}, 1),
        "swiglu": Case(lambda gate, up: functional.silu(gate) * up, {"gate": x, "up": y}, 2),
        "rotary": Case(ops.rotary, {"x": x.view(1, rows, -1, 64)}, 1),
        "cross_entropy": Case(
            ops.cross_entropy, {"logits": x, "labels": torch.randint(width, [rows])}, 1
        ),
        "embedding": Case(
            lambda weight, ids: ops.wide(weight)[ids].to(weight.dtype),
            {"weight": x, "ids": torch.randint(rows, [rows])},
            1,
        ),
        "adamw": Case(ops.adamw, moments, options={"step": 4, "lr": 0.1}),
        "sum": Case(lambda x: x.sum(-1), {"x": x}),
        **{
            name: Case(getattr(torch, name), {"x": x.abs() if name in ("log", "sqrt") else x})
            for name in ("exp", "log", "tanh", "erf", "sin", "cos", "sqrt")
        },
        "cast": Case(lambda x: x.to(torch.float8_e5m2), {"x": x}, 0, {"out_dtype": "f8e5m2"}),
        "quantize": Case(ops.quantize, {"w": x}),
        "quantized_matmul": Case(ops.quantized_matmul, {"x": x} | quantized, 1, multiplies=True),
        "block_quantize": Case(ops.block_quantize, {"x": x}, 0, {"format": "mxfp8"}),
        "scaled_matmul": Case(ops.scaled_matmul, scaled),
        **dict.fromkeys(("all_reduce", "reduce"), Case(lambda x: x.sum(0), ranks)),
        "reduce_scatter": Case(lambda x: x.sum(0).unflatten(0, (4, -1)), ranks),
        **dict.fromkeys(("all_gather", "gather"), Case(torch.clone, ranks)),
        "broadcast": Case(lambda x: x[0].clone(), ranks),
        "scatter": Case(lambda x: x[0].unflatten(0, (4, -1)).clone(), ranks),
        "all_to_all": Case(lambda x: x.unflatten(1, (4, -1)).transpose(0, 1).flatten(1, 2), ranks),
        # Last, since its kernel is our own, and leaves memory in this process.
        "mma": Case(mma, {"a": x, "b": b}, 0, {"hardware": "h100"}, has_peer=False),
    }
