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
from goldshard.torch.calls import is_idle
from torch.utils._python_dispatch import TorchDispatchMode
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
}
# And here they round the coordinates to 16 bits, which is more than 5% off.
TRUE_FAULTS = ("nn.functional.grid_sample", "grid_sampler_2d", "grid_sampler_3d")
SMALL = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
HEADS = {
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
CONFIGS = {
    "deepseek_v3": "intermediate_size=96 num_attention_heads=4 num_key_value_heads=4 n_group=2 "
    "moe_intermediate_size=32 n_routed_experts=8 topk_group=1 num_experts_per_tok=2 q_lora_rank=32 "
    "first_k_dense_replace=1 kv_lora_rank=16 qk_rope_head_dim=8 qk_nope_head_dim=16 v_head_dim=16",
    "gpt_oss": "num_local_experts=4 num_experts_per_tok=2",
    "qwen3_next": "moe_intermediate_size=32 shared_expert_intermediate_size=32 num_experts=4 "
    "num_experts_per_tok=2 linear_num_key_heads=2 linear_num_value_heads=4 linear_key_head_dim=16 "
    "linear_value_head_dim=16 full_attention_interval=2",
    "llama4_text": "intermediate_size_mlp=96 num_local_experts=4",
    "mamba2": "num_heads=8 head_dim=16 state_size=16 n_groups=2 chunk_size=8",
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


class TwoPercent(TorchDispatchMode):
    """Spoils the first call of each op that computes floats of which two percent can be seen."""

    def __init__(self):
        super().__init__()
        self.spoiled = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name, x = str(op.overloadpacket), next(iter(tree_leaves(result)), None)
        is_new = name not in self.spoiled and not is_idle(op)
        if (
            is_new
            and torch.is_tensor(x)
            and (x.is_floating_point() or x.is_complex())
            and x.nan_to_num(0, 0, 0).any()
        ):
            self.spoiled.add(name)
            x.mul_(1.02)
        return result


@pytest.mark.usual(dtype=["f32", "bf16"])
@pytest.mark.parametrize("name", CONFIGS)
def test_every_op_of_a_recent_model_is_judged_and_two_percent_is_named(name, dtype, device):
    sizes = {key: int(value) for key, value in (each.split("=") for each in CONFIGS[name].split())}
    heads = {} if name in ("deepseek_v3", "mamba2") else HEADS
    config = transformers.AutoConfig.for_model(name, **SMALL | heads | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPES[dtype]).to(device)
    ids = torch.randint(128, (2, 24)).to(device)
    with watch(model) as report:
        model(ids, labels=ids).loss.backward()
    assert report.passed and not report.unjudged, report
    with TwoPercent() as fault, watch(model) as report:
        model(ids, labels=ids).loss.backward()
    assert len(fault.spoiled) > 20
    assert sorted(each.op for each in report.failures) == sorted(fault.spoiled), report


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
    if model in MODELS:  # Others may have ops that cannot be judged.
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
        if not is_chosen or not info.supports_dtype(DTYPES[dtype], device):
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
                is_nan = failure.cause == "non-finite" and dtype in TRUE_NANS.get(info.name, ())
                if not is_nan and (dtype == "f32" or info.name not in TRUE_FAULTS):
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
