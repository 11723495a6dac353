"""torch.distributed within `check_sharding`."""

import os
import re
import sys
import time
from datetime import timedelta
from functools import partial, reduce

import goldshard
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from goldshard.torch import check_sharding
from torch.distributed import ReduceOp, destroy_process_group, init_process_group
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import (
    context_parallel_unshard,
    set_rotate_method,
)

RANKS = 3  # Each tensor has 6 rows, so a rank's share is 2.
ALL = range(RANKS)


def given(rank, dtype=torch.float32, columns=2):
    """Floats have more digits than their dtype holds, so that a lost f64 shadow shows."""
    random = torch.Generator().manual_seed(rank)
    whole = torch.randint(1, 200, (6, columns), generator=random)
    if dtype.is_complex:
        return torch.complex(whole / 70, 9 / whole)
    if dtype == torch.bool:
        return whole % 3 == 0
    return whole.to(dtype) / 70 if dtype.is_floating_point else whole.to(dtype)


def strided(x):
    return torch.stack([x.T, x.T], -1)[..., 0].T


def share(x, rank):
    return x[2 * rank : 2 * rank + 2]


def total(xs):
    return reduce(torch.add, xs)


def check(sharded, expected):
    """`sharded(rank)` and `expected(rank)` yield the same names, each with a value."""

    def results(function, ranks):
        return {f"{name} on {rank}": x for rank in ranks for name, x in function(rank)}

    return check_sharding(
        lambda: results(expected, ALL), lambda: results(sharded, [dist.get_rank()]), RANKS
    )


