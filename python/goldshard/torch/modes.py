"""What our dispatch modes share: entering from several threads, and what they do not look at."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from operator import or_
from threading import Lock
from typing import Any

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _pop_mode,
    _push_mode,
)

from goldshard.torch.calls import UnsupportedError, tensors_in


class Unseen:
    """Within it, no mode sees what is computed."""

    def __enter__(self) -> None:
        self.guards = torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction()
        self.guards[0].__enter__()
        self.guards[1].__enter__()

    def __exit__(self, *error: Any) -> None:
        self.guards[1].__exit__(*error)
        self.guards[0].__exit__(*error)


@contextmanager
def afresh() -> Iterator[None]:
    """As at the top of a program, though within a dispatch: with autograd, and with no mode.

    Checkpointing's hooks do not see what is saved.
    """
    keys = torch._C.DispatchKeySet
    included = keys(torch._C.DispatchKey.BackendSelect) | keys(torch._C.DispatchKey.ADInplaceOrView)
    autocasts = (
        key for name, key in torch._C.DispatchKey.__members__.items() if "Autocast" in name
    )
    excluded = reduce(or_, map(keys, autocasts))
    with (
        _disable_current_modes(),
        torch._C._ForceDispatchKeyGuard(included, excluded),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x),
    ):
        yield


class Mode(TorchDispatchMode):  # type: ignore[misc]
    """Entering a mode saves some process-wide flags of PyTorch's, and leaving it restores them.

    Threads that leave in another order would leave them set, and `torch.compile` off for good. So
    the first thread to enter saves them too, and the last one to leave restores those.
    """

    supports_higher_order_operators = True
    entering = Lock()
    users = 0
    restore = ExitStack()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # DTensor, for one, finds the shape of a result by a call on fake tensors.
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return op(*args, **kwargs)
        # Such a subclass comes back with plain tensors.
        if types and any(
            x.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for x in types
        ):
            return NotImplemented
        given = tensors_in((args, kwargs) if kwargs else args)
        if any(map(torch.nn.parameter.is_lazy, given)):  # It has no values yet.
            return op(*args, **kwargs)
        return self.dispatch(op, args, kwargs, given)

    def dispatch(self, op: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        raise NotImplementedError

    @contextmanager
    def entered(self) -> Iterator[None]:
        with Mode.entering:
            if Mode.users == 0:
                flags = Mode.restore.enter_context(TorchDispatchMode())
                _pop_mode()
                Mode.restore.callback(_push_mode, flags)
                # Under a mode nothing is compiled, which `fullgraph=True` would take for an error.
                Mode.restore.enter_context(torch.compiler.set_stance("force_eager"))
            Mode.users += 1
        try:
            with self:
                yield
        except RuntimeError as error:
            if "Creating a new Tensor subclass" not in str(error):
                raise
            reason = "PyTorch cannot make this one under any dispatch mode; make it beforehand"
            raise UnsupportedError("a tensor subclass", reason) from error
        finally:
            with Mode.entering:
                Mode.users -= 1
                if Mode.users == 0:
                    Mode.restore.close()
