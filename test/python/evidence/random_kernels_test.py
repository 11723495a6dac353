"""`judge` from both sides, on PyTorch's and JAX's kernels at random sizes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

import goldshard
import jax
import jax.numpy as jnp
import pytest
import torch
from golden_folder import DTYPES
from torch.nn import functional
from trials import evaluate, keywords, widened

ELEMENTWISE = ["softmax", "sigmoid", "silu", "gelu", "gelu_tanh", "swiglu"]


@dataclass
class Problem:
    command: str
    inputs: dict  # The kernels' arguments, in this order.
    kernels: list[Callable]  # The formula step by step, then PyTorch's own kernel.
    in_jax: Callable
    extras: dict = field(default_factory=dict)

    def inputs_in(self, dtype):
        inputs = {name: x.to(DTYPES[dtype]) for name, x in self.inputs.items()}
        return inputs | {"out.grad": torch.randn_like(self.kernels[0](*inputs.values()))}

    def judge(self, inputs, results):
        op = self.command.split()[0]
        return goldshard.judge(op, inputs | self.extras, results, **keywords(self.command))

    def judge_scaled(self, inputs, like, errors):
        """The verdicts on the true results, each times 1 + its error, in the dtypes of `like`."""
        truth = evaluate(self.kernels[0], widened(inputs))
        scaled = {
            name: (truth[name] * (1 + by)).to(like[name].dtype) for name, by in errors.items()
        }
        return self.judge(inputs, scaled).tensors.values()


def matmul(m, k, n, mean=0, batch=()):
    inputs = {"a": torch.randn(*batch, m, k) + mean, "b": (torch.randn(*batch, k, n) + mean) / 8}
    return Problem("matmul", inputs, [torch.matmul], jnp.matmul)


def norm(name, rows, width, mean=0, spread=1):
    def formula(x, weight, rsqrt=torch.rsqrt):
        x = x - x.mean(-1)[:, None] if name == "layer_norm" else x
        return x * rsqrt((x * x).mean(-1)[:, None] + 1e-5) * weight

    def fused(x, weight):
        # The CPU kernel adds up a 16-bit weight's gradient in 16 bits.
        wide = torch.promote_types(x.dtype, torch.float32)
        return getattr(functional, name)(x.to(wide), (width,), weight.to(wide), eps=1e-5).to(
            x.dtype
        )

    def in_jax(x, weight):
        wide = x.astype(jnp.float32)
        return formula(wide, weight.astype(wide.dtype), jax.lax.rsqrt).astype(x.dtype)

    inputs = {"x": spread * (torch.randn(rows, width) + mean), "weight": torch.randn(width)}
    return Problem(f"{name} --eps 1e-5", inputs, [formula, fused], in_jax)


def attention(queries, keys, width, gain=1, mean=0, window=0):
    ages = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    seen = (ages >= 0) & (ages < (window or keys))

    def formula(q, k, v):
        scores = q @ k.repeat_interleave(2, 1).mT * width**-0.5
        return scores.masked_fill(~seen.to(q.device), -torch.inf).softmax(-1) @ v.repeat_interleave(
            2, 1
        )

    def fused(q, k, v):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return functional.scaled_dot_product_attention(q, k, v, seen.to(q.device))

    def in_jax(q, k, v):
        scores = jnp.where(seen.numpy(), q @ k.mT * width**-0.5, -jnp.inf)
        return jax.nn.softmax(scores.astype(jnp.float32)).astype(q.dtype) @ v

    q, k, v = (torch.randn(1, *shape, width) for shape in [(2, queries), (1, keys), (1, keys)])
    command = "attention --layout bhtd" + (f" --window {window}" if window else "")
    return Problem(command, {"q": q * gain, "k": k, "v": v + mean}, [formula, fused], in_jax)


def cross_entropy(rows, classes, spread=2):
    labels = torch.randint(classes, (rows,))

    def widened(logits):
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return functional.cross_entropy(wide, labels.to(wide.device), reduction="none")

    def in_jax(logits):
        return -jax.nn.log_softmax(logits.astype(jnp.float32))[jnp.arange(rows), labels.numpy()]

    def fused(logits):
        return functional.cross_entropy(logits, labels.to(logits.device), reduction="none").float()

    inputs = {"logits": spread * torch.randn(rows, classes)}
    return Problem("cross_entropy", inputs, [widened, fused], in_jax, {"labels": labels})


def elementwise(name, rows, width, spread=1):
    kernels = {
        "softmax": (lambda x: x.softmax(-1), jax.nn.softmax),
        "sigmoid": (torch.sigmoid, jax.nn.sigmoid),
        "silu": (functional.silu, jax.nn.silu),
        "gelu": (functional.gelu, lambda x: jax.nn.gelu(x, approximate=False)),
        "gelu_tanh": (lambda x: functional.gelu(x, approximate="tanh"), jax.nn.gelu),
        "swiglu": (lambda x, y: functional.silu(x) * y, lambda x, y: jax.nn.silu(x) * y),
    }
    names = ("gate", "up") if name == "swiglu" else ("x",)
    inputs = {each: spread * torch.randn(rows, width) for each in names}
    return Problem(name, inputs, [kernels[name][0]], kernels[name][1])


@dataclass
class Case:
    make: Callable
    arguments: tuple
    dtype: str
    harsh: bool

    def __str__(self):
        words = [self.make.__name__, *self.arguments, self.dtype, "harsh" if self.harsh else "mild"]
        return " ".join(map(str, words))


def draw(seed, _device):
    random = Random(seed)
    is_harsh = random.random() < 0.5

    def size(most):
        return round(most ** random.random())

    def harsh(mild, *others):
        return random.choice([mild, *others, *others]) if is_harsh else mild

    keys, width = 1 + size(2048), random.choice([8, 16, 40, 64, 128])
    window, norms = random.choice([0, size(keys)]), ["rms_norm", "layer_norm"]
    choices = {
        matmul: (size(64), size(8192), size(64), harsh(0, 1), random.choice([(), (3,)])),
        norm: (random.choice(norms), size(256), 1 + size(4096), harsh(0, 3, 20), harsh(1, 0.03, 4)),
        attention: (size(min(keys, 256)), keys, width, harsh(1, 4, 30), harsh(0, 8), window),
        cross_entropy: (size(64), 1 + size(32768), harsh(2, 0.1, 20)),
        elementwise: (random.choice(ELEMENTWISE), size(64), size(4096), harsh(1, 8)),
    }
    [make] = random.choices(list(choices), weights=[1, 2, 2, 1, 2])
    return Case(make, choices[make], random.choice(["bf16", *DTYPES]), is_harsh)


def evaluate_in_jax(kernel, inputs):
    arrays = {name: jax.dlpack.from_dlpack(x) for name, x in inputs.items()}
    upstream = arrays.pop("out.grad")
    out, backward = jax.vjp(jax.jit(kernel), *arrays.values())
    gradients = {f"{name}.grad": x for name, x in zip(arrays, backward(upstream), strict=True)}
    return {name: torch.from_dlpack(x).clone() for name, x in ({"out": out} | gradients).items()}


@pytest.mark.search.with_args(draw, quick=30, full=300)
def test_correct_kernels_and_three_times_their_resolution(seed, case, device, correct):
    torch.manual_seed(seed)
    problem = case.make(*case.arguments)
    inputs = problem.inputs_in(case.dtype)
    results = {each.__name__: evaluate(each, inputs, device) for each in problem.kernels}
    results["jax"] = evaluate_in_jax(problem.in_jax, inputs)
    # A formula whose steps overflow f16 is not a correct kernel.
    results = {key: x for key, x in results.items() if all(y.isfinite().all() for y in x.values())}
    if not results:
        pytest.skip("every kernel overflowed")
    verdicts = {kernel: problem.judge(inputs, each) for kernel, each in results.items()}
    correct("kernels", verdicts, harsh=case.harsh)

    first = next(iter(results))
    errors = {name: 3 * each.resolution for name, each in verdicts[first].tensors.items()}
    if errors := {name: by for name, by in errors.items() if 0 < by < 1}:
        for each in problem.judge_scaled(inputs, results[first], errors):
            assert each.ratio > 1, each


SIZES = {
    "64 × 4,096 × 64": (matmul, 64, 4096, 64),
    "64 × 4,096": (norm, "rms_norm", 64, 4096),
    "64 × 1,024": (norm, "layer_norm", 64, 1024),
    "512 queries and keys": (attention, 512, 512, 64),
    "32 queries, 8,192 keys": (attention, 32, 8192, 128),
    "1 query, 8,192 keys": (attention, 1, 8192, 128),
    "16 × 32,768": (cross_entropy, 16, 32768),
    "32 × 1,024": (elementwise, "softmax", 32, 1024),
    "32 × 2,048": (elementwise, "gelu", 32, 2048),
    "32 × 4,096": (elementwise, "swiglu", 32, 4096),
}


@pytest.mark.parametrize("size", SIZES, ids=lambda size: size.replace("×", "x"))
def test_two_percent_fails(size, row):
    make, *arguments = SIZES[size]
    problem = make(*arguments)
    cells = {"Op": f"`{problem.command.split()[0]}`", "Size": size}
    for dtype in ("f32", "f16", "bf16"):
        inputs = problem.inputs_in(dtype)
        like = evaluate(problem.kernels[0], inputs)
        verdicts = problem.judge_scaled(inputs, like, dict.fromkeys(like, 0.02))
        assert all(each.ratio > 1 for each in verdicts), verdicts
        cells[dtype] = f"{100 * max(each.resolution for each in verdicts):.2g}%"
    row(cells)
