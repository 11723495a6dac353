"""Runs the dense function and then the ranks, each in a process, and combines their answers."""

import os
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

import numpy as np
import torch

from goldshard import _core
from goldshard.torch.sharding import group, remarks
from goldshard.torch.sharding.blame import Blame, Inquest
from goldshard.torch.sharding.matching import match
from goldshard.torch.sharding.patches import run_patched
from goldshard.torch.sharding.placement import place_all, wrong_results
from goldshard.torch.sharding.places import Where
from goldshard.torch.sharding.processes import Child, answers, in_fresh_process
from goldshard.torch.sharding.recording import Collective, Recording, Remarks
from goldshard.torch.sharding.report import Fault, ShardingReport
from goldshard.torch.sharding.results import Expected, collect, expect, measure_noise, set_noise
from goldshard.torch.sharding.trace import FEWEST, trace_of
from goldshard.torch.tape import Result

Function = Callable[[], Mapping[str, Any]]
Stop = Callable[[BaseException], NoReturn]
CANNOT_FORK = "in forked subprocess", "fork-based multiprocessing"  # As PyTorch says it.
NEARBY = 2  # Collectives before a fault, and after it.


class StoppedError(Exception):
    """The ranks cannot go on. Its argument is the fault."""


def _run_users_function(
    recording: Recording, function: Function, who: str
) -> dict[str, Result | None]:
    results: dict[str, Result | None] = run_patched(
        recording, lambda: collect(recording, function(), who)
    )
    recording.shadows.values.clear()
    np.seterr(all="ignore")
    return results


def _dense(function: Function, _: Stop) -> Generator[Any, Any, None]:
    recording = Recording(is_dense=True)
    results = _run_users_function(recording, function, "`dense`")
    expected = expect(results)
    yield expected, [name for name, x in results.items() if x], recording.remarks
    noise = measure_noise(recording, results, expected)  # While the ranks run.
    yield noise
    dense = trace_of(recording, results, FEWEST)  # While the ranks make theirs.
    traces, groups, wrong, names = yield None
    ends = {name: {dense.nodes[i] for i in nodes} for name, nodes in dense.results.items()}
    blame = Inquest(dense, traces, match(recording.tape, dense, traces, groups)).first(
        {traces[rank].nodes[i] for rank, key in wrong for i in traces[rank].results.get(key, ())},
        set().union(*(nodes for name, nodes in ends.items() if name in names)),
        set().union(*(nodes for name, nodes in ends.items() if name not in names)),
    )
    nodes = (node for name in names for node in ends.get(name, ()))
    yield blame, min(nodes, key=lambda node: node.step, default=None)


def _rank(
    function: Function,
    world: _core.World,
    size: int,
    number: int,
    expected: dict[str, Expected],
    stop: Stop,
) -> Generator[Any, Any, None]:
    def stuck(cause: str, call: Collective, message: str) -> NoReturn:
        stop(StoppedError(Fault.at(call.where, call.name.split()[0], cause, message)))

    recording = Recording(is_dense=False)
    rank = group.Rank(number, _core.Endpoint(world, number), recording, stuck)
    group.join(rank, size)
    results = _run_users_function(recording, function, "`sharded`")
    recording.remarks.empty = {name for name, x in results.items() if x and not x.truth.numel()}
    rank.finish()
    rank.endpoint.finish()
    set_noise(expected, (yield recording.remarks))
    slack = yield place_all(results, expected)
    while slack:
        slack = yield place_all(results, expected, slack)
    for result in filter(None, results.values()):
        result.truth, result.ours = torch.empty(0), None  # The replays need its memory.
    yield trace_of(recording, results)


