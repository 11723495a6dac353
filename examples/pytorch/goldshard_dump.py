"""Dumps a PyTorch training step for `goldshard compare`. Copy this file into your project.

    dump = Dump("golden", model)           # Records the weights, and watches the modules.
    loss = model(input_ids, labels=labels).loss
    loss.backward()
    dump.add("loss", loss)
    dump.add_gradients()                   # After they are reduced, before they are clipped.
    dump.add("grad_norm", torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
    optimizer.step()
    dump.add_update(optimizer)
    dump.save("dump", rank)

Any of the `add` calls may be left out. Without modules, call `watch` on your own activations.
"""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.module_tracker import ModuleTracker

# For each axis: None (whole, or as in the manifest), (begin, end), or a list of such pairs.
Ranges = Sequence[Any]

WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def _plain(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in WRAPPERS)


def _local(tensor: DTensor) -> tuple[torch.Tensor, Ranges]:
    """This rank's shard and its ranges. A sum that is still pending is reduced, collectively."""
    placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
    tensor = tensor.redistribute(placements=placements)
    mesh = tensor.device_mesh
    ranges: list[Any] = [None] * tensor.ndim
    for axis in {each.dim for each in placements if not each.is_replicate()}:
        # The indices go through the same cuts as the values, strided ones included.
        shape = [size if i == axis else 1 for i, size in enumerate(tensor.shape)]
        indices = torch.arange(tensor.shape[axis], device=tensor.device).view(shape)
        cuts = [each if getattr(each, "dim", None) == axis else Replicate() for each in placements]
        held = DTensor.from_local(indices, mesh).redistribute(placements=cuts).to_local()
        runs: list[list[int]] = []
        for index in held.flatten().tolist():
            if not runs or runs[-1][1] != index:
                runs.append([index, index])
            runs[-1][1] += 1
        ranges[axis] = runs
    return tensor.to_local(), ranges


class Dump:
    """One rank's tensors of one step, under the names that a golden folder lists.

    Gradients are divided by `gradient_scale`: the loss scale, if there is one.
    """

    def __init__(
        self,
        golden: str | Path,
        model: torch.nn.Module | Mapping[str, torch.Tensor],
        gradient_scale: float = 1,
    ) -> None:
        manifest = json.loads((Path(golden) / "manifest.json").read_text())
        self.names = {tensor["name"] for tensor in manifest["tensors"]}
        self.omitted = {tensor["name"] for tensor in manifest.get("omitted", [])}
        modules = {
            name.removesuffix(".grad").rpartition(".")[0]
            for name in self.names
            if name.removesuffix(".grad").endswith((".input", ".output"))
        }
        self.gradient_scale = gradient_scale
        # A watched tensor has a part for each micro-batch.
        self.parts: dict[str, dict[int, torch.Tensor]] = {}
        self.ranges: dict[str, Ranges] = {}
        self.computed: Counter[str] = Counter()
        self.recomputed: Counter[str] = Counter()
        self.hooks = []
        self.batch = 1
        if isinstance(model, Mapping):
            self.parameters = dict(model)
        else:
            self.parameters = {_plain(name): value for name, value in model.named_parameters()}
            self.hooks = [
                module.register_forward_hook(self._watcher(_plain(name)), with_kwargs=True)
                for name, module in model.named_modules()
                if _plain(name) in modules and name.split(".")[-1] not in WRAPPERS
            ]
        for name, parameter in self.parameters.items():
            self.add(name, parameter)

    def add(self, name: str, tensor: torch.Tensor, part: int = 0) -> None:
        if name in self.omitted:
            return
        tensor = tensor.detach()
        if isinstance(tensor, DTensor):
            tensor, self.ranges[name] = _local(tensor)
        if name.endswith(".grad") and self.gradient_scale != 1:
            tensor = tensor.float() / self.gradient_scale
        self.parts.setdefault(name, {})[part] = tensor.to("cpu").clone()

    def declare(self, name: str, ranges: Ranges) -> None:
        """Says where a shard lies, if not where the manifest says. It holds for `.grad` too."""
        self.ranges[name] = ranges

    def watch(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Records an activation now, and its gradient in backward."""
        if ModuleTracker().is_bw:  # Activation checkpointing is computing it again.
            part = self.recomputed[name]
            self.recomputed[name] += 1
        else:
            part = self.computed[name]
            self.computed[name] += 1
            self.add(name, tensor, part)
        if tensor.requires_grad:
            tensor.register_hook(lambda gradient: self.add(f"{name}.grad", gradient, part))
        return tensor

    def add_gradients(self) -> None:
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                self.add(f"{name}.grad", parameter.grad)

    def add_update(self, optimizer: torch.optim.Optimizer) -> None:
        for name, parameter in self.parameters.items():
            self.add(f"{name}.updated", parameter)
            for key, moment in optimizer.state.get(parameter, {}).items():
                if f"{name}.{key}" in self.names:
                    self.add(f"{name}.{key}", moment)

    def save(self, folder: str | Path, rank: int = 0) -> None:
        """Writes rank<N>.safetensors, and stops watching the modules."""
        for hook in self.hooks:
            hook.remove()
        tensors = {
            name: torch.cat([parts[i] for i in sorted(parts)]) if len(parts) > 1 else parts[0]
            for name, parts in self.parts.items()
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()},
            Path(folder) / f"rank{rank}.safetensors",
            {name: json.dumps(ranges) for name, ranges in self.ranges.items()},
        )

    def _watcher(self, name: str) -> Callable[..., Any]:
        def hook(_module: Any, args: Any, kwargs: Any, result: Any) -> Any:
            if name.endswith(".wpe"):  # One row may stand for all samples: give each its own.
                return self.watch(f"{name}.output", result.expand(self.batch, -1, -1))
            output = result[0] if isinstance(result, tuple) else result
            self.batch = output.shape[0]
            if f"{name}.input" in self.names:
                self.watch(f"{name}.input", args[0] if args else kwargs["hidden_states"])
            self.watch(f"{name}.output", output)
            return result

        return hook
