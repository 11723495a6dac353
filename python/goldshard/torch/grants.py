"""Where PyTorch's own kernels keep fewer digits than a careful one would."""

from collections.abc import Iterable
from typing import Any

import torch

from goldshard import _core
from goldshard.torch.calls import Call, label, words
from goldshard.torch.rules import DECOMPOSED

ADDS = "adds its terms in 16 bits"
STEPS = "may round its steps to 16 bits"
PARTS = "may round parts of its sums to 16 bits"
TF32 = "cuts its operands to TF32, as torch.backends lets it"
CAUSES = {
    ADDS: "narrow-accumulator",
    PARTS: "narrow-accumulator",
    STEPS: "narrow-operands",
    TF32: "tf32",
}
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv")
CONVOLUTIONS = ("convolution", "convolution_backward")

SCATTERS = (
    "index_add",
    "scatter_add",
    "scatter",
    "index_put",
    "_index_put_impl",
    "col2im",
    "unfold_backward",
)
POOLS = ("avg_pool{}d", "_adaptive_avg_pool{}d", "adaptive_max_pool{}d", "max_pool{}d_with_indices")
RESIZES = (
    "reflection_pad{}d",
    "replication_pad{}d",
    "upsample_nearest{}d",
    "_upsample_nearest_exact{}d",
)
ADJOINTS = tuple(f"{form.format(n)}_backward" for form in POOLS + RESIZES for n in (1, 2, 3))
CPU_ADDS = words("""
    _adaptive_avg_pool3d convolution convolution_backward embedding_dense_backward
    native_layer_norm_backward
""")
CPU_STEPS = words("""
    _batch_norm_with_update _log_softmax _native_batch_norm_legit native_batch_norm pow rsqrt
""")
# Which of the small elementwise kernels and losses do so varies with the device and the release.
SMALL = DECOMPOSED - {"gelu", "gelu_backward", "silu", "silu_backward", "threshold_backward"}

# docs/python.md lists them too.
EVERYWHERE = dict.fromkeys(SCATTERS + ADJOINTS, ADDS) | dict.fromkeys((*SMALL, "logsumexp"), STEPS)
BY_DEVICE = {
    "cpu": dict.fromkeys(CPU_ADDS, ADDS) | dict.fromkeys(CPU_STEPS, STEPS),
    "cuda": dict.fromkeys(PRODUCTS + CONVOLUTIONS, PARTS),
}


def narrow_dtype(tensors: Iterable[torch.Tensor]) -> torch.dtype | None:
    dtypes = (each.dtype for each in tensors)
    return next((each for each in dtypes if each in (torch.bfloat16, torch.float16)), None)


def allows_tf32(call: Call) -> bool:
    settings = torch.backends.cudnn.conv if "conv" in call.name else torch.backends.cuda.matmul
    is_product = call.name in PRODUCTS + CONVOLUTIONS
    return call.device == "cuda" and is_product and settings.fp32_precision == "tf32"


def carelessness(call: Call) -> str | None:
    """What this kernel is known to do, if anything."""
    # A product that was asked for f32 may not round to 16 bits on the way.
    is_wide = call.name in PRODUCTS and not narrow_dtype(call.outputs())
    if narrow_dtype((*call.outputs(), *call.inputs())):
        if is_wide:
            return None
        return EVERYWHERE.get(call.name) or BY_DEVICE.get(call.device, {}).get(call.name)
    return TF32 if allows_tf32(call) else None


def allowed(allow: Any) -> frozenset[str]:
    """Names, from a list of names or ops, or from one string with commas."""
    names = allow.split(",") if isinstance(allow, str) else allow or ()
    return frozenset(label(each).strip() for each in names)


def to_try(allow: frozenset[str], cause: str | None) -> list[str]:
    """The ways of losing digits that may explain a failure with this cause."""
    ways = [each for each in _core.allowable if each in CAUSES.values() and each not in allow]
    return [each for each in ways if cause in (each, "unknown")]


def note(op: str, habit: str) -> str:
    return f"PyTorch's own {op} {habit}, which was granted."
