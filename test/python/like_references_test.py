"""`assert_like` takes any reference as it is written, and grants a kernel only so much."""

from functools import partial

import pytest
import torch
from formulas import spoiled
from goldshard import InputError
from goldshard.torch import UnsupportedError, assert_like, judge_like
from goldshard.torch.reference import Reference
from goldshard.torch.runs import Run
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

F16, BF16 = torch.float16, torch.bfloat16


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def right_and_sharp(kernel, reference, *inputs, **options):
    verdict = assert_like(kernel, reference, *inputs, **options)
    for place in range(-1, len(inputs)):
        if place < 0 or inputs[place].requires_grad:
            for factor in (0, 1.02):
                wrong = judge_like(spoiled(kernel, place, factor), reference, *inputs, **options)
                assert wrong.status == "fail", (place, factor, wrong)
    return verdict


def rotate(x):
    turns = torch.polar(torch.ones(16, 16), torch.arange(256.0).view(16, 16))
    return torch.view_as_real(torch.view_as_complex(x.float().view(16, 16, 2)) * turns.conj())


REFERENCES = {
    "complex": rotate,
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x.float()).square()),
    "complex result": lambda x: torch.fft.fft(x.float()),
    "solve": lambda x: torch.linalg.solve_triangular(
        x[:, :16].float() / 9, x.float(), upper=False, unitriangular=True
    ),
    "inverse": lambda x: torch.linalg.inv(x[:, :16].float() + 8 * torch.eye(16)),
    "cumprod": lambda x: x.float().sigmoid().cumprod(-1),
    "logcumsumexp": lambda x: x.float().logcumsumexp(-1),
    "lgamma": lambda x: (x.float().abs() + 3).lgamma() * torch.linspace(0, 1, 32),
    "item": lambda x: x / x.square().mean().item(),
    "dropout": partial(functional.dropout, p=0.25),
    "groups": lambda x: torch._grouped_mm(x, x.T.expand(2, 32, 16), torch.tensor([5, 16]).int()),
    "bits": lambda x: x * (x.detach().float().view(torch.int32) & 0x7F800000).view(torch.float32),
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.detach(),)) * x,
}


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("name", REFERENCES)
def test_any_reference_agrees_with_itself_and_sees_two_percent(name, dtype):
    right_and_sharp(REFERENCES[name], REFERENCES[name], randn(16, 32, dtype=dtype))


@pytest.mark.filterwarnings("ignore")
def test_flex_attention_and_compiled_code_may_be_the_reference():
    q, k, v = torch.randn(3, 1, 2, 32, 16)
    causal = create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 32, 32, "cpu")
    fused = partial(functional.scaled_dot_product_attention, is_causal=True)
    right_and_sharp(fused, partial(flex_attention, block_mask=causal), q, k, v)
    assert not judge_like(fused, flex_attention, q, k, v)
    assert_like(torch.sin, torch.compile(torch.sin, fullgraph=True, backend="eager"), q)


def test_dtypes_stay_as_they_are_declared():
    def reference(x):
        y = x.float().exp()
        assert (x.dtype, y.dtype) == (BF16, torch.float32)
        return y

    assert_like(reference, reference, randn(8, 8, dtype=BF16))


def test_draws_that_the_kernel_does_not_share_are_no_verdict():
    with pytest.raises(UnsupportedError, match=r"aten\.bernoulli_"):
        judge_like(lambda x: 2 * x * (torch.randn_like(x) > 0), functional.dropout, randn(8, 64))


def test_what_the_reference_computes_outside_pytorch_counts_as_rounded():
    def reference(x):
        y = x.exp()
        y.numpy()[:] = y.numpy().cumsum(-1)
        return y

    x = torch.randn(8, 64)
    assert "outside ATen" in str(assert_like(reference, reference, x))
    assert judge_like(lambda x: reference(x) * 1.2, reference, x).status == "fail"
    assert judge_like(lambda x: reference(x.half().float()), reference, x).status == "inconclusive"


def test_errors_that_are_correlated_do_not_blow_up():
    def orthogonalize(g):
        x = g.bfloat16() / g.norm()
        for _ in range(5):
            gram = x @ x.mT
            x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
        return x

    g = torch.randn(64, 128)
    assert_like(orthogonalize, orthogonalize, g)
    for factor in (0, -1, 1.2):
        assert not judge_like(spoiled(orthogonalize, -1, factor), orthogonalize, g)


