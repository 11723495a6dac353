"""Searches for false alarms on hard cases: PyTorch's kernels in the suites, formulas in `sweep`."""

import json
import subprocess

import formulas
import pytest
import torch
from golden_folder import DTYPES
from goldshard._program import PROGRAM
from goldshard.torch import sweep
from peers.ops import experts, grouped_matmul
from safetensors.torch import load_file, save_file
from torch.nn import functional
from trials import evaluate, slow_unless


def wide(function):
    """PyTorch's CPU kernels for these add up gradients in 16 bits, which is rightly a failure."""

    def kernel(first, *rest, **named):
        def up(x):
            return x.float() if isinstance(x, torch.Tensor) and x.is_floating_point() else x

        return function(*map(up, (first, *rest)), **named).to(first.dtype)

    return kernel


def attention(q, k, v, *, mask=None, causality="causal", scale=None):
    places = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None]
    last = {"causal": k.shape[1] - q.shape[1], "top-left": 0, "none": k.shape[1]}[causality]
    seen = (places <= last).to(q.device)
    if mask is not None:
        seen = mask & seen if mask.dtype == torch.bool else mask.masked_fill(~seen, -torch.inf)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = functional.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
    return out.transpose(1, 2)


def rotary(x, options):
    half = x.shape[3] // 2
    positions = torch.arange(x.shape[1]) + int(options["position"])
    angles = positions.outer(float(options["theta"]) ** (-torch.arange(half) / half))
    cos, sin = (f(angles).repeat(1, 2)[:, None].to(x) for f in (torch.cos, torch.sin))
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def adamw(x, options):
    weight = x["weight"].detach().float().clone()
    weight.grad = x["grad"].float()
    optimizer = torch.optim.AdamW([weight], lr=float(options["lr"]))
    moments = {name: x[name].clone() for name in ("exp_avg", "exp_avg_sq")}
    optimizer.state[weight] = {"step": torch.tensor(int(options["step"]) - 1.0), **moments}
    optimizer.step()
    return {"out": weight.to(x["weight"].dtype), **moments}


EXPERTS = "x", "gate_up", "down", "indices", "weights"


def plain(function):
    return "", lambda x, _: function(x["x"])


# For each op: the choices, and the kernel as a function of the inputs and the options.
KERNELS = {
    "matmul": (
        "batched=none|both with_bias=any",
        lambda x, _: x["a"] @ x["b"] + x.get("bias", 0),
    ),
    "sum": plain(lambda x: x.sum(-1)),
    **{
        name: plain(getattr(torch, name))
        for name in ["exp", "log", "tanh", "erf", "sin", "cos", "sqrt"]
    },
    **{
        name: plain(getattr(functional, name))
        for name in ["relu", "sigmoid", "silu", "gelu", "softplus"]
    },
    "gelu_tanh": plain(lambda x: functional.gelu(x, approximate="tanh")),
    "softmax": plain(lambda x: x.softmax(-1)),
    "swiglu": ("", lambda x, _: functional.silu(x["gate"]) * x["up"]),
    "rms_norm": (
        "eps=any",
        lambda x, o: functional.rms_norm(x["x"], x["weight"].shape, x["weight"], float(o["eps"])),
    ),
    "layer_norm": (
        "",
        lambda x, _: wide(functional.layer_norm)(x["x"], x["bias"].shape, x["weight"], x["bias"]),
    ),
    "rotary": ("position=any theta=any", lambda x, o: rotary(x["x"], o)),
    "attention": (
        "mask=any with_mask=any scale=any",
        lambda x, o: attention(
            *(x[name] for name in "qkv"),
            mask=x.get("mask"),
            causality=o["mask"],
            scale=float(o["scale"]) if "scale" in o else None,
        ),
    ),
    "embedding": ("", lambda x, _: wide(lambda w: functional.embedding(x["ids"], w))(x["weight"])),
    "cross_entropy": (
        "label_smoothing=any",
        lambda x, o: functional.cross_entropy(
            x["logits"].float(),
            x["labels"],
            reduction="none",
            label_smoothing=float(o["label_smoothing"]),
        ),
    ),
    "adamw": ("lr=any", adamw),
    "grouped_matmul": ("", lambda x, _: grouped_matmul(x["a"], x["b"], x["offsets"])),
    "experts": ("", lambda x, _: wide(experts)(*map(x.get, EXPERTS))),
}


@pytest.mark.parametrize("dtype", [slow_unless(name == "bf16", name) for name in DTYPES])
@pytest.mark.parametrize("op", [slow_unless(op in ("rms_norm", "softmax"), op) for op in KERNELS])
def test_pytorch_passes_the_suite(op, dtype, device, pytestconfig, program, tmp_path, row):
    choices, kernel = KERNELS[op]
    choices += f" dtype={dtype} seed={pytestconfig.option.seed}"
    suite, results = tmp_path / "suite", tmp_path / "results"
    program("cases", op, "--out", suite, "--with", choices)
    results.mkdir()
    for case in json.loads((suite / "cases.json").read_text())["cases"]:
        inputs = load_file(suite / "inputs" / f"{case['name']}.safetensors")
        fixed = {name: inputs.pop(name).to(device) for name in inputs.keys() & {"mask"}}
        names = [name for name in inputs if name != "out.grad"]

        def run(*values, names=names, fixed=fixed, options=case["options"]):
            return kernel(dict(zip(names, values, strict=True)) | fixed, options)

        found = {name: x.contiguous() for name, x in evaluate(run, inputs, device).items()}
        save_file(found, results / f"{case['name']}.safetensors")
    command = [PROGRAM, "cases", op, "--in", suite, "--against", results]
    done = subprocess.run(command, capture_output=True, text=True)
    row({"Suite": op, "Dtype": dtype, "Outcome": done.stdout.partition("\n")[0]})
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.usual(dtype=["bf16", "f16", "f32"])
@pytest.mark.parametrize("reference", formulas.CASES, ids=lambda f: f.__name__)
def test_a_formula_passes_a_sweep(reference, dtype, device, pytestconfig, row):
    """The kernel keeps every step in f32, as a fused one does. In f32, it keeps them in f64."""
    shapes = formulas.CASES[reference]
    usual = sorted({size for shape in shapes for size in shape if size > 4})

    def make(**sizes):
        return [
            torch.randn([sizes.get(f"n{size}", size) for size in shape])
            .to(device, DTYPES[dtype])
            .requires_grad_()
            for shape in shapes
        ]

    def kernel(*inputs):
        results = reference(*(x.double() if dtype == "f32" else x.float() for x in inputs))
        with torch.no_grad():
            like = reference(*inputs)
        return torch.utils._pytree.tree_map(lambda x, y: x.to(y.dtype), results, like)

    sizes = {f"n{size}": range(2, 2 * size, 2) for size in usual}
    count = pytestconfig.option.count or 150
    options = {"seed": pytestconfig.option.seed, "case": f"cases={count}", "seconds": 600}
    found = sweep(kernel, reference, make, sizes, **options)
    row({"Sweep": reference.__name__, "Dtype": dtype, "Outcome": str(found).partition("\n")[0]})
    assert found.passed, found
