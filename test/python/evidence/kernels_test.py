"""Each op against PyTorch: in float64, as a correct kernel, and with a planted bug."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import goldshard
import pytest
import torch
from peers.ops import adamw, attention, cross_entropy, grouped_matmul, layer_norm, rotary
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import MixtralConfig
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward
from transformers.models.gptj import modeling_gptj as gptj
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from trials import evaluate, keywords, widened

# Relative L2 distance from float64: a few f32 roundings, or the one rounding of a 16-bit result.
TOLERANCES = {torch.float32: 2e-6, torch.bfloat16: 2**-8, torch.float16: 2**-11}
HALVES = (torch.bfloat16, torch.float16)


@dataclass
class Case:
    command: str
    shapes: dict[str, tuple[int, ...]]
    kernel: Callable
    bug: Callable
    differentiable: bool = True
    note: str = ""
    dtypes: tuple = tuple(TOLERANCES)
    # Sums of positive terms are where truncation adds up.
    positive: bool = False
    # The same op for float64, if the kernel does not take that.
    exact: Callable | None = None
    # How often the reference rounds on the way to a result. The errors add in squares.
    roundings: int = 1
    # What the verdict on the bug must name.
    cause: str | None = None


def eager_attention(q, k, v, scale=0.25):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return ((q @ k.mT * scale).softmax(-1) @ v).transpose(1, 2)


def gpt_oss_attention(q, k, v, sinks, scale=None):
    """Causal, and the queries are the last of the positions."""
    layer = SimpleNamespace(
        sinks=sinks, num_key_value_groups=q.size(2) // k.size(2), training=False
    )
    mask = q.new_full((q.size(1), k.size(1)), -torch.inf).triu(1 + k.size(1) - q.size(1))
    by_head = (x.transpose(1, 2) for x in (q, k, v))
    return eager_attention_forward(layer, *by_head, mask, scale or q.size(3) ** -0.5)[0]


def gptj_rotary(x):
    table = gptj.create_sinusoidal_positions(x.size(1), x.size(3)).to(x)
    return gptj.apply_rotary_pos_emb(x, *table[None].chunk(2, -1))


def experts(x, gate_up, down, indices, weights, implementation="eager", activation="silu"):
    count, hidden, width = down.shape
    config = MixtralConfig(
        num_local_experts=count,
        hidden_size=hidden,
        intermediate_size=width,
        hidden_act=activation,
        experts_implementation=implementation,
    )
    matrices = {"gate_up_proj": gate_up, "down_proj": down}
    return torch.func.functional_call(MixtralExperts(config), matrices, (x, indices, weights))


def cases():
    x = {"x": (3, 7, 200)}
    gqa = {"q": (2, 33, 6, 16), "k": (2, 33, 2, 16)}
    plain = {"q": (2, 9, 2, 16), "k": (2, 40, 2, 16)}
    sunk = gqa | {"v": (2, 33, 2, 24), "sinks": (6,)}
    decoding = {"q": (2, 1, 4, 16), "k": (2, 1500, 1, 16), "v": (2, 1500, 1, 16), "sinks": (4,)}
    mixture = {"x": (40, 64), "gate_up": (6, 96, 64), "down": (6, 64, 48)}
    mixture |= dict.fromkeys(["indices", "weights"], (40, 3))
    functions = ["exp", "log", "tanh", "erf", "sin", "cos", "sqrt"]

    def function(name):
        right = getattr(torch, name)
        return Case(name, x, right, lambda x: right(x) * 1.02, False)

    def fused_experts(implementation, bug, cause):
        kernel = partial(experts, implementation=implementation)
        # Of x.grad: gate, up, silu, two gradients on the way to theirs, theirs, a slot's, the sum.
        return Case("experts --ranks 3", mixture, kernel, partial(bug, kernel),
                    note=implementation, exact=experts, roundings=9, cause=cause)  # fmt: skip

    return [
        Case("matmul", {"a": (20, 700), "b": (700, 30), "bias": (30,)},
             lambda a, b, bias: a @ b + bias, lambda a, b, bias: a[:, 1:] @ b[1:] + bias),
        Case("grouped_matmul", {"a": (50, 304), "b": (4, 304, 32), "offsets": (4,)},
             torch._grouped_mm, lambda a, b, ends: torch._grouped_mm(a, b, ends[[0, 2, 3, 3]]),
             exact=grouped_matmul, cause="group-offsets"),
        fused_experts("eager", lambda run, *inputs: run(*inputs, activation="gelu"),
                      "other-activation"),
        fused_experts("grouped_mm", lambda run, x, both, *rest: run(x, both.roll(48, 1), *rest),
                      "permuted"),
        Case("sum --ranks 3", x, lambda x: x.sum(-1), lambda x: x[..., 1:].sum(-1), False),
        *map(function, functions),
        Case("all_reduce", x, lambda x: x[0] + x[1] + x[2], lambda x: x[0] + x[1], False),
        Case("reduce_scatter --reduce avg", {"x": (3, 6, 5)},
             lambda x: x.mean(0).view(3, 2, 5), lambda x: x.sum(0).view(3, 2, 5), False),
        Case("all_to_all", {"x": (3, 3, 5)}, lambda x: x.transpose(0, 1), lambda x: x, False),
        Case("relu", x, torch.relu, functional.leaky_relu),
        Case("sigmoid", x, torch.sigmoid, functional.hardsigmoid),
        Case("silu", x, functional.silu, functional.hardswish),
        Case("gelu", x, functional.gelu, lambda x: functional.gelu(x, approximate="tanh")),
        Case("gelu_tanh", x, lambda x: functional.gelu(x, approximate="tanh"), functional.gelu),
        Case("softplus", x, functional.softplus, lambda x: functional.softplus(x) * 1.01),
        Case("softmax --ranks 2", x, lambda x: x.softmax(-1),
             lambda x: x.exp() / x[..., 1:].exp().sum(-1, keepdim=True)),
        Case("layer_norm --ranks 4", x | {"weight": (200,), "bias": (200,)},
             layer_norm,
             lambda x, w, b: functional.rms_norm(x, (200,), w) + b),
        Case("rms_norm", x | {"weight": (200,)},
             lambda x, w: functional.rms_norm(x, (200,), w, 1e-6),
             lambda x, w: x * x[..., :100].square().mean(-1, keepdim=True).rsqrt() * w),
        Case("rotary --position 5", {"x": (2, 11, 3, 16)},
             lambda x: rotary(x, 5), lambda x: rotary(x, 6)),
        Case("rotary --pairs interleaved", {"x": (2, 11, 3, 16)},
             gptj_rotary, lambda x: rotary(x, 0), cause="rotary-pairs"),
        Case("attention --ranks 2", sunk, gpt_oss_attention,
             lambda q, k, v, sinks: gpt_oss_attention(q, k, v, sinks + 0.6931472),
             note="sinks", cause="attention-sink"),
        Case("attention", decoding, gpt_oss_attention,
             lambda *inputs: gpt_oss_attention(*inputs[:3], inputs[3] + 5),
             note="sinks and one query"),
        Case("attention", gqa | {"v": sunk["v"]},
             lambda *qkv: attention(*qkv, is_causal=True),
             lambda *qkv: attention(*qkv, is_causal=True, scale=24**-0.5),
             note="wider values", cause="attention-scale"),
        Case("attention --ranks 3", gqa | {"v": gqa["k"]},
             lambda *qkv: attention(*qkv, is_causal=True),
             lambda *qkv: attention(*qkv, is_causal=True, scale=0.275)),
        Case("attention --mask none", plain | {"v": plain["k"]},
             eager_attention, lambda q, k, v: eager_attention(q, k[:, 1:], v[:, 1:])),
        Case("cross_entropy --label-smoothing 0.1 --ranks 3",
             {"logits": (20, 500), "labels": (20,)},
             partial(cross_entropy, smoothing=0.1), partial(cross_entropy, smoothing=0.09)),
        Case("adamw --step 4 --lr 0.1",
             dict.fromkeys(["weight", "grad", "exp_avg", "exp_avg_sq"], (999,)),
             adamw, lambda w, g, m, v: adamw(w, g, m, v, step=3), False),
    ]  # fmt: skip


def large_matmul(m, k, n):
    return Case(
        "matmul",
        {"a": (m, k), "b": (k, n), "bias": (n,)},
        lambda a, b, bias: torch.addmm(bias, a, b),
        lambda a, b, bias: torch.addmm(bias, a[:, 64:], b[64:]),
        note=f"{m} x {k} x {n}",
    )


def split_matmul(m, k, n):
    """Where N is no multiple of 8, cuBLAS likes to split K and store the parts in 16 bits."""
    return Case("matmul --ranks 2", {"a": (m, k), "b": (k, n)}, torch.mm,
                lambda a, b: a[:, 16:] @ b[16:], True, f"{m} x {k} x {n}", HALVES)  # fmt: skip


def unsplit_matmul(k):
    """So many copies of the operands that cuBLAS gives each result one accumulator."""

    def kernel(a, b):
        return torch.mm(a.repeat(256, 1), b.repeat(1, 256), out_dtype=torch.float32)[:16, :16]

    return Case("matmul --out-dtype f32", {"a": (16, k), "b": (k, 16)}, kernel,
                lambda a, b: kernel(a[:, k // 128 :], b[k // 128 :]),
                False, f"{k} positive terms", HALVES, positive=True)  # fmt: skip


def fused_attention(backend, queries, keys, scale):
    def kernel(q, k, v, factor=1):
        with sdpa_kernel(backend):
            k, v = (x.repeat_interleave(2, 2) for x in (k, v))
            return attention(q, k, v, is_causal=queries > 1, scale=scale * factor)

    has_f32 = backend == SDPBackend.EFFICIENT_ATTENTION
    return Case(
        f"attention --scale {scale}",
        {"q": (1, queries, 2, 128), "k": (1, keys, 1, 128), "v": (1, keys, 1, 128)},
        kernel,
        lambda q, k, v: kernel(q, k, v, factor=2),
        queries > 1,
        f"{backend.name.lower()}, {queries} x {keys}",
        tuple(TOLERANCES) if has_f32 else HALVES,
    )


def large_cases():
    def resized(name, **shapes):
        case = next(case for case in cases() if case.command.split()[0] == name)
        return replace(case, shapes=shapes, note="large")

    products = [
        (256, 4096, 256),
        (1, 4096, 1024),
        (8, 14336, 256),
        (64, 16384, 64),
        (16, 65536, 16),
    ]
    backends = [
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
        SDPBackend.CUDNN_ATTENTION,
    ]
    # The usual scale, then scores of up to about 50 and 200, then one step of decoding.
    attentions = [(1024, 1024, 0.088), (256, 256, 1), (256, 256, 4), (1, 4096, 0.088)]
    rows, width = (128, 2048), (2048,)
    return [
        *(large_matmul(*sizes) for sizes in products),
        *(split_matmul(m, k, 100) for m, k in [(8, 512), (256, 1024), (64, 4096)]),
        *(unsplit_matmul(k) for k in (4096, 32768, 131072)),
        *(fused_attention(backend, *each) for backend in backends for each in attentions),
        Case("sum", {"x": (4, 1 << 18)}, lambda x: x.sum(-1), lambda x: x[:, 65536:].sum(-1),
             False, "large"),
        Case("softmax", {"x": (16, 50257)}, lambda x: x.softmax(-1),
             lambda x: x.exp() / x[:, 1024:].exp().sum(-1, keepdim=True), note="large"),
        Case("rms_norm", {"x": rows, "weight": width},
             lambda x, w: functional.rms_norm(x, width, w, 1e-6),
             lambda x, w: functional.layer_norm(x, width, w), note="large"),
        Case("layer_norm", {"x": rows, "weight": width, "bias": width}, layer_norm,
             lambda x, w, b: functional.rms_norm(x, width, w) + b, note="large"),
        Case("rotary --position 100000", {"x": (1, 256, 4, 128)},
             lambda x: rotary(x, 100000), lambda x: rotary(x, 100001), note="large"),
        resized("cross_entropy", logits=(16, 50257), labels=(16,)),
        *(resized(name, x=rows) for name in ("sigmoid", "silu", "gelu", "gelu_tanh", "softplus")),
    ]  # fmt: skip


def draw(case, name, dtype):
    shape = case.shapes[name]
    if name == "labels":
        return torch.randint(500, shape).index_fill(0, torch.tensor(3), -100)
    if name == "offsets":  # The second group is empty.
        return torch.tensor([9, 9, 31, 50], dtype=torch.int32)
    if name == "indices":  # Some tokens have an expert twice, and no token has the last.
        return torch.randint(5, shape)
    values = torch.randn(shape) / (shape[-1] ** 0.5 if name in ("gate_up", "down") else 1)
    return (values.square() if name == "exp_avg_sq" or case.positive else values).to(dtype)


def inputs_of(case, dtype, device):
    inputs = {name: draw(case, name, dtype) for name in case.shapes}
    if case.differentiable:
        inputs["out.grad"] = torch.randn_like(evaluate(case.kernel, inputs, device)["out"])
    return inputs


def each_dtype(cases):
    params = [
        pytest.param(case, dtype, id=" ".join(f"{case.command} {case.note} {dtype}".split()))
        for case in cases
        for dtype in case.dtypes
    ]
    return pytest.mark.parametrize(("case", "dtype"), params)


@each_dtype(cases())
def test_the_reference_is_within_rounding_of_float64(case, dtype):
    inputs = inputs_of(case, dtype, "cpu")
    ours = goldshard.op(case.command.split()[0], inputs, **keywords(case.command))
    exact = evaluate(case.exact or case.kernel, widened(inputs))
    assert ours.keys() == exact.keys()
    for name, x in exact.items():
        assert torch.equal(ours[name].isnan(), x.isnan()), name
        distance = (ours[name] - x).nan_to_num().norm() / x.nan_to_num().norm()
        assert distance <= TOLERANCES[dtype] * case.roundings**0.5, name


@each_dtype(cases())
def test_the_kernel_passes_and_its_bug_fails(case, dtype, device):
    inputs = inputs_of(case, dtype, device)
    for kernel, status in ((case.kernel, "pass"), (case.bug, "fail")):
        results = evaluate(kernel, inputs, device)
        verdict = goldshard.judge(
            case.command.split()[0], inputs, results, **keywords(case.command)
        )
        assert verdict.status == status, verdict
    assert case.cause in (None, verdict.cause), verdict


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("extreme", [100, 1e4, torch.inf])
def test_softplus_must_not_overflow(extreme, dtype, device):
    x = torch.cat([torch.randn(999), torch.tensor([extreme, -extreme])]).to(dtype)
    inputs = {"x": x, "out.grad": torch.randn_like(x)}
    for kernel, status, cause in (
        (functional.softplus, "pass", None),
        (torch.relu, "fail", "other-activation"),
        (lambda x: functional.softplus(x) * 1.01, "fail", "scaled"),
        (lambda x: (1 + x.exp()).log(), "fail", "non-finite"),
    ):
        verdict = goldshard.judge("softplus", inputs, evaluate(kernel, inputs, device))
        assert (verdict.status, verdict.cause) == (status, cause), verdict


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_batched_experts_add_up_their_gradients_in_16_bits(dtype):
    """They index the matrices, and the gradient of that is added one slot at a time."""
    shapes = {"x": (400, 16), "gate_up": (5, 32, 16), "down": (5, 16, 16)}
    shapes |= dict.fromkeys(["indices", "weights"], (400, 4))
    kernel = partial(experts, implementation="batched_mm")
    inputs = inputs_of(Case("experts", shapes, kernel, kernel), dtype, "cpu")
    results = evaluate(kernel, inputs)
    verdict = goldshard.judge("experts", inputs, results)
    assert verdict.status == "fail", verdict
    assert "narrow-accumulator" in str(verdict)
    assert goldshard.judge("experts", inputs, results, allow=["narrow-accumulator"])


@pytest.mark.slow
@pytest.mark.skipif("config.option.device == 'cpu'", reason="needs --device cuda")
@each_dtype(large_cases())
def test_so_they_do_at_the_sizes_of_real_models(case, dtype, device):
    test_the_kernel_passes_and_its_bug_fails(case, dtype, device)
