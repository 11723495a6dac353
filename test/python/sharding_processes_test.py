"""The processes of `check_sharding`: how they end, and what they leave behind."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import goldshard
import pytest
import torch
import torch.distributed as dist
from goldshard.torch import check_sharding
from torch.testing._internal.distributed.fake_pg import FakeStore


def one():
    return {"x": torch.ones(2)}


def processes():
    """The parent of each process that is alive."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent = path.read_text().rpartition(")")[2].split()[:2]
            if state != "Z":
                found[int(path.parent.name)] = int(parent)
    return found


def descendants(of):
    parents, found = processes(), [of]
    for each in found:
        found += [child for child, parent in parents.items() if parent == each]
    return set(found[1:])


def soon(condition, seconds=5):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.fixture
def leaves_nothing(tmp_path_factory, monkeypatch):
    def held():
        folders = Path("/dev/shm"), Path("/proc/self/fd"), folder
        return descendants(os.getpid()).union(*(each.iterdir() for each in folders))

    import_module("torch._dynamo")  # It makes a folder.
    folder = tmp_path_factory.mktemp("empty")
    monkeypatch.chdir(folder)
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    before = held()
    yield
    assert soon(lambda: held() <= before), held() - before


class PickyError(ValueError):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def throw(error):
    raise error


@pytest.mark.usefixtures("leaves_nothing")
@pytest.mark.parametrize(
    ("act", "kind", "text"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "in rank 1: division by zero"),
        (lambda: throw(PickyError(1, 2)), ValueError, "in rank 1: 1 and 2"),
        (lambda: sys.exit(0), RuntimeError, r"in rank 1: SystemExit\(0\)"),
        (lambda: os._exit(3), goldshard.Error, "rank 1 ended with status 3"),
        (lambda: signal.raise_signal(signal.SIGKILL), goldshard.Error, "rank 1 ended by SIGKILL"),
    ],
    ids=["raises", "cannot be pickled", "sys.exit", "os._exit", "signal"],
)
def test_what_ends_a_rank_is_raised_while_the_others_wait(act, kind, text):
    with pytest.raises(kind, match=text):
        check_sharding(one, lambda: act() if dist.get_rank() == 1 else dist.barrier(), 3)


def hang(path):
    """Rank 1 waits for a program, whose number it writes down, and rank 0 waits for rank 1."""
    if dist.get_rank() == 1:
        program = subprocess.Popen(["sleep", "60"])
        path.write_text(str(program.pid))
        program.wait()
    dist.barrier()


@pytest.mark.usefixtures("leaves_nothing")
def test_a_timeout_says_where_the_slow_rank_was_and_ends_what_it_started(tmp_path):
    with pytest.raises(TimeoutError, match=r"no answer after 1 s from .*rank 1") as raised:
        check_sharding(one, partial(hang, tmp_path / "pid"), timeout=1)
    assert re.match(r"(?s)Where rank 1 was.*program\.wait\(\)", *raised.value.__notes__)
    assert soon(lambda: int((tmp_path / "pid").read_text()) not in processes())


def initialize():
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())


def forked(function):
    (process := multiprocessing.get_context("fork").Process(target=function)).start()
    return process


@pytest.mark.usefixtures("leaves_nothing")
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_no_process_outlives_the_parent(ending, method, tmp_path):
    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if method == "spawn":
            initialize()
        with pytest.raises(KeyboardInterrupt):
            check_sharding(one, partial(hang, tmp_path / "pid"), timeout=60)
        # Python keeps a process of its own, from the first spawn to the end.
        assert soon(lambda: len(descendants(os.getpid())) == (method == "spawn"))

    parent = forked(run)
    assert soon((tmp_path / "pid").exists, 60)
    started = descendants(parent.pid)
    os.kill(parent.pid, ending)
    assert len(started) >= 4  # The dense run, two ranks and the program.
    assert soon(lambda: started.isdisjoint(processes()))
    parent.join()
    assert parent.exitcode == (0 if ending == signal.SIGINT else -ending)
    parent.close()


def halves():
    dist.all_reduce(x := torch.full([2], 0.5))
    return {"x": x}


def test_a_parent_that_uses_torch_distributed_starts_a_fresh_process():
    def run():
        initialize()
        assert check_sharding(one, halves).passed
        with pytest.raises(goldshard.InputError, match="at the top level of a module"):
            check_sharding(one, lambda: halves())
        assert dist.get_world_size() == 8

    (parent := forked(run)).join()
    assert parent.exitcode == 0


@pytest.mark.slow
def test_an_exception_comes_back_through_a_fresh_process():
    def run():
        initialize()
        with pytest.raises(KeyError, match=r"^.in rank [01]: 'x'"):
            check_sharding(one, partial(throw, KeyError("x")))

    (parent := forked(run)).join()
    assert parent.exitcode == 0


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"dense": one()}, "two functions"),
        ({"ranks": 1}, "ranks must be .* not 1"),
        ({"ranks": 2.0}, "ranks must be .* not 2.0"),
        ({"timeout": None}, "timeout must be .* not None"),
        ({"timeout": 0}, "timeout must be .* not 0"),
        ({"dense": lambda: torch.ones(2)}, "`dense` must return a dict, not Tensor"),
        ({"sharded": lambda: None}, "`sharded` must return a dict, not NoneType"),
        ({"sharded": lambda: {"x": "1"}}, "`sharded` returned str as 'x'"),
        ({"dense": lambda: {"x": torch.ones(2, device="meta")}}, "a tensor without values as 'x'"),
    ],
)
def test_bad_arguments_and_results_are_refused(arguments, text):
    with pytest.raises(goldshard.InputError, match=text):
        check_sharding(**{"dense": one, "sharded": one} | arguments)
