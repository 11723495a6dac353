"""One step of an ordinary DDP or FSDP2 loop over a transformers model, dumped for `compare`.

goldshard golden --out golden --tokens tokens.json --dp 2 --micro-batches 2 --dtype bf16
python data_parallel_step.py golden dump --recipe fsdp-mixed
goldshard compare golden dump

Each micro-batch takes the mean of its own tokens, which is right if their counts are equal.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from golden_folder import Golden
from goldshard.torch import Dump
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import GradientCheckpointingLayer
from transformers_step import finish, load_model
from world import groups, launch

# With autocast and with FSDP's mixed precision, the weights stay f32.
RECIPES = ("ddp", "ddp-autocast", "fsdp", "fsdp-autocast", "fsdp-mixed")


@dataclass
class DataParallelStep:
    golden: Golden
    recipe: str
    attention: str = "sdpa"
    # Divides by the tokens of the whole batch, as transformers' Trainer does: right for any counts.
    counts_tokens: bool = False

    def wrapped(self, model: Any) -> Any:
        group = groups(1, self.golden.ranks)[1].handle
        if self.recipe.startswith("ddp"):
            return DistributedDataParallel(model, process_group=group)
        for parameter in model.parameters():  # FSDP wants one dtype; DeepSeek's router is f32.
            parameter.data = parameter.data.to(model.dtype)
        mixed = MixedPrecisionPolicy(self.golden.dtype, torch.float32)
        policy = mixed if self.recipe == "fsdp-mixed" else MixedPrecisionPolicy()
        mesh = DeviceMesh.from_group(group, model.device.type)
        blocks = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
        for module in [*blocks, model]:
            fully_shard(module, mesh=mesh, mp_policy=policy)
        return model

    def backward(self, model: Any, dump: Dump, rank: int) -> None:
        golden = self.golden
        batch, own = golden.batch(), golden.indices("input_ids", rank, 0)
        parts = own.tensor_split(golden.options["micro_batches"])
        tokens = int((batch["labels"][:, 1:] != -100).sum()) / golden.ranks
        counted = {"num_items_in_batch": tokens} if self.counts_tokens else {}
        autocast = "autocast" in self.recipe and golden.dtype != torch.float32
        total = torch.zeros((), device=golden.device)
        for rows in parts:
            inputs = {name: tensor[rows] for name, tensor in batch.items()}
            with torch.autocast(own.device.type, golden.dtype, autocast):
                output = model(**inputs, **counted, use_cache=False)
            dump.watch("logits", output.logits)
            loss = output.loss if self.counts_tokens else output.loss / len(parts)
            (loss * dump.gradient_scale).backward()
            total += loss.detach()
        dump.add("loss", total)

    def run(self, folder: Path, rank: int) -> None:
        dtype = torch.float32 if "-" in self.recipe else self.golden.dtype
        model = load_model(self.golden, dtype, self.attention)
        wrapped = self.wrapped(model)
        dump = Dump(self.golden.folder, wrapped, self.golden.options["loss_scale"])
        self.backward(wrapped, dump, rank)
        finish(self.golden, model, dump)
        dump.save(folder, rank)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("golden", type=Path)
    parser.add_argument("dump", type=Path)
    parser.add_argument("--recipe", choices=RECIPES, default="ddp")
    parser.add_argument("--count-tokens", action="store_true", help="right for unequal counts too")
    args = parser.parse_args()
    golden = Golden(args.golden)
    if golden.ranks != golden.options["dp"] or golden.options["dropout"]:
        parser.error("this example takes golden folders without --tp, --pp and --dropout")
    step = DataParallelStep(golden, args.recipe, counts_tokens=args.count_tokens)
    launch(golden.ranks, lambda rank: step.run(args.dump, rank))


if __name__ == "__main__":
    main()
