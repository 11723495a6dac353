"""One training step of an unchanged transformers model, dumped for `goldshard compare`.

goldshard golden --out golden --model path/to/gpt2 --batch 2 --seq 64 --dtype bf16
python transformers_step.py golden dump
goldshard compare golden dump

The batch may be padded or packed. If the golden folder has --tp N, the blocks of any model but
GPT-2 are split with PyTorch's DTensor.
"""

import argparse
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from golden_folder import Golden
from goldshard.torch import Dump
from kernel_choice import add_kernel_options, attention_kernel
from linear_formats import Format, quantize_layers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, GradientCheckpointingLayer
from world import groups, launch

FEATURES = {
    "autocast": "keep the weights in f32; without it, AdamW too runs in the run's dtype",
    "fused-adamw": "use the fused AdamW kernel",
    "checkpointing": "compute each block's activations again in backward",
    "compile": "use torch.compile, and dump no activations, so that it may fuse across modules",
}

# The linear layers that end a branch. A block's others are split by output features.
ROWWISE = {"o_proj", "down_proj", "dense", "dense_4h_to_h"}
# These have neither fused projections nor norms of queries and keys.
SEPARABLE = {"llama", "mistral", "qwen2", "gemma2"}


def split_blocks(model: torch.nn.Module, tp: int) -> None:
    """Activations stay split where even shards are whole heads, and are gathered elsewhere."""
    config = model.config
    separable = config.model_type in SEPARABLE and not (
        config.num_key_value_heads % tp or config.intermediate_size % tp
    )
    layout = None if separable else Replicate()
    mesh = DeviceMesh.from_group(groups(tp, 1)[0].handle, "cpu")
    for block in model.base_model.layers:
        plan = {
            name: RowwiseParallel(input_layouts=layout)
            if name.split(".")[-1] in ROWWISE
            else ColwiseParallel(output_layouts=layout)
            for name, module in block.named_modules()
            if isinstance(module, torch.nn.Linear)
        }
        parallelize_module(block, mesh, plan)


def clip(model: torch.nn.Module, limit: float) -> torch.Tensor:
    """`clip_grad_norm_`, for a model in which only some parameters are DTensors."""
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    whole = [each.full_tensor() if isinstance(each, DTensor) else each for each in gradients]
    norm = torch.nn.utils.get_total_norm(whole)
    for gradient in gradients:
        gradient *= min(1.0, (limit or torch.inf) / (norm.item() + 1e-6))
    return norm


def load_model(golden: Golden, dtype: torch.dtype, attention: str) -> Any:
    """In evaluation mode, so without dropout."""
    return AutoModelForCausalLM.from_pretrained(
        golden.folder / "model",
        dtype=dtype,
        attn_implementation="eager" if attention == "eager" else "sdpa",
    ).to(golden.device)


def finish(golden: Golden, model: Any, dump: Dump, fused: bool = False) -> None:
    """What follows backward."""
    dump.add_gradients()
    if model.dtype == torch.float16:  # There, AdamW's squares and its epsilon would underflow.
        return
    for parameter in model.parameters():
        if parameter.grad is not None:  # Text does not reach a vision tower.
            parameter.grad /= dump.gradient_scale
    dump.add("grad_norm", clip(model, golden.options["clip"]))
    optimizer = golden.optimizer(dict(model.named_parameters()), None, fused)
    optimizer.step()
    dump.add_update(optimizer)


def run(
    golden: Golden, folder: Path, attention: str, features: Collection[str], rank: int = 0
) -> None:
    dtype = torch.float32 if "autocast" in features else golden.dtype
    model = load_model(golden, dtype, attention)
    for block in model.modules():
        if "checkpointing" in features and isinstance(block, GradientCheckpointingLayer):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    if name := golden.options.get("linear_format"):
        quantize_layers(model, Format(name, golden.options["scale_rule"]), golden.dtype)
    if golden.ranks > 1:
        split_blocks(model, golden.ranks)
    batch = golden.batch()
    if weight := golden.options.get("router_loss"):
        model.config.output_router_logits, model.router_aux_loss_coef = True, weight
    scale = golden.options["loss_scale"]

    compiled = "compile" in features
    dump = Dump(golden.folder, dict(model.named_parameters()) if compiled else model, scale)
    autocast = torch.autocast(model.device.type, golden.dtype, enabled=dtype != golden.dtype)
    with attention_kernel(attention):
        with autocast:  # With a cache, transformers would not look for packed documents.
            output = (torch.compile(model) if compiled else model)(**batch, use_cache=False)
        if not compiled:
            dump.watch("logits", output.logits)
        (output.loss * scale).backward()
    for name, tensor in {**batch, "loss": output.loss}.items():
        if name in golden.tensors:
            dump.add(name, tensor)
    finish(golden, model, dump, "fused-adamw" in features)
    dump.save(folder, rank)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("golden", type=Path)
    parser.add_argument("dump", type=Path)
    add_kernel_options(parser)
    parser.set_defaults(features=[])
    for name, text in FEATURES.items():
        parser.add_argument(
            f"--{name}", action="append_const", const=name, dest="features", help=text
        )
    args = parser.parse_args()
    golden = Golden(args.golden, args.device)
    if golden.ranks != golden.options["tp"] or golden.options["sp"] or golden.options["dropout"]:
        parser.error("this example takes golden folders without --dp, --pp, --sp and --dropout")
    if golden.ranks > 1 and golden.config["model_type"] == "gpt2":
        parser.error("DTensor cannot split GPT-2's Conv1D layers; parallel_step.py splits them")
    if golden.ranks > 1 and golden.options.get("linear_format"):
        parser.error("this example imitates --linear-format on one rank only")
    if golden.ranks > 1 and args.device != "cpu":
        parser.error("DTensor on gloo needs --device cpu; parallel_step.py can share a GPU")
    if golden.ranks == 1:
        run(golden, args.dump, args.attention, args.features)
    else:
        launch(golden.ranks, lambda r: run(golden, args.dump, args.attention, args.features, r))


if __name__ == "__main__":
    main()
