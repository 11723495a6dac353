"""One training step with tensor, sequence and data parallelism, dumped for `goldshard compare`.

goldshard golden --out golden --tp 2 --dp 2 --dtype bf16
python parallel_step.py golden dump
goldshard compare golden dump
"""

import argparse
from pathlib import Path

import torch
from golden_folder import Golden
from kernel_choice import add_kernel_options
from parallel_model import ParallelModel
from torch import Tensor
from torch.distributed import ReduceOp
from torch.nn import functional
from world import launch, pair, same

IGNORED = -100


class ParallelStep(ParallelModel):
    """Weights and activations have the run's dtype; gradients and AdamW are in f32."""

    def largest_logit(self, logits: Tensor) -> Tensor:
        return self.tp.reduce(logits.amax(-1, keepdim=True), ReduceOp.MAX)

    def sum_of_exponentials(self, shifted: Tensor) -> Tensor:
        return pair(shifted.exp().sum(-1), self.tp.reduce, same)

    def summed_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        shifted = logits.float() - self.largest_logit(logits).float()
        hits = targets[..., None] == self.vocabulary
        chosen = pair((shifted * hits).sum(-1), self.tp.reduce, same)
        return ((self.sum_of_exponentials(shifted).log() - chosen) * (targets != IGNORED)).sum()

    def divisor(self, targets: Tensor, _rows: Tensor) -> Tensor:
        """What the summed loss of some rows is divided by: the global count of valid tokens."""
        return self.dp.reduce((targets != IGNORED).sum())

    def is_replicated(self, name: str) -> bool:
        return bool(list(self.masters[name].shape) == self.golden.tensors[name]["shape"])

    def reduce_gradient(self, name: str, gradient: Tensor) -> Tensor:
        # Under sequence parallelism, weights between the regions saw only some of the tokens.
        is_kv = ".k_proj." in name or ".v_proj." in name
        if self.sp and self.is_replicated(name) and not is_kv:
            gradient = self.tp.reduce(gradient)
        return self.dp.reduce(gradient)

    def owned_squares(self, name: str, gradient: Tensor) -> Tensor:
        """An element that several ranks hold counts once."""
        if ".k_proj." in name or ".v_proj." in name:
            gradient = gradient[self.owned(name, 0)]
        elif self.is_replicated(name) and self.tp.index > 0:
            gradient = gradient[:0]
        return gradient.square().sum()

    def gradient_norm(self) -> Tensor:
        squares = [self.owned_squares(name, each.grad) for name, each in self.masters.items()]
        return self.tp.reduce(torch.stack(squares).sum()).sqrt()

    def backward(self) -> None:
        labels = self.given["labels"]
        targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
        loss = torch.zeros((), device=self.golden.device)
        for rows in torch.arange(len(labels)).tensor_split(self.golden.options["micro_batches"]):
            share = self.summed_loss(self.logits(rows), targets[rows]) / self.divisor(targets, rows)
            (share * self.dump.gradient_scale).backward()
            loss += share.detach()
        for name in ("input_ids", "labels"):
            self.dump.add(name, self.given[name])
        self.dump.add("loss", self.dp.reduce(loss))
        for name, master in self.masters.items():
            master.grad = self.reduce_gradient(name, master.grad)
        self.dump.add_gradients()

    def optimizer(self) -> torch.optim.Optimizer:
        return self.golden.optimizer(self.masters, self.rank)

    def update(self) -> None:
        for master in self.masters.values():
            master.grad /= self.dump.gradient_scale
        norm = self.gradient_norm()
        self.dump.add("grad_norm", norm)
        if clip := self.golden.options["clip"]:
            torch.nn.utils.clip_grads_with_norm_(self.masters.values(), clip, norm)
        optimizer = self.optimizer()
        optimizer.step()
        self.dump.add_update(optimizer)

    def run(self, folder: Path) -> None:
        self.backward()
        self.update()
        self.dump.save(folder, self.rank)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("golden", type=Path)
    parser.add_argument("dump", type=Path)
    add_kernel_options(parser)
    args = parser.parse_args()
    golden = Golden(args.golden, args.device)
    if golden.ranks > golden.options["tp"] * golden.options["dp"]:
        parser.error("this example has neither --pp nor --cp; expert_step.py has --cp")
    launch(golden.ranks, lambda rank: ParallelStep(golden, rank, args.attention).run(args.dump))


if __name__ == "__main__":
    main()
