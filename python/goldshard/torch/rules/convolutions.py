"""Convolutions and average pooling, as matrix products."""

from collections.abc import Sequence

import torch

from goldshard import _core
from goldshard._arrays import dtype_name
from goldshard._core import Bounded
from goldshard.torch.fields import exact, places, total, viewed
from goldshard.torch.rules.step import Rule, Step


def each_axis(s: Step, name: str, count: int) -> list[int]:
    values = s.arg(name) or s.arg("kernel_size")  # A pool's stride may be left empty.
    return list(values) * (count // len(values))


class Convolution:
    """Between images [B, C, ...] and their features [B, O, ...], with weights [O, C / G, ...].

    A transposed convolution goes from the features to the images.
    """

    def __init__(self, s: Step, images: Sequence[int], features: Sequence[int]) -> None:
        self.s, self.images, self.features = s, images, features
        self.groups = s.arg("groups")
        self.kernel = s.arg("weight").shape[2:]
        self.weight = s["weight"].reshape([self.groups, features[1] // self.groups, -1])

    def windows(self, x: torch.Tensor) -> torch.Tensor:
        """Images as [G, B · places, C / G · kernel]."""
        n = len(self.kernel)
        stride, padding, dilation = (
            each_axis(self.s, k, n) for k in ("stride", "padding", "dilation")
        )
        x = torch.nn.functional.pad(x, [amount for p in reversed(padding) for amount in (p, p)])
        for axis in range(n):
            reach = (self.kernel[axis] - 1) * dilation[axis] + 1
            x = x.unfold(2 + axis, reach, stride[axis])[..., :: dilation[axis]]
            x = x.narrow(2 + axis, 0, self.features[2 + axis])
        x = x.unflatten(1, (self.groups, -1)).movedim(2, 2 + n).transpose(0, 1)
        return x.flatten(2 + n).flatten(1, 1 + n)

    def rows(self, y: torch.Tensor) -> torch.Tensor:
        """Features as [G, B · places, O / G]."""
        return y.flatten(2).unflatten(1, (self.groups, -1)).permute(1, 0, 3, 2).flatten(1, 2)

    def to_features(self, images: Bounded) -> Bounded:
        rows = self.s.product(viewed(images, self.windows), viewed(self.weight, lambda w: w.mT))
        batch = self.features[0]
        back = viewed(rows, lambda y: y.unflatten(1, (batch, -1)).permute(1, 0, 3, 2))
        return back.reshape(self.features)

    def to_images(self, features: Bounded) -> Bounded:
        terms = self.s.product(viewed(features, self.rows), self.weight, 1)
        return self.s.scattered(terms, self.windows(places(self.images) + 1) - 1, self.images)

    def to_weight(self, images: Bounded, features: Bounded) -> Bounded:
        rows = viewed(features, lambda y: self.rows(y).mT)
        return self.s.product(rows, viewed(images, self.windows), self.images[0])


def forward(s: Step) -> Bounded:
    given, made = s.arg("input").shape, s.call.results[0].shape
    if s.arg("transposed"):
        result = Convolution(s, made, given).to_images(s["input"])
    else:
        result = Convolution(s, given, made).to_features(s["input"])
    if not s.has("bias"):
        return result
    bias = s["bias"].reshape([-1] + [1] * (len(made) - 2))
    return _core.written(result, dtype_name(s.dtype)) + bias


def backward(s: Step) -> list[Bounded | None]:
    x, dy = s["input"], s["grad_output"]
    images, features = (dy, x) if s.arg("transposed") else (x, dy)
    convolution = Convolution(s, images.shape, features.shape)
    back = convolution.to_features if s.arg("transposed") else convolution.to_images
    of_input, of_weight, of_bias = s.arg("output_mask")
    return [
        back(dy) if of_input else None,
        convolution.to_weight(images, features) if of_weight else None,
        total(dy, [0, *range(2, len(dy.shape))], s.accumulator) if of_bias else None,
    ]


def pooling_weights(s: Step, axis: int, count: int, size: int, pools: int) -> torch.Tensor:
    """[size, pools], along one of `count` axes."""
    index, pool = places([size, 1]), places([pools])
    if "adaptive" in s.call.name:
        begin, end = pool * size // pools, -(-(pool + 1) * size // pools)
        counted = end - begin
    else:
        kernel, stride, padding = (
            each_axis(s, k, count)[axis] for k in ("kernel_size", "stride", "padding")
        )
        begin = pool * stride - padding
        end = (begin + kernel).clamp(max=size + padding)
        counted = (
            end - begin if s.arg("count_include_pad") else end.clamp(max=size) - begin.clamp(min=0)
        )
    divisor = s.arg("divisor_override")
    return ((begin <= index) & (index < end)).double() / (
        (1 if axis else divisor) if divisor else counted
    )


def average_pool(s: Step) -> Bounded:
    """One axis after another."""
    count, is_backward = 3 if "3d" in s.call.name else 2, s.has("grad_output")
    x = s["grad_output" if is_backward else "self"]
    sizes, pools = s.arg("self").shape, x.shape if is_backward else s.call.results[0].shape
    for axis in range(count):  # Each comes to the end in turn.
        weights = pooling_weights(s, axis, count, sizes[axis - count], pools[axis - count])
        x = viewed(x, lambda t: t.movedim(-count, -1))
        weights = weights.T if is_backward else weights
        terms = int(weights.count_nonzero(0).max())
        x = s.product(x.reshape([-1, len(weights)]), exact(weights), terms).reshape(
            [*x.shape[:-1], -1]
        )
    return x


RULES: dict[str, Rule] = {
    "convolution": forward,
    "convolution_backward": backward,
    **{
        f"{kind}{n}d{way}": average_pool
        for kind in ("avg_pool", "_adaptive_avg_pool")
        for n in (2, 3)
        for way in ("", "_backward")
    },
}
