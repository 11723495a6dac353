"""Children that answer their parent, and that never outlive it."""

import gc
import math
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import torch

from goldshard import _core
from goldshard._core import Error, InputError

# It yields answers, and is sent the next question. Its argument raises an exception in the parent.
Body = Callable[[Callable[[BaseException], NoReturn]], Generator[Any, Any, None]]
ON_THE_CPU = (
    "check_sharding runs on the CPU. It redirects tensors that ask for a GPU, but streams, device "
    'meshes and DDP\'s device_ids must be left out or name "cpu".'
)


def _relabelled(error: BaseException, name: str) -> BaseException:
    """Of its own type, or of the nearest that can be made from a message and pickled."""
    message = f"in {name}: {error}"
    kinds = () if isinstance(error, SystemExit) else type(error).__mro__[:-3]
    copy: BaseException = RuntimeError(f"in {name}: {error!r}")
    for kind in kinds or (Exception,) * (type(error) is Exception):
        with suppress(Exception):
            copy = pickle.loads(pickle.dumps(kind(message)))
            break
    copy.add_note("".join(traceback.format_exception(error)).rstrip())
    if any(word in str(error).lower() for word in ("cuda", "gpu", "nccl", "accelerator")):
        copy.add_note(ON_THE_CPU)
    return copy


def _end() -> NoReturn:
    os.killpg(0, signal.SIGKILL)
    raise AssertionError


def _serve(name: str, body: Body, pipe: Connection, state: Any) -> None:
    os.setpgid(0, 0)  # So that whatever it starts ends with it.
    parent: Any = multiprocessing.parent_process()
    threading.Thread(target=lambda: (parent.join(), _end()), daemon=True).start()
    gc.freeze()  # Collecting would copy the parent's pages.
    random.setstate(state)
    torch.set_num_threads(1)  # OpenMP's threads are gone, and it would wait for them.

    def say(message: Any) -> None:
        for stream in sys.stdout, sys.stderr:
            with suppress(Exception):
                stream.flush()
        pipe.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def stop(error: BaseException) -> NoReturn:
        say(error)
        parent.join()
        _end()

    # After a timeout, the parent asks where it is. One that waits for a peer cannot answer.
    signal.signal(signal.SIGUSR1, lambda _, frame: say("".join(traceback.format_stack(frame, 20))))
    try:
        answers, question = body(stop), None
        while True:
            say(answers.send(question))
            _core.release_memory()
            question = pickle.loads(pipe.recv_bytes())
    except BaseException as error:
        stop(_relabelled(error, name))


class Child:
    def __init__(self, name: str, body: Body, method: str = "fork") -> None:
        context: Any = multiprocessing.get_context(method)
        self.name, (self.pipe, theirs) = name, context.Pipe()
        self.process = context.Process(target=_serve, args=(name, body, theirs, random.getstate()))
        with theirs, warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
            self.process.start()

    def ask(self, question: Any) -> None:
        with suppress(BrokenPipeError):  # `answers` says what became of it.
            self.pipe.send_bytes(pickle.dumps(question, pickle.HIGHEST_PROTOCOL))

    def died(self) -> Error:
        self.process.join(1)
        code = self.process.exitcode or 0
        how = f"by {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
        return Error(f"the process of {self.name} ended {how} before it had finished")

    def note_stack(self, error: Exception) -> None:
        with suppress(EOFError, OSError):
            if self.pipe.poll() and isinstance(stack := pickle.loads(self.pipe.recv_bytes()), str):
                error.add_note(f"Where {self.name} was:\n{stack}")

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid or 0, signal.SIGKILL)
        self.process.kill()

    def close(self) -> None:
        self.kill()
        self.process.join()
        self.process.close()
        self.pipe.close()


def _timed_out(late: Sequence[Child], seconds: float) -> TimeoutError:
    names = ", ".join(each.name for each in late)
    error = TimeoutError(
        f"no answer after {seconds:g} s from {names}; raise `timeout` if that is merely slow"
    )
    for each in late:
        with suppress(ProcessLookupError):
            os.kill(each.process.pid, signal.SIGUSR1)
    wait([each.pipe for each in late], 0.5)
    for each in late:
        each.note_stack(error)
    return error


def answers(children: Sequence[Child], seconds: float) -> list[Any]:
    """One from each. The first exception among them is raised."""
    got: dict[Child, Any] = {}
    deadline = time.monotonic() + seconds
    while late := [each for each in children if each not in got]:
        ready = wait([each.pipe for each in late], 0.2)
        for each in late:
            if each.pipe in ready:
                try:
                    got[each] = pickle.loads(each.pipe.recv_bytes())
                except (EOFError, OSError):
                    raise each.died() from None
                if isinstance(got[each], BaseException):
                    raise got[each]
            elif not each.process.is_alive():
                raise each.died()
        if not ready and time.monotonic() > deadline:
            raise _timed_out(late, seconds)
    return [got[each] for each in children]


def _answer_once(
    pickled: bytes, stop: Callable[[BaseException], NoReturn]
) -> Generator[Any, Any, None]:
    function = pickle.loads(pickled)
    try:
        answer = function()
    except Exception as error:
        stop(error)
    yield answer


def in_fresh_process(function: Callable[[], Any]) -> Any:
    """A process that has used CUDA or torch.distributed cannot fork, but a fresh one can."""
    try:
        body = partial(_answer_once, pickle.dumps(function))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            "this process has used CUDA or torch.distributed, so `dense` and `sharded` run in a "
            f"fresh one and must be pickled. Define them at the top level of a module ({error})"
        ) from None
    with closing(Child("the fresh process", body, "spawn")) as child:
        return answers([child], math.inf)[0]