def _check(dense: Function, sharded: Function, size: int, timeout: float) -> ShardingReport:
    for module in "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel":
        import_module(module)  # Or each rank would.
    world, report = _core.World(size), ShardingReport(size)
    with ExitStack() as cleanup:

        def start(name: str, body: Any) -> Child:
            cleanup.callback((child := Child(name, body)).close)
            return child

        reference = start("the dense run", partial(_dense, dense))
        expected, names, of_dense = answers([reference], timeout)[0]
        reference.ask(None)
        report.judged, given = len(names), {name: expected[name] for name in names}
        rank = partial(_rank, sharded, world, size)
        ranks = [start(f"rank {i}", partial(rank, i, expected)) for i in range(size)]
        for child in ranks:  # All end before any is waited for, which is quicker.
            cleanup.callback(child.kill)

        def ask(children: list[Child], question: Any) -> list[Any]:
            for child in children:
                child.ask(question)
            return answers(children, timeout)

        try:
            noise, *of_ranks = answers([reference, *ranks], timeout)
        except StoppedError as stopped:
            report.first = stopped.args[0]
            return report
        set_noise(expected, noise)
        wrong = wrong_results(expected, pieces := ask(ranks, noise))
        report.wrong = {name: what for name, (_, what) in wrong.items()}
        report.notes = remarks.weaknesses(given, of_dense, of_ranks)
        report.first = remarks.fault(of_dense, of_ranks)
        if report.first or not wrong:
            report.gaps = remarks.gaps(given, pieces)
            report.gaps += remarks.unchecked_replicas(expected, pieces, of_ranks)
            return report
        slack, excuses = remarks.excuses({x: expected[x] for x in wrong}, [of_dense, *of_ranks])
        if excuses and not wrong_results(expected, ask(ranks, slack), slack):
            report.gaps = excuses
        elif other := remarks.other_draws(of_dense, of_ranks) or remarks.other_weights(
            of_dense, of_ranks
        ):
            report.gaps = [other]
        elif fault := remarks.misplaced_weight(of_dense, of_ranks):
            report.first = fault
        else:
            bad = [(rank, x.key) for rank, own in enumerate(pieces) for x in own if not x.fits]
            reference.ask(None)
            traces, cores = [], os.cpu_count() or 1
            # No more replays run at once than there are cores, to save memory.
            for first in range(0, size, cores):
                traces += ask(some := ranks[first : first + cores], None)
                for child in some:
                    child.kill()
            answers([reference], timeout)
            question = traces, _groups(of_ranks), bad, list(wrong)
            blame, end = ask([reference], question)[0]
            _explain(report, wrong, blame, end, of_ranks)
    return report


def _groups(ranks: Sequence[Remarks]) -> set[tuple[int, ...]]:
    """Those over which a sum may have been forgotten: all that were used, and neighbours."""
    size, calls = len(ranks), (call for each in ranks for call in each.collectives)
    groups = {call.members for call in calls if not call.name.startswith("send")}
    for width in {2, size} if size % 2 == 0 else {size}:
        groups |= {tuple(range(start, start + width)) for start in range(0, size, width)}
    return {each for each in groups if len(each) > 1}


def _explain(
    report: ShardingReport,
    wrong: dict[str, tuple[str, str]],
    blame: Blame | None,
    end: Any,
    ranks: Sequence[Remarks],
) -> None:
    causes = {cause for cause, _ in wrong.values()}
    if blame and (
        blame.fault.cause != "unknown" or not causes <= {"permuted", "missing", "replica-as-shard"}
    ):
        report.first = blame.fault
    else:
        name, (cause, what) = next(iter(wrong.items()))
        where, op = (end.where, end.op) if end else (Where(), "")
        report.first = Fault.at(where, op, cause or "unknown", f"{name} is wrong: {what}.")
    if blame and blame.node and report.first is blame.fault:
        calls = ranks[blame.rank].collectives
        after = sum(call.step <= blame.node.step for call in calls)
        report.collectives = [f"before: {call}" for call in calls[:after][-NEARBY:]]
        report.collectives += [f"after:  {call}" for call in calls[after:][:NEARBY]]


def check_sharding(
    dense: Function, sharded: Function, ranks: int = 2, *, timeout: float = 600
) -> ShardingReport:
    """Whether `sharded`, run on `ranks` processes, returns what `dense` does, and if not, why.

    Both take no argument, and return a dict of tensors, DTensors, numbers or None. In `sharded`,
    torch.distributed is initialized. An exception in either is raised here, with its rank. So is
    TimeoutError, if a run takes more than `timeout` seconds.

    The ranks use shared memory whatever backend their code asks for. Different starting weights
    make the verdict inconclusive only if no rank has the dense ones, and a loss of f64 only if that
    rounding can explain the difference. A fault's `module` has the dense model's name, and is empty
    outside the layers. `notes` warns of constant parameters, of a loss as the only result, and of
    the same data on all ranks.
    """
    __tracebackhide__ = True
    if not callable(dense) or not callable(sharded):
        raise _core.InputError("check_sharding takes two functions, not their results")
    if type(ranks) is not int or not 2 <= ranks <= 64:
        raise _core.InputError(f"ranks must be a whole number from 2 to 64, not {ranks!r}")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise _core.InputError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if not torch.distributed.is_initialized():
        try:
            return _check(dense, sharded, ranks, timeout)
        except RuntimeError as error:
            if not any(words in str(error) for words in CANNOT_FORK):
                raise
    report: ShardingReport = in_fresh_process(partial(_check, dense, sharded, ranks, timeout))
    return report
