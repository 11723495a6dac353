"""Which of PyTorch's kernels a step runs on."""

import argparse
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel

# With "sdpa", PyTorch picks one of these or its unfused fallback.
FUSED_ATTENTION = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


def add_kernel_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="such as cuda; all ranks share it")
    parser.add_argument("--attention", choices=["eager", "sdpa", *FUSED_ATTENTION], default="eager")


def attention_kernel(name: str) -> AbstractContextManager[Any]:
    """Within it, attention fails if it cannot use the kernel that is named."""
    return sdpa_kernel(FUSED_ATTENTION[name]) if name in FUSED_ATTENTION else nullcontext()
