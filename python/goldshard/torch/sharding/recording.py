"""One run of the user's function: in f64 beneath its dtypes, and on a tape with its places."""

from collections import defaultdict
from dataclasses import dataclass, field
from hashlib import blake2b
from threading import RLock
from typing import Any

import numpy as np
import torch

from goldshard.torch import calls, kinds
from goldshard.torch.calls import Call, aten, has_floats, tensors_in, words
from goldshard.torch.modes import Unseen
from goldshard.torch.sharding.carrying import Carrying, is_bytes
from goldshard.torch.sharding.flash import ON_THE_CPU
from goldshard.torch.sharding.places import Places, Where
from goldshard.torch.tape import Result, as_reals
from goldshard.torch.values import Place, Slot
from goldshard.torch.wide import Wide

BYTE_MOVES = kinds.CASTS | words("_chunk_cat cat clone split_with_sizes_copy stack")
# Their ops are made of copies and of calls to a process group.
COLLECTIVES = words("_c10d_functional _c10d_functional_autograd _dtensor")
COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd
MASK = 1e30  # Values beyond it are masks, whatever their dtype's limit.


@dataclass(frozen=True)
class Collective:
    name: str
    members: tuple[int, ...]
    dtype: str
    where: Where
    step: int  # How many steps came before it.

    def role(self, rank: int) -> tuple[str, bool]:
        """Its kind, and whether the rank is the one that it leaves the result to."""
        return self.name.split()[0], f" to {rank} " in f"{self.name} "

    def __str__(self) -> str:
        of = f" of {self.dtype}" if self.dtype else ""
        return f"{self.name}{of} over ranks {list(self.members)}: {self.where}"


@dataclass
class Remarks:
    """What a run showed apart from its results."""

    losses: dict[str, float] = field(default_factory=dict)  # Of f64, each with its rounding.
    overflow: tuple[str, Where] | None = None
    # For each input of a dropout, by its digest: the digests of its masks.
    masks: dict[bytes, list[tuple[bytes, Where]]] = field(default_factory=lambda: defaultdict(list))
    draws: dict[Where, bytes] = field(default_factory=dict)  # Once a module has run.
    weights: dict[str, np.ndarray] = field(default_factory=dict)  # At their module's first call.
    collectives: list[Collective] = field(default_factory=list)
    has_shared: bool = False  # Whether floats that differ between ranks were exchanged.
    empty: set[str] = field(default_factory=set)  # The results that are shards without elements.


def _digest(x: torch.Tensor) -> bytes:
    return blake2b(x.contiguous().numpy().data, digest_size=16).digest()


