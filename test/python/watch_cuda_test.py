"""`watch` on the arithmetic of CUDA's kernels, which is imitated on the CPU beneath it."""

import dataclasses
import threading
from functools import partial
from math import e, inf, log2
from types import SimpleNamespace

import pytest
import torch
from goldshard.torch import calls, grants, watch
from planting import Beneath, spoil
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

aten = torch.ops.aten
BF16, F16 = torch.bfloat16, torch.float16


@pytest.fixture(autouse=True)
def as_if_on_cuda(monkeypatch):
    torch.manual_seed(0)
    plain = calls.Pending.calls

    def labelled(pending, result):
        return [dataclasses.replace(call, device="cuda") for call in plain(pending, result)]

    monkeypatch.setattr(calls.Pending, "calls", labelled)


def watched(step, op=None, kernel=None, **options):
    with Beneath(op, kernel), watch(nn.Module(), **options) as report:
        step()
    return report


def in_order(parts, dtype):
    total = 0
    for part in parts:
        total = (total + part.float()).to(dtype).float()
    return total.to(dtype)


def in_chunks_of_32(run, dy, ids, *rest):
    chunks = zip(dy.split(32), ids.split(32), strict=True)
    return in_order((run(rows.float(), own, *rest).to(dy.dtype) for rows, own in chunks), dy.dtype)


def split_k(parts, run, a, b):
    pairs = zip(a.chunk(parts, 1), b.chunk(parts), strict=True)
    return in_order((run(x.float(), y.float()) for x, y in pairs), a.dtype)


def running_total(run, x, dim):
    return torch.stack([in_order(x[: i + 1], x.dtype) for i in range(len(x))])


def narrow_statistics(run, x, weight, bias, *rest):
    _, mean, scale = (y.to(x.dtype) for y in run(x.float(), None, None, *rest))
    rows = (x.float().view(*mean.shape, -1) - mean[..., None]) * scale[..., None]
    return rows.view_as(x).to(x.dtype), mean, scale


def winograd(run, x, weight, *rest):
    """F(4, 3) along the last axis, in f32."""
    points = torch.tensor([0, 1, -1, 2, -2, 0.5], dtype=torch.float64)
    powers = points[:, None] ** torch.arange(6)
    tiles = x.unfold(-1, 6, 4) @ powers.inverse().float()
    products = torch.einsum("bctk,ock->botk", tiles, weight @ powers[:, :3].T.float())
    return (products @ powers[:, :4].float()).flatten(2)


def careless(dtype):
    def new(*shape):
        return torch.randn(shape).to(dtype)

    ids = torch.multinomial(1 / torch.arange(1, 501.0), 256, True)
    backward = partial(aten.embedding_dense_backward, new(256, 64), ids, 500, -1, False)
    return {
        "embedding": (backward, aten.embedding_dense_backward, in_chunks_of_32),
        "cube": (partial(torch.pow, new(64, 256), 3), aten.pow, lambda run, x, _: x * x * x),
        "cumsum": (partial(torch.cumsum, new(64, 64), 0), aten.cumsum, running_total),
        "group_norm": (
            partial(functional.group_norm, new(2, 16, 64) + 0.5, 4),
            aten.native_group_norm,
            narrow_statistics,
        ),
        "split-K": (partial(torch.mm, new(32, 1024), new(1024, 32)), aten.mm, partial(split_k, 16)),
    }


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("name", careless(BF16))
def test_a_careless_kernel_passes_with_a_note_but_not_two_percent_off(name, dtype):
    step, op, kernel = careless(dtype)[name]
    report = watched(step, op, kernel)
    assert report.passed and list(report.granted) == [str(op)], report
    assert not watched(step, op, kernel, strict=True)
    larger = spoil(lambda y: y * 1.02)
    assert not watched(step, op, lambda run, *args: larger(partial(kernel, run), *args))


def test_a_convolution_may_be_winograds(monkeypatch):
    monkeypatch.setattr(grants, "allows_tf32", lambda _: False)
    step = partial(torch.conv1d, torch.randn(2, 8, 66), torch.randn(8, 8, 3))
    assert (report := watched(step, aten.convolution, winograd)), report
    assert not watched(
        step, aten.convolution, lambda run, x, *rest: winograd(run, x.bfloat16().float(), *rest)
    )


def test_the_switches_for_products_are_read(monkeypatch):
    a, b = torch.randn(32, 4096).half(), torch.randn(4096, 32).half()
    matmul = SimpleNamespace(
        allow_fp16_reduced_precision_reduction=False, allow_fp16_accumulation=False
    )
    monkeypatch.setattr(torch.backends.cuda, "matmul", matmul)
    assert not watched(lambda: a @ b, aten.mm, partial(split_k, 8))
    matmul.allow_fp16_accumulation = True
    assert watched(lambda: a @ b, aten.mm, partial(split_k, 256))


