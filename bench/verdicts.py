"""Times verdicts beside what a careful user runs instead, and writes those tables of the docs.

Each op is judged through each interface, at two sizes. The peer is the op and its gradients in
PyTorch's float64, and `isclose` on each result. Everything runs on one core and counts processor
time. It needs the Python package, torch, transformers, and the build's target `time_judge`.

    python bench/verdicts.py [--only PATTERN] [--rows N --width N] [--write]
"""

import argparse
import ctypes
import gc
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from statistics import median
from typing import NamedTuple

import goldshard
import safetensors.torch
import torch
import transformers
from goldshard._options import words
from goldshard._program import PROGRAM
from goldshard.torch import assert_like, watch
from op_cases import Case, Tensors, cases

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "performance.md"
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "vocab_size": 8192}
INTERFACES = ("`judge`", "C++", "C", "`op --against`", "`assert_like`")
# Work is repeated until it has had the first time, and at least once if it took under the second.
REPEATS = {"large": (0.1, 0.7), "small": (0.02, 0.7)}
ONCE = 0.001
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
# A child's peak memory starts at its parent's, so a small process stands between.
LAUNCHER = """
import os, sys
quiet = [(os.POSIX_SPAWN_DUP2, 2, 1)]
_, status, used = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], {}, file_actions=quiet), 0)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
sys.exit(status != 0)
"""


class Cost(NamedTuple):
    seconds: float
    mebibytes: float
    """By how much resident memory rises at its peak."""


Trial = Callable[[], Cost]
Costs = dict[str, Cost]


