"""torch.distributed on goldshard's communicator.

A call sends at once, and its results arrive when it is waited for, so code that reads them early
fails on every run. Floats travel as their f64 shadows.
"""

import inspect
import operator
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from goldshard import _core
from goldshard._arrays import OUR_NAMES, to_tensor, to_torch
from goldshard.torch.calls import has_floats
from goldshard.torch.modes import Unseen
from goldshard.torch.sharding.recording import Collective, Recording
from goldshard.torch.tape import as_reals

BACKEND = "goldshard"
FOLDS = {"MIN": torch.minimum, "MAX": torch.maximum, "PRODUCT": operator.mul}
FOLDS |= {"BAND": operator.and_, "BOR": operator.or_, "BXOR": operator.xor}
Tensors = Sequence[torch.Tensor]
Outs = list[tuple[torch.Tensor, Sequence[int]]]


def _dtype(x: torch.Tensor) -> str:
    name = str(x.dtype).removeprefix("torch.")
    return OUR_NAMES.get(name, name)


def _op(options: Any) -> Any:
    op = getattr(options, "reduceOp", options) or dist.ReduceOp.SUM
    return op if type(op) is dist.ReduceOp else dist.ReduceOp(op)


def _ready(x: Any) -> Any:
    return x.wait() if isinstance(x, AsyncCollectiveTensor) else x


def _fold(parts: Tensors, op: Any, recording: Recording) -> torch.Tensor:
    name = op.op.name
    total = reduce(FOLDS.get(name, operator.iadd), parts)  # What has arrived is this rank's alone.
    if name == "AVG":
        return total.div_(len(parts)) if total.is_floating_point() else total // len(parts)
    if name == "PREMUL_SUM":
        return total * (recording.true(op.factor) if torch.is_tensor(op.factor) else op.factor)
    return total


@dataclass
class Rank:
    """What the groups of one process share. `stop` is given a cause, a call and a message."""

    number: int
    endpoint: _core.Endpoint
    recording: Recording
    stop: Callable[[str, Collective, str], NoReturn]
    pending: list["Transfer"] = field(default_factory=list)

    def finish(self) -> None:
        """Calls that nobody has waited for must meet too, but they deliver nothing."""
        for transfer in self.pending[:]:
            transfer.meet()


@dataclass(eq=False)
class Transfer:
    """One tensor's part in a call. Each of `outs` gets the values of the members beside it."""

    rank: Rank
    call: _core.PendingCall
    channel: str
    collective: Collective
    queue: str  # Transfers of one queue end in their order.
    outs: Outs
    op: Any  # Those values are joined unless it reduces them.
    sent: list[tuple[torch.Tensor, _core.Tensor]]  # Its inputs, each with what it held.

    def check_inputs(self) -> None:
        """A real backend may read them at any time until the call is waited for."""
        recording = self.rank.recording
        for x, then in self.sent:
            slot = has_floats(x) and recording.shadows.find(x)
            if slot and slot.writer >= self.collective.step:
                now = as_reals(recording.true(x).reshape(-1))
                if not now.isclose(to_torch(then, copy=False), 0, 0, True).all():
                    text = (
                        f"rank {self.rank.number} changes the input of this {self.collective.name}"
                    )
                    line = recording.wheres[slot.writer].line
                    self.rank.stop(
                        "overwrite", self.collective, f"{text} at {line}, before it waits for it."
                    )

    def meet(self) -> list[_core.Tensor]:
        self.rank.pending.remove(self)
        try:
            return self.call.wait(self.rank.endpoint)
        except _core.Error as error:
            cause = "mismatch" if isinstance(error, _core.InputError) else "deadlock"
            self.rank.stop(cause, self.collective, str(error))

    def complete(self) -> None:
        pending, recording = self.rank.pending, self.rank.recording
        while self in pending:
            first = next(each for each in pending if each.queue == self.queue)
            with Unseen(), recording.lock:
                first.check_inputs()
                first.deliver([to_torch(x, copy=False) for x in first.meet()])

    def deliver(self, given: Tensors) -> None:
        recording, members = self.rank.recording, self.collective.members
        for out, sources in self.outs:
            parts = [given[i] for i in sources]
            if out.is_floating_point() and not recording.remarks.has_shared:
                differ = any(not torch.equal(x, given[0]) for x in given[1:])
                recording.remarks.has_shared = differ and "broadcast" not in self.collective.name
            if self.op is not None and out.dtype == torch.uint8:
                parts = [x.nan_to_num().to(torch.uint8) for x in parts]
            senders = tuple(members[i] for i in sources)
            room = out.numel() / (len(parts) if self.op is None else 1)
            for sender, x in zip(senders, parts, strict=True):
                if len(x) != room:
                    text = f"has room for {room:.15g} elements, but rank {sender} sent it {len(x)}"
                    text = f"in {self.collective.name}, rank {self.rank.number} {text}"
                    self.rank.stop("mismatch", self.collective, text)
            if self.op is None:
                value = torch.cat(parts) if len(parts) > 1 else parts[0]
            else:
                value = _fold(parts, self.op, recording)
            recording.incoming(out, value, (self.channel, senders, self.collective))


