"""Dumps a PyTorch training step for `goldshard compare`.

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

If the model's names are not transformers', `names` maps them. A key stands for a module with all
that is in it, or for one parameter, and the longest key wins. A `*` stands for one part of a name.
A fused layer has several names, in the order in which their features lie end to end:

    names = {
        "blocks.*": "model.layers.*",
        "blocks.*.qkv": [f"model.layers.*.self_attn.{x}_proj" for x in "qkv"],
    }

A key or a name that matches nothing raises ValueError.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.module_tracker import ModuleTracker

# For each axis: None (whole, or as in the manifest), (begin, end), or a list of such pairs.
Ranges = Sequence[Any]
Names = Mapping[str, str | Sequence[str]]

WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
# What a multimodal model has beside its language model.
VISION = {"vision_tower", "multi_modal_projector"}


def _plain(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in WRAPPERS)


def _renamed(name: str, names: Names) -> tuple[str, ...]:
    """What a golden folder calls a module or parameter: several things, if it is fused."""
    for key in sorted(names, key=lambda key: (-key.count("."), key.count("*"))):
        if match := re.fullmatch(re.escape(key).replace(r"\*", "([^.]+)") + r"(\..*)?", name):
            *stars, rest = match.groups("")
            targets = names[key]
            every = [targets] if isinstance(targets, str) else targets
            return tuple(target.replace("*", "{}").format(*stars) + rest for target in every)
    return (name,)


def _spelt_out(name: str) -> list[str]:
    """Gives "q+k.output" as "q.output" and "k.output"."""
    *others, last = name.split("+")
    ending = re.search(r"(\.(input|output))?(\.(grad|updated|exp_avg|exp_avg_sq))?$", last)
    return [*(each + (ending[0] if ending else "") for each in others), last]


def _parameters(
    model: torch.nn.Module | Mapping[str, torch.Tensor], names: Names, known: set[str]
) -> dict[tuple[str, ...], torch.Tensor]:
    """By their golden names, with `known` buffers. Raises ValueError if `names` has a slip."""
    given = dict(model if isinstance(model, Mapping) else model.named_parameters())
    given = {name: x for name, x in given.items() if VISION.isdisjoint(name.split("."))}
    if not isinstance(model, Mapping):
        buffers = model.named_buffers()
        given |= {name: x for name, x in buffers if known & set(_renamed(_plain(name), names))}
    own = [_plain(name) for name in given]
    if not isinstance(model, Mapping):
        own += [_plain(name) for name, _ in model.named_modules(remove_duplicate=False)]
    for key, targets in names.items():
        alone = {key: targets}
        if any(
            each.count("*") > key.count("*")
            for each in ([targets] if isinstance(targets, str) else targets)
        ):
            raise ValueError(f"names: {targets!r} has more stars than {key!r}")
        if all(_renamed(name, {key: "?"}) == (name,) for name in own):
            raise ValueError(f"names: {key!r} matches no module or parameter of the model")
        found = {new for name in own for new in _renamed(name, alone)} - set(own)
        if found and not any(each.startswith(tuple(found)) for each in known):
            raise ValueError(f"names: the golden folder has nothing called {targets!r}")
    return {_renamed(_plain(name), names): value for name, value in given.items()}


def _manifest(golden: str | Path) -> tuple[dict[str, Any], set[str]]:
    """Each tensor's entry, and the names of those that the folder leaves out."""
    manifest = json.loads((Path(golden) / "manifest.json").read_text(encoding="utf-8"))
    omitted = manifest.get("omitted", [])
    return {each["name"]: each for each in manifest["tensors"] + omitted}, {
        each["name"] for each in omitted
    }


