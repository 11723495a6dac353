"""`--linear-format` against its definition in examples/pytorch/linear_formats.py."""

from itertools import product

import pytest
import torch
import transformers_step
from linear_formats import Format
from trials import FIXTURES, compare, copy_subset, slow_unless, write_golden

MODELS = {
    "tiny-llama": {"batch": 3, "seq": 40},
    "tiny-gpt2": {"batch": 3, "seq": 40},
    "phi3": {"model": FIXTURES / "phi3", "tokens": FIXTURES / "phi3/tokens.safetensors"},
    "mistral": {"model": FIXTURES / "mistral", "tokens": FIXTURES / "mistral/right.safetensors"},
}
FORMATS = [("fp8", "ocp"), *product(["mxfp8", "mxfp4", "nvfp4"], ["ocp", "nvidia"])]
STEPS = list(product(MODELS, FORMATS, ["f32", "bf16"]))


def golden_of(folder, model, name, rule, dtype):
    options = {"linear_format": name, "scale_rule": None if name == "fp8" else rule}
    return write_golden(folder, **{"model": model} | MODELS[model], dtype=dtype, **options)


def rounding_ratio(ours, operands, bias=0.0):
    """The worst error over what one rounding of the exact sum, and f64's own, can explain."""
    a, b = (each.double() for each in operands)
    exact = a @ b + bias
    limits = torch.finfo(ours.dtype)
    allowed = limits.eps / 2 * exact.abs().clamp(min=limits.smallest_normal)
    allowed += (a.shape[-1] + 1) * 2.0**-52 * (a.abs() @ b.abs() + abs(bias))
    return float(((ours.double() - exact).abs() / allowed).max())


def product_ratios(golden, form):
    dense = golden.load("dense.safetensors")
    is_turned = golden.config["model_type"] == "gpt2"
    for name, weight in dense.items():
        layer = name.removesuffix(".weight")
        if layer in (name, "lm_head") or weight.ndim != 2 or f"{layer}.input" not in dense:
            continue
        w, dw = (each.T if is_turned else each for each in (weight, dense[f"{name}.grad"]))
        w, x, dy = w.to(golden.dtype), dense[f"{layer}.input"], dense[f"{layer}.output.grad"]
        bias = dense.get(f"{layer}.bias", torch.zeros(())).to(golden.dtype).double()
        yield rounding_ratio(dense[f"{layer}.output"], form.for_output(x, w), bias)
        yield rounding_ratio(dw, form.for_weight_gradient(dy, x))
        # These share their input, whose gradient is one sum. `compare` judges that.
        if not layer.endswith(("q_proj", "k_proj", "v_proj", "gate_proj", ".up_proj")):
            yield rounding_ratio(dense[f"{layer}.input.grad"], form.for_input_gradient(dy, w))


# Every ninth has each format once, and each model and dtype.
@pytest.mark.parametrize(
    ("model", "name", "rule", "dtype"),
    [slow_unless(i % 9 == 0, model, *form, dtype) for i, (model, form, dtype) in enumerate(STEPS)],
)
def test_products_and_whole_steps_agree(model, name, rule, dtype, correct, tmp_path):
    golden, dump = golden_of(tmp_path, model, name, rule, dtype), tmp_path / "dump"
    assert max(product_ratios(golden, Format(name, rule))) <= 1
    transformers_step.run(golden, dump, "eager", [])
    sparse = copy_subset(dump, r"\.weight|^(loss|logits)$", tmp_path / "sparse")
    whole = {"everything": compare(golden, dump, require_all=True)}
    correct(f"steps in {name}", whole, {"no activations": compare(golden, sparse)})


def reused(form, dy, w):
    return form.decoded(dy, -1, is_gradient=True), form.decoded(w, -1)


# The cause that `compare` must give, the formats, and what is replaced in the definition.
MISTAKES = [
    (
        "not-quantized",
        "fp8 mxfp8 mxfp4 nvfp4",
        (Format, "decoded", lambda _, x, *a, **k: x.float()),
    ),
    ("scale-rule", "fp8 nvfp4", (Format, "amax", lambda _, x: x.abs().max())),
    ("block-axis", "mxfp8 mxfp4 nvfp4", (Format, "for_input_gradient", reused)),
    ("scale-rule", "mxfp8 mxfp4", (transformers_step, "Format", lambda n, _: Format(n, "nvidia"))),
]


@pytest.mark.parametrize("dtype", ["bf16", slow_unless(False, "f32")])
@pytest.mark.parametrize(
    ("cause", "name", "change"),
    [
        pytest.param(cause, name, change, id=f"{cause}-{name}")
        for cause, names, change in MISTAKES
        for name in names.split()
    ],
)
def test_a_planted_mistake_is_named(cause, name, change, dtype, monkeypatch, tmp_path):
    golden = golden_of(tmp_path, "tiny-gpt2", name, "ocp", dtype)
    monkeypatch.setattr(*change)
    transformers_step.run(golden, tmp_path / "dump", "eager", [])
    comparison = compare(golden, tmp_path / "dump")
    assert comparison.status == "fail", comparison
    assert comparison.first["cause"] == cause, comparison
