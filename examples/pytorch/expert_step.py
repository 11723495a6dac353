"""One step of Mixtral with expert, context and data parallelism, dumped for `goldshard compare`.

goldshard golden --out golden --model tiny-moe --dp 2 --cp 2 --ep 2 --dtype bf16
python expert_step.py golden dump
goldshard compare golden dump
"""

import argparse
from pathlib import Path

import torch
from golden_folder import Golden
from parallel_step import ParallelStep
from torch import Tensor
from torch.nn import functional
from world import along, launch, pair, same


class ExpertStep(ParallelStep):
    """It has one tensor rank. `dp` is the group of all data and context ranks."""

    def __init__(self, golden: Golden, rank: int) -> None:
        super().__init__(golden, rank)
        cp, ep = golden.options["cp"], golden.options["ep"]
        self.cp, self.ep, self.edp = along(1, cp), along(1, ep), along(ep, golden.replicas // ep)
        self.shares = torch.arange(golden.config["num_local_experts"]).tensor_split(ep)

    # Context parallelism: a rank holds `positions` of each row.

    def reduce(self, x: Tensor) -> Tensor:
        return same(x)

    def embed(self, ids: Tensor) -> Tensor:
        return super().embed(ids[:, self.positions])

    def summed_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return super().summed_loss(logits, targets[:, self.positions])

    def divisor(self, targets: Tensor, rows: Tensor) -> Tensor:
        return super().divisor(targets[:, self.positions], rows)

    def rotary_positions(self) -> Tensor:
        return self.positions

    def angles(self) -> Tensor:
        theta = self.golden.config.get("rope_theta", 1e6)
        frequencies = 1 / theta ** (torch.arange(0, self.head_dim, 2) / self.head_dim)
        return torch.outer(self.rotary_positions(), frequencies)

    def future(self) -> Tensor:
        return self.positions[:, None] < torch.arange(self.length)

    def to_owners(self, gradient: Tensor) -> Tensor:
        return self.cp.reduce(gradient)[:, :, self.positions]

    def all_positions(self, x: Tensor) -> Tensor:
        return pair(x, lambda x: self.cp.gather(x, 2, self.positions, self.length), self.to_owners)

    def attend(self, _dropout: str, qkv: list[Tensor]) -> Tensor:
        q, k, v = (x.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for x in qkv)
        heads = self.kv_head_of_each_query()
        k, v = (self.all_positions(x)[:, heads] for x in (self.rotate(k), v))
        scores = (self.rotate(q) @ k.mT * self.scale()).masked_fill(self.future(), -torch.inf)
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)

    # Expert parallelism: tokens travel to their experts and back.

    def choose(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        weights, experts = probabilities.topk(self.golden.config["num_experts_per_tok"])
        return weights / weights.sum(-1, keepdim=True), experts

    def travel(self, x: Tensor, leaving: list[int], arriving: list[int]) -> Tensor:
        return pair(
            x,
            lambda x: self.ep.exchange(x, leaving, arriving),
            lambda dy: self.ep.exchange(dy, arriving, leaving),
        )

    def own_experts(self, name: str, x: Tensor, experts: Tensor) -> Tensor:
        y = torch.zeros_like(x)
        matrices = (self.masters[f"{name}.{part}_proj"].to(x.dtype) for part in ("gate_up", "down"))
        for expert, gate_up, down in zip(self.shares[self.ep.index], *matrices, strict=True):
            gate, up = functional.linear(x[experts == expert], gate_up).chunk(2, -1)
            y[experts == expert] = functional.linear(functional.silu(gate) * up, down)
        return y

    def put_back(self, y: Tensor, order: Tensor) -> Tensor:
        return y[order.argsort()]

    def visit(self, name: str, x: Tensor, experts: Tensor) -> Tensor:
        """Each row of `x` through its one of `experts`, wherever that is."""
        experts, order = experts.sort(stable=True)
        leaving = [int(torch.isin(experts, share).sum()) for share in self.shares]
        each = [1] * self.ep.size
        arriving = self.ep.exchange(torch.tensor(leaving), each, each).tolist()
        wanted = self.ep.exchange(experts, leaving, arriving)
        y = self.own_experts(name, self.travel(x[order], leaving, arriving), wanted)
        return self.put_back(self.travel(y, arriving, leaving), order)

    def mix(self, name: str, copies: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        results = self.visit(name, copies.flatten(0, 2), experts.flatten()).view(copies.shape)
        return (results * weights[..., None]).sum(2).to(copies.dtype)

    def mlp(self, name: str, x: Tensor) -> Tensor:
        logits = self.columns([f"{name}.gate"], self.dump.watch(f"{name}.experts.input", x))[0]
        weights, experts = self.choose(logits.float().softmax(-1))
        self.dump.watch(f"{name}.gate.indices", experts)
        copies = x[:, :, None].expand(*experts.shape, -1)
        y = self.mix(f"{name}.experts", copies, experts, weights)
        return self.dump.watch(f"{name}.experts.output", y)

    def reduce_gradient(self, name: str, gradient: Tensor) -> Tensor:
        return (self.edp if ".experts." in name else self.dp).reduce(gradient)

    def owned_squares(self, name: str, gradient: Tensor) -> Tensor:
        squares = gradient.square().sum()
        return self.ep.reduce(squares) if ".experts." in name else squares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("golden", type=Path)
    parser.add_argument("dump", type=Path)
    args = parser.parse_args()
    golden = Golden(args.golden)
    if (
        golden.ranks > golden.replicas
        or golden.options["dropout"]
        or golden.options.get("router_loss")
    ):
        parser.error("this example has no --tp, --pp, --dropout or --router-loss")
    launch(golden.ranks, lambda rank: ExpertStep(golden, rank).run(args.dump))


if __name__ == "__main__":
    main()
