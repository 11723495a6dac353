#!/usr/bin/env python3
"""Looks for false alarms of `watch`, and measures its cost. It needs the installed package.

check_watch.py models [NAME ...]   forward and backward of real models from Hugging Face
check_watch.py ops [NAME ...]      PyTorch's own samples of each op; they need expecttest
check_watch.py calls               what one small call costs
"""

import argparse
import sys
import time
import timeit
import warnings
from collections import Counter
from collections.abc import Callable
from itertools import islice
from typing import Any

import goldshard
import torch
from goldshard.torch import assert_like, watch
from torch.utils._pytree import tree_leaves

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
# Each with its class in transformers.
MODELS = {
    "openai-community/gpt2": "AutoModelForCausalLM",
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "microsoft/resnet-18": "AutoModelForImageClassification",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
}


def batch_for(model: Any, tokens: int) -> dict[str, Any]:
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


def seconds(step: Callable[[], None]) -> float:
    """Of CPU time, which other work on the machine disturbs least."""
    start = time.process_time()
    step()
    return time.process_time() - start


def check_model(name: str, dtype: str, args: argparse.Namespace) -> bool:
    import transformers

    torch.manual_seed(args.seed)  # So that a model gets the same batch when it is run alone.
    kind = getattr(transformers, MODELS.get(name, "AutoModel"))
    model = kind.from_pretrained(name, dtype=DTYPES[dtype]).to(args.device).train()
    batch = {key: value.to(args.device) for key, value in batch_for(model, args.tokens).items()}

    def step() -> None:
        model.zero_grad()
        first = model(**batch)[0]
        (first * torch.randn_like(first)).sum().backward()

    plain = min(seconds(step) for _ in range(3))
    with watch(model, sample=args.sample) as report:
        watched = seconds(step)
    share = report.judged / (report.judged + sum(report.unjudged.values()))
    cost = f"{watched:.1f} s, {watched / plain:.0f} times the plain step"
    print(f"{name} in {dtype}: {share:.1%} judged, in {cost}")
    print(f"{report}\n", flush=True)
    return report.passed and share >= 0.95


def run_sample(info: Any, sample: Any) -> None:
    results = tree_leaves(info.op(sample.input, *sample.args, **sample.kwargs))
    if ends := [x for x in results if getattr(x, "requires_grad", False)]:
        leaves = [
            x
            for x in tree_leaves((sample.input, sample.args))
            if getattr(x, "requires_grad", False)
        ]
        torch.autograd.grad(ends, leaves, [torch.randn_like(x) for x in ends], allow_unused=True)


def check_ops(args: argparse.Namespace) -> bool:
    from torch.testing._internal.common_methods_invocations import op_db

    judged, unjudged, alarms = 0, Counter[str](), Counter[tuple[str, str]]()
    for info in op_db:
        for name in args.dtypes if not args.names or info.name in args.names else ():
            if not info.supports_dtype(DTYPES[name], args.device) or "linalg" in info.name.replace(
                "linalg.vector", ""
            ):
                continue
            samples = info.sample_inputs(
                args.device, DTYPES[name], requires_grad=info.supports_autograd
            )
            for sample in islice(samples, args.samples):
                try:
                    run_sample(info, sample)
                except (AssertionError, RuntimeError, TypeError, ValueError):
                    continue  # PyTorch itself cannot.
                with watch(torch.nn.Module()) as report:
                    run_sample(info, sample)
                judged += report.judged
                unjudged.update(report.unjudged)
                for failure in report.failures:
                    if not alarms[failure.op, name]:
                        print(f"{info.name} in {name}: {failure}\n", flush=True)
                    alarms[failure.op, name] += 1
    print(f"Not judged: {' '.join(sorted(op.removeprefix('aten.') for op in unjudged))}")
    print(f"{alarms.total()} alarms in {judged} calls: {dict(alarms)}")
    return not alarms


def time_calls() -> None:
    x = torch.randn(8, 64).bfloat16()
    y = x.tanh()
    calls: dict[str, Callable[[], object]] = {
        "assert_close": lambda: torch.testing.assert_close(y, y),
        "op": lambda: goldshard.op("tanh", {"x": x}),
        "judge": lambda: goldshard.judge("tanh", {"x": x}, {"out": y}),
        "assert_like": lambda: assert_like(torch.tanh, torch.tanh, x),
    }
    for name, call in calls.items():
        best = min(timeit.repeat(call, timer=time.process_time, number=200))
        print(f"{name}: {best / 200 * 1e3:.2f} ms")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["models", "ops", "calls"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["f32", "bf16"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokens", type=int, default=32, help="in each of two rows")
    parser.add_argument("--sample", type=float, default=1, help="as `watch` takes it")
    parser.add_argument("--samples", type=int, default=8, help="of each op and dtype")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(args.seed)
    if args.what == "calls":
        time_calls()
        return 0
    if args.what == "ops":
        return not check_ops(args)
    passed = [
        check_model(name, dtype, args) for name in args.names or MODELS for dtype in args.dtypes
    ]
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
