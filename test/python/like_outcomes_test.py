"""`assert_like` and `judge` pass only what they have been shown."""

import copy
import dataclasses
import shutil
import subprocess
import threading

import goldshard
import pytest
import torch
from goldshard.torch import assert_like, judge_like
from torch import nn
from torch.nn import functional


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(8, 64)


def outcome(verdict):
    assert verdict.passed == bool(verdict) == (verdict.status == "pass")
    return verdict.cause or verdict.status


def test_where_zeros_would_pass_nothing_does(x):
    def variance(x):
        return (x * x).mean(-1) - x.mean(-1) ** 2

    assert (
        outcome(judge_like(lambda x: x[:, 0] * 0, variance, (100 + x).bfloat16())) == "inconclusive"
    )
    assert outcome(judge_like(torch.log, torch.sqrt, -1 - x.abs())) == "inconclusive"
    assert outcome(judge_like(torch.log, torch.sqrt, x[:0])) == "inconclusive"
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        assert_like(torch.zeros_like, lambda x: (x + 1e4) - 1e4, x.bfloat16())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_key_bias_does_not_count(x, dtype):
    def attention(q, k, bias):
        return (q @ (k + bias).T / 8).softmax(-1)

    inputs = [each.to(dtype).requires_grad_() for each in (x, x.flip(0) / 2, x[0])]
    assert assert_like(attention, attention, *inputs).tensors["bias.grad"].resolution > 1


def triple(backward):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 3 * x

    Triple.backward = staticmethod(lambda ctx, dy: backward(dy))
    return Triple.apply


def test_the_kernel_cannot_change_what_it_is_judged_by(x):
    x.requires_grad_()
    allow = ["overwrite"]
    assert not judge_like(triple(lambda dy: dy.zero_()), lambda x: 3 * x, x, allow=allow)
    reuses = triple(lambda dy: dy.mul_(3))
    assert outcome(judge_like(reuses, lambda x: 3 * x, x)) == "overwrite"
    assert judge_like(reuses, lambda x: 3 * x, x, allow=allow)

    def wipes(x):
        y = x.tanh()
        x.numpy()[:] = 0  # As a Triton kernel would, unseen by the version counter.
        return y

    def overruns(x):
        return x.as_strided([x.numel() + 1], [1]).tanh_()[:-1]

    assert outcome(judge_like(wipes, torch.tanh, x.detach())) == "overwrite"
    assert outcome(judge_like(overruns, torch.tanh_, x.detach()[0])) == "overwrite"
    gain = torch.ones(64)
    assert not judge_like(lambda x: x * gain.zero_(), lambda x: x * gain, x, allow=allow)


def test_every_result_is_judged(x):
    @dataclasses.dataclass
    class Extra:
        y: torch.Tensor
        count: int

    def giving(factor, count):
        return lambda x: (x.tanh(), Extra(x * factor, count))

    assert judge_like(giving(2, 3), giving(2, 3), x)
    assert outcome(judge_like(giving(4, 3), giving(2, 3), x)) == "scaled"
    assert judge_like(giving(2, 4), giving(2, 3), x).status == "fail"
    with pytest.raises(goldshard.InputError, match=r"out\[1\], a object"):
        judge_like(*[lambda x: (x.tanh(), object())] * 2, x)
    inputs = {"x": x, "out.grad": x}
    with pytest.raises(goldshard.InputError, match=r"'x\.grad' is None"):
        goldshard.judge("silu", inputs, {"out": functional.silu(x), "x.grad": None})


def test_the_references_parameters_are_judged(x):
    layer = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.LayerNorm(64))
    assert "parameter 1.weight.grad" in assert_like(copy.deepcopy(layer), layer, x).tensors
    assert "parameter 1.weight.grad" in assert_like(lambda x: layer(x), layer, x).tensors
    wrong = copy.deepcopy(layer)
    wrong[1].bias.register_hook(lambda gradient: 2 * gradient)
    assert outcome(judge_like(wrong, layer, x)) == "scaled"

    linear = layer[1]

    def frozen(x):
        return functional.linear(x, linear.weight.detach(), linear.bias.detach())

    assert judge_like(frozen, linear, x), "a kernel for inference has no gradients at all"
    assert outcome(judge_like(frozen, linear, x.requires_grad_())) == "inconclusive"


