"""What a process changes in PyTorch before it runs the user's function. Nothing is undone.

It closes the ways by which a value would lose its f64 shadow, and notes those that stay open.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from goldshard.torch.calls import has_floats, mapped
from goldshard.torch.modes import Unseen
from goldshard.torch.sharding.flash import shard_attention
from goldshard.torch.sharding.recording import Recording

MAKERS = (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
EXPORTS = (torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__)


def _has_values(x: Any) -> bool:
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and has_floats(x) and x.is_cpu and x.layout == torch.strided


def _on_cpu(device: Any) -> Any:
    is_named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return "cpu" if is_named or type(device) is int else device


def _note_export(recording: Recording, x: torch.Tensor, what: str) -> None:
    with Unseen():
        if _has_values(x) and recording.shadows.rounded(x):
            recording.note_loss(what, x.dtype)


class Functions(TorchFunctionMode):  # type: ignore[misc]
    """It also puts on the CPU what is asked for on a GPU."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.to or function is torch._C._nn._parse_to:
            first = function is torch.Tensor.to
            args = (*args[:first], *map(_on_cpu, args[first : first + 1]), *args[first + 1 :])
        elif function is torch.Tensor.tolist and _has_values(args[0]):
            with Unseen():
                return self.recording.true(args[0]).tolist()
        elif function in EXPORTS:
            _note_export(self.recording, args[0], "a tensor was handed to another library")
        result = function(*args, **kwargs)
        data = kwargs.get("data", args[-1] if args else None)
        if function in MAKERS and _has_values(result) and not torch.is_tensor(data):
            with Unseen():
                data = mapped(data, lambda x: self.recording.true(x.detach()))
                wide = torch.tensor(data, dtype=torch.promote_types(result.dtype, torch.float64))
                if not torch.equal(wide, result.to(wide.dtype)):
                    self.recording.fill(result, wide)
        return result


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function by one that gets the original first."""

    def install(new: Callable[..., Any]) -> None:
        old = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: new(old, *args, **kwargs))

    return install


def _note_weights(recording: Recording, module: torch.nn.Module) -> None:
    for key, x in module.named_parameters(recording.places.names[module], recurse=False):
        with Unseen():
            x = x._local_tensor if isinstance(x, DTensor) else x
            is_there = _has_values(x) and x.untyped_storage().nbytes() and not x.is_complex()
            if is_there and key not in recording.remarks.weights:
                # A few of a rank's tell whether they are the dense run's.
                row = x.detach().reshape(-1)[:: 1 if recording.is_dense else x.numel() // 16 + 1]
                recording.remarks.weights[key] = recording.true(row).numpy().astype(np.float32)


def run_patched(recording: Recording, function: Callable[[], Any]) -> Any:
    def follow(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with recording.entered(), Functions(recording):
            return run(*args, **kwargs)

    called: set[torch.nn.Module] = set()

    @_around(torch.nn.Module, "_call_impl")
    def _(call: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recording.places.enter(module)
        try:
            if module not in called:
                called.add(module)
                _note_weights(recording, module)
            return call(module, *args, **kwargs)
        finally:
            recording.places.leave()

    @_around(torch.autograd, "_engine_run_backward")
    def _(run: Any, /, *args: Any, **kwargs: Any) -> Any:
        with Functions(recording):  # It was left for the call to `backward`.
            return run(*args, **kwargs)

    @_around(threading.Thread, "start")
    def _(start: Any, thread: Any) -> None:
        thread.run = partial(follow, thread.run)
        start(thread)

    @_around(torch.Tensor, "_reduce_ex_internal")
    def _(reduce: Any, x: torch.Tensor, protocol: int) -> Any:
        _note_export(recording, x, "a tensor was pickled")
        return reduce(x, protocol)

    @_around(torch.UntypedStorage, "resize_")
    def _(resize: Any, storage: torch.UntypedStorage, size: int) -> Any:
        with Unseen():
            is_fresh = not storage.nbytes()
            resize(storage, size)
            if is_fresh or not size:  # FSDP frees and allocates in this way.
                recording.shadows.forget(storage)
                recording.shadows.carried.pop(storage, None)
                storage.fill_(0xFF)
        return storage

    for name in "set_device", "synchronize":  # The compiler refuses one function with two names.
        setattr(torch.cuda, name, lambda *_, **__: None)
    torch.cuda.current_device = lambda: 0
    shard_attention()
    return follow(function)