def test_what_an_op_leaves_open_may_differ():
    x, places = torch.randn(16, 64), torch.tensor([1, 1, 2])
    far = torch.tensor([inf, torch.nan, 3e9, 7.5])
    free = [
        (
            lambda: x.topk(8, sorted=False),
            aten.topk,
            lambda run, *args: tuple(y.flip(-1) for y in run(*args)),
        ),
        (
            lambda: x[0].scatter(0, places, x[1, :3]),
            aten.scatter,
            lambda run, y, dim, at, src: run(y, dim, at.flip(0), src.flip(0)),
        ),
        (far.int, aten._to_copy, lambda run, y: run(y.double().nan_to_num(0).clamp(max=2**31 - 1))),
        (
            lambda: torch.arange(0.5, 64, 1 / 3),
            aten.arange,
            lambda *_: 0.5 + torch.arange(191) * (1 / 3),
        ),
    ]
    for step, op, kernel in free:
        assert (report := watched(step, op, kernel)), report
        assert not watched(step, op, spoil(lambda y: y + 1))
    assert not watched(
        free[0][0], aten.topk, lambda run, *args: tuple(y[:, :1].repeat(1, 8) for y in run(*args))
    )


def test_ops_on_lists_and_a_scaled_optimizer_are_judged():
    xs, layer = [torch.randn(40), torch.randn(50)], nn.Linear(8, 8)
    optimizer, scaler = (
        torch.optim.AdamW(layer.parameters(), fused=True),
        torch.amp.GradScaler("cpu"),
    )

    def step():
        torch._foreach_addcmul(xs, xs, xs, torch.tensor([1.0, 2]))
        torch._foreach_pow(0.9, xs)
        scaler.scale(layer(xs[0].view(5, 8)).square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    report = watched(step)
    assert report.passed and not report.unjudged, report
    assert not watched(
        step,
        aten._fused_adamw_,
        lambda run, weights, *rest: (run(weights, *rest), weights[0].mul_(1.001))[0],
    )


def attend(q, k, v, bias):
    scores = (q.float() @ k.float().mT * q.size(-1) ** -0.5 + bias) * log2(e)
    weights = aten._safe_softmax(scores / log2(e), -1).to(q.dtype)
    lse = (scores / log2(e)).logsumexp(-1)
    return (weights.float() @ v.float()).to(q.dtype), lse.masked_fill(lse == -inf, 0)


@pytest.mark.parametrize("factor", [1, 1.02])
@pytest.mark.parametrize("case", ["narrow values", "lowest mask", "xpu", "packed"])
def test_other_forms_of_attention_are_judged(case, factor):
    q, k, v = torch.randn(3, 1, 2, 48, 32).bfloat16()
    v = v[..., :16].contiguous() if case == "narrow values" else v
    bias, seed = torch.zeros(1, 2, 48, 48, dtype=BF16), torch.zeros((), dtype=torch.long)
    bias[..., :3, :] = torch.finfo(BF16).min if case == "lowest mask" else 0
    op, args = aten._scaled_dot_product_efficient_attention, (q, k, v, bias, True)
    if case == "packed":
        visible = torch.block_diag(torch.ones(20, 20), torch.ones(28, 28)).tril()
        bias, starts = visible.log(), torch.tensor([0, 20, 48]).int()
        op = aten._flash_attention_forward
        args = *(x[0].transpose(0, 1) for x in (q, k, v)), starts, starts, 28, 28, 0.0, True, False
    out, lse = attend(q, k, v, bias)
    results = out * factor, lse, seed, seed
    if case == "packed":
        results = results[0][0].transpose(0, 1), lse[0], seed, seed, None
    if case == "xpu":
        op, args = aten._scaled_dot_product_fused_attention_overrideable, (q, k, v, bias)
        results = *results[:2], None, None, 48, 48, seed, seed, None
    report = watched(lambda: op(*args), op, lambda *_: results)
    assert report.status == ("pass" if factor == 1 else "fail"), report


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_ring_attention_passes(dtype):
    forward = aten._scaled_dot_product_flash_attention_for_cpu
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    q, k, v, dy = torch.randn(4, 1, 2, 64, 32).to(dtype)
    out, lse = forward(q, k, v)

    def step():
        backward(dy, q, k[:, :, :32], v[:, :, :32], out, lse, 0.0, False)

    assert (report := watched(step)), report
    assert not watched(step, backward, spoil(lambda y: y * 1.02))


def test_a_backward_in_another_thread_keeps_the_modules_names():
    class Outer(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True)

    model = nn.Sequential(nn.Linear(8, 8), Outer(nn.Tanh(), nn.Linear(8, 8)), nn.Sigmoid())
    with Beneath(aten.tanh_backward, spoil(lambda y: y * 2)), watch(model) as report:
        loss = model(torch.randn(4, 8)).sum()
        modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()

        def backward():
            for mode in modes:
                torch._C._push_on_torch_dispatch_stack(mode)
            loss.backward()
            for _ in modes:
                torch._C._pop_torch_dispatch_stack(None)

        thread = threading.Thread(target=backward)
        thread.start()
        thread.join()
    assert [(each.op, each.module) for each in report.failures] == [("aten.tanh_backward", "1.0")]