def test_a_result_must_have_the_references_digits(x):
    wide = x.double() / 3
    assert outcome(judge_like(lambda x: x.tanh().bfloat16(), torch.tanh, x)) == "narrow-result"
    assert outcome(judge_like(lambda x: x.tanh().float(), torch.tanh, wide)) == "narrow-result"
    assert (
        outcome(judge_like(lambda x: x.float().tanh().double(), torch.tanh, wide)) == "inconclusive"
    )
    assert judge_like(lambda x: 2 * (2 * x).sigmoid() - 1, torch.tanh, wide)
    assert judge_like(lambda x: x.tanh().bfloat16(), torch.tanh, x, allow=["narrow-result"])
    assert judge_like(lambda x: x.double().tanh(), torch.tanh, x)


def test_grants_are_limited_and_strict_has_none():
    torch.manual_seed(0)
    table = torch.randn(4, 64).bfloat16().requires_grad_()
    few, many = torch.randint(4, (256,)), torch.randint(4, (65536,))
    lookup = functional.embedding
    assert "granted" in str(assert_like(lookup, lookup, few, table))
    assert not judge_like(lookup, lookup, few, table, strict=True)
    assert outcome(judge_like(lookup, lookup, many, table)) == "narrow-accumulator"
    assert judge_like(lookup, lookup, many, table, allow=["narrow-accumulator"])


def test_allow_accepts_narrow_operands_and_no_more(x):
    def narrow(a, b):
        return a.bfloat16().float() @ b.bfloat16().float()

    assert 'allow=["narrow-operands"]' in str(judge_like(narrow, torch.mm, x.T, x))
    assert judge_like(narrow, torch.mm, x, x.T, allow=["narrow-operands"])
    assert not judge_like(lambda a, b: 1.02 * a @ b, torch.mm, x, x.T, allow=["narrow-operands"])
    with pytest.raises(goldshard.InputError, match="tf16"):
        judge_like(narrow, torch.mm, x, x.T, allow=["tf16"])


def test_no_other_thread_notices_a_reference(x):
    def state():
        backend = torch.backends.cuda
        return backend.flash_sdp_enabled(), backend.fp16_bf16_reduction_math_sdp_allowed()

    seen = []

    def reference(x):
        thread = threading.Thread(target=lambda: seen.append(state()))
        thread.start()
        thread.join()
        return x.tanh()

    assert_like(torch.tanh, reference, x)
    assert seen == [state()]


def test_attention_within_a_module_counts_as_its_steps():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, activation="gelu").bfloat16()
    assert_like(copy.deepcopy(layer), layer, torch.randn(16, 2, 32).bfloat16().requires_grad_())


def test_a_row_with_an_infinity_agrees_with_itself():
    rows = torch.tensor([[1, torch.inf, -torch.inf, 0], [1, 2, -torch.inf, 0]])
    for x in (rows, rows[:1]):
        assert_like(lambda x: x.log_softmax(-1), lambda x: x.log_softmax(-1), x)
        assert not judge_like(torch.zeros_like, lambda x: x.log_softmax(-1), x)


def test_names_cannot_steer_a_terminal(x):
    name = "\x1b[2J"
    verdict = judge_like(
        lambda **k: 3 * k[name], lambda **k: 2 * k[name], **{name: x.requires_grad_()}
    )
    assert "\\x1b[2J.grad" in str(verdict)
    for call in (
        lambda: goldshard.op(name, {"x": x}),
        lambda: goldshard.op("exp", {"x": x}, **{name: 1}),
    ):
        with pytest.raises(goldshard.InputError, match=r"\\x1b\[2J"):
            call()


