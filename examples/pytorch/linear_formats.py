"""`--linear-format` in plain PyTorch, written from docs/low-precision.md."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.pytorch_utils import Conv1D

# Of the codes: their fraction bits, least normal exponent and largest value.
E4M3, E5M2, E2M1 = (3, -6, 448.0), (2, -14, 57344.0), (1, 0, 6.0)
LARGEST = torch.finfo(torch.float32).max


def floor_log2(x: Tensor) -> Tensor:
    return torch.frexp(x).exponent - 1


def power_of_two(exponent: Tensor) -> Tensor:
    return torch.exp2(exponent.double()).float()


def nearest(x: Tensor, codes: tuple[int, int, float]) -> Tensor:
    """Ties go to even, and what is too large saturates."""
    bits, least, largest = codes
    step = power_of_two(floor_log2(x).clamp(min=least) - bits)
    return (torch.round(x / step) * step).clamp(-largest, largest)


def divide(a: Tensor | float, b: Tensor | float) -> Tensor:
    """One f32 division. With a plain number, PyTorch may multiply by a reciprocal."""
    return (
        torch.as_tensor(a, dtype=torch.float64) / torch.as_tensor(b, dtype=torch.float64)
    ).float()


@dataclass
class Format:
    name: str
    rule: str = "ocp"

    def amax(self, x: Tensor) -> Tensor:
        """Of a weight, or of each sequence."""
        return x.abs().amax((-2, -1), keepdim=True)

    def mx(self, blocks: Tensor, most: Tensor) -> Tensor:
        codes = E4M3 if self.name == "mxfp8" else E2M1
        if self.rule == "ocp":
            exponent = floor_log2(most) - floor_log2(torch.tensor(codes[2]))
        else:
            least = most * divide(1.0, codes[2])
            exponent = floor_log2(least) + (torch.frexp(least).mantissa > 0.5)
        scale = power_of_two(exponent.clamp(min=-127))
        return nearest(blocks / scale, codes) * scale

    def nvfp4(self, blocks: Tensor, most: Tensor, amax: Tensor) -> Tensor:
        amax = torch.where(amax == 0, 2688.0, amax)
        if self.rule == "ocp":
            whole = divide(amax, 2688.0).clamp(min=2.0**-120)
            scale = nearest((divide(most, 6.0) / whole).clamp(min=2.0**-6), E4M3)
            factor = divide(1.0, whole) / scale
        else:
            inverse = divide(2688.0, amax).clamp(max=LARGEST)
            whole = divide(1.0, inverse)
            scale = nearest(most * (inverse * divide(1.0, 6.0)), E4M3)
            factor = divide(1.0, scale * whole).clamp(max=LARGEST)
        return nearest(blocks * factor, E2M1) * scale * whole

    def decoded(self, x: Tensor, summed: int, is_gradient: bool = False) -> Tensor:
        """What an operand stands for in a product over its axis `summed`, as f32."""
        x = x.float().transpose(summed, -1)
        amax = self.amax(x)
        if self.name == "fp8":
            codes = E5M2 if is_gradient else E4M3
            factor = torch.where(amax == 0, 1.0, divide(codes[2], amax).clamp(max=LARGEST))
            return (nearest(x * factor, codes) * divide(1.0, factor)).transpose(summed, -1)
        length, size = 16 if self.name == "nvfp4" else 32, x.shape[-1]
        blocks = F.pad(x, (0, -size % length)).unflatten(-1, (-1, length))
        most = blocks.abs().amax(-1, keepdim=True)
        values = (
            self.nvfp4(blocks, most, amax[..., None]) if length == 16 else self.mx(blocks, most)
        )
        return values.flatten(-2)[..., :size].transpose(summed, -1)

    # The operands of each product, for x [B, T, In], w [Out, In] and dy [B, T, Out].

    def for_output(self, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        return self.decoded(x, -1), self.decoded(w, -1).T

    def for_input_gradient(self, dy: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        return self.decoded(dy, -1, is_gradient=True), self.decoded(w, -2)

    def for_weight_gradient(self, dy: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.decoded(dy, -2, is_gradient=True).flatten(0, 1)
        return rows.T, self.decoded(x, -2).flatten(0, 1)


class Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, form: Format) -> Tensor:
        ctx.form = form
        ctx.save_for_backward(x, w)
        return torch.matmul(*form.for_output(x, w))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, w), dy = ctx.saved_tensors, gradients[0]
        dx = torch.matmul(*ctx.form.for_input_gradient(dy, w))
        return dx, torch.matmul(*ctx.form.for_weight_gradient(dy, x)), None


def forward(layer: Any, form: Format, dtype: torch.dtype, x: Tensor) -> Tensor:
    w = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    with torch.autocast(x.device.type, enabled=False):
        y: Tensor = Product.apply(x.to(dtype), w.to(dtype), form)
        return (y if layer.bias is None else y + layer.bias.to(dtype)).to(dtype)


def quantize_layers(model: Any, form: Format, dtype: torch.dtype) -> None:
    """All linear layers but the head and the projections to a latent."""
    for name, layer in model.base_model.named_modules():
        if isinstance(layer, torch.nn.Linear | Conv1D) and "_a_proj" not in name:
            layer.forward = partial(forward, layer, form, dtype)
