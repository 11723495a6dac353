"""`watch` passes PyTorch's kernels, and names what is planted beneath it."""

import copy
import pickle

import pytest
import torch
from goldshard.torch import blocks, grants, watch
from planting import Beneath, spoil
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

aten = torch.ops.aten
DTYPES = [torch.float32, torch.bfloat16]


class Attention(nn.Module):
    def forward(self, x):
        q, k, v = x.unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return (
            functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            .transpose(1, 2)
            .flatten(2)
        )


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1),
            nn.BatchNorm2d(32),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
        )
        self.table = nn.Embedding(5, 32)
        self.text = nn.Sequential(
            nn.LayerNorm(32), nn.Linear(32, 96), Attention(), nn.GELU(), nn.Softmax(-1)
        )
        self.head = nn.Linear(32, 50, bias=False)

    def forward(self, pixels, ids):
        x = torch.cat([self.image(pixels).flatten(2).mT, self.table(ids)], 1)
        logits = self.head(x + 8 * self.text(x)).flatten(0, 1)
        return functional.cross_entropy(logits.float(), torch.arange(len(logits)) % 50)


def set_up(dtype):
    torch.manual_seed(0)
    return Model().to(dtype), torch.randn(2, 3, 8, 8).to(dtype), torch.randint(5, (2, 32))


def replace(place, change):
    return lambda run, *args: run(*args[:place], change(args[place]), *args[place + 1 :])


def one_wrong_element(x):
    x = x.clone()
    x.view(-1)[x.abs().argmax()] *= 1.2
    return x


def in_order(run, x, dims, *rest):
    total = torch.zeros_like(x[0])
    for row in x:
        total = (total + row).bfloat16().to(x.dtype)
    return total.view_as(run(x, dims, *rest))


