"""`assert_like` from both sides. Here a fused kernel is the formula in f32, rounded at the end."""

import pytest
import torch
from formulas import CASES, spoiled
from goldshard.torch import assert_like, judge_like
from torch.nn import functional
from torch.utils._pytree import tree_map


def fused(reference):
    def kernel(*inputs):
        wide = reference(*(x.float() for x in inputs))
        return tree_map(lambda y, like: y.to(like.dtype), wide, reference(*inputs))

    return kernel


def randn(*shapes, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("reference", CASES, ids=lambda f: f.__name__)
def test_fused_and_eager_pass_and_two_percent_fails(reference):
    inputs = randn(*CASES[reference])
    assert len(assert_like(fused(reference), reference, *inputs).tensors) > len(inputs)
    assert_like(reference, reference, *inputs)
    for place, factor in ((-1, 0), (-1, 1.02), (len(inputs) - 1, 1.02)):
        assert not judge_like(spoiled(fused(reference), place, factor), reference, *inputs)


def test_f32_is_held_to_f32():
    def reference(x, w):
        return functional.layer_norm(functional.gelu(x @ w), [64])

    inputs = randn((32, 64), (64, 64), dtype=torch.float32)
    assert_like(lambda x, w: reference(x.double(), w.double()).float(), reference, *inputs)
    with pytest.raises(AssertionError, match="does not explain out"):
        assert_like(lambda x, w: reference(x, w.half().float()), reference, *inputs)


def test_a_wrong_gradient_goes_by_the_name_of_its_input():
    def reference(gate, up):
        return functional.silu(gate) * up

    verdict = judge_like(spoiled(reference, 1, 0.5), reference, *randn((8, 64), (8, 64)))
    assert {name: each.cause for name, each in verdict.tensors.items()} == {
        "out": "",
        "gate.grad": "",
        "up.grad": "scaled",
    }


def test_flash_attention_and_the_plain_formula_stand_for_each_other():
    def flash(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    plain = next(f for f in CASES if f.__name__ == "attention")
    inputs = randn(*CASES[plain])
    assert_like(flash, plain, *inputs)
    assert_like(flash, flash, *inputs)
    assert not judge_like(spoiled(flash, 0, 1.02), flash, *inputs)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_flash_attention_passes_against_a_formula_in_f32(dtype, size):
    def flash(q, k, v):
        return functional.scaled_dot_product_attention(q * size, k, v, is_causal=True)

    plain = fused(next(f for f in CASES if f.__name__ == "attention"))
    inputs = randn(*[(2, 2, 200, 64)] * 3, dtype=dtype)
    assert_like(flash, lambda q, k, v: plain(q * size, k, v), *inputs)


def test_a_kernel_may_fall_on_the_other_side_of_a_threshold():
    def reference(x, w, b):
        y = x @ w + b
        return torch.where(y > 1, y, 0.1 * y) + functional.relu(y) + (4 * y).round()

    inputs = randn((256, 64), (64, 128), (128,))
    assert_like(fused(reference), reference, *inputs)
    assert not judge_like(spoiled(fused(reference), 1, 1.1), reference, *inputs)


def test_writes_in_place_are_followed_and_judged():
    def reference(x, residual, *, factor):
        residual += x * factor
        out = torch.zeros_like(x)
        out[:, ::2] = residual[:, 1::2].exp()
        out.T[1].mul_(3).add_(x[:, 0])
        return {"y": out}

    def forgetful(x, residual, *, factor):
        return reference(x, residual.clone(), factor=factor)

    x, residual = (each.detach() for each in randn((16, 64), (16, 64)))
    before = residual.clone()
    assert set(assert_like(reference, reference, x, residual, factor=0.3).tensors) == {
        "out['y']",
        "residual",
    }
    assert not judge_like(forgetful, reference, x, residual, factor=0.3).tensors["residual"].passed
    assert torch.equal(residual, before)


def test_the_kernel_gets_the_strides_that_it_was_given():
    def careless(x):
        return x.as_strided(x.shape, (x.shape[1], 1)).tanh()

    x = torch.randn(8, 16)
    assert judge_like(careless, torch.tanh, x)
    assert not judge_like(careless, torch.tanh, x[:, :8])


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda x: x.tanh().T, r"gives \{'out': \[4, 2\]\}"),
        (lambda x: None, "gives {}"),
        (lambda x: x.tanh().detach(), "no gradient"),
    ],
)
def test_results_that_do_not_fit_fail(kernel, words):
    with pytest.raises(AssertionError, match=words):
        assert_like(kernel, torch.tanh, *randn((2, 4)))


def test_inference_mode():
    with torch.inference_mode():
        x = torch.randn(8, 16)
        assert judge_like(torch.tanh, torch.tanh, x)
        assert not judge_like(torch.erf, torch.tanh, x)
