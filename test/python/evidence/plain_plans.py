"""Compares transformers' parallel plans with the dense model, on gloo and without goldshard.

python plain_plans.py apertus-tp mixtral-ep
"""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import tiny_transformers as tiny
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

# Grouped products have no kernel for float64.
FLOAT64 = {"dtype": torch.float64, "experts_implementation": "eager"}
# Most models take their norms and softmaxes in float32 all the same.
TOLERANCE = 1e-3


def _errors(model_class, folder, plan, options):
    dense = tiny.step(model_class, folder, **options)
    sharded = tiny.step(model_class, folder, plan, **options)
    floor = 1e-9 * max(x.abs().max() for x in dense.values())  # A key bias's gradient is zero.
    errors = {}
    for name, truth in dense.items():
        x = sharded.get(name, torch.zeros_like(truth))
        x = x.full_tensor() if isinstance(x, DTensor) else x
        errors[name] = float((x - truth).abs().max() / truth.abs().max().clamp(floor))
    return errors


def _rank(rank, store, answers, *case):
    torch.set_num_threads(1)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME=loopback)
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=tiny.RANKS)
    try:
        answers.put(_errors(*case))
    except Exception as error:
        answers.put(tiny.first_line(error))
    multiprocessing.parent_process().join()  # The other rank may still need this one.


def compare(model_class, folder, plan, **options):
    """The relative errors of the results that differ, by name; or what was raised."""
    context = multiprocessing.get_context("fork")
    answers, wrong = context.Queue(), {}
    with tempfile.TemporaryDirectory() as scratch:
        arguments = Path(scratch, "store"), answers, model_class, folder, plan, options
        ranks = [context.Process(target=_rank, args=(i, *arguments)) for i in range(tiny.RANKS)]
        try:
            for each in ranks:
                each.start()
            for _ in ranks:
                if isinstance(errors := answers.get(timeout=120), str):
                    return errors
                wrong |= {k: x for k, x in errors.items() if not x <= wrong.get(k, TOLERANCE)}
        finally:
            for each in ranks:
                each.kill()
                each.join()
    return wrong


def describe(wrong):
    if isinstance(wrong, str):
        return f"raises {wrong}"
    if not wrong:
        return "agrees"
    name = "output" if "output" in wrong else max(wrong, key=wrong.get)
    return f"{len(wrong)} results differ, {name} by {wrong[name]:.2g} of its largest value"


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    for case in sys.argv[1:]:
        name, plan = case.rsplit("-", 1)
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            model_class = tiny.save(name, folder)
            for dtype, options in ("float32", {}), ("float64", FLOAT64):
                wrong = compare(model_class, folder, plan, **options)
                print(f"{case} in {dtype}: {describe(wrong)}", flush=True)