def linear_attention(q, k, v, operands=torch.float32):
    scores = (q.float() @ k.float().T).tril().to(operands)
    return (scores.float() @ v.float()).to(q.dtype)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_operands_may_have_sixteen_bits_if_the_inputs_have(dtype):
    inputs = [randn(64, 32, dtype=dtype) for _ in range(3)]
    kernel = partial(linear_attention, operands=dtype)
    verdict = right_and_sharp(kernel, linear_attention, *inputs)
    assert "rounds operands" in verdict.tensors["out"].granted
    assert "rounds operands" in str(verdict)
    assert not assert_like(linear_attention, linear_attention, *inputs).tensors["out"].granted
    assert not judge_like(kernel, linear_attention, *inputs, strict=True)
    assert not judge_like(kernel, linear_attention, *(x.detach().float() for x in inputs))
    assert not judge_like(
        partial(linear_attention, operands=torch.float8_e5m2), linear_attention, *inputs
    )


@pytest.mark.parametrize("decay", [0.2, 4])
def test_a_scan_may_be_parallel(decay):
    def recurrence(x, g):
        states = [torch.zeros_like(x[0])]
        for row, gate in zip(x, g, strict=True):
            states.append(states[-1] * gate.exp() + row)
        return torch.stack(states[1:])

    def parallel(x, g):
        later = torch.ones(len(g), len(g), dtype=torch.bool).triu(1)
        return (g.cumsum(0)[:, None] - g.cumsum(0)).masked_fill(later, -torch.inf).exp() @ x

    inputs = randn(32, 16), (-decay * torch.rand(32)).requires_grad_()
    verdict = right_and_sharp(parallel, recurrence, *inputs)
    assert "another algorithm" in verdict.tensors["g.grad"].granted
    assert not judge_like(parallel, recurrence, *inputs, strict=True)


@pytest.mark.parametrize("frequencies", [torch.float32, BF16])
def test_rotary_angles_need_f32(frequencies):
    def rotary(x, rates, dtype=torch.float32):
        angles = torch.arange(len(x), dtype=dtype).outer(rates.to(dtype)).float()
        return (x * angles.cos() + x.flip(-1) * angles.sin()).to(x.dtype)

    inputs = torch.randn(256, 32).bfloat16(), (10000 ** -torch.linspace(0, 1, 32)).to(frequencies)
    assert_like(rotary, rotary, *inputs)
    assert judge_like(partial(rotary, dtype=BF16), rotary, *inputs).status == "fail"


def test_sums_stay_in_f32_unless_that_is_allowed():
    def in_chunks(dtype, a, b):
        total = torch.zeros(a.shape[1], b.shape[1], dtype=dtype)
        for left, right in zip(a.split(2), b.split(2), strict=True):
            total += left.T @ right
        return total.half()

    call = lambda a, b: a.T @ b, torch.randn(128, 200).half(), torch.randn(128, 32).half()
    assert_like(partial(in_chunks, torch.float32), *call)
    verdict = judge_like(partial(in_chunks, F16), *call)
    assert verdict.status == "fail"
    assert 'allow=["narrow-accumulator"]' in str(verdict)
    right_and_sharp(partial(in_chunks, F16), *call, allow=["narrow-accumulator"])


def route(logits):
    return logits.float().softmax(-1).topk(2)


def gates(logits):
    top, places = route(logits)
    return torch.zeros(logits.shape).scatter(1, places, top)


def experts(logits):
    """Its shapes depend on the choices."""
    top, places = route(logits)
    out = torch.zeros(len(logits), 16)
    for expert in range(logits.shape[1]):
        rows, slots = torch.where(places == expert)
        out.index_add_(0, rows, top[rows, slots, None] * (torch.arange(16) + expert).sin())
    return out


@pytest.mark.parametrize("use", [route, gates, experts])
def test_near_ties_may_fall_either_way(use):
    x, w = torch.randn(512, 64).bfloat16(), (torch.randn(64, 8) / 8).bfloat16()

    def eager(x, w):
        return tuple(use(x @ w)) if use is route else use(x @ w)

    assert (route(x @ w).indices != route(x.double() @ w.double()).indices).any()
    right_and_sharp(eager, eager, x, w)

    def wrong_in_one_row(x, w):
        x = x.clone()
        x[7] = x[8]
        return eager(x, w)

    assert judge_like(wrong_in_one_row, eager, x, w).status == "fail"


