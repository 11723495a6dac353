"""A dispatch mode that several threads may be in at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode


class Mode(TorchDispatchMode):  # type: ignore[misc]
    """Entering a mode saves some process-wide flags of PyTorch's, and leaving it restores them.

    Threads that leave in another order would leave them set, and `torch.compile` off for good. So
    the first thread to enter saves them too, and the last one to leave restores those.
    """

    lock = Lock()
    users = 0
    saved = TorchDispatchMode()

    @contextmanager
    def entered(self) -> Iterator[None]:
        with Mode.lock:
            if Mode.users == 0:
                Mode.saved.__enter__()
                _pop_mode()
            Mode.users += 1
        try:
            with self:
                yield
        finally:
            with Mode.lock:
                Mode.users -= 1
                if Mode.users == 0:
                    _push_mode(Mode.saved)
                    Mode.saved.__exit__(None, None, None)