larger = spoil(lambda x: x * 1.02)
FAULTS = [
    (aten.addmm, larger, "text.1", "scaled"),
    (aten.addmm, replace(0, torch.zeros_like), "text.1", "missing-bias"),
    (aten.mm, spoil(one_wrong_element), "head", "unknown"),
    (aten.convolution, replace(1, lambda w: w.flip(-1)), "image.0", "unknown"),
    (aten.native_batch_norm, replace(6, lambda momentum: 1 - momentum), "image.1", None),
    (aten.native_layer_norm, replace(4, lambda eps: 0.1), "text.0", "epsilon"),
    (
        aten._scaled_dot_product_flash_attention_for_cpu,
        replace(4, lambda causal: False),
        "text.2",
        "attention-mask",
    ),
    (aten.gelu, lambda run, x: aten.silu(x), "text.3", None),
    (aten._softmax, spoil(lambda y: y.index_fill(-1, torch.tensor(31), 0)), "text.4", "zeroed"),
    (aten.embedding, replace(1, lambda ids: ids.flip(1)), "table", "permuted"),
    (aten.max_pool2d_with_indices, spoil(lambda places: places.flip(-1), 1), "image.3", None),
    (aten.relu_, lambda run, x: run(x).mul_(1.02), "image.2", "scaled"),
    (aten.relu_, lambda run, x: x, "image.2", "unchanged"),
    (
        aten._log_softmax,
        spoil(lambda y: y.index_fill(0, torch.tensor(3), torch.nan)),
        "",
        "non-finite",
    ),
    (aten.permute, spoil(lambda x: x.flip(0)), "text.2", "permuted"),
]
BACKWARD_FAULTS = [
    (aten.nll_loss_backward, larger, "", "scaled"),
    (aten._softmax_backward_data, larger, "text.4", "scaled"),
    (aten.gelu_backward, replace(1, torch.neg), "text.3", None),
    (
        aten._scaled_dot_product_flash_attention_for_cpu_backward,
        spoil(lambda x: x * 1.05, 1),
        "text.2",
        "scaled",
    ),
    (aten.sum, in_order, "text.1", None),
    (aten.native_layer_norm_backward, larger, "text.0", "scaled"),
    (aten.embedding_dense_backward, replace(3, lambda padding: 0), "table", "zeroed"),
    (aten.max_pool2d_with_indices_backward, spoil(lambda x: x.mT.contiguous()), "image.3", None),
    (aten.threshold_backward, lambda run, dy, y, threshold: dy.clone(), "image.2", None),
    (aten.native_batch_norm_backward, spoil(lambda x: x * 1.05, 1), "image.1", "scaled"),
    (aten.convolution_backward, spoil(lambda x: x * 1.02, 1), "image.0", "scaled"),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("row", FAULTS + BACKWARD_FAULTS, ids=lambda row: row[0].__name__)
def test_a_planted_fault_is_named(row, dtype):
    op, fault, module, cause = row
    model, *inputs = set_up(dtype)
    with Beneath(op, fault), watch(model) as report:
        model(*inputs).backward()
    assert not report.passed
    assert (report.first.op, report.first.module) == (str(op), module), report
    assert report.first.in_backward == (row in BACKWARD_FAULTS)
    assert cause in (None, report.first.cause), report
    assert {each.op for each in report.failures} == {str(op)}, "a fault must not spread"


def test_attentions_backward_is_judged_on_the_result_that_it_is_given():
    model, *inputs = set_up(torch.float32)
    forward = aten._scaled_dot_product_flash_attention_for_cpu
    with Beneath(forward, larger), watch(model) as report:
        model(*inputs).backward()
    assert [each.op for each in report.failures] == [str(forward)]
    assert not report.unjudged


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16, torch.float64])
def test_correct_kernels_pass_and_keep_their_bits(dtype):
    model, *inputs = set_up(dtype)
    plain = torch.autograd.grad(model(*inputs), list(model.parameters()))
    with watch(model) as report:
        watched = torch.autograd.grad(model(*inputs), list(model.parameters()))
    assert report.passed, report
    assert report.judged > 30
    assert not report.unjudged
    assert all(map(torch.equal, plain, watched))
    assert not model._forward_hooks


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shapes",
    [((48, 32), (3, 32, 16)), ((16, 48), (48, 32)), ((3, 16, 32), (32, 48))],
    ids=["rows", "summed axis", "columns"],
)
def test_a_grouped_product_with_wrong_offsets_is_named(shapes, dtype):
    torch.manual_seed(0)
    a, b = (torch.randn(shape).to(dtype) for shape in shapes)
    offsets = torch.tensor([8, 8, 40]).int()  # An empty group, and a rest that is in none.
    for op, cause in ((None, None), (aten._grouped_mm, "group-offsets")):
        with Beneath(op, replace(2, lambda ends: ends + (ends < 40))), watch(nn.Module()) as report:
            torch._grouped_mm(a, b, offsets)
        assert report.passed == (cause is None), report
        assert cause is None or report.first.cause == cause, report


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_with_narrower_values_gets_the_causes_of_the_table(dtype):
    """No fused kernel for the CPU takes them, so another one stands in its place."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 2, 24, width).to(dtype) for width in (48, 48, 16))
    forward = aten._scaled_dot_product_flash_attention_for_cpu

    def kernel(width):
        def run(*_):
            scores = q.float() @ k.float().mT * width**-0.5
            return (scores.softmax(-1) @ v.float()).to(dtype), scores.logsumexp(-1)

        return run

    for width in (48, 16):
        with Beneath(forward, kernel(width)), watch(nn.Module()) as report:
            forward(q, k, v)
        assert report.passed == (width == 48), report
    assert report.first.cause == "attention-scale", report


def test_a_row_of_log_softmax_may_round_one_way():
    """Logits far below their top lie on the result's grid, and all lose one part of the shift."""
    torch.manual_seed(0)
    x = (2 * torch.randn(128, 4096) - 26).bfloat16()
    x[:, :3] = torch.randn(128, 3) - 5
    for factor in (1, 1.01):
        with (
            Beneath(aten._log_softmax, spoil(lambda y, by=factor: y * by)),
            watch(nn.Module()) as report,
        ):
            x.log_softmax(-1)
        assert report.passed == (factor == 1), report


@pytest.mark.parametrize("dtype", DTYPES)
def test_binary_cross_entropy_with_logits_is_judged(dtype):
    torch.manual_seed(0)
    x, target = (4 * torch.randn(64, 64)).to(dtype), torch.rand(64, 64).to(dtype)
    for op in (None, aten.binary_cross_entropy_with_logits):
        with Beneath(op, larger), watch(nn.Module()) as report:
            functional.binary_cross_entropy_with_logits(x, target, reduction="none")
        assert (report.judged, report.passed) == (1, op is None), report


def test_a_careless_kernel_is_granted_with_a_note_unless_strict():
    reports = []
    for strict in (False, True):
        model, *inputs = set_up(torch.bfloat16)
        with watch(model, strict=strict) as report:
            model(*inputs).backward()
        reports.append(report)
    lenient, strict = reports
    assert "aten.embedding_dense_backward adds its terms in 16 bits" in str(lenient)
    assert {each.op for each in strict.failures} == set(lenient.granted)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((torch.optim.AdamW, {key: True}) for key in ("foreach", "fused", "amsgrad")),
        (
            torch.optim.SGD,
            {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True, "foreach": True},
        ),
        (torch.optim.RMSprop, {"centered": True}),
        (torch.optim.Adagrad, {"foreach": True}),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_optimizers_are_judged(kind, options, dtype):
    model, *inputs = set_up(dtype)
    optimizer = kind(model.parameters(), **options)
    model(*inputs).backward()
    with watch(model) as report:
        for _ in range(2):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
            optimizer.step()
    assert report.passed, report
    assert not report.unjudged


