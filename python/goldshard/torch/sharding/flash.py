"""Attention on DTensors, which PyTorch can shard only for the ops of a GPU.

On DTensors, the CPU's op becomes the GPU's, so that PyTorch's own rules and its ring attention run.
On each rank's shards, the GPU's op becomes the CPU's again.
"""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from goldshard.torch.calls import UnsupportedError, aten

GPU = aten._scaled_dot_product_flash_attention.default
CPU = aten._scaled_dot_product_flash_attention_for_cpu.default
GPU_BACKWARD = aten._scaled_dot_product_flash_attention_backward.default
CPU_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def _forward(*args: Any, scale: float | None = None) -> tuple[Any, ...]:
    out, logsumexp = CPU(*args[:5], scale=scale)
    state, unused, mask = (torch.zeros(shape, dtype=torch.int64) for shape in (2, (), 0))
    return out, logsumexp, None, None, args[0].shape[2], args[1].shape[2], state, unused, mask


def _backward(*args: Any, scale: float | None = None) -> Any:
    return CPU_BACKWARD(*args[:6], *args[10:12], scale=scale)


ON_THE_CPU = {GPU: _forward, GPU_BACKWARD: _backward}


def _on_dtensors(op: Any, args: Any, kwargs: Any) -> Any:
    if kwargs.get("attn_mask") is not None:
        raise UnsupportedError("attention", "PyTorch cannot shard it on the CPU if it has a mask")
    scale = kwargs.get("scale")
    if op is CPU:
        return GPU(*args, scale=scale)[:2]
    lengths = args[1].shape[2], args[2].shape[2]
    return GPU_BACKWARD(*args[:6], None, None, *lengths, *args[6:], None, None, scale=scale)


def shard_attention() -> None:
    DTensor._op_dispatcher._custom_op_handlers.update(
        {CPU: _on_dtensors, CPU_BACKWARD: _on_dtensors}
    )