def collectives(rank, make, is_async):
    """`make(rows)` is a tensor to write to, and `make()` is this rank's own."""

    def call(name, out, *args, **options):
        work = getattr(dist, name)(out, *args, **options, async_op=is_async)
        assert not is_async or work.wait()
        return name, torch.cat(out) if isinstance(out, list) else out

    def room(rows):
        return [make(rows) for _ in ALL]

    x, shares = make(), list(make().chunk(RANKS))
    yield call("all_reduce", make())
    yield call("reduce", make(), 1)
    yield call("broadcast", make(), 2)
    yield call("all_gather", room(6), x)
    yield call("all_gather_single", make(18), x)
    yield call("scatter", make(2), shares if rank == 1 else None, 1)
    yield call("reduce_scatter", make(2), shares)
    yield call("reduce_scatter_single", make(2), x)
    yield call("all_to_all", room(2), shares)
    yield call("all_to_all_single", make(6), x)
    yield "uneven", call("all_to_all_single", make(6 * rank), x, [2 * rank] * RANKS, [0, 2, 4])[1]
    outs, out = (room(6), make(18)) if rank == 2 else (None, None)
    dist.gather(x, outs, 2)
    dist.gather_single(x, out, 2)
    yield "gather", outs and torch.cat(outs)
    yield "gather_single", out
    before, after = (rank - 1) % RANKS, (rank + 1) % RANKS
    ring = [dist.P2POp(dist.isend, x, after), dist.P2POp(dist.irecv, out := make(6), before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    yield "ring", out
    yield "input", x


def their_results(rank, xs):
    shares = [share(x, rank) for x in xs]
    yield "all_reduce", total(xs)
    yield "reduce", total(xs) if rank == 1 else xs[rank]
    yield "broadcast", xs[2]
    yield "scatter", shares[1]
    for suffix in "", "_single":
        yield f"all_gather{suffix}", torch.cat(xs)
        yield f"reduce_scatter{suffix}", total(shares)
        yield f"all_to_all{suffix}", torch.cat(shares)
        yield f"gather{suffix}", torch.cat(xs) if rank == 2 else None
    yield "uneven", torch.cat([x.split([0, 2, 4])[rank] for x in xs])
    yield "ring", xs[rank - 1]
    yield "input", xs[rank]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64", "int64", "uint8", "bool"])
def test_each_collective_moves_dense_strided_and_empty_tensors(dtype):
    dtype = getattr(torch, dtype)
    layouts = {"dense": (2, torch.clone), "strided": (2, strided), "empty": (0, torch.clone)}

    def sharded(rank):
        for layout, (columns, lay_out) in layouts.items():

            def make(rows=None, columns=columns, lay_out=lay_out):
                x = given(rank, dtype, columns)
                return lay_out(x if rows is None else x.new_zeros(rows, columns))

            for name, x in collectives(rank, make, is_async=layout == "strided"):
                yield f"{layout} {name}", x

    def expected(rank):
        for layout, (columns, _) in layouts.items():
            for name, x in their_results(rank, [given(i, dtype, columns) for i in ALL]):
                yield f"{layout} {name}", x

    report = check(sharded, expected)
    assert report.passed, report


def test_each_way_to_reduce():
    folds = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.min, "MAX": torch.max}
    bitwise = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
    cases = [(name, torch.float16) for name in folds]
    cases += [(name, x) for name in folds | bitwise for x in (torch.int32, torch.uint8, torch.bool)]

    def sharded(rank):
        def reduced(op, dtype=torch.float32):
            dist.all_reduce(x := given(rank, dtype), op)
            return x

        for name, dtype in cases:
            yield f"{name} {dtype}", reduced(getattr(ReduceOp, name), dtype)
        yield "mean", reduced(ReduceOp.AVG)
        yield "integer mean", reduced(ReduceOp.AVG, torch.int64)
        yield "scaled", reduced(dist._make_nccl_premul_sum(0.1))
        yield "scaled by a tensor", reduced(dist._make_nccl_premul_sum(torch.tensor([0.1])))

    def expected(rank):
        for name, dtype in cases:
            yield f"{name} {dtype}", reduce((folds | bitwise)[name], [given(i, dtype) for i in ALL])
        yield "mean", total(map(given, ALL)) / RANKS
        yield "integer mean", total(given(i, torch.int64) for i in ALL) // RANKS
        for name in "scaled", "scaled by a tensor":
            yield name, total(map(given, ALL)) * 0.1

    report = check(sharded, expected)
    assert report.passed, report


@pytest.mark.filterwarnings("ignore")  # Some of these calls are deprecated.
def test_coalesced_calls():
    def sharded(rank):
        def pair():
            return [given(rank), given(rank)[:3] * 2]

        dist.all_reduce_coalesced(outs := pair())
        yield "all_reduce_coalesced", torch.cat(outs)
        dist.all_gather_coalesced(outs := [pair() for _ in ALL], pair())
        yield "all_gather_coalesced", torch.cat([x for each in outs for x in each])
        with dist._coalescing_manager():
            for x in (outs := pair()):
                dist.all_reduce(x)
        yield "all_reduce", torch.cat(outs)
        with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as calls:
            for out, x in zip(outs := [torch.empty(18, 2), torch.empty(9, 2)], pair(), strict=True):
                dist.all_gather_single(out, x)
        calls.wait()
        yield "all_gather", torch.cat(outs)
        with dist._coalescing_manager():
            for out, x in zip(outs := [torch.empty(2, 2), torch.empty(1, 2)], pair(), strict=True):
                dist.reduce_scatter_single(out, x)
        yield "reduce_scatter", torch.cat(outs)
        yield (
            "functional",
            torch.cat(functional.all_reduce_coalesced(pair(), "sum", dist.group.WORLD)),
        )

    def expected(rank):
        xs, ys = [given(i) for i in ALL], [given(i)[:3] * 2 for i in ALL]
        for name in "all_reduce_coalesced", "all_reduce", "functional":
            yield name, torch.cat([total(xs), total(ys)])
        yield "all_gather_coalesced", torch.cat([x for i in ALL for x in (xs[i], ys[i])])
        yield "all_gather", torch.cat(xs + ys)
        yield "reduce_scatter", torch.cat([share(total(xs), rank), total(ys)[rank, None]])

    report = check(sharded, expected)
    assert report.passed, report


@pytest.mark.filterwarnings("ignore")
def test_functional_collectives_and_their_gradients():
    def uneven(x, group):
        return functional.all_to_all_single(x, [2 * dist.get_rank()] * RANKS, [0, 2, 4], group)

    def summed(xs, rank):
        return total(xs)

    def gathered(xs, rank):
        return torch.cat(xs)

    def scattered(xs, rank):
        return share(total(xs), rank)

    cases = {
        "all_reduce": (partial(functional.all_reduce, reduceOp="sum"), summed),
        "all_gather": (
            partial(functional.all_gather_tensor, gather_dim=1),
            lambda xs, _: torch.cat(xs, 1),
        ),
        "reduce_scatter": (
            partial(functional.reduce_scatter_tensor, reduceOp="sum", scatter_dim=0),
            scattered,
        ),
        "all_to_all": (uneven, lambda xs, rank: torch.cat([x.split([0, 2, 4])[rank] for x in xs])),
        "nn.all_reduce": (differentiable.all_reduce, summed),
        "nn.all_gather": (lambda x, group: torch.cat(differentiable.all_gather(x)), gathered),
        "nn.broadcast": (partial(differentiable.broadcast, src=1), lambda xs, _: xs[1]),
    }

    def sharded(rank):
        for name, (call, _) in cases.items():
            y = call(x := given(rank).requires_grad_(), group=dist.group.WORLD)
            (y + rank).sin().sum().backward()
            yield from {name: y, f"{name} gradient": x.grad}.items()

    def expected(rank):
        for name, (_, formula) in cases.items():
            xs = [given(i).requires_grad_() for i in ALL]
            sum((formula(xs, i) + i).sin().sum() for i in ALL).backward()
            yield from {name: formula(xs, rank), f"{name} gradient": xs[rank].grad}.items()

    report = check(sharded, expected)
    assert report.passed, report


@pytest.mark.filterwarnings("ignore")
def test_attention_on_dtensors_by_heads_and_in_a_ring():
    def inputs():
        torch.manual_seed(0)
        return [torch.randn(1, heads, 8, 4) for heads in (4, 2, 2)]

    def step(name, *xs):
        xs = [x.detach().requires_grad_() for x in xs]
        y = torch.nn.functional.scaled_dot_product_attention(
            *xs, is_causal=True, enable_gqa=True, scale=0.3
        )
        y.sin().sum().backward()
        return {name: y} | {f"{name} {i}": x.grad for i, x in enumerate(xs)}

    def sharded():
        mesh = dist.init_device_mesh("cpu", (2,))
        results = step("heads", *(distribute_tensor(x, mesh, [Shard(1)]) for x in inputs()))
        for method in "allgather", "alltoall":
            set_rotate_method(method)
            with context_parallel(mesh, buffers=(xs := inputs()), buffer_seq_dims=[2] * 3):
                own = step(method, *xs)
            whole = context_parallel_unshard(mesh, list(own.values()), [2] * 4)
            results |= zip(own, whole, strict=True)
        return results

    report = check_sharding(
        lambda: (
            step("heads", *inputs()) | step("allgather", *inputs()) | step("alltoall", *inputs())
        ),
        sharded,
    )
    assert report.passed, report


def passes(function, ranks=RANKS):
    """For a function that asserts on its own."""

    def sharded():
        function(dist.get_rank())
        return one()

    report = check_sharding(one, sharded, ranks)
    assert report.passed, report


def one():
    return {"x": torch.ones(2)}


def test_objects():
    def sharded(rank):
        own, every = {"rank": "x" * rank}, [{"rank": "x" * i} for i in ALL]
        dist.all_gather_object(got := [None] * RANKS, own)
        assert got == every
        dist.gather_object(own, got := [None] * RANKS if rank == 1 else None, 1)
        assert got == (every if rank == 1 else None)
        dist.broadcast_object_list(got := [own, rank], 2)
        assert got == [every[2], 2]
        dist.scatter_object_list(got := [None], every if rank == 0 else None)
        assert got == [own]
        if rank == 0:
            dist.send_object_list([bytes(range(256)) * 5000], 2)  # More than a ring holds.
        elif rank == 2:
            dist.recv_object_list(got, 0)
            assert got == [bytes(range(256)) * 5000]

    passes(sharded)


@pytest.mark.filterwarnings("ignore:Running all_reduce on global rank")
def test_subgroups_number_their_members_and_leave_others_alone():
    def sharded(rank):
        def gathered(group):
            out = torch.zeros(dist.get_world_size(group))
            dist.all_gather_single(out, torch.tensor([float(rank)]), group)
            return out.tolist()

        ends, x = dist.new_group([0, 3]), torch.tensor([rank + 1.0])
        dist.all_reduce(x, group=ends)
        assert (x.item(), dist.get_rank(ends)) == [(5, 0), (2, -1), (3, -1), (5, 1)][rank]
        odd, x = dist.new_group([1, 3]), torch.tensor([rank])
        if rank % 2:
            dist.broadcast(x, 3, odd)
            assert x == 3
            (dist.send if rank == 3 else dist.recv)(x := torch.tensor([rank]), 4 - rank, odd)
            assert x == 3
        mesh = dist.init_device_mesh("cpu", (2, 2))
        assert gathered(mesh.get_group(0)) == [rank % 2, rank % 2 + 2]
        assert gathered(dist.new_subgroups(2)[0]) == [rank // 2 * 2, rank // 2 * 2 + 1]
        assert gathered(dist.new_group([rank], use_local_synchronization=True)) == [rank]
        assert gathered(dist.new_group([2, 0, 3, 1], sort_ranks=False)) == [2, 0, 3, 1]
        split = dist.split_group(split_ranks=[[0, 1, 3]])
        assert split == dist.GroupMember.NON_GROUP_MEMBER or gathered(split) == [0, 1, 3]
        dist.barrier()
        dist.monitored_barrier()

    passes(sharded, 4)


def test_asynchronous_calls_are_matched_by_order_and_tag():
    def sharded(rank):
        x, y = torch.tensor([rank + 1.0]), torch.tensor([rank + 10.0])
        first, second = dist.all_reduce(x, async_op=True), dist.all_reduce(y, async_op=True)
        again = dist.all_reduce(x, async_op=True)  # It sees the first one's sum.
        for work in (again, second, first)[:: 1 if rank else -1]:
            work.wait()
        assert (x, y) == (6, 21)
        assert dist.all_reduce(y, async_op=True).get_future().wait()[0] == 42
        if rank == 0:
            for tag in 1, 2, 2:
                dist.isend(x.add_(1), 1, tag=tag)  # Nobody waits for these.
        else:
            got = torch.zeros(3)
            for work in [dist.irecv(got[i], 0, tag=tag) for i, tag in enumerate([2, 1, 2])]:
                while not work.is_completed():
                    pass
            assert got.tolist() == [8, 7, 9]

    passes(sharded, 2)


def test_code_may_set_up_torch_distributed_for_gpus_by_itself():
    def sharded(rank):
        assert [os.environ[x] for x in ("RANK", "LOCAL_RANK", "WORLD_SIZE")] == [f"{rank}"] * 2 + [
            "2"
        ]
        gpu = torch.device("cuda", rank)
        dist.init_process_group("nccl", device_id=gpu)
        dist.destroy_process_group()
        init_process_group(backend="nccl")  # These names were bound before the ranks began.
        dist.set_timeout(timedelta(seconds=1))
        for backend, device in ("nccl", gpu), ("gloo", None), ("cpu:gloo,cuda:nccl", None):
            group = dist.new_group(backend=backend, device_id=device)
            dist.all_reduce(x := torch.ones(1, device=gpu), group=group)
            assert x == 2
            dist.barrier(group, device_ids=[rank])
            dist.destroy_process_group(group)
        destroy_process_group()
        assert torch.compile(lambda: torch.ones(1, device=torch.cuda.current_device()))() == 1

    passes(sharded, 2)
    assert not dist.is_initialized()


@pytest.mark.parametrize("call", ["all_reduce", "all_gather", "irecv"])
def test_a_result_that_is_read_before_its_wait_is_wrong(call):
    def sharded(rank):
        x, out = given(rank), torch.empty(18, 2)
        if call == "all_reduce":
            work = dist.all_reduce(out := x, async_op=True)
        elif call == "all_gather":
            work = dist.all_gather_single(out, x, async_op=True)
        else:
            dist.isend(x, (rank + 1) % RANKS)
            work = dist.irecv(out := out[:6], (rank - 1) % RANKS)
        time.sleep(0.05)
        yield "early", out * 2
        work.wait()
        yield "late", out * 2

    def expected(rank):
        xs = [given(i) for i in ALL]
        x = {"all_reduce": total(xs), "all_gather": torch.cat(xs), "irecv": xs[rank - 1]}[call]
        yield from {"early": x * 2, "late": x * 2}.items()

    report = check(sharded, expected)
    assert report.status == "fail", report
    assert list(report.wrong) == [f"early on {rank}" for rank in ALL]


def crossed(rank, x):
    first, second = dist.new_group(), dist.new_group()
    return partial(dist.all_reduce, x, group=second if rank else first)


# For each: a rank's call, the cause, and what the report says.
STUCK = {
    "both send": (lambda rank, x: partial(dist.send, x, 1 - rank), "deadlock", "from 1 to 0"),
    "crossed groups": (crossed, "deadlock", "rank 1 waits for rank 0"),
    "name": (
        lambda rank, x: dist.barrier if rank else partial(dist.all_reduce, x),
        "mismatch",
        "rank 1 called barrier",
    ),
    "dtype": (
        lambda rank, x: partial(dist.all_reduce, x.half() if rank else x),
        "mismatch",
        r"f32\[4\].*f16\[4\]",
    ),
    "size": (lambda rank, x: partial(dist.all_reduce, x[rank:]), "mismatch", r"f32\[4\].*f32\[3\]"),
    "op": (
        lambda rank, x: partial(dist.all_reduce, x, ReduceOp.MAX if rank else ReduceOp.SUM),
        "mismatch",
        "sum.*max",
    ),
    "root": (lambda rank, x: partial(dist.broadcast, x, rank), "mismatch", "from 0.*from 1"),
    "size of a message": (
        lambda rank, x: partial(dist.recv if rank else dist.send, x[rank:], 1 - rank),
        "mismatch",
        r"f32\[4\].*f32\[3\]",
    ),
    "never waited for": (
        lambda rank, x: partial(dist.all_reduce, x[rank:], async_op=True),
        "mismatch",
        r"f32\[4\].*f32\[3\]",
    ),
}


@pytest.mark.parametrize("name", STUCK)
def test_ranks_that_cannot_go_on_are_reported_at_once_with_their_lines(name):
    prepare, cause, text = STUCK[name]
    line = sys._getframe().f_lineno + 5

    def sharded():
        call = prepare(dist.get_rank(), torch.ones(4))
        if dist.get_rank() == 0:
            call()
            return one()
        call()
        return one()

    report = check_sharding(one, sharded, timeout=5)
    assert report.first.cause == cause, report
    assert re.search(text, report.first.details, re.DOTALL), report
    for each in line, line + 2:
        assert f"sharding_group_test.py:{each}" in report.first.details, report


@pytest.mark.parametrize(
    "call",
    [
        lambda rank, x: dist.all_to_all_single(x + 0, x[: 4 - rank], [2, 2], [2, 2 - rank]),
        lambda rank, x: dist.reduce_scatter(x[:2] + 0, [x[:2], x[2 + rank :]]),
    ],
    ids=["all_to_all", "reduce_scatter"],
)
def test_a_part_of_the_wrong_size_is_a_mismatch(call):
    report = check_sharding(one, lambda: call(dist.get_rank(), torch.ones(4)) or one())
    assert report.first.cause == "mismatch"
    assert report.first.line == f"sharding_group_test.py:{call.__code__.co_firstlineno}"
    assert "rank 1 has room for 2 elements, but rank 1 sent it 1" in report.first.details


def test_a_rank_that_waits_for_a_finished_one_is_a_deadlock():
    def sharded():
        if dist.get_rank() != 1:
            dist.barrier()
        return one()

    report = check_sharding(one, sharded, RANKS, timeout=5)
    assert report.first.cause == "deadlock"
    assert report.first.line == f"sharding_group_test.py:{sharded.__code__.co_firstlineno + 2}"
    assert re.search("rank 1.* finished", report.first.details), report


def test_a_call_that_no_backend_takes_is_refused():
    def sharded(rank):
        x = torch.ones(4)
        for text, call, *args in [
            ("dtype", dist.all_gather_single, torch.ones(8).half(), x),
            ("3 tensors .* 2 ranks", dist.reduce_scatter, x, [x] * 3),
            ("3 tensors .* 2 ranks", dist.all_gather, [x] * 3, x),
            ("3 rows .* 2 ranks", dist.all_to_all_single, torch.ones(3, 2), torch.ones(3, 2)),
            ("itself", dist.isend, x, rank),
            ("no rank 2", dist.isend, x, 2),
            ("no rank -1", dist.irecv, x, -1),
            ("no rank 2", dist.broadcast, x, 2),
            ("name its source", dist.recv, x),
        ]:
            with pytest.raises(goldshard.InputError, match=text):
                call(*args)
        dist.barrier()

    passes(sharded, 2)
