"""`sweep` finds faults that ordinary inputs hide, and passes the same kernels without them."""

from functools import partial
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from goldshard import InputError
from goldshard.torch import judge_like, sweep

BF16 = torch.bfloat16


def normal(*shape, dtype=BF16, grad=False):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def in_place_update(is_faulty):
    def kernel(weight, step):
        own = weight.contiguous().sub_(step, alpha=0.1)
        return weight if is_faulty else weight.copy_(own)

    def make(rows, width):
        return normal(rows, width, dtype=torch.float32), normal(rows, width, dtype=torch.float32)

    sizes = {"rows": range(1, 200), "width": range(1, 200)}
    return kernel, lambda weight, step: weight.sub_(step, alpha=0.1), make, sizes


def sinks_in_splits(is_faulty):
    def kernel(q, k, v, sink):
        results, weights = [], []
        for i, (keys, values) in enumerate(zip(k.chunk(4, 1), v.chunk(4, 1), strict=True)):
            scores = q.float() @ keys.float().mT / 8
            if i <= is_faulty:
                scores = torch.cat([scores, sink.float()[:, None, None].expand(-1, 4, 1)], -1)
            results.append(scores.softmax(-1)[..., : keys.shape[1]] @ values.float())
            weights.append(scores.logsumexp(-1, keepdim=True))
        return (torch.stack(results) * torch.stack(weights).softmax(0)).sum(0).to(BF16)

    def reference(q, k, v, sink):
        scores = torch.cat([q @ k.mT / 8, sink[:, None, None].expand(-1, 4, 1)], -1)
        return scores.softmax(-1)[..., :-1] @ v

    def make(keys):
        return normal(8, 4, 64), normal(8, keys, 64), normal(8, keys, 64), normal(8)

    return kernel, reference, make, {"keys": range(2048, 4097)}


def idle_expert(is_faulty):
    def reference(x, w, ends):
        parts = x.tensor_split(ends.tolist()[:-1])
        return torch.cat([rows @ own for rows, own in zip(parts, w, strict=True)])

    def kernel(x, w, ends):
        is_idle = (ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None]
        w = w.view_as(w)
        if is_faulty:
            w.register_hook(lambda gradient: gradient.masked_fill(is_idle, 0.37))
        return reference(x, w, ends)

    def make(rows):
        ends = torch.arange(1, 5, dtype=torch.int32) * rows
        return normal(4 * rows, 32, grad=True), normal(4, 32, 16, grad=True), ends

    return kernel, reference, make, {"rows": range(8, 100)}


def rows_in_16_bits(is_faulty):
    def kernel(x, w):
        left = len(x) - torch.arange(len(x)) // 64 * 64
        is_skipped = left.to(torch.int16 if is_faulty and len(x) % 64 else torch.int32) < 0
        return (x.float() @ w.float()).to(BF16).masked_fill(is_skipped[:, None], 1)

    sizes = {"rows": range(1, 50_000)}
    return kernel, torch.matmul, lambda rows: (normal(rows, 64), normal(64, 16)), sizes


def overhanging_window(is_faulty):
    def pool(x, divisor=None):
        return F.avg_pool2d(x, 3, 2, ceil_mode=True, divisor_override=divisor)

    def kernel(x):
        y = pool(x.float(), 9 if is_faulty else None)
        return (pool(x.float()).detach() + (y - y.detach())).to(BF16)

    return kernel, pool, lambda side: normal(2, 4, side, side, grad=True), {"side": range(31, 70)}


def softmax_without_maximum(is_faulty):
    def kernel(x):
        e = (x.float() - (0 if is_faulty else x.float().amax(-1, keepdim=True))).exp()
        return (e / e.sum(-1, keepdim=True)).to(x.dtype)

    def make(rows, width, dtype):
        return normal(rows, width, dtype=dtype)

    sizes = {"rows": range(1, 500), "width": [64, 96], "dtype": [BF16, torch.float32]}
    return kernel, lambda x: x.softmax(-1), make, sizes


def scale_of_a_zero_block(is_faulty):
    def normalized(x, least):
        blocks = x.float().unflatten(-1, (-1, 32))
        return (blocks / blocks.abs().amax(-1, keepdim=True).clamp(min=least)).to(BF16)

    kernel = partial(normalized, least=0 if is_faulty else 1e-12)
    sizes = {"rows": range(1, 100), "width": range(32, 1025, 32)}
    return kernel, partial(normalized, least=1e-12), lambda rows, width: normal(rows, width), sizes


