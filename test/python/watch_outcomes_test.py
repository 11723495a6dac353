"""`watch` passes only what it has seen, and grants only so much."""

import threading

import pytest
import torch
from goldshard.torch import watch
from planting import Beneath, spoil
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def watched(step, op=None, fault=None, model=None, **options):
    with Beneath(op, fault), watch(model or nn.Module(), **options) as report:
        step()
    return report


def outcome(report):
    assert report.passed == bool(report) == (report.status == "pass")
    return report.first.cause if report.first else report.status


def test_a_sum_that_stalls_is_beyond_any_grant_but_may_be_allowed():
    table, ids = nn.Embedding(4, 64).bfloat16(), torch.randint(4, (4096,))

    def step():
        table(ids).sum().backward()

    report = watched(step)
    assert outcome(report) == "narrow-accumulator"
    assert 'allow=["narrow-accumulator"]' in str(report)
    assert watched(step, allow=["narrow-accumulator"])
    for allow in ([], ["narrow-accumulator"]):
        for factor in (0, -1):
            fault = spoil(lambda x, factor=factor: x * factor)
            assert not watched(step, aten.embedding_dense_backward, fault, allow=allow)


@pytest.mark.parametrize(("rows", "factor", "passes"), [(256, 1, True), (4096, 1.07, False)])
def test_a_grant_stops_at_five_percent(rows, factor, passes):
    norm, (x, dy) = nn.LayerNorm(64).bfloat16(), torch.randn(2, rows, 64).bfloat16()

    def fault(run, *args):
        dx, dw, _ = run(*args)
        exact = dy.float().sum(0) * factor
        return dx, dw, _ if passes else exact.bfloat16()

    report = watched(lambda: norm(x).backward(dy), aten.native_layer_norm_backward, fault)
    assert report.passed == passes, report


def test_allow_widens_by_that_behaviour_alone():
    a, b = torch.randn(2, 64, 64)

    def cut(x):
        return (x.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32)

    def tf32(run, x, y, *rest):
        return run(cut(x), cut(y), *rest)

    image, kernel = torch.randn(2, 8, 8, 8), torch.randn(8, 8, 3, 3)
    for op, step in (
        (aten.mm, lambda: a @ b),
        (aten.convolution, lambda: torch.conv2d(image, kernel)),
    ):
        assert 'allow=["tf32"]' in str(watched(step, op, tf32))
        assert watched(step, op, tf32, allow=["tf32"])
        assert not watched(step, op, spoil(lambda y: y * 1.02), allow=["tf32"])


def test_an_op_that_is_not_judged_is_inconclusive_until_it_is_allowed():
    a, b = torch.eye(8).to_sparse(), torch.randn(8, 8)

    def step():
        return (a @ b).tanh()

    report = watched(step)
    assert outcome(report) == "inconclusive"
    assert f"allow={list(report.unjudged)}" in str(report)
    assert watched(step, allow=report.unjudged)


def test_a_recurrent_layer_is_judged():
    lstm, x = nn.LSTM(8, 8, bidirectional=True), torch.randn(4, 2, 8)

    def step():
        lstm(x)[0].square().sum().backward()

    assert (report := watched(step)), report
    lstm, x = lstm.bfloat16(), x.bfloat16()
    assert (report := watched(step)), report
    lstm, x = lstm.float(), x.float()
    for op in (aten.mkldnn_rnn_layer, aten.mkldnn_rnn_layer_backward):
        assert outcome(watched(step, op, spoil(lambda y: y * 1.02))) == "scaled"


DRAWS = {
    aten.bernoulli_: lambda: functional.dropout(torch.ones(256), 0.1),
    aten.normal_: lambda: torch.empty(256).normal_(3, 2),
    aten.uniform_: lambda: torch.empty(256, dtype=torch.bfloat16).uniform_(1, 2),
    aten.exponential_: lambda: torch.empty(256).exponential_(2),
    aten.rand: lambda: torch.rand(256),
    aten.randn_like: lambda: torch.randn_like(torch.ones(256)),
    aten.randint: lambda: torch.randint(3, 9, (256,)),
    aten.randperm: lambda: torch.randperm(256),
}


@pytest.mark.parametrize("op", DRAWS, ids=str)
def test_a_draw_must_be_written_and_probable(op):
    def step():
        return DRAWS[op]() + 1

    torch.manual_seed(0)
    plain = step()
    torch.manual_seed(0)
    with watch(nn.Module()) as report:
        assert torch.equal(step(), plain)
        for _ in range(20):
            step()
    assert report.passed, report
    assert outcome(watched(step, op, spoil(lambda x: x.zero_()))) == "improbable"
    if op.__name__.endswith("_"):
        assert outcome(watched(step, op, lambda run, x, *rest: x)) == "improbable"


