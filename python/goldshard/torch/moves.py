"""Ops that round nothing: they make, move or pick elements. PyTorch's CPU kernels define them."""

from collections.abc import Callable
from math import prod

import torch
from torch.utils._pytree import tree_map_only

from goldshard import _core
from goldshard._core import Bounded
from goldshard.torch.calls import Call, tensors_in, words
from goldshard.torch.fields import fields_of, from_fields, value_of, viewed

# Whatever tensor they take lends only its shape.
MAKERS = words("""
    arange eye full full_like new_full new_ones new_zeros ones ones_like scalar_tensor zero
    zeros zeros_like _efficientzerotensor
""")
MOVES = words("""
    _chunk_cat _index_put_impl _unsafe_index _unsafe_index_put _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d as_strided_scatter cat channel_shuffle
    clone constant_pad_nd diag_embed diagonal_backward diagonal_scatter embedding fill flip
    gather im2col index index_copy index_fill index_put index_select masked_scatter
    masked_select pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d
    reflection_pad3d repeat replication_pad1d replication_pad2d replication_pad3d roll rot90
    scatter select_backward select_scatter slice_backward slice_scatter split_with_sizes_copy
    stack take tril triu upsample_nearest1d upsample_nearest2d upsample_nearest3d
""")
# They choose among elements. Their last result is the places, if they give those.
CHOICES = words("""
    adaptive_max_pool2d adaptive_max_pool3d argmax argmin kthvalue max max_pool2d_with_indices
    max_pool3d_with_indices median min sort topk
""")
INDICES = ("index", "indices", "mask")


def is_move(call: Call) -> bool:
    return call.name in MOVES and not call.args.get("accumulate") and not call.args.get("reduce")


def is_choice(call: Call) -> bool:
    return call.name in CHOICES and call.args.get("dim", 0) is not None and _gives_places(call)


def _gives_places(call: Call) -> bool:
    return len(call.results) == 2 or call.name.startswith("arg")


def rounds_nothing(call: Call) -> bool:
    """Whether exact inputs give exact results."""
    if call.op.namespace != "aten":
        return False
    if not any(each.is_floating_point() or each.is_complex() for each in call.outputs()):
        return True
    is_sum_of_nothing = any(each.numel() == 0 for each in call.inputs()[:2])
    return is_move(call) or call.name in CHOICES | MAKERS or is_sum_of_nothing


def picked(call: Call, x: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    """The elements of `x` at the places that a choice gave."""
    if "pool" in call.name:
        first = -3 if "3d" in call.name else -2
        return x.flatten(first).gather(-1, chosen.flatten(first)).view(chosen.shape)
    dim = call.args["dim"]
    index = chosen if chosen.ndim == x.ndim else chosen.unsqueeze(dim)
    return x.gather(dim, index).view(chosen.shape)


def carry_choice(call: Call, x: Bounded) -> Bounded:
    chosen = call.run(self=value_of(x))[-1]
    return viewed(x, lambda field: picked(call, field, chosen))


def carry_move(call: Call, read: Callable[[torch.Tensor], Bounded]) -> list[Bounded]:
    """The same move, of the true values and of each kind of error."""
    data = {key: value for key, value in call.args.items() if key not in INDICES}
    sources = {id(each): fields_of(read(each)) for each in tensors_in(data)}
    indices = {key: call.args[key] for key in INDICES if key in call.args}
    indices = tree_map_only(torch.Tensor, torch.Tensor.cpu, indices)

    def move(field: int) -> list[torch.Tensor]:
        args = tree_map_only(torch.Tensor, lambda each: sources[id(each)][field], data)
        if isinstance(args.get("value"), int | float):  # What fills the gaps is exact, once stored.
            stored = torch.full((), args["value"], dtype=call.results[0].dtype, device="cpu")
            args["value"] = 0 if field else stored.item()
        return call.run(**args, **indices)

    results = [from_fields(fields) for fields in zip(*map(move, range(5)), strict=True)]
    count = sum(fields[0].numel() for fields in sources.values())
    return [_core.copied(each, count) if prod(each.shape) > count else each for each in results]
