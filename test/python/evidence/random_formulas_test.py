"""A search for false alarms and misses of `assert_like`, on random chains of layers."""

import random

import pytest
import torch
from formulas import spoiled
from golden_folder import DTYPES
from goldshard.torch import judge_like
from torch.nn import functional


def wide_norm(x, *_):
    return (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def scan(x, other, *_):
    states = [x[0] * 0]
    for row, gate in zip(x, other, strict=True):
        states.append(states[-1] * gate.sigmoid() + row)
    return torch.stack(states[1:])


def top_half(x, *_):
    values, places = x.topk((x.size(-1) + 1) // 2)
    return torch.zeros_like(x).scatter(-1, places, values)


# Each takes x and another like it [rows, width], a weight [width, width] and a gain [width].
LAYERS = {
    "linear": lambda x, _, weight, gain: functional.linear(x, weight, gain),
    "gate": lambda x, other, *_: functional.silu(x) * other,
    "gelu": lambda x, *_: functional.gelu(x),
    "relu": lambda x, *_: x.relu(),
    "tanh": lambda x, *_: 3 * torch.tanh(x / 3),
    "softplus": lambda x, *_: functional.softplus(x),
    "residual": lambda x, other, *_: x + other,
    "offset": lambda x, *_: 0.3 * x + 0.7,
    "gain": lambda x, *rest: x * (1 + rest[-1]),
    "rms_norm": wide_norm,
    "layer_norm": lambda x, *rest: functional.layer_norm(x, rest[-1].shape, rest[-1]),
    "softmax": lambda x, *_: x.softmax(-1),
    "log_softmax": lambda x, *_: x.log_softmax(-1),
    "attention": lambda x, other, *_: (x @ other.T * x.size(-1) ** -0.5).softmax(-1) @ other,
    "cumsum": lambda x, *_: x.cumsum(0) / len(x) ** 0.5,
    "centre": lambda x, *_: x - x.mean(0) / 2,
    "by_maximum": lambda x, *_: x / (x.abs().amax(-1, keepdim=True) + 1),
    "threshold": lambda x, other, *_: torch.where(x > 0.5, x, other),
    "scan": scan,
    "top_half": top_half,
}
STYLES = {
    "mild": lambda x: x,
    "large": lambda x: 8 * x,
    "small": lambda x: x / 64,
    "positive": torch.abs,
    "shifted": lambda x: x / 4 + 2,
    "few values": lambda x: x.round() / 2,
}


def draw(seed, _):
    rng = random.Random(seed)
    layers = rng.choices(list(LAYERS), k=rng.randint(1, 4))
    shape = rng.choice([1, 3, 17, 40, 130]), rng.choice([2, 8, 33, 128, 300])
    style = rng.choice(["mild"] * 5 + list(STYLES))
    return *layers, shape, rng.choice(list(DTYPES)), style, rng.random() < 0.2


@pytest.mark.search(draw, quick=40, full=1000)
def test_correct_kernels_never_fail(seed, case, device, correct):
    *layers, (rows, width), dtype, style, is_loss = case
    torch.manual_seed(seed)
    inputs = [STYLES[style](torch.randn(rows, width)) for _ in range(2)]
    inputs += [torch.randn(width, width) / width**0.5, torch.randn(width)]
    inputs = [x.to(device, DTYPES[dtype]).requires_grad_() for x in inputs]

    def reference(x, *rest):
        for name in layers:
            x = LAYERS[name](x, *rest)
        return x.square().mean() if is_loss else x

    def fused(*inputs):
        return reference(*(x.float() for x in inputs)).to(inputs[0].dtype)

    if not reference(*inputs).isfinite().all():
        pytest.skip("f16 overflows")
    is_small = min(rows, width) < 8
    kernels = {"eager": reference, "fused": fused}
    verdicts = {name: judge_like(kernel, reference, *inputs) for name, kernel in kernels.items()}
    correct("formulas", verdicts, harsh=style != "mild" or is_small or is_loss or len(layers) > 2)
    factor = 1 + 3 * verdicts["fused"].tensors["out"].resolution
    if 1 < factor < 1.1 and not is_small and not is_loss and "top_half" not in layers:
        assert (
            judge_like(spoiled(fused, -1, max(factor, 1.02)), reference, *inputs).status != "pass"
        )
