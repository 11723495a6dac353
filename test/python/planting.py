"""Wrong kernels, planted beneath `watch`."""

from torch.utils._python_dispatch import TorchDispatchMode


class Beneath(TorchDispatchMode):
    """Runs `fault(op, *args)` in the place of one op."""

    def __init__(self, op, fault):
        super().__init__()
        self.op, self.fault = op, fault

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        run = lambda *given: op(*given, **(kwargs or {}))  # noqa: E731
        return self.fault(run, *args) if op.overloadpacket is self.op else run(*args)


def spoil(change, place=0):
    def fault(run, *args):
        result = run(*args)
        if not isinstance(result, tuple):
            return change(result)
        return (*result[:place], change(result[place]), *result[place + 1 :])

    return fault