@pytest.mark.parametrize(
    ("dtype", "fill"), [(torch.float32, -1e9), (torch.float32, -3e38), (BF16, -1e4)]
)
def test_a_finite_mask_hides_nothing(dtype, fill):
    mask = torch.full((64, 64), fill).triu(1).to(dtype)
    x = torch.randn(64, 32).to(dtype)
    for finish in (torch.clone, partial(torch.log_softmax, dim=-1)):

        def scores(x, factor=1, finish=finish):
            return finish(x @ x.flip(0).T * factor + mask)

        assert_like(scores, scores, x)
        for factor in (0, 1.02):
            assert judge_like(partial(scores, factor=factor), scores, x).status == "fail"


def test_a_small_term_of_sixteen_bits_grants_nothing_to_the_rest():
    def step(weight, update, rate=1e-3):
        return weight - rate * (update @ update.T).float() / 8

    inputs = torch.randn(64, 64), torch.randn(64, 64).bfloat16()
    assert_like(step, step, *inputs)
    assert not judge_like(partial(step, rate=0), step, *inputs)
    assert not judge_like(lambda *given: step(*given).bfloat16().float(), step, *inputs)


def test_a_log_softmax_may_store_its_sum():
    def kernel(x):
        shifted = x - x.amax(-1, keepdim=True)
        return shifted - shifted.float().exp().sum(-1, keepdim=True).to(x.dtype).log()

    x = torch.stack([-torch.rand(64) / 1000, -6 - 3 * torch.rand(64)], -1).bfloat16()
    right_and_sharp(kernel, lambda x: x.log_softmax(-1), x)
    assert judge_like(kernel, lambda x: x.log_softmax(-1), x, strict=True).status == "fail"


def test_a_cast_to_fp8_is_meant():
    def round_trip(x):
        return (x * 3).to(torch.float8_e4m3fn).float()

    for dtype in (torch.float32, BF16):
        x = torch.randn(64, 64).to(dtype)
        right_and_sharp(round_trip, round_trip, x)
        assert_like(lambda x: round_trip(x.float()), round_trip, x)
        assert not judge_like(lambda x: 3 * x.float(), round_trip, x)


def test_a_references_state_moves_once_and_the_kernel_may_share_it():
    layer = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(64, 64))
    assert_like(layer, layer, randn(8, 64))
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(64), torch.nn.ReLU())
    assert not judge_like(lambda x: model(x) * 2, model, randn(8, 64))
    assert model[0].num_batches_tracked == 1


def test_a_result_without_its_gradient_is_named():
    verdict = judge_like(
        lambda x: (x.exp(), x.sin().detach()), lambda x: (x.exp(), x.sin()), randn(8, 64)
    )
    assert verdict.status == "inconclusive"
    assert "out[1] has no gradient" in str(verdict)


def test_a_reference_that_cannot_fit_is_refused():
    column = torch.ones(1, 1).expand(1 << 20, 1 << 20)
    with pytest.raises(InputError, match="GiB of memory"):
        judge_like(torch.t, torch.t, column)


def test_equal_scores_and_an_unsorted_order_are_no_fault():
    x = torch.randint(5, (64, 16)).float()

    def backwards(x):
        values, places = x.flip(-1).topk(4)
        return values.flip(-1), (15 - places.flip(-1)).int()

    def reference(x):
        return tuple(x.topk(4, sorted=False))

    assert_like(backwards, reference, x)
    assert not judge_like(lambda x: (backwards(x)[0], backwards(x)[1] * 0), reference, x)


