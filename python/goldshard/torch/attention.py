"""A reference's `scaled_dot_product_attention` as its steps in the inputs' dtype.

That grants what fused kernels round. PyTorch has switches for it, but they are process-wide.
"""

from math import inf
from types import FunctionType
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def _in_steps(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scale = query.size(-1) ** -0.5 if scale is None else scale
    root = abs(scale) ** 0.5
    scores = (query * (root if scale >= 0 else -root)) @ (key.mT * root)
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -inf)
    if attn_mask is not None:
        is_flags = attn_mask.dtype == torch.bool
        scores = scores.masked_fill(~attn_mask, -inf) if is_flags else scores + attn_mask
    weights = torch.ops.aten._safe_softmax(scores, -1).to(value.dtype)
    return functional.dropout(weights, dropout_p) @ value


class AttentionInSteps(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, f: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if f is functional.multi_head_attention_forward:  # No mode sees the calls within it.
            names = f.__globals__ | {"scaled_dot_product_attention": _in_steps}
            f = FunctionType(f.__code__, names, argdefs=f.__defaults__)
        elif f is functional.scaled_dot_product_attention:
            f = _in_steps
        return f(*args, **(kwargs or {}))