def test_numbers_are_judged():
    x = torch.randn(8)
    assert watched(lambda: (x.sum().item(), torch.equal(x, x), bool(x[0] > 0)))
    assert not watched(lambda: x.sum().item(), aten._local_scalar_dense, spoil(lambda _: 0.0))
    assert not watched(lambda: torch.equal(x + 1, x), aten.equal, spoil(lambda _: True))


def test_a_kernel_may_change_only_what_it_should():
    def wipes_its_input(run, x):
        result = run(x)
        x.zero_()
        return result

    def writes_past_the_end(run, x):
        run(x.as_strided([x.numel() + 1], [1]))
        return x

    for op, fault, step in (
        (aten.tanh, wipes_its_input, lambda: torch.randn(64).tanh()),
        (aten.tanh_, writes_past_the_end, lambda: torch.randn(64)[:32].tanh_()),
    ):
        assert watched(step)
        assert outcome(watched(step, op, fault)) == "overwrite"
        assert watched(step, op, fault, allow=["overwrite"])


def test_a_result_must_have_its_dtype_and_its_digits():
    a = torch.randn(64, 64)
    assert (
        outcome(watched(lambda: a @ a, aten.mm, spoil(lambda y: y.bfloat16()))) == "narrow-result"
    )
    assert outcome(watched(lambda: a.exp(), aten.exp, spoil(lambda y: y.half()))) == "narrow-result"
    wide = torch.randn(64, 64, dtype=torch.float64)
    assert watched(lambda: (wide @ wide).tanh().softmax(-1).sum())
    in_f32 = watched(
        lambda: wide @ wide, aten.mm, lambda run, x, y: run(x.float(), y.float()).double()
    )
    assert outcome(in_f32) == "inconclusive"

    half = a.bfloat16()
    for change, passes in ((lambda y: y, True), (lambda y: y.bfloat16().float(), False)):
        report = watched(
            lambda: torch.mm(half, half, out_dtype=torch.float32),
            aten.mm,
            lambda run, x, y, dtype, change=change: change(x.float() @ y.float()),
        )
        assert report.passed == passes, report


@pytest.mark.parametrize("wrong", [None, "lse", "bias"])
def test_attentions_other_results_are_judged(wrong):
    q, k, v = torch.randn(3, 1, 2, 20, 16)
    bias, dy = torch.randn(1, 2, 20, 20), torch.randn_like(q)
    leaves = [x.double().requires_grad_() for x in (q, k, v, bias)]
    scores = leaves[0] @ leaves[1].mT / 4 + leaves[3]
    out = scores.softmax(-1) @ leaves[2]
    gradients = [x.float() for x in torch.autograd.grad(out, leaves, dy.double())]
    out, lse = out.detach().float(), scores.detach().logsumexp(-1).float() + (wrong == "lse")
    gradients[3] *= wrong != "bias"
    seed = torch.zeros((), dtype=torch.long)

    cudnn = aten._scaled_dot_product_cudnn_attention
    results = (out, lse[..., None], None, None, 20, 20, seed, seed, None)
    forward = watched(lambda: cudnn(q, k, v, bias, True), cudnn, lambda *_: results)
    assert forward.passed == (wrong != "lse"), forward
    efficient = aten._scaled_dot_product_efficient_attention_backward
    backward = watched(
        lambda: efficient(dy, q, k, v, bias, out, lse, seed, seed, 0.0, [True] * 4),
        efficient,
        lambda *_: tuple(gradients),
    )
    assert backward.passed == (wrong != "bias"), backward


def test_a_backends_own_kernel_for_a_composite_op_runs_and_is_judged(python):
    python(
        """
        import torch
        from goldshard.torch import watch
        from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

        _setup_privateuseone_for_python_backend("mine")
        values = {}

        def up(x):
            there = torch._C._acc.create_empty_tensor(tuple(x.shape), x.dtype)
            values[there._cdata] = there, x
            return there

        def down(x):
            return values[x._cdata][1]

        library = torch.library.Library("aten", "IMPL")
        library.impl("_to_copy", lambda x, **_: down(x).clone(), "PrivateUse1")
        library.impl("linear", lambda x, w, b=None: up(factor * down(x) @ down(w).T), "PrivateUse1")
        x, w = up(torch.ones(2, 4)), up(torch.ones(3, 4))
        for factor in (1, 2):
            with torch.inference_mode(), watch(torch.nn.Module()) as report:
                y = torch.nn.functional.linear(x, w)
            assert down(y)[0, 0] == 4 * factor
            assert report.status == ("pass" if factor == 1 else "fail"), report
        """
    )