class Recording(Wide):
    shadows: Carrying

    def __init__(self, is_dense: bool) -> None:
        super().__init__(shadows=Carrying(self.note_loss))
        self.is_dense = is_dense
        self.places, self.remarks, self.lock = Places(), Remarks(), RLock()
        self.wheres: list[Where] = []  # Of each step.
        self.numbers: dict[float, Result] = {}  # Those that `item` gave.
        # By step: what was sent before it, each with its channel; and its channel and senders.
        self.sent: dict[int, list[tuple[str, Place]]] = defaultdict(list)
        self.received: dict[int, tuple[str, tuple[int, ...], Collective]] = {}
        self.likened: torch.Tensor | None = None  # What `empty_like` has just been given.

    def note_loss(self, what: str, dtype: torch.dtype) -> None:
        if dtype.to_real().itemsize < 8:
            self.remarks.losses[f"{self.places.now()}: {what}."] = torch.finfo(dtype).eps

    def line(self) -> str:
        return ""  # `wheres` has more.

    def dispatch(self, op: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        if not isinstance(op, torch._ops.OpOverload):
            return super().dispatch(op, args, kwargs, given)
        if op.namespace in ("profiler", "prim") or any(x.is_meta for x in given):
            return op(*args, **kwargs)
        self.places.mark()
        if op in ON_THE_CPU:
            with self:
                return ON_THE_CPU[op](*args, **kwargs)
        if (
            op.namespace in COLLECTIVES
            and calls.has_kernel(op, COMPOSITE.name)
            and not calls.is_idle(op)
        ):
            with self:
                return op._op_dk(COMPOSITE, *args, **kwargs)
        name, likened, self.likened = calls.schema_of(op).name, self.likened, None
        with self.lock:
            if (
                name in BYTE_MOVES
                and all(map(is_bytes, given))
                and kwargs.get("dtype") in (None, torch.uint8)
            ):
                with Unseen():
                    written = calls.Pending(op, args, kwargs, lambda x: x).written
                    return self.shadows.move(op, args, kwargs, tensors_in(written))
            if (
                op is aten.bernoulli_.float
                and likened is not None
                and likened.shape == args[0].shape
            ):
                self._note_mask(likened, op(*args, **kwargs))
                op, args, kwargs = aten.fill_.Scalar, (args[0], 1), {}
            if op is aten.native_dropout.default and args[2] is not False and args[1] < 1:
                self._note_mask(args[0], mask := op(*args)[1])
                return self.dispatch(
                    aten.div.Scalar, (args[0], 1 - args[1]), {}, given
                ), mask.fill_(1)
            is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name
            with Unseen():  # A weight that is being drawn needs no shadow yet.
                is_plain = is_random and not any(map(self.shadows.find, filter(has_floats, given)))
            result = op(*args, **kwargs) if is_plain else super().dispatch(op, args, kwargs, given)
        if is_random and self.places.names:
            with Unseen():
                self.remarks.draws.setdefault(
                    self.places.now(), _digest(tensors_in(result)[0].double())
                )
        if op is aten.lift_fresh.default and self.numbers and result.dtype == torch.float32:
            self._restore(result)
        if "empty" in name and result.layout == torch.strided and has_floats(result):
            result.untyped_storage().fill_(0xFF)  # NaN, so that reading it early always shows.
            self.likened = args[0] if name == "empty_like" else None
        return result

    def _restore(self, x: torch.Tensor) -> None:
        """What `item` gave, after a constructor such as `FloatTensor` has rounded it."""
        with Unseen():
            if x.numel() <= 64 and x.is_cpu:
                true = {float(np.float32(each)): each for each in self.numbers}
                wide = x.new_tensor(
                    [true.get(y, y) for y in x.flatten().tolist()], dtype=torch.float64
                )
                if not torch.equal(wide, x.flatten().double()):
                    self.fill(x, wide)

    def _note_mask(self, x: torch.Tensor, mask: torch.Tensor) -> None:
        """Ranks cannot be expected to draw the dense run's mask, so dropout keeps everything."""
        with Unseen():
            wide = self.true(x)
            if wide.numel() and wide.min() != wide.max():
                self.remarks.masks[_digest(wide)].append((_digest(mask != 0), self.places.now()))

    def _compute(self, call: Call, written: list[torch.Tensor]) -> None:
        super()._compute(call, written)
        if len(self.wheres) < len(self.tape.steps):
            self._note_step(call)

    def _note_step(self, call: Call) -> None:
        step = self.tape.steps[-1]
        self.wheres.append(self.places.now())
        if step.dtype.itemsize > 1:  # A noisy replay must show what a near tie can change.
            step.decided = {}
        if step.dtype == torch.float16 and call.name not in kinds.ADDITIONS:
            for real, place in zip(call.results, step.writes, strict=True):
                if place and not self.remarks.overflow and (over := real.isinf()).any():
                    wide = place.read(self.shadows.values)[over].abs()
                    if (wide < MASK).any() and not (
                        step.kind is kinds.Kind.MOVE
                        and step.reads
                        and step.reads[0].dtype == step.dtype
                    ):
                        self.remarks.overflow = calls.label(call.op), self.wheres[-1]

    def _number(self, x: torch.Tensor, real: Any) -> Any:
        number = super()._number(x, real)
        if isinstance(number, float):
            self.numbers[number] = self.result(x.reshape(()))
        return number

    def true(self, x: torch.Tensor) -> torch.Tensor:
        with Unseen():
            return self.shadows.operand(x).read(self.shadows.values) if has_floats(x) else x

    def fill(self, x: torch.Tensor, value: torch.Tensor) -> None:
        """Writes values in f64, behind autograd's back. The tape keeps them, so nobody else may."""
        with Unseen(), torch._C._AutoDispatchBelowADInplaceOrView():
            shadows, value = self.shadows, value.view(x.shape)
            is_all = x.numel() * x.itemsize == x.untyped_storage().nbytes()
            target = Place.of(x, shadows.find(x) or shadows.bind(x, is_new=is_all))
            row = as_reals(value).view(-1)
            source = Place(
                Slot(row.dtype, len(row), row), value.shape, value.stride(), 0, value.dtype
            )
            target.stored(shadows.values.own(target.slot)).copy_(target.signed(value))
            calls.as_stored(x).copy_(target.signed(value))
            call = Call(aten.clone.default, "clone", {"self": source}, [x], "cpu")
            target.slot.writer, target.slot.is_exact = len(self.tape.steps), False
            self.tape.steps.append(shadows.step(call, {"self": source}, [target]))
            self._note_step(call)

    def outgoing(self, x: torch.Tensor, channel: str) -> torch.Tensor:
        """[elements], or [elements, 2] for complex numbers and for bytes with what they carry."""
        with Unseen(), torch._C._AutoDispatchBelowADInplaceOrView():
            if is_bytes(x):
                return torch.stack([x.double(), self.shadows.by_byte(x)], -1).view(-1, 2)
            if has_floats(x) and x.numel():
                place = self.shadows.operand(x)
                self.sent[len(self.tape.steps)].append((channel, place))
                x = place.read(self.shadows.values)
            elif x.is_floating_point():
                x = x.double()
            return as_reals(x.reshape(-1))

    def incoming(
        self, x: torch.Tensor, value: torch.Tensor, origin: tuple[str, tuple[int, ...], Collective]
    ) -> None:
        with Unseen(), torch._C._AutoDispatchBelowADInplaceOrView():
            if is_bytes(x):
                x.copy_(value[:, 0].reshape(x.shape))
                if not value[:, 1].isnan().all() or self.shadows.rounded(x):
                    self.shadows.by_byte(x).copy_(value[:, 1].reshape(x.shape))
                self.shadows.forget(x.untyped_storage())
            elif has_floats(x) and x.numel():
                self.received[len(self.tape.steps)] = origin
                self.fill(x, torch.view_as_complex(value) if x.is_complex() else value)
            else:
                x.copy_(value.view(x.shape))