def strong_decay(is_faulty):
    def reference(x, log_decay):
        state, states = 0, []
        for own, decay in zip(x, log_decay.exp(), strict=True):
            states.append(state := state * decay + own)
        return torch.stack(states)

    def kernel(x, log_decay):
        total = log_decay.double().cumsum(0)
        if is_faulty:
            return total.float().exp() * (x * (-total.float()).exp()).cumsum(0)
        is_later = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)[..., None]
        return ((total[:, None] - total).masked_fill(is_later, -torch.inf).exp() * x).sum(1).float()

    def make(length):
        return torch.randn(length, 8), F.logsigmoid(torch.randn(length, 8))

    return kernel, reference, make, {"length": range(1, 33)}


def reads_past_the_end(is_faulty):
    def kernel(x):
        padded = -(-len(x) // 16) * 16
        room = x.untyped_storage().nbytes() // 4 - x.storage_offset()
        loaded = x.as_strided([min(padded, room) if is_faulty else len(x)], [1])
        return (loaded * (torch.arange(len(loaded)) < len(x))).sum()

    return kernel, torch.sum, lambda n: torch.randn(n), {"n": range(1, 1000)}


def clears_by_a_product(is_faulty):
    def kernel(a, b):
        out = torch.empty(len(a), b.shape[1])
        return (out * 0 if is_faulty else 0) + a @ b

    return kernel, torch.matmul, lambda n: (torch.randn(n, 8), torch.randn(8, 4)), {"n": [2, 3]}


def wrong_now_and_then(is_faulty):
    calls = count()

    def kernel(x):
        return x[int(is_faulty and next(calls) % 4 == 3) :].sum(0)

    return kernel, lambda x: x.sum(0), lambda n: torch.randn(n, 8), {"n": range(2, 100)}


def first_tile_masked(is_faulty):
    def kernel(x, seen):
        scores = x.masked_fill(~seen, -torch.inf)
        first = scores[:, :32].amax(-1, keepdim=True)
        return scores.log_softmax(-1) + (first - first if is_faulty else 0)

    def make(rows, width):
        seen = (torch.rand(rows, width) < 0.9).index_fill(1, torch.tensor(width - 1), True)
        return torch.randn(rows, width), seen

    def reference(x, seen):
        return x.masked_fill(~seen, -torch.inf).log_softmax(-1)

    return kernel, reference, make, {"rows": range(1, 20), "width": range(1, 300)}


def contiguous_gradient(is_faulty):
    def kernel(x):
        y = x * 2
        if is_faulty:
            y.register_hook(lambda dy: dy.as_strided(dy.shape, (dy.shape[1], 1)))
        return y

    return kernel, lambda x: x * 2, lambda n: normal(n, 5, grad=True), {"n": range(2, 50)}


def weight_of_ones(is_faulty):
    def make(n, is_weighted):
        return torch.randn(n), torch.ones(n) if is_weighted else None

    def reference(x, weight):
        return x * (1 if weight is None else weight)

    kernel = (lambda x, weight: x * 1) if is_faulty else reference
    return kernel, reference, make, {"n": range(1, 50), "is_weighted": [False, True]}


def empty_group_by_counts(is_faulty):
    def reference(x, counts):
        return torch.stack([rows.sum() for rows in x.split(counts.tolist())])

    def kernel(x, counts):
        return reference(x, counts) + (counts == 0) * is_faulty

    return kernel, reference, lambda n: (torch.randn(4 * n), torch.full([4], n)), {"n": range(1, 9)}


STRIDED = in_place_update, contiguous_gradient
KERNELS = [
    first_tile_masked,
    contiguous_gradient,
    weight_of_ones,
    empty_group_by_counts,
    in_place_update,
    sinks_in_splits,
    idle_expert,
    rows_in_16_bits,
    overhanging_window,
    softmax_without_maximum,
    scale_of_a_zero_block,
    strong_decay,
    reads_past_the_end,
    clears_by_a_product,
    wrong_now_and_then,
]


@pytest.mark.parametrize("case", KERNELS)
def test_finds_the_fault_and_its_line_finds_it_again(case):
    options = {"strides": case in STRIDED, "seconds": 30, "case": "cases=400"}
    found = sweep(*case(True), **options)
    assert found.status == found.verdict.status == "fail", found
    assert not found.passed
    assert found.case in str(found)
    again = sweep(*case(True), **options | {"case": found.case})
    assert (again.status, again.sizes, again.counted) == ("fail", found.sizes, 0)


@pytest.mark.parametrize("case", KERNELS)
def test_passes_the_correct_kernel(case):
    found = sweep(*case(False), strides=case in STRIDED, seconds=2, case="cases=30")
    assert found.passed, found
    assert found.counted > 0
    assert found.sizes is found.verdict is found.inputs is None


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_fused_attention_passes_against_eager(dtype):
    def eager(q, k, v):
        return (q @ k.mT / 8).softmax(-1) @ v

    def make(length):
        return [normal(1, 2, length, 64, dtype=dtype, grad=True) for _ in "qkv"]

    sizes = {"length": range(1, 50)}
    found = sweep(F.scaled_dot_product_attention, eager, make, sizes, case="cases=70")
    assert found.passed, found


def test_shrinks_to_the_least_size_and_gives_the_inputs():
    def kernel(x):
        return x[:, :70].sum(1)

    sizes = {"rows": range(1, 300), "width": range(1, 3000)}
    found = sweep(kernel, lambda x: x.sum(1), lambda rows, width: torch.randn(rows, width), sizes)
    assert found.sizes["width"] == 71
    assert found.sizes["rows"] < 40
    assert judge_like(kernel, lambda x: x.sum(1), *found.inputs).status == "fail"


def test_inputs_keep_their_domains_and_the_kept_their_values():
    seen = []

    def kernel(x, chance, order, kept, shares, table):
        assert abs(shares.sum() - 1) < 1e-5
        assert torch.equal(*table.chunk(2))
        seen.append(x.abs().max().item())
        assert ((chance >= 0) & (chance < 1)).all()
        assert torch.equal(order.sort().values, torch.arange(len(x)))
        assert torch.equal(kept, torch.linspace(-1, 1, len(x)))
        assert x.is_contiguous()
        return x * chance

    def make(n):
        plain = torch.randn(n), torch.rand(n), torch.randperm(n), torch.linspace(-1, 1, n)
        return *plain, torch.randn(n).softmax(0), torch.randn(n).repeat(2)

    state = torch.get_rng_state()
    found = sweep(
        kernel, lambda x, p, *_: x * p, make, {"n": range(4, 99)}, keep=[3], case="cases=60"
    )
    assert found.passed, found
    assert max(seen) > 100
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_gradient_that_cancels_in_the_kernel_is_not_counted():
    def status(noise):
        def kernel(x, gate):
            gate = gate.view_as(gate)
            gate.register_hook(lambda gradient: gradient + noise * torch.randn_like(gradient))
            return x + 0 * gate

        def make(n):
            return torch.randn(n), torch.randn(n, requires_grad=True)

        return sweep(kernel, lambda x, gate: x + 0 * gate, make, {"n": [99]}, case="case=1").status

    assert [status(noise) for noise in (0, 1e-8, 1e-2)] == ["pass", "inconclusive", "fail"]


def test_an_exception_of_the_kernel_is_a_failure():
    found = sweep(lambda x: x.view(-1, 2).view(-1), torch.clone, lambda n: normal(n), {"n": [4, 7]})
    assert (found.sizes, found.verdict.cause) == ({"n": 7}, "exception")
    assert "invalid for input of size 7" in str(found)


def test_nothing_shown_is_no_pass():
    found = sweep(torch.exp, torch.exp, lambda n: torch.randn(n, 0), {"n": [3]}, seconds=0.2)
    assert (found.status, found.passed, found.counted) == ("inconclusive", False, 0)
    with pytest.raises(ZeroDivisionError):
        sweep(torch.exp, lambda x: 1 // 0, lambda n: normal(n), {"n": [3]}, seconds=0.2)


@pytest.mark.parametrize(
    ("sizes", "options", "words"),
    [
        ({"n": []}, {}, "not empty"),
        ({"n": 5}, {}, "a range or a list"),
        ({"n": [3]}, {"keep": [1]}, "keep has 1"),
        ({"n": [3]}, {"seconds": 0}, "above 0"),
        ({"n": [3]}, {"allow": ["all"]}, "allow takes"),
        ({"n": [3]}, {"case": "m=3 case=1"}, "the names are n, "),
    ],
)
def test_bad_arguments(sizes, options, words):
    with pytest.raises(InputError, match=words):
        sweep(torch.exp, torch.exp, lambda n: normal(n), sizes, **options)