def recurrence(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    states = [torch.zeros_like(x[0])]
    for row in x:
        states.append(torch.tanh(row + states[-1] @ w))
    return torch.stack(states[1:])


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return done.stdout


def reported(*command: object) -> Trial:
    return lambda: Cost(*map(float, output_of(*command).split()))


def program(*arguments: object) -> Trial:
    return reported(sys.executable, "-S", "-c", LAUNCHER, PROGRAM, *arguments)


def called(
    work: Callable[[], object], short: float = 0.1, long: float = 0.7, calls: int = 1
) -> Trial:
    """In a process of its own, since memory that earlier work has left would hide its need."""

    def peak() -> float:
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

    def run() -> None:
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        if short > ONCE:  # Freed memory is kept, or page faults would be most of the peer's time.
            libc.mallopt(M_MMAP_MAX, 0)
            libc.mallopt(M_TRIM_THRESHOLD, -1)
        Path("/proc/self/clear_refs").write_text("5")
        before, times, rise = peak(), [time.process_time()], 0.0
        while len(times) <= calls or times[-1] - times[0] < (long if len(times) == 2 else short):
            work()
            times.append(time.process_time())
            rise = rise or peak() - before
        answers.put(Cost(min(end - start for start, end in pairwise(times)), rise))

    def trial() -> Cost:
        child = context.Process(target=run)
        child.start()
        child.join()
        return answers.get() if child.exitcode == 0 else sys.exit(1)

    context = multiprocessing.get_context("fork")
    answers: SimpleQueue[Cost] = context.SimpleQueue()
    return trial


def likeness(case: Case, inputs: Tensors) -> Callable[[], object]:
    return partial(assert_like, case.kernel, case.function, *inputs.values())


def figure(x: float) -> str:
    return f"{x:.1f}" if x < 9.95 else f"{x:,.0f}"


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder

    def wants(self, *names: str) -> bool:
        return bool(re.search(self.options.only, " ".join(names)))

    def measure(self, trials: dict[str, Trial], rounds: int = 1) -> Costs:
        """The quickest round of each. They take turns."""
        rounds *= self.options.rounds
        found = [{name: trial() for name, trial in trials.items()} for _ in range(rounds)]
        return {name: min(costs[name] for costs in found) for name in trials}

    def ratio(self, ours: Callable[[], object], peer: Callable[[], object]) -> str:
        costs = self.measure({"ours": called(ours, long=10), "peer": called(peer, 1, calls=4)})
        return figure(costs["ours"].seconds / costs["peer"].seconds)

    def op_costs(
        self, op: str, case: Case, dtype: torch.dtype, repeats: tuple[float, float]
    ) -> Costs:
        inputs = case.leaves(dtype)
        upstream = torch.randn_like(case.kernel(*inputs.values())) if case.trained else None
        results = {name: x.contiguous() for name, x in case.results(inputs, upstream).items()}
        given = inputs if upstream is None else inputs | {"out.grad": upstream}
        files = [self.folder / name for name in ("in", "out")]
        for tensors, file in zip((given, results), files, strict=True):
            safetensors.torch.save_file({name: x.clone() for name, x in tensors.items()}, file)
        options = words(case.options | ({"out_dtype": dtype} if op == "scaled_matmul" else {}))
        pairs = [word for pair in options.items() for word in pair]
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]

        def peer() -> None:
            for name, x in case.results(case.leaves(torch.float64, inputs), upstream).items():
                torch.isclose(results[name].double(), x.double()).all()

        judge = partial(goldshard.assert_correct, op, given, results, **options)
        trials = {"`judge`": called(judge, *repeats)}
        for language in ("C++", "C"):
            trials[language] = reported(self.options.timer, language, *repeats, op, *files, *pairs)
        trials["`op --against`"] = program(
            "op", op, "--in", files[0], "--against", files[1], *flags
        )
        if not case.has_peer:
            return self.measure(trials)
        trials["`assert_like`"] = called(likeness(case, inputs), repeats[0], 1)
        trials["kernel"] = called(partial(case.results, inputs, upstream), 0.02)
        trials["peer"] = called(peer, *repeats, calls=4)  # Its heap settles in the third.
        costs = self.measure(trials)
        like, own = costs["`assert_like`"], costs.pop("kernel")
        return costs | {"`assert_like`": Cost(like.seconds - own.seconds, like.mebibytes)}

    def op_tables(self) -> list[str]:
        """Prints every figure, and returns a digest of them."""
        sizes = {"small": (64, 256), "large": (self.options.rows, self.options.width)}
        found: dict[str, dict[str, list[Costs]]] = {size: {} for size in sizes}
        listed = re.findall(r"^  (\w+)  ", output_of(PROGRAM, "op", "-h").split("\nOps")[1], re.M)
        if absent := set(listed) - set(cases(64, 64)):
            sys.exit(f"op_cases.py lacks {', '.join(absent)}")
        for size, (rows, width) in sizes.items():
            torch.manual_seed(0)
            for op, case in cases(rows, width).items():
                for dtype in self.options.dtypes.split(","):
                    if self.wants(op, dtype, size):
                        costs = self.op_costs(op, case, DTYPES[dtype], REPEATS[size])
                        if not any(found.values()):
                            print(f"The peer, ÷ it {', '.join(INTERFACES)} | the MiB of each")
                        found[size].setdefault(op, []).append(costs)
                        print(f"{op:16} {dtype:4} {size} {details(costs)}", flush=True)
        if not all(found.values()):
            return []
        heads = ["Op", "The peer, ms", "`judge`", "`assert_like`"]
        by_op = table(heads, (op_row(*each) for each in found["large"].items()))
        small, large = ([x for each in found[size].values() for x in each] for size in sizes)
        by_interface = (
            [name, spread(large, name, 0), spread(small, name, 0), spread(large, name, 1)]
            for name in INTERFACES
        )
        return [by_op, table(["Median, worst", "Large", "Small", "Memory"], by_interface)]

    def other_rows(self) -> Iterator[list[str]]:
        if self.wants("memory"):
            case = cases(4096, 4096)["swiglu"]
            cost = called(likeness(case, case.leaves(torch.bfloat16)), ONCE, 0)()
            yield ["`assert_like` on SwiGLU of 4,096 × 4,096", f"{cost.mebibytes:,.0f} MiB"]
        if self.wants("recurrence"):
            case = Case(recurrence, {"x": torch.randn(256, 4, 32), "w": torch.randn(32, 32) / 8}, 2)
            inputs = case.leaves(torch.float)
            plain = partial(case.results, inputs, case.inputs["x"])
            work = likeness(case, inputs)
            yield ["`assert_like` on a recurrence of 256 steps ÷ its run", self.ratio(work, plain)]
        width = self.options.width // 256 * 64
        config = LLAMA | {"hidden_size": width, "intermediate_size": 4 * width}
        config |= {"num_attention_heads": width // 64}
        if self.wants("watch"):
            yield self.watch_row(config)
        if self.wants("golden") or self.wants("compare"):
            yield from self.golden_rows(config)

    def watch_row(self, config: dict[str, object]) -> list[str]:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config)
        )
        ids = torch.randint(model.config.vocab_size, [4, 128])

        def step() -> None:
            model.zero_grad()
            model(ids, labels=ids).loss.backward()

        def watched() -> None:
            with watch(model) as report:
                step()
            if not report.passed:
                sys.exit(str(report))

        return ["`watch` ÷ a plain forward and backward pass in f32", self.ratio(watched, step)]

    def golden_rows(self, config: dict[str, object]) -> Iterator[list[str]]:
        file, folder = self.folder / "config.json", self.folder / "golden"
        file.write_text(json.dumps(config))
        job = ("--model", file, "--batch", 4, "--seq", 128, "--dtype", "bf16")

        def golden() -> Cost:
            shutil.rmtree(folder, ignore_errors=True)
            return program("golden", *job, "--out", folder)()

        trials = {f"{steps}": program("train", *job, "--steps", steps) for steps in (1, 4)}
        trials["golden"] = golden
        costs = self.measure(trials, 3)
        if self.wants("compare"):
            costs |= self.measure({"compare": program("compare", folder, folder)})
        step = (costs.pop("4").seconds - costs.pop("1").seconds) / 3
        for name, cost in costs.items():
            yield [f"`{name}` ÷ a step of `train`", figure(cost.seconds / step)]


