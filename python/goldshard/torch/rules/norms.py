"""Layer, RMS, group and batch norms: one formula, over different axes."""

from dataclasses import dataclass
from math import prod

import torch

from goldshard import _core
from goldshard._core import Bounded
from goldshard.torch.fields import mean, rounding_of, square, total, with_errors
from goldshard.torch.rules.reductions import moments
from goldshard.torch.rules.step import Rule, Step

Results = list[Bounded | None]


@dataclass
class Norm:
    s: Step
    shape: list[int]  # In which the input is seen.
    over: list[int]  # The axes of a statistic.
    across: list[int]  # Those along which a weight is the same.

    def whole(self, name: str) -> Bounded:
        return self.s[name].reshape(self.shape)

    def without(self, axes: list[int], name: str) -> Bounded:
        return self.s[name].reshape([1 if i in axes else n for i, n in enumerate(self.shape)])

    def statistic(self, name: str) -> Bounded:
        return self.without(self.over, name)

    def gained(self, x: Bounded) -> Bounded:
        return self.s.keep(x * self.without(self.across, "weight")) if self.s.has("weight") else x

    def inverse_root(self, variance: Bounded) -> Bounded:
        default = torch.finfo(torch.promote_types(self.s.dtype, torch.float32)).eps
        eps = float(self.s.arg("eps", self.s.arg("epsilon", default)))
        return self.s.keep(_core.inverse_root(self.s.keep(variance + eps), eps))

    def normalized(self, centre: Bounded | None, scale: Bounded) -> Bounded:
        """Kernels may multiply before they subtract, which rounds relative to both terms."""
        x = self.whole("input")
        if centre is None:
            return x * scale
        return with_errors(x - centre, rounding_of(x), rounding_of(centre)) * scale

    def forward(self, centre: Bounded | None, scale: Bounded) -> Bounded:
        y = self.gained(self.normalized(centre, scale))
        return y + self.without(self.across, "bias") if self.s.has("bias") else y

    def backward(self, centre: Bounded | None, scale: Bounded, moves: bool = True) -> Results:
        """The gradients of the input, weight and bias. `moves`: the statistics follow the input."""
        s, dy = self.s, self.whole("grad_out" if self.s.has("grad_out") else "grad_output")
        h = self.normalized(centre, scale)
        # Kernels may also sum g · x, and take the mean's part off afterwards.
        raw = _core.exactly(self.whole("input") * scale)
        dx = g = self.gained(dy)
        if moves:
            along = with_errors(mean(g * h, self.over), mean(_core.exactly(g) * raw, self.over))
            dx = with_errors(g - h * along, rounding_of(raw * along))
            dx = dx if centre is None else dx - mean(g, self.over)
        dw = total(s.keep(dy * h), self.across, s.accumulator)
        dw = with_errors(dw, total(_core.exactly(dy) * raw, self.across))
        return [dx * scale, dw, total(dy, self.across, s.accumulator)]


def by_rows(s: Step) -> Norm:
    width = prod(s.arg("normalized_shape"))
    return Norm(s, [s.arg("input").numel() // width, width], [1], [0])


def by_groups(s: Step) -> Norm:
    shape = [s.arg("N"), s.arg("group"), s.arg("C") // s.arg("group"), s.arg("HxW")]
    return Norm(s, shape, [2, 3], [0, 3])


def by_channels(s: Step) -> Norm:
    batch, channels, *rest = s.arg("input").shape
    return Norm(s, [batch, channels, prod(rest)], [0, 2], [0, 2])


def centred(norm: Norm) -> Results:
    centre, variance = moments(norm.whole("input"), norm.over)
    scale = norm.inverse_root(variance)
    return [norm.forward(norm.s.keep(centre), scale), centre, scale]


def centred_backward(norm: Norm) -> Results:
    return norm.backward(norm.statistic("mean"), norm.statistic("rstd"))


def rms_norm(s: Step) -> Results:
    norm = by_rows(s)
    scale = norm.inverse_root(mean(square(norm.whole("input")), norm.over))
    return [norm.forward(None, scale), scale]


def batch_norm(s: Step) -> Results:
    """The running statistics come last, after any workspace."""
    norm = by_channels(s)
    if not s.arg("training", "no_" not in s.call.name):
        scale = norm.inverse_root(norm.statistic("running_var"))
        return [norm.forward(norm.statistic("running_mean"), scale)]
    results = centred(norm)
    if not s.has("running_mean"):
        return results
    count = norm.shape[0] * norm.shape[2]
    centre, variance = moments(norm.whole("input"), norm.over)
    rate = float(s.arg("momentum", s.arg("exponential_average_factor")))
    news = {"running_mean": centre, "running_var": variance * count / max(count - 1, 1)}
    return [
        *results,
        *[None] * (len(s.call.results) - 5),
        *(
            s.keep(norm.statistic(name) * s.keep(Bounded(1.0) - s.constant(rate)))
            + s.keep(s.keep(new) * s.constant(rate))
            for name, new in news.items()
        ),
    ]


def batch_norm_backward(s: Step) -> Results:
    norm = by_channels(s)
    if s.arg("train", True):  # cuDNN's save_var is the inverse deviation too.
        scale = norm.statistic("save_invstd" if s.has("save_invstd") else "save_var")
        return norm.backward(norm.statistic("save_mean"), scale)
    scale = norm.inverse_root(norm.statistic("running_var"))
    return norm.backward(norm.statistic("running_mean"), scale, moves=False)


RULES: dict[str, Rule] = {
    "native_layer_norm": lambda s: centred(by_rows(s)),
    "native_layer_norm_backward": lambda s: centred_backward(by_rows(s)),
    "native_group_norm": lambda s: centred(by_groups(s)),
    "native_group_norm_backward": lambda s: centred_backward(by_groups(s)),
    "_fused_rms_norm": rms_norm,
    "_fused_rms_norm_backward": lambda s: by_rows(s).backward(None, by_rows(s).statistic("rstd")),
    **dict.fromkeys(
        ("native_batch_norm", "cudnn_batch_norm", "_batch_norm_with_update"), batch_norm
    ),
    **dict.fromkeys(
        ("_native_batch_norm_legit", "_native_batch_norm_legit_no_training"), batch_norm
    ),
    **dict.fromkeys(
        ("native_batch_norm_backward", "cudnn_batch_norm_backward"), batch_norm_backward
    ),
}