def test_an_array_may_have_only_dlpack(x):
    class Bare:
        __dlpack__ = staticmethod(x.bfloat16().__dlpack__)
        __dlpack_device__ = staticmethod(x.__dlpack_device__)

    assert goldshard.judge("tanh", {"x": Bare()}, {"out": x.bfloat16().tanh()})


def test_a_call_that_cannot_fit_is_refused():
    column = torch.ones(1 << 20, 1)
    with pytest.raises(goldshard.InputError, match="GiB of memory"):
        goldshard.op("matmul", {"a": column, "b": column.T})


def test_a_decimal_comma_changes_nothing(python, tmp_path):
    command = ["localedef", "-i", "de_DE", "-f", "UTF-8", tmp_path / "comma"]
    if not shutil.which("localedef") or subprocess.run(command, check=False).returncode > 1:
        pytest.skip("needs the sources of locales")
    python(
        """
        import locale, torch
        from goldshard.torch import watch

        locale.setlocale(locale.LC_ALL, "comma")
        assert locale.str(0.5) == "0,5"
        q = torch.randn(1, 2, 8, 16)
        with watch(torch.nn.Module()) as report:
            torch.nn.functional.scaled_dot_product_attention(q, q, q, scale=0.125)
        assert report.judged == 1 and not report.unjudged, report
        """,
        LOCPATH=str(tmp_path),
    )


def test_a_write_that_the_version_counter_misses_is_judged(x):
    def update(rate):
        def step(weight, gradient):
            weight.data.add_(gradient, alpha=-rate)
            return gradient.square()

        return step

    assert "weight" in assert_like(update(0.1), update(0.1), x, x.flip(0)).tensors
    assert judge_like(update(0.2), update(0.1), x, x.flip(0)).status == "fail"
    assert judge_like(lambda _, g: g.square(), update(0.1), x, x.flip(0)).status == "fail"


@pytest.mark.parametrize("training", [True, False])
def test_running_statistics_among_the_inputs_are_judged(x, training):
    def norm(momentum):
        return lambda x, mean, variance: functional.batch_norm(
            x, mean, variance, training=training, momentum=momentum
        )

    inputs = x.requires_grad_(), torch.zeros(64), torch.ones(64)
    assert_like(norm(0.1), norm(0.1), *inputs)
    assert judge_like(norm(0.9), norm(0.1), *inputs).passed != training


def test_the_tensors_in_a_dataclass_are_copied(x):
    @dataclasses.dataclass(frozen=True)
    class State:
        moments: list[torch.Tensor]

    def decay(state):
        return state.moments[0].mul_(0.9) + 1

    state = State([x.clone()])
    assert_like(decay, decay, state)
    assert judge_like(lambda state: state.moments[0] + 1, decay, state).status == "fail"
    assert torch.equal(state.moments[0], x)


def test_a_kernel_cannot_hand_back_the_references_result(x):
    buffer = torch.empty_like(x)
    verdict = judge_like(lambda x: buffer, lambda x: torch.tanh(x, out=buffer), x)
    assert not verdict


def test_integers_must_be_equal():
    counts = torch.arange(1001, 1009)
    assert judge_like(lambda n: (n + 2).int(), lambda n: n + 2, counts)
    assert judge_like(lambda n: (n + 2).bfloat16(), lambda n: n + 2, counts).status == "fail"
    hashes = counts << 50
    assert judge_like(lambda n: n ^ 1, lambda n: n + 1, hashes)
    assert outcome(judge_like(lambda n: n + 2, lambda n: n + 1, hashes)) == "unknown"


def test_a_number_that_is_nan_agrees_with_itself(x):
    assert_like(*[lambda x: (x.tanh(), torch.nan)] * 2, x)
    assert not judge_like(lambda x: (x.tanh(), 0.0), lambda x: (x.tanh(), torch.nan), x)
