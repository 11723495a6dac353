#!/usr/bin/env python3
"""Times `check_sharding` beside what it replaces: a dense run, ranks on gloo, and `assert_close`.

Needs the installed package, and Linux. Prints a Markdown table of the best of three runs. Memory is
the peak of the processes' summed proportional set sizes, less what this one had before.

    bench/sharding.py
"""

import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from goldshard.torch import check_sharding
from torch import nn

RANKS = 4
# A width, and the tokens of each of 8 sequences.
SIZES = {"tiny": (32, 16), "4 million parameters": (288, 64)}


def step(width: int, tokens: int, is_sharded: bool, has_bug: bool = False) -> dict[str, Any]:
    torch.manual_seed(0)
    layers = (
        nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True) for _ in range(4)
    )
    model = wrapped = nn.Sequential(*layers)
    x, y = torch.randn(2, 8, tokens, width)
    if is_sharded:
        wrapped = nn.parallel.DistributedDataParallel(model)
        x, y = (each.chunk(RANKS)[dist.get_rank()] for each in (x, y))
    if has_bug and dist.get_rank() == 1:
        model[1].linear1.register_full_backward_hook(lambda _, dx, __: (1.01 * dx[0],))
    nn.functional.mse_loss(wrapped(x), y).backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


def plain_run(rank: int | None, size: tuple[int, int], folder: str) -> None:
    torch.set_num_threads(1)
    if rank is None:
        return torch.save(step(*size, False), f"{folder}/dense")  # type: ignore[no-any-return]
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    torch.testing.assert_close(step(*size, True), torch.load(f"{folder}/dense"))
    dist.barrier()


def on_gloo(size: tuple[int, int], method: str) -> None:
    """The dense run is always forked, as it could run in the test's own process."""
    with tempfile.TemporaryDirectory() as folder:
        for how, ranks in ("fork", [None]), (method, range(RANKS)):
            context: Any = multiprocessing.get_context(how)
            children = [context.Process(target=plain_run, args=(i, size, folder)) for i in ranks]
            for child in children:
                child.start()
            for child in children:
                child.join()
                assert child.exitcode == 0


def checked(size: tuple[int, int], has_bug: bool) -> None:
    report = check_sharding(partial(step, *size, False), partial(step, *size, True, has_bug), RANKS)
    assert (report.first and report.first.module) == ("1.linear1" if has_bug else None), report
    assert has_bug or report.passed, report


def memory() -> float:
    total = 0
    for process in ("self", *(child.pid for child in multiprocessing.active_children())):
        with suppress(OSError, IndexError):
            total += int(
                Path(f"/proc/{process}/smaps_rollup").read_text().split("Pss:")[1].split()[0]
            )
    return total / 2**20


def peak_of(run: Callable[[], None]) -> float:
    before = peak = memory()
    (thread := threading.Thread(target=run)).start()
    while thread.is_alive():
        peak = max(peak, memory())
        time.sleep(0.02)
    return peak - before


def main() -> None:
    print("| Model | Run | Seconds | ÷ forked gloo | ÷ spawned gloo | GiB |\n" + "|---" * 6 + "|")
    for name, size in SIZES.items():
        runs = {
            "a pass": partial(checked, size, False),
            "a located failure": partial(checked, size, True),
            "gloo, forked": partial(on_gloo, size, "fork"),
            "gloo, spawned": partial(on_gloo, size, "spawn"),
        }
        best = dict.fromkeys(runs, float("inf"))
        for key, run in [*runs.items()] * 3:
            start = time.perf_counter()
            run()
            best[key] = min(best[key], time.perf_counter() - start)
        for key, seconds in best.items():
            ratios = (f"{seconds / best[f'gloo, {how}']:.2f}" for how in ("forked", "spawned"))
            peak = f"{peak_of(runs[key]):.2f}" if "gloo" not in key else ""
            print(f"| {name} | {key} | {seconds:.2f} | {' | '.join(ratios)} | {peak} |", flush=True)


if __name__ == "__main__":
    main()
