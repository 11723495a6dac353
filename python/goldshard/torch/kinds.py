"""What kind of arithmetic an ATen op does. An op that is named nowhere here counts as a sum."""

from enum import Enum
from math import prod
from typing import Any

import torch

from goldshard.torch.calls import Call, has_floats, tensors_in, words


class Kind(Enum):
    MOVE = "It only moves or picks elements"
    BASIC = "It rounds once, for each element"
    FUNCTION = "It works on each element, in several steps"
    SUM = "It mixes elements"


# Whatever tensor they take lends only its shape.
MAKERS = words("""
    eye full full_like new_full new_ones new_zeros ones ones_like scalar_tensor zero zeros
    zeros_like _efficientzerotensor
""")
MOVES = words("""
    _chunk_cat _index_put_impl _unsafe_index _unsafe_index_put _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d as_strided_scatter cat channel_shuffle
    clone complex constant_pad_nd diag_embed diagonal_backward diagonal_scatter embedding fill flip
    gather im2col index index_copy index_fill index_put index_select masked_fill masked_scatter
    masked_select neg nextafter pixel_shuffle pixel_unshuffle put reflection_pad1d reflection_pad2d
    reflection_pad3d relu repeat replication_pad1d replication_pad2d replication_pad3d roll rot90
    scatter select_backward select_scatter slice_backward slice_scatter split_with_sizes_copy
    stack take tril triu upsample_nearest1d upsample_nearest2d upsample_nearest3d where
    amax amin aminmax
""")
# They choose among elements. Their last result is the places, if they give those.
CHOICES = words("""
    adaptive_max_pool2d adaptive_max_pool3d argmax argmin cummax cummin kthvalue max
    max_pool2d_with_indices max_pool3d_with_indices median min mode nanmedian sort topk
""")
CASTS = words("_to_copy copy")
ADDITIONS = words("add sub rsub")
# One term of 16 bits does not make their result one of 16 bits.
ADDITIVE = ADDITIONS | words("addcdiv addcmul lerp")
BASICS = (
    CASTS
    | ADDITIONS
    | words("""
    abs ceil clamp clamp_max clamp_min div floor hardtanh hardtanh_backward maximum minimum mul
    native_dropout native_dropout_backward reciprocal round sgn sign sqrt threshold
    threshold_backward trunc
""")
)
# Their results are floats that jump. Other ops decide something if they give integers or booleans.
STEPWISE = words("_unique2 ceil floor floor_divide heaviside histc round sgn sign trunc")
# Those that PyTorch does not tag as pointwise.
FUNCTIONS = words("""
    _fused_adagrad _fused_adam _fused_adamw _fused_sgd _prelu_kernel arange elu_backward glu
    glu_backward hardsigmoid_backward hardswish hardswish_backward leaky_relu_backward linspace
    log_sigmoid_backward log_sigmoid_forward logspace mish_backward polar softplus_backward
""")
PRODUCTS = words("_grouped_mm _scaled_mm addbmm addmm addmv baddbmm bmm dot mm mv vdot")
CONVOLUTIONS = words("convolution convolution_backward")
SCATTERS = words("""
    _index_put_impl _unsafe_index_put embedding_dense_backward index_add index_put index_reduce put
    scatter scatter_add scatter_reduce
""")
OF_LOGITS = words("_log_softmax binary_cross_entropy_with_logits")
RAMPS = words("arange linspace")
RECURRENT = words("mkldnn_rnn_layer mkldnn_rnn_layer_backward")
SOFTMAXES = words("_log_softmax _safe_softmax _softmax logsumexp logcumsumexp")
# Kernels find these as the difference of two numbers near 1, and those as that times an input.
NEAR_ONE = words("""
    _log_softmax celu cos elu erf erfc expm1 log1p log_sigmoid_forward logsumexp sigmoid sin
    softplus tanh
""")
TIMES_NEAR_ONE = words("""
    elu_backward gelu gelu_backward log_sigmoid_backward mish mish_backward silu silu_backward
    softplus_backward
""")


def is_product(name: str) -> bool:
    return name in PRODUCTS or name in CONVOLUTIONS


def is_move(call: Call) -> bool:
    return call.name in MOVES and not call.args.get("accumulate") and not call.args.get("reduce")


def is_choice(call: Call) -> bool:
    gives_places = len(call.results) == 2 or call.name.startswith("arg")
    return call.name in CHOICES and gives_places


def is_pointwise(call: Call) -> bool:
    is_on_lists = call.op._opname.startswith("_foreach") and call.name not in (
        "norm",
        "max",
        "mm",
        "powsum",
    )
    return is_on_lists or torch.Tag.pointwise in call.op.tags or call.name in BASICS


def kind_of(call: Call) -> Kind:
    if is_move(call) or call.name in CHOICES or call.name in MAKERS:
        return Kind.MOVE
    is_complex = call.name not in CASTS | ADDITIONS and any(x.is_complex() for x in call.outputs())
    if (
        (call.name in BASICS or call.name in STEPWISE)
        and call.args.get("alpha", 1) == 1
        and not is_complex
    ):
        return Kind.BASIC
    return Kind.FUNCTION if is_pointwise(call) or call.name in FUNCTIONS else Kind.SUM


def rounds_nothing(call: Call) -> bool:
    """Whether exact inputs give exact results."""
    if call.op.namespace != "aten":
        return False
    return kind_of(call) is Kind.MOVE or not any(
        has_floats(x) and x.numel() for x in call.outputs()
    )


def terms_of(name: str, args: dict[str, Any], results: list[int]) -> int:
    """How many terms a sum has at most. `results` are the sizes of the call's results."""
    floats = [x for x in tensors_in(args) if has_floats(x)]
    if not floats:
        return 1
    if name in PRODUCTS:
        return int(floats[0 if name.startswith("_") else -2].shape[-1])
    if name in CONVOLUTIONS:
        weight = args["weight"]
        of_weight = weight.numel() // max(
            min(weight.shape[:2]) if args["transposed"] else len(weight), 1
        )
        return int(max(of_weight, floats[0][:, :1].numel() if "backward" in name else 0))
    if name in SCATTERS:
        places = [x for x in tensors_in(args) if not has_floats(x) and x.numel()]
        return 1 + min((int(x.unique(return_counts=True)[1].max()) for x in places), default=0)
    first = floats[0]
    if (dims := args.get("dim")) is not None and dims != [] and first.ndim:
        return prod(
            first.shape[dim % first.ndim] for dim in ([dims] if isinstance(dims, int) else dims)
        )
    fewest = min((size for size in results if size), default=1)
    return int(max(max(x.numel() for x in floats) // fewest, *first.shape[-1:], 1))
