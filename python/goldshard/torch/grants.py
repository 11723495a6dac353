"""Where PyTorch's own kernels keep fewer digits than a careful one would."""

import torch

from goldshard.torch.calls import Call

ADDS = "adds its terms in 16 bits"
STEPS = "rounds its steps to 16 bits"
PARTS = "may round parts of its sums to 16 bits"
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv")
CONVOLUTIONS = ("convolution", "convolution_backward")

# By device. docs/python.md lists them too.
CARELESS = {
    "cpu": {
        "native_layer_norm_backward": ADDS,
        "embedding_dense_backward": ADDS,
        "convolution_backward": ADDS,
    },
    "cuda": {
        **dict.fromkeys(PRODUCTS + CONVOLUTIONS, PARTS),
        **dict.fromkeys(("index_add", "scatter_add", "index_put", "_index_put_impl"), ADDS),
    },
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
        return CARELESS.get(call.device, {}).get(call.name)
    return "cuts its operands to TF32, as torch.backends lets it" if allows_tf32(call) else None