def test_work_that_no_mode_sees_is_noticed():
    model, x = nn.Tanh(), torch.randn(8)

    def in_a_thread():
        thread = threading.Thread(target=model, args=(x,))
        thread.start()
        thread.join()
        return x + 1

    def outside_aten():
        y = torch.empty_like(x)
        y.numpy()[:] = 7
        return y + 1

    compiled = torch.compile(lambda: x.relu(), backend="eager")
    steps = {
        "other threads": in_a_thread,
        "kernels outside ATen": outside_aten,
        "torch.compile": compiled,
    }
    for name, step in steps.items():
        report = watched(step, model=model)
        assert (report.status, list(report.unjudged)) == ("inconclusive", [name])
        assert watched(step, model=model, allow=[name])


def test_two_threads_may_watch_one_model():
    inside, go, reports = threading.Event(), threading.Event(), []

    class Waits(nn.Module):
        def forward(self, x):
            inside.set()
            go.wait(30)
            return x.tanh()

    model, x = Waits(), torch.randn(8)
    first = threading.Thread(target=lambda: reports.append(watched_alone()))

    def watched_alone(before=lambda: None):
        with watch(model) as report:
            before()
            model(x)
        return report

    first.start()
    assert inside.wait(30)
    reports.append(watched_alone(lambda: (go.set(), first.join())))
    assert [each.status for each in reports] == ["pass", "pass"]
    assert not is_in_torch_dispatch_mode()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_that_are_zero_to_rounding_do_not_count(dtype):
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.Softmax(-1)).to(dtype)
    x = torch.randn(8, 4, 64).to(dtype)
    assert (report := watched(lambda: model(x).square().sum().backward())), report
    assert (report := watched(lambda: model(x).sum().backward())), report


def test_subnormal_moments_are_not_taken_for_truncated():
    gradient = (3e-6 * torch.randn(256, 256)).half()
    assert (report := watched(lambda: torch.zeros_like(gradient).lerp_(gradient, 0.1))), report


def test_a_call_that_shows_nothing_is_inconclusive():
    far = 1e7 + torch.randn(4, 64)
    assert outcome(watched(lambda: functional.layer_norm(far, [64]) + 1)) == "inconclusive"
    rows = torch.tensor([[1, torch.inf, -torch.inf, 0], [1, 2, 3, 4]])
    assert watched(lambda: rows.log_softmax(-1))


def test_lazy_zeros_are_not_read():
    x = torch.randn(8, requires_grad=True)
    with watch(nn.Module()) as report:
        x.sgn().sum().backward()
    assert not report.failures
    assert torch.equal(x.grad, torch.zeros(8))


def test_a_custom_op_that_changes_the_dtype_is_inconclusive():
    @torch.library.custom_op("outcomes::halved", mutates_args=())
    def halved(x: torch.Tensor) -> torch.Tensor:
        return x.half()

    x = torch.randn(8)
    with watch(nn.Module()) as report:
        halved(x)
    assert report.status == "inconclusive"
    assert list(report.unjudged) == ["outcomes.halved"]


def test_a_function_may_give_nan_outside_its_domain():
    x = torch.tensor([0.5, 2, 3])
    for step in (x.acosh, lambda: x.clone().acosh_(), lambda: torch.igamma(x - 1, x)):
        assert watched(step)
    assert outcome(watched(x.acosh, aten.acosh, spoil(lambda y: y * torch.nan))) == "non-finite"


def test_a_product_with_a_beta_of_zero_does_not_read_its_addend():
    q = torch.randn(2, 5, 16)

    def unwritten(like):
        y = torch.empty_like(like)
        y.numpy()[:] = torch.nan
        return y

    scores = q @ q.mT
    assert (report := watched(lambda: torch.baddbmm(unwritten(scores), q, q.mT, beta=0))), report
    report = watched(lambda: torch.baddbmm(scores, unwritten(q), q.mT, beta=0))
    assert "kernels outside ATen" in report.unjudged


def test_large_integers_must_be_equal():
    hashes = torch.arange(1001, 1009) << 50
    assert watched(lambda: hashes * 3)
    assert watched(lambda: hashes * 3, aten.mul, spoil(lambda y: y + 1)).status == "fail"


def test_a_workspace_may_hold_nans():
    scores, targets = torch.randn(8, 2, 5).log_softmax(-1), torch.randint(1, 5, (2, 3))

    def step():
        functional.ctc_loss(scores, targets, (8, 6), (3, 2))

    def nans(y):
        return y * torch.nan

    assert "aten._ctc_loss" not in str(watched(step, aten._ctc_loss, spoil(nans, place=1)))
    assert outcome(watched(step, aten._ctc_loss, spoil(nans))) == "non-finite"