def cell(costs: Costs, name: str) -> str:
    """Without a peer, it is the time itself."""
    if name not in costs:
        return "-"
    if "peer" not in costs:
        return f"{figure(1000 * costs[name].seconds)} ms"
    return figure(costs[name].seconds / costs["peer"].seconds)


def details(costs: Costs) -> str:
    peer = f"{1000 * costs['peer'].seconds:.3g} ms" if "peer" in costs else "-"
    times = " ".join(f"{cell(costs, name):>5}" for name in INTERFACES)
    names = [name for name in ("peer", *INTERFACES) if name in costs]
    return f"{peer:>9} {times} |" + "".join(f"{costs[name].mebibytes:5.0f}" for name in names)


def op_row(op: str, by_dtype: list[Costs]) -> list[str]:
    peers = [1000 * costs["peer"].seconds for costs in by_dtype if "peer" in costs]
    ours = (", ".join(cell(x, name) for x in by_dtype if name in x) for name in INTERFACES[::4])
    return [f"`{op}`", figure(min(peers)) if peers else "-", *(each or "-" for each in ours)]


def spread(every: list[Costs], name: str, field: int) -> str:
    """Of seconds or memory, divided by the peer's."""
    pairs = [(costs[name][field], costs["peer"][field]) for costs in every if "peer" in costs]
    ratios = [ours / theirs for ours, theirs in pairs if theirs > 0]
    return f"{figure(median(ratios))}, {figure(max(ratios))}" if ratios else "-"


def table(heads: list[str], rows: Iterator[list[str]]) -> str:
    lines = [f"| {' | '.join(heads)} |", "|---|" + "--:|" * (len(heads) - 1)]
    for row in rows:
        lines.append(f"| {' | '.join(row)} |")
        print(lines[-1], flush=True)
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help='a pattern such as "gelu bf16 large|watch"')
    parser.add_argument("--rows", type=int, default=1536)
    parser.add_argument("--width", type=int, default=2048, help="a multiple of 64")
    parser.add_argument("--dtypes", default="bf16,f32")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--timer", type=Path, default=ROOT / "build" / "bin" / "time_judge")
    parser.add_argument("--write", action="store_true", help="put the tables into the docs")
    options = parser.parse_args()
    if not options.timer.exists():
        parser.error(f"{options.timer} is missing; build the target time_judge, or give --timer")
    if options.write and options.only:
        parser.error("--write needs every row, so leave out --only")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    assert_like(torch.exp, torch.exp, torch.randn(4).requires_grad_())  # It imports much.
    gc.freeze()  # Else each child's first collection would copy every object's page.

    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options, Path(folder))
        others = table(["Work", "Cost"], bench.other_rows())
        tables = [*bench.op_tables(), others]
    gc.unfreeze()
    if options.write:
        marked = re.compile(r"(?<=<!-- verdicts -->\n).*?(?=<!-- end -->)", re.DOTALL)
        PAGE.write_text(marked.sub("\n".join(tables), PAGE.read_text()))


if __name__ == "__main__":
    main()