def rms_norm(x, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def attend(x, diagonal=1, scale=0.25):
    later = torch.ones(len(x), len(x), dtype=torch.bool).triu(diagonal)
    return (x @ x.flip(0).T * scale).masked_fill(later, -torch.inf).softmax(-1) @ x


BIAS = torch.linspace(-1, 1, 64)
MISTAKES = [
    (partial(rms_norm, eps=1e-5), rms_norm, "epsilon", "1e-05"),
    (
        partial(functional.layer_norm, normalized_shape=[64], eps=1e-3),
        partial(functional.layer_norm, normalized_shape=[64]),
        "epsilon",
        "0.001",
    ),
    (
        lambda x: functional.gelu(x, approximate="tanh") * x,
        lambda x: functional.gelu(x) * x,
        "other-activation",
        "tanh",
    ),
    (partial(attend, diagonal=2), attend, "attention-mask", "off by"),
    (partial(attend, scale=1), attend, "missing-step", "aten.mul at like_references_test.py"),
    (torch.tanh, lambda x: (x + BIAS).tanh(), "missing-bias", "left out"),
    (lambda x: (x[:, :-1] @ x[:, :-1].T).sin(), lambda x: (x @ x.T).sin(), "lost-terms", "aten.mm"),
    (
        lambda x: x.tanh() + (torch.arange(32) > 29)[:, None] * x,
        torch.tanh,
        "unknown",
        "[30:32, 0:64]",
    ),
]


@pytest.mark.parametrize(("kernel", "reference", "cause", "words"), MISTAKES)
def test_a_failure_names_its_cause_or_its_rows(kernel, reference, cause, words):
    verdict = judge_like(kernel, reference, randn(32, 64))
    assert verdict.cause == cause, verdict
    assert words in str(verdict), verdict


@pytest.mark.parametrize("dtype", [torch.float32, F16, BF16])
@pytest.mark.parametrize(
    "reference", [rms_norm, attend, functional.silu, partial(torch.softmax, dim=-1)]
)
def test_one_wrong_element_is_found(reference, dtype):
    def kernel(x):
        y = reference(x.float())
        y.view(-1)[y.abs().flatten().argsort()[y.numel() * 3 // 4]] *= 1.25
        return y.to(dtype)

    assert judge_like(kernel, reference, torch.randn(32, 64).to(dtype)).status == "fail"


def turns(x, w, count=40):
    """Its calls differ in little: in a number, its type, or an operand's strides or exactness."""
    h = x[0]
    for i in range(count):
        h = torch.tanh(torch.add(x[i % 8], h @ (w.T if i % 3 else w), alpha=(1, 0.3)[i % 2]))
        h = (h * (0.7, 1, -0.0)[i % 3] + x[i % 8].square()).softmax(i % 2)
    return h


def large(x, w):
    """Its steps fall into blocks: with broadcasts, along an inner axis, and in place."""
    y = functional.silu(x * w).mT.softmax(1).mT.clone()
    y[:, 1:] *= x[:, 1:].exp()
    return y, torch.cat([x, y.log_softmax(-1)], -1) @ torch.cat([w, w])


@pytest.mark.parametrize(
    ("function", "shapes"), [(turns, [(8, 4, 16), (16, 16)]), (large, [(2, 390, 401), (401,)])]
)
def test_repeated_and_large_steps_have_the_truth_of_f64(function, shapes):
    inputs = [randn(*shape) for shape in shapes]
    ours = Reference(function, dict(zip("xw", inputs, strict=True)), {})
    wide = Run(function, {"x": inputs[0].double(), "w": inputs[1].double()}, {})
    wide.forward()
    upstream = {name: torch.randn(x.shape).double() for name, x in wide.outputs.items()}
    ours.backward([], upstream)
    for name, x in (wide.outputs | wide.backward(wide.leaves(), upstream)).items():
        assert (ours.results[name].truth - x).norm() < 1e-12 * x.norm(), name
    assert function is large or sum(bool(step.model) for step in ours.mode.tape.steps) > 400
    verdict = assert_like(function, function, *inputs)
    assert max(x.resolution for x in verdict.tensors.values()) < 1e-3


def test_a_write_outside_aten_is_seen_in_a_repeated_step():
    def loop(x):
        for i in range(4):
            x = x.sin()
            x.numpy()[5] += i == 2
        return x

    assert "code outside ATen" in str(assert_like(loop, loop, torch.randn(64)))


def test_a_result_that_is_its_own_operand_is_not_repeated():
    def loop(x):
        total = x
        for _ in range(3):
            y = x * 1.1
            torch.ops.aten.lift(y).add_(1)
            total = total + y
        return total

    assert_like(loop, loop, torch.randn(64))


@pytest.mark.parametrize(("terms", "factor"), [(512, 9e-6), (1024, 2e-5)])
def test_a_small_factor_in_an_f32_product_fails(terms, factor):
    a, b = torch.randn(128, terms), torch.randn(terms, 128)
    assert judge_like(torch.mm, torch.mm, a, b)
    assert judge_like(lambda a, b: a @ b * (1 + factor), torch.mm, a, b).status == "fail"
