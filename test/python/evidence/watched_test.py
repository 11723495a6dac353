"""`watch` on correct models and on PyTorch's own samples of its ops, and what it costs."""

import time
import timeit
from collections import Counter
from itertools import islice

import goldshard
import pytest
import torch
import transformers
from golden_folder import DTYPES
from goldshard.torch import assert_like, watch
from torch.utils._pytree import tree_leaves
from trials import FIXTURES, pretrained

# Each with its class in transformers.
MODELS = {
    "openai-community/gpt2": "AutoModelForCausalLM",
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "microsoft/resnet-18": "AutoModelForImageClassification",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
}
# PyTorch's kernels really give NaN from finite inputs here, which `watch` must report.
TRUE_NANS = {
    "matrix_exp": ("bf16", "f16"),  # Even near zero.
    "nn.functional.soft_margin_loss": ("f16",),  # Its backward overflows.
    "histogramdd": ("f32",),  # The density is 0/0 if no value is in any bin.
}


def batch_for(model, tokens=32):
    if model.main_input_name == "input_ids":
        ids = torch.randint(1000, 3000, (2, tokens))
        mask = (torch.arange(tokens) < torch.tensor([[tokens], [tokens - 5]])).long()
        return {"input_ids": ids, "attention_mask": mask, "labels": ids}
    if model.main_input_name == "input_values":
        return {"input_values": torch.randn(1, 8000).to(model.dtype)}
    if model.main_input_name == "input_features":
        sound = torch.randn(1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
        ids = torch.randint(1000, 3000, (1, tokens))
        return {"input_features": sound.to(model.dtype), "decoder_input_ids": ids}
    rows = 2 if model.config.model_type == "resnet" else 1  # A batch norm needs company.
    batch = {"pixel_values": torch.randn(rows, 3, 224, 224).to(model.dtype)}
    return batch | ({"labels": torch.arange(rows)} if hasattr(model, "classifier") else {})


def seconds(step):
    """Of CPU time, which other work on the machine disturbs least."""
    start = time.process_time()
    step()
    return time.process_time() - start


@pytest.mark.usual(dtype=["f32", "bf16"])
@pytest.mark.parametrize("name", ["gpt2", "gemma2", "llama"])
def test_a_tiny_model_passes(name, dtype, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / name, dtype=DTYPES[dtype])
    model.to(device).train()
    ids = torch.randint(model.config.vocab_size, (2, 12)).to(device)
    with watch(model) as report:
        model(ids, labels=ids).loss.backward()
    assert report.status == "pass", report


@pytest.mark.slow
@pytest.mark.usual(model=list(MODELS), dtype=["f32", "bf16"])
def test_a_pretrained_model_raises_no_alarm(model, dtype, device, pytestconfig, row):
    kind = getattr(transformers, MODELS.get(model, "AutoModel"))
    module = kind.from_pretrained(pretrained(model), dtype=DTYPES[dtype]).to(device).train()
    batch = {key: value.to(device) for key, value in batch_for(module).items()}

    def step():
        module.zero_grad()
        first = module(**batch)[0]
        (first * torch.randn_like(first)).sum().backward()

    plain = min(seconds(step) for _ in range(3))
    with watch(module, sample=pytestconfig.option.sample) as report:
        watched = seconds(step)
    share = report.judged / (report.judged + sum(report.unjudged.values()))
    cells = {"Model": model, "Dtype": dtype, "Verdict": report.status, "Judged": f"{share:.1%}"}
    row(cells | {"Seconds": f"{watched:.1f}", "Times the plain step": f"{watched / plain:.0f}"})
    assert report.status != "fail", report
    if model in MODELS:  # Others may have ops without a formula.
        assert report.status == "pass" and share >= 0.95, report


def run_sample(info, sample):
    results = tree_leaves(info.op(sample.input, *sample.args, **sample.kwargs))
    if ends := [x for x in results if getattr(x, "requires_grad", False)]:
        leaves = [
            x
            for x in tree_leaves((sample.input, sample.args))
            if getattr(x, "requires_grad", False)
        ]
        torch.autograd.grad(ends, leaves, [torch.randn_like(x) for x in ends], allow_unused=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.usual(dtype=["f32", "bf16"])
def test_pytorchs_samples_raise_no_alarm(dtype, device, pytestconfig, row):
    from torch.testing._internal.common_methods_invocations import op_db

    option = pytestconfig.option
    judged, unjudged, alarms = 0, Counter(), {}
    for info in op_db:
        is_chosen = info.name in (option.ops or [info.name])
        is_linalg = "linalg" in info.name.replace("linalg.vector", "")
        if is_linalg or not is_chosen or not info.supports_dtype(DTYPES[dtype], device):
            continue
        samples = info.sample_inputs(device, DTYPES[dtype], requires_grad=info.supports_autograd)
        for sample in islice(samples, option.count or 8):
            try:
                run_sample(info, sample)
            except (AssertionError, RuntimeError, TypeError, ValueError):
                continue  # PyTorch itself cannot.
            with watch(torch.nn.Module()) as report:
                run_sample(info, sample)
            judged += report.judged
            unjudged.update(report.unjudged)
            for failure in report.failures:
                if failure.cause != "non-finite" or dtype not in TRUE_NANS.get(info.name, ()):
                    alarms.setdefault(failure.op, f"{info.name}: {failure}")
    names = " ".join(sorted(op.removeprefix("aten.") for op in unjudged))
    row({"Dtype": dtype, "Calls": judged, "Ops with alarms": len(alarms), "Not judged": names})
    assert judged
    assert not alarms, "\n\n".join(alarms.values())


@pytest.mark.slow
def test_a_small_call_takes_milliseconds_at_most(row):
    x = torch.randn(8, 64).bfloat16()
    y = x.tanh()
    calls = {
        "assert_close": lambda: torch.testing.assert_close(y, y),
        "op": lambda: goldshard.op("tanh", {"x": x}),
        "judge": lambda: goldshard.judge("tanh", {"x": x}, {"out": y}),
        "assert_like": lambda: assert_like(torch.tanh, torch.tanh, x),
    }
    for name, call in calls.items():
        best = min(timeit.repeat(call, timer=time.process_time, number=200))
        row({"Call": f"`{name}`", "ms": f"{best / 200 * 1e3:.2f}"})
        assert best / 200 < 0.01, name
