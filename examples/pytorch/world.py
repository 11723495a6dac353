"""Processes on gloo over loopback, their groups, and Megatron's differentiable collectives."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

Function = Callable[[torch.Tensor], torch.Tensor]


def launch(ranks: int, function: Callable[[int], None]) -> None:
    """Runs `function(rank)` in forked processes with one thread each."""

    def main(rank: int, store: str) -> None:
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
        function(rank)
        dist.barrier()
        dist.destroy_process_group()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            main, (f"{folder}/store",), nprocs=ranks, start_method="fork"
        )


@dataclass
class Group:
    handle: Any
    index: int
    size: int

    def reduce(self, x: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        x = x.detach().clone(memory_format=torch.contiguous_format)
        if self.size > 1:
            dist.all_reduce(x, op, self.handle)
        return x

    def gather(self, x: torch.Tensor, axis: int, held: torch.Tensor, size: int) -> torch.Tensor:
        """Puts each rank's `x` at its indices `held` of an axis of `size`. Overlaps add."""
        shape = [size if i == axis else n for i, n in enumerate(x.shape)]
        return self.reduce(x.new_zeros(shape).index_copy(axis, held, x))

    def exchange(self, x: torch.Tensor, leaving: list[int], arriving: list[int]) -> torch.Tensor:
        """Sends so many rows to each rank in turn, and receives so many."""
        out = x.new_empty(sum(arriving), *x.shape[1:])
        dist.all_to_all_single(out, x.detach().contiguous(), arriving, leaving, self.handle)
        return out


@cache
def groups(tp: int, dp: int) -> tuple[Group, Group]:
    """This rank's tensor and data groups. Every process must ask, even one beyond tp * dp."""
    grid = torch.arange(tp * dp).view(dp, tp)
    tensor = [dist.new_group(ranks) for ranks in grid.tolist()]
    data = [dist.new_group(ranks) for ranks in grid.T.tolist()]
    row, column = divmod(dist.get_rank() % (tp * dp), tp)
    return Group(tensor[row], column, tp), Group(data[column], row, dp)


@cache
def along(stride: int, size: int) -> Group:
    """This rank's group of `size` ranks that lie `stride` apart. Every process must ask."""
    grid = torch.arange(dist.get_world_size()).view(-1, size, stride).mT.reshape(-1, size)
    handle, _ = dist.new_subgroups_by_enumeration(grid.tolist())
    return Group(handle, dist.get_rank() // stride % size, size)


class _Pair(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: torch.Tensor, forward: Function, backward: Function) -> Any:
        context.function = backward
        return forward(x)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return context.function(gradient), None, None


def pair(x: torch.Tensor, forward: Function, backward: Function) -> torch.Tensor:
    """`forward(x)`, whose gradient goes through `backward`."""
    return _Pair.apply(x, forward, backward)


def same(x: torch.Tensor) -> torch.Tensor:
    return x.view_as(x)