def test_a_fault_in_the_optimizer_names_the_parameters_module():
    model, *inputs = set_up(torch.float32)
    model(*inputs).backward()
    with Beneath(aten.addcdiv_, replace(1, lambda m: m * 1.02)), watch(model) as report:
        torch.optim.AdamW(model.head.parameters()).step()
    assert (report.first.op, report.first.module) == ("aten.addcdiv_", "head")


def test_autocast_inference_mode_and_checkpointing():
    model, *inputs = set_up(torch.float32)
    with watch(model) as report:
        with torch.autocast("cpu"):
            loss = checkpoint(model, *inputs, use_reentrant=False)
        loss.backward()
    assert report.passed, report
    with torch.inference_mode(), Beneath(aten.addmm, larger), watch(model) as report:
        model.eval()(*inputs)
    assert report.first.module == "text.1"
    assert not report.unjudged


def test_a_model_may_be_lazy_and_be_copied_and_written_to():
    model, x = nn.Sequential(nn.LazyLinear(4)), torch.ones(2, 8)
    with Beneath(aten.tanh, larger), watch(model) as report:
        model(x)
        model[0].weight.data.mul_(2)
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        assert report.passed, report
        for each in copies:
            each[0].forward = torch.tanh
            each(x)
    assert [each.module for each in report.failures] == ["", ""]


def test_logsumexp_is_granted_its_steps_and_no_more():
    torch.manual_seed(0)
    x = torch.randn(256, 32).bfloat16()
    for op in (None, aten.logsumexp):
        with Beneath(op, larger), watch(nn.Module()) as report:
            x.logsumexp(-1)
        assert report.passed == (op is None), report


@torch.library.custom_op("watched::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def test_what_has_no_reference_is_listed_and_is_no_pass():
    x = torch.ones(4)
    with watch(nn.Module()) as report:
        double(double(torch.rand_like(x)))
    assert report.unjudged == {"aten.rand_like": 1, "watched.double": 2}
    assert (report.passed, report.first) == (False, None)


def test_sampling_keeps_the_first_call_of_each_kind():
    model, x = nn.Tanh(), torch.ones(4)
    with watch(model, sample=0.25) as report:
        for _ in range(8):
            model(x)
        model(x[:2])
    assert (report.judged, report.skipped) == (3, 6)
    with pytest.raises(ValueError, match="sample"), watch(model, sample=0):
        pass


@pytest.mark.parametrize(
    "op",
    [
        None,
        aten.mm,
        aten.addmm,
        aten.gelu,
        aten._softmax,
        aten.nll_loss_backward,
        aten.embedding_dense_backward,
    ],
)
def test_large_calls_are_judged_whole_in_blocks(monkeypatch, op):
    def last_element_off(x):
        x = x.contiguous().clone()
        x.view(-1)[-1] += 0.01
        return x

    monkeypatch.setattr(blocks, "BLOCK", 150 if op is aten.embedding_dense_backward else 1000)
    model, pixels, ids = set_up(torch.float32)
    with Beneath(op, spoil(last_element_off)), watch(model) as report:
        model(pixels, ids % 4).backward()
    assert {each.op for each in report.failures} == ({str(op)} if op else set()), report


def test_tf32_is_granted_only_where_it_is_switched_on(monkeypatch):
    def cut(x):
        return (x.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32)

    model, x = nn.Linear(64, 64, bias=False), torch.rand(64, 64)
    for allowed in (False, True):
        monkeypatch.setattr(grants, "allows_tf32", lambda call, allowed=allowed: allowed)
        with Beneath(aten.mm, lambda run, a, b: run(cut(a), cut(b))), watch(model) as report:
            model(x)
        assert report.passed == allowed
        assert "TF32" in str(report)


@pytest.mark.parametrize("wrong", [lambda _, dy: 3 * dy, lambda _, dy: dy])
@pytest.mark.parametrize("after", [torch.sin, lambda x: x])
def test_a_backward_without_a_reference_is_no_pass(wrong, after):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(wrong)

    x = torch.randn(8, requires_grad=True)
    for allow, status in (([], "inconclusive"), (["Doubled"], "pass"), ([Doubled], "pass")):
        with watch(torch.nn.Identity(), allow=allow) as report:
            after(Doubled.apply(x.cos())).backward(x.detach())
        assert (report.status, report.unjudged) == (status, {"Doubled": 1})
    with watch(torch.nn.Identity()) as report:  # This backward pass stops short of it.
        y = Doubled.apply(x).sin()
        torch.autograd.grad(y.cos().sum(), y)
    assert report.passed, report
