"""Where PyTorch's own kernels keep fewer digits than a careful one would."""

import torch

from goldshard.torch.calls import Call, words
from goldshard.torch.rules import DECOMPOSED

ADDS = "adds its terms in 16 bits"
STEPS = "may round its steps to 16 bits"
PARTS = "may round parts of its sums to 16 bits"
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


def narrow_dtype(call: Call) -> torch.dtype | None:
    dtypes = (each.dtype for each in (*call.outputs(), *call.inputs()))
    return next((each for each in dtypes if each in (torch.bfloat16, torch.float16)), None)


def allows_tf32(call: Call) -> bool:
    settings = torch.backends.cudnn.conv if "conv" in call.name else torch.backends.cuda.matmul
    is_product = call.name in PRODUCTS + CONVOLUTIONS
    return call.device == "cuda" and is_product and settings.fp32_precision == "tf32"


def carelessness(call: Call) -> str | None:
    """What this kernel is known to do, if anything."""
    if narrow_dtype(call):
        return EVERYWHERE.get(call.name) or BY_DEVICE.get(call.device, {}).get(call.name)
    return "cuts its operands to TF32, as torch.backends lets it" if allows_tf32(call) else None


def note(op: str, habit: str) -> str:
    return f"PyTorch's own {op} {habit}, which was granted."
