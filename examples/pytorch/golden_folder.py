"""What a training script needs from a golden folder."""

import json
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor, distribute_tensor

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
BATCH = ("input_ids", "labels", "attention_mask", "position_ids")


class Golden:
    """Its tensors come on `device`."""

    def __init__(self, folder: Path, device: str = "cpu") -> None:
        self.folder, self.device = folder, device
        manifest = json.loads((folder / "manifest.json").read_text())
        self.options = manifest["options"]
        self.ranks = manifest["ranks"]
        # Context ranks are data-parallel ones to the weights.
        self.replicas = self.options["dp"] * self.options.get("cp", 1)
        self.optimizer_step = manifest["optimizer_step"]
        self.dtype = DTYPES[self.options["dtype"]]
        self.tensors = {
            tensor["name"]: tensor for tensor in manifest["tensors"] + manifest.get("omitted", [])
        }
        self.config = json.loads((folder / "model/config.json").read_text())

    def load(self, file: str) -> dict[str, torch.Tensor]:
        return dict(load_file(self.folder / file, self.device))

    def batch(self) -> dict[str, torch.Tensor]:
        """The global batch, with a mask and positions if it has them."""
        with safe_open(self.folder / "dense.safetensors", "pt", self.device) as dense:
            stored = set(dense.keys())
            return {name: dense.get_tensor(name) for name in BATCH if name in stored}

    def decays(self, name: str) -> bool:
        return not any(fnmatchcase(name, glob) for glob in self.options.get("no_decay", []))

    def indices(self, name: str, rank: int, axis: int) -> torch.Tensor:
        """The global indices that `rank` holds on one axis of a tensor."""
        ranges = self.tensors[name]["slices"][rank][axis]
        return torch.cat([torch.arange(begin, end) for begin, end in ranges]).to(self.device)

    def shard(self, name: str, rank: int, whole: torch.Tensor) -> torch.Tensor:
        for axis in range(whole.ndim):
            whole = whole.index_select(axis, self.indices(name, rank, axis))
        return whole

    def optimizer(
        self, weights: dict[str, torch.Tensor], rank: int | None, fused: bool = False
    ) -> torch.optim.AdamW:
        """AdamW as it was before the step, for a rank's shards or for whole weights."""
        settings = {key: self.options[key] for key in ("lr", "betas", "eps", "weight_decay")}
        decayed = [weight for name, weight in weights.items() if self.decays(name)]
        spared = [weight for name, weight in weights.items() if not self.decays(name)]
        groups = [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]
        optimizer = torch.optim.AdamW(groups, **settings, fused=fused or None)
        if self.optimizer_step == 1:
            return optimizer
        moments = self.load("optimizer.safetensors")
        for name, weight in weights.items():
            state = optimizer.state[weight]
            state["step"] = torch.tensor(self.optimizer_step - 1.0).to(
                self.device if fused else "cpu"
            )
            for key in ("exp_avg", "exp_avg_sq"):
                whole = moments[f"{name}.{key}"].to(weight.dtype)
                if isinstance(weight, DTensor):
                    whole = distribute_tensor(whole, weight.device_mesh, weight.placements)
                state[key] = whole if rank is None else self.shard(name, rank, whole)
        return optimizer
