"""What Triton's interpreter lacks of a GPU's compiler, as far as the real kernels need it."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner


def as_tensor(values, dtype):
    return tl.tensor(interpreter.TensorHandle(values, dtype.scalar), dtype)


def in_f32(function, x):
    x = x.to(tl.float32)
    return as_tensor(function(x.handle.data), x.type)


class Index(int):
    """A loop's variable, which a compiled kernel holds as a tensor."""

    def to(self, dtype):
        return as_tensor(np.array([self], np.int32), tl.int32).to(dtype)


def install(patch):
    tune, convert = Autotuner.run, interpreter._implicit_cvt
    launch = interpreter.GridExecutor.__call__
    load = interpreter.InterpreterBuilder.create_masked_load

    def untuned(self, *args, **kwargs):
        self.configs = self.configs[:1]
        return tune(self, *args, **kwargs)

    def converted(x):
        return (
            as_tensor(np.array([x], np.float32), tl.float32) if isinstance(x, float) else convert(x)
        )

    def launched(self, *args, **kwargs):
        self.fn.__globals__["range"] = lambda *ends: map(Index, range(*ends))
        try:
            return launch(self, *args, **kwargs)
        finally:
            del self.fn.__globals__["range"]

    def loaded(self, pointers, mask, *rest):
        mask = interpreter.TensorHandle(mask.data.astype(bool), tl.int1)
        return load(self, pointers, mask, *rest)

    patch.setattr(interpreter.InterpreterBuilder, "create_masked_load", loaded)
    patch.setattr(Autotuner, "run", untuned)
    patch.setattr(interpreter, "_implicit_cvt", converted)
    patch.setattr(interpreter.GridExecutor, "__call__", launched)
    for name, function in {"tanh": np.tanh, "rsqrt": lambda x: 1 / np.sqrt(x)}.items():
        patch.setattr(libdevice, name, partial(in_f32, function))
    patch.setattr(torch.cpu, "device", lambda *_: nullcontext(), raising=False)
