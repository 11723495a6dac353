"""Shards a small model by hand, with a bug, and finds it. With --mended it passes."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from goldshard.torch import check_sharding
from torch import nn


class Model(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Linear(8, 16)
        self.up, self.down = nn.Linear(16, 64, bias=False), nn.Linear(64, 16, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.embed(x)
        return x + self.down(self.up(x).relu())


def step(model: Model) -> dict[str, Any]:
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(torch.randn(32, 8)).square().mean()
    loss.backward()
    return {"loss": loss} | {name: weight.grad for name, weight in model.named_parameters()}


def dense() -> dict[str, Any]:
    return step(Model())


def summed(x: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(x := x.detach().clone())
    return x


def sharded() -> dict[str, Any]:
    model, rank, ranks = Model(), dist.get_rank(), dist.get_world_size()
    model.up.weight.data = model.up.weight.data.chunk(ranks, 0)[rank]
    model.down.weight.data = model.down.weight.data.chunk(ranks, 1)[rank]
    # The value is the sum over the ranks, and the gradient passes through unchanged.
    model.down.register_forward_hook(lambda _, __, y: y + (summed(y) - y.detach()))
    if "--mended" in sys.argv:
        model.up.register_full_backward_hook(lambda _, dx, __: (summed(dx[0]),))
    return step(model)


if __name__ == "__main__":
    report = check_sharding(dense, sharded, ranks=4)
    print(report)
    sys.exit(not report.passed)