def load_weights(golden: str | Path, model: torch.nn.Module, names: Names | None = None) -> None:
    """Gives an unsharded model the weights that a golden step starts from."""
    from safetensors.torch import load_file

    stored = load_file(Path(golden) / "model/model.safetensors")
    entries, _ = _manifest(golden)
    wanted = []
    for keys, parameter in _parameters(model, names or {}, set(entries)).items():
        if absent := [key for key in keys if key not in stored]:
            raise ValueError(f"the golden folder has no weight {absent[0]!r}; map it with `names`")
        weight = torch.cat([stored[key] for key in keys])
        if weight.shape != parameter.shape:
            raise ValueError(
                f"{' and '.join(keys)} is {list(weight.shape)}, not {list(parameter.shape)}"
            )
        wanted.append((parameter, weight))
    with torch.no_grad():
        for parameter, weight in wanted:
            parameter.copy_(weight)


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
        names: Names | None = None,
    ) -> None:
        self.entries, self.omitted = _manifest(golden)
        self.names = set(self.entries) - self.omitted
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
        self.hooks: list[Any] = []
        self.batch = 1
        # A fused tensor goes by its parts' names, joined with "+", until it is saved.
        self.parameters = {
            "+".join(keys): value
            for keys, value in _parameters(model, names or {}, set(self.entries)).items()
        }
        for name, module in () if isinstance(model, Mapping) else model.named_modules():
            keys = _renamed(_plain(name), names or {})
            if modules.intersection(keys) and name.split(".")[-1] not in WRAPPERS:
                hook = self._watcher("+".join(keys))
                self.hooks.append(module.register_forward_hook(hook, with_kwargs=True))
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
        if self.parameters and all(each.grad is None for each in self.parameters.values()):
            raise ValueError("no parameter has a gradient; call this after backward")
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                self.add(f"{name}.grad", parameter.grad)

    def add_update(self, optimizer: torch.optim.Optimizer) -> None:
        for name, parameter in self.parameters.items():
            if name in self.entries and f"{name}.grad" not in self.entries:
                continue  # A buffer has no update.
            self.add(f"{name}.updated", parameter)
            for key, moment in optimizer.state.get(parameter, {}).items():
                if self._is_wanted(f"{name}.{key}"):
                    self.add(f"{name}.{key}", moment)

    def save(self, folder: str | Path, rank: int = 0) -> None:
        """Writes rank<N>.safetensors, and stops watching the modules."""
        from safetensors.torch import save_file

        for hook in self.hooks:
            hook.remove()
        tensors: dict[str, torch.Tensor] = {}
        for name, parts in self.parts.items():
            whole = torch.cat([parts[i] for i in sorted(parts)]) if len(parts) > 1 else parts[0]
            tensors |= self._unfused(name, whole, rank) if "+" in name else {name: whole}
        Path(folder).mkdir(parents=True, exist_ok=True)
        save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()},
            Path(folder) / f"rank{rank}.safetensors",
            {name: json.dumps(ranges) for name, ranges in self.ranges.items()},
        )

    def _is_wanted(self, name: str) -> bool:
        keys = _spelt_out(name)
        return keys[-1] in self.entries and not self.names.isdisjoint(keys)

    def _unfused(self, name: str, whole: torch.Tensor, rank: int) -> dict[str, torch.Tensor]:
        """Each part is whole, or is this rank's shard as the manifest has it."""
        keys = _spelt_out(name)
        if name.removesuffix(".grad").endswith(".input"):
            return {key: whole.clone() for key in keys if key in self.names}
        if name in self.ranges:
            raise ValueError(f"{name} is fused, so it cannot have ranges of its own")
        axis = -1 if name.removesuffix(".grad").endswith(".output") else 0
        entries = [self.entries[key] for key in keys]
        sizes = [each["shape"][axis] for each in entries]
        if sum(sizes) != whole.shape[axis]:
            sizes = [
                sum(end - begin for begin, end in each["slices"][rank][axis]) for each in entries
            ]
        if sum(sizes) != whole.shape[axis]:
            raise ValueError(f"{name} has {whole.shape[axis]} features, but its parts have {sizes}")
        parts = zip(keys, whole.split(sizes, axis), strict=True)
        return {key: part.clone() for key, part in parts if key not in self.omitted}

    def _watcher(self, name: str) -> Callable[..., Any]:
        def hook(_module: Any, args: Any, kwargs: Any, result: Any) -> Any:
            if name.endswith(".wpe"):  # One row may stand for all samples: give each its own.
                return self.watch(f"{name}.output", result.expand(self.batch, -1, -1))
            output = result[0] if isinstance(result, tuple) else result
            # A router gives its logits first, and its choice of experts last.
            if isinstance(result, tuple) and f"{name}.indices" in self.names:
                self.watch(f"{name}.indices", result[-1])
            self.batch = output.shape[0]
            if self._is_wanted(f"{name}.input"):
                self.watch(f"{name}.input", args[0] if args else kwargs["hidden_states"])
            self.watch(f"{name}.output", output)
            return result

        return hook