class Work(dist.Work):  # type: ignore[misc]
    def __init__(self, transfers: Sequence[Transfer], outs: Tensors) -> None:
        super().__init__()
        self.transfers, self.outs = transfers, list(outs)

    def wait(self, timeout: object = None) -> bool:
        for transfer in self.transfers:
            transfer.complete()
        return True

    is_completed = is_success = block_current_stream = synchronize = wait

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.outs

    def get_future(self) -> Any:
        future = torch.futures.Future()
        future.set_result(self.result())
        return future


class Group(dist.ProcessGroup):  # type: ignore[misc]
    supports_coalescing = supports_time_estimate = False
    supports_splitting, _device_types = True, (torch.device("cpu"),)

    def __init__(self, rank: Rank, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)
        self.own, self.index, self.id = rank, options.group_rank, options.group_id
        self.store = options.store
        self.all = range(options.group_size)
        self.members = tuple(options.global_ranks_in_group or self.all)
        self.counts: Counter[str] = Counter()

    def getBackendName(self) -> str:
        return BACKEND

    def _get_backend(self, device: object) -> "Group":
        return self

    @property
    def group_name(self) -> str:
        return str(self.id)

    def get_group_store(self) -> Any:
        return self.store

    def split_group(self, ranks: list[int], group_name: str, **_: Any) -> "Group | None":
        if self.index not in ranks:
            return None
        options = SimpleNamespace(
            group_rank=ranks.index(self.index),
            group_size=len(ranks),
            group_id=group_name,
            global_ranks_in_group=[self._member(i) for i in ranks],
            store=self.store,
        )
        return Group(self.own, options)

    def _member(self, index: int) -> int:
        if index not in self.all:
            raise _core.InputError(f"a group of {len(self.all)} ranks has no rank {index}")
        return int(self.members[index])

    def _one_each(self, tensors: Sequence[Any]) -> Sequence[Any]:
        if len(tensors) != len(self.all):
            raise _core.InputError(f"{len(tensors)} tensors were given for {len(self.all)} ranks")
        return tensors

    def _begin(
        self,
        name: str,
        like: torch.Tensor | None,
        to_each: Sequence[torch.Tensor | None],
        outs: Outs,
        op: Any = None,
        pair: tuple[int, int, int] | None = None,
    ) -> Transfer:
        """All must be `like` it, in size too unless the name ends in "*". A `pair` is a sender, a
        receiver and a tag."""
        dtypes = {_dtype(x) for x in (*to_each, *(x for x, _ in outs)) if x is not None}
        if len(dtypes) > 1:
            raise _core.InputError(f"{name.rstrip('*')} takes one dtype, not {sorted(dtypes)}")
        rank, recording = self.own, self.own.recording
        members = tuple(self.members[i] for i in pair[:2]) if pair else self.members
        queue = f"{self.id} {self.members} {pair}"
        self.counts[queue] += 1
        channel = f"{queue} {self.counts[queue]}"
        ready, outs = {id(x): _ready(x) for x in to_each}, [(_ready(x), at) for x, at in outs]
        with Unseen(), recording.lock:
            # As on one stream, a call sees what its group's earlier ones write.
            storages = {x.untyped_storage() for x in ready.values() if x is not None}
            for earlier in [each for each in rank.pending if each.queue == queue]:
                if any(x.untyped_storage() in storages for x, _ in earlier.outs):
                    earlier.complete()
            dtype = "" if like is None else _dtype(like)
            size = "" if like is None or name.endswith("*") else f"[{like.numel()}]"
            name = name.removesuffix("*") + ("" if op is None else f" ({op.op.name.lower()})")
            where = recording.places.now()
            collective = Collective(name, members, dtype, where, len(recording.tape.steps))
            recording.remarks.collectives.append(collective)
            call = _core.PendingCall(
                channel,
                str(list(self.members)),
                members,
                self.counts[queue],
                name,
                dtype + size,
                where.line or "the end, where returned DTensors are gathered",
            )
            sent = {
                key: to_tensor(
                    torch.empty(0, device="cpu") if x is None else recording.outgoing(x, channel)
                )
                for key, x in ready.items()
            }
            call.begin(rank.endpoint, [sent[id(x)] for x in to_each])
        inputs = [(x, sent[key]) for key, x in ready.items() if x is not None and x.numel()]
        rank.pending.append(Transfer(rank, call, channel, collective, queue, outs, op, inputs))
        return rank.pending[-1]

    def _to_all(
        self, name: str, ins: Tensors, outs: Tensors, sources: Sequence[int], op: Any = None
    ) -> Work:
        transfers = [
            self._begin(name, x, [x] * len(self.all), [(out, sources)] if sources else [], op)
            for x, out in zip(ins, outs, strict=True)
        ]
        return Work(transfers, outs)

    def _rows(self, x: torch.Tensor, sizes: Sequence[int] = ()) -> Tensors:
        """A view for each member."""
        if not sizes and len(x) % len(self.all):
            raise _core.InputError(f"cannot split {len(x)} rows evenly over {len(self.all)} ranks")
        x = _ready(x)
        with Unseen(), torch.no_grad():
            return list(x.split(list(sizes or [len(x) // len(self.all)] * len(self.all))))

    def _each(self, outs: Tensors) -> Outs:
        return [(x, [i]) for i, x in enumerate(self._one_each(outs))] if outs else []

    def barrier(self, opts: Any = None) -> Work:
        return Work([self._begin("barrier", None, [None] * len(self.all), [])], [])

    def monitored_barrier(self, *_: Any, **__: Any) -> None:
        self.barrier().wait()

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensors = [tensors] if torch.is_tensor(tensors) else tensors
        return self._to_all("all_reduce", tensors, tensors, self.all, _op(opts))

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        sources = self.all if self.index == opts.rootRank else ()
        name = f"reduce to {self._member(opts.rootRank)}"
        return self._to_all(name, tensors, tensors, sources, _op(opts))

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        is_root, name = self.index == opts.rootRank, f"broadcast from {self._member(opts.rootRank)}"
        transfers = [
            self._begin(
                name,
                x,
                [x if is_root else None] * len(self.all),
                [] if is_root else [(x, [opts.rootRank])],
            )
            for x in tensors
        ]
        return Work(transfers, tensors)

    def allgather(self, outs: Sequence[Tensors], ins: Tensors, opts: Any = None) -> Work:
        transfers = [
            self._begin("all_gather*", x, [x] * len(self.all), self._each(out))
            for out, x in zip(outs, ins, strict=True)
        ]
        return Work(transfers, [x for out in outs for x in out])

    def allgather_coalesced(self, outs: Sequence[Tensors], ins: Tensors, opts: Any = None) -> Work:
        return self.allgather(list(zip(*outs, strict=True)), ins)

    def all_gather_single_coalesced(self, outs: Tensors, ins: Tensors, opts: Any = None) -> Work:
        return self._to_all("all_gather", ins, outs, self.all)

    def all_gather_single(self, out: torch.Tensor, x: torch.Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([out], [x])

    def _gather(self, outs: Outs, x: torch.Tensor, root: int) -> Work:
        to_each = [x if i == root else None for i in self.all]
        transfer = self._begin(f"gather to {self._member(root)}", x, to_each, outs)
        return Work([transfer], [out for out, _ in outs])

    def gather(self, outs: Sequence[Tensors], ins: Tensors, opts: Any) -> Work:
        return self._gather(self._each(outs[0] if outs else []), ins[0], opts.rootRank)

    def gather_single(self, out: torch.Tensor, x: torch.Tensor, opts: Any) -> Work:
        return self._gather(
            [(out, self.all)] if self.index == opts.rootRank else [], x, opts.rootRank
        )

    def scatter(self, outs: Tensors, ins: Sequence[Tensors], opts: Any) -> Work:
        root = opts.rootRank
        to_each = self._one_each(ins[0]) if self.index == root else [None] * len(self.all)
        name = f"scatter from {self._member(root)}*"
        return Work([self._begin(name, outs[0], to_each, [(outs[0], [root])])], outs)

    def reduce_scatter(self, outs: Tensors, ins: Sequence[Tensors], opts: Any = None) -> Work:
        transfers = [
            self._begin("reduce_scatter", parts[0], parts, [(out, self.all)], _op(opts))
            for out, parts in zip(outs, map(self._one_each, ins), strict=True)
        ]
        return Work(transfers, outs)

    def reduce_scatter_single_coalesced(
        self, outs: Tensors, ins: Tensors, opts: Any = None
    ) -> Work:
        return self.reduce_scatter(outs, [self._rows(x.reshape(-1)) for x in ins], opts)

    def reduce_scatter_single(self, out: torch.Tensor, x: torch.Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([out], [x], opts)

    def alltoall(self, outs: Tensors, ins: Tensors, opts: Any = None) -> Work:
        return Work(
            [self._begin("all_to_all*", ins[0], self._one_each(ins), self._each(outs))], outs
        )

    def all_to_all_single(
        self, out: torch.Tensor, x: torch.Tensor, out_sizes: Any, sizes: Any, opts: Any = None
    ) -> Work:
        work = self.alltoall(self._rows(out, out_sizes), self._rows(x, sizes))
        return Work(work.transfers, [out])

    def _between(self, x: torch.Tensor, pair: tuple[int, int, int], sends: bool) -> Work:
        if pair[0] == pair[1]:
            raise _core.InputError(f"rank {self.own.number} cannot send to itself")
        name = f"send from {self._member(pair[0])} to {self._member(pair[1])}"
        to_each, outs = [None, x if sends else None], [] if sends else [(x, [0])]
        return Work([self._begin(name, x, to_each, list(outs), pair=pair)], [x])

    def send(self, tensors: Tensors, to: int, tag: int = 0) -> Work:
        return self._between(tensors[0], (self.index, to, tag), True)

    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> Work:
        return self._between(tensors[0], (source, self.index, tag), False)

    def recv_anysource(self, *_: Any) -> NoReturn:
        raise _core.InputError("a receive from any rank depends on timing; name its source")

    def _start_coalescing(self, device: object) -> None:
        self.earlier = self.own.pending[:]

    def _end_coalescing(self, device: object) -> Work:
        return Work([each for each in self.own.pending if each not in self.earlier], [])

    allreduce_coalesced = allreduce
    # Their names in earlier versions of PyTorch.
    _allgather_base, allgather_into_tensor_coalesced = (
        all_gather_single,
        all_gather_single_coalesced,
    )
    _reduce_scatter_base, alltoall_base = reduce_scatter_single, all_to_all_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced


def join(rank: Rank, size: int) -> None:
    """Initializes torch.distributed. Whatever backend the code then asks for, it gets this one."""
    number = str(rank.number)
    os.environ.update(
        RANK=number, LOCAL_RANK=number, WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size)
    )
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="0")
    dist.Backend.register_backend(
        BACKEND, lambda options, _: Group(rank, options), extended_api=True, devices=["cpu"]
    )
    c10d._maybe_attach_flight_recorder = lambda *_, **__: None  # It takes only groups of C++.
    make = c10d._new_process_group_helper
    c10d._new_process_group_helper = lambda *args, **kwargs: make(
        *args[:3], dist.Backend(BACKEND), *args[4:], **kwargs | {"device_id": None}
    )
    dist.init_process_group(BACKEND, rank=rank.number, world_size=size, store=dist.HashStore())
    # The functions themselves change, since the user's module may have imported them by name.
    for function in dist.init_process_group, dist.destroy_process_group:
        inspect.unwrap(function).__code__ = (lambda *_, **__: None).__code__
