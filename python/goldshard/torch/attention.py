"""Fused attention as its steps in the inputs' dtype, which grants what fused kernels round."""

from dataclasses import dataclass
from math import inf
from types import FunctionType
from typing import Any

import torch
from torch._higher_order_ops.flex_attention import flex_attention, math_attention
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from goldshard.torch.calls import Call, words

KINDS = words("""
    cudnn_attention efficient_attention flash_attention flash_attention_for_cpu
    fused_attention_overrideable
""")
NAMES = {f"_scaled_dot_product_{kind}{way}" for kind in KINDS for way in ("", "_backward")}
# These take tokens before heads, and may take sequences of several lengths end to end.
PACKED = {
    f"_{kind}_attention_{way}" for kind in ("flash", "efficient") for way in ("forward", "backward")
}
UNKNOWN = ("q_descale", "seqused_k", "seqlen_k", "alibi_slopes", "block_table", "window_size")


def _scaled(x: torch.Tensor, q: torch.Tensor, scale: float | None) -> torch.Tensor:
    """Kernels hold the scale in f32."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * (q.size(-1) ** -0.5 if scale is None else scale)).to(x.dtype)


def _scores(
    q: torch.Tensor, k: torch.Tensor, mask: torch.Tensor | None, causality: str, scale: float | None
) -> torch.Tensor:
    scores = _scaled(q @ k.mT, q, scale)
    if causality != "none":
        first = 1 + (k.size(-2) - q.size(-2) if causality == "causal" else 0)
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(first)
        scores = scores.masked_fill(later, -inf)
    if mask is None:
        return scores
    return scores.masked_fill(~mask, -inf) if mask.dtype == torch.bool else scores + mask


def _for_each_head(x: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    return x.repeat_interleave(q.size(-3) // x.size(-3), -3)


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
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    scores = _scores(query, key, attn_mask, "top-left" if is_causal else "none", scale)
    weights = torch.ops.aten._safe_softmax(scores, -1).to(value.dtype)
    return functional.dropout(weights, dropout_p) @ value


class AttentionInSteps(TorchFunctionMode):  # type: ignore[misc]
    """For a reference. PyTorch has switches for this, but they are process-wide."""

    def __torch_function__(self, f: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if f is functional.multi_head_attention_forward:  # No mode sees the calls within it.
            names = f.__globals__ | {"scaled_dot_product_attention": _in_steps}
            f = FunctionType(f.__code__, names, argdefs=f.__defaults__)
        elif f is functional.scaled_dot_product_attention:
            f = _in_steps
        elif f is flex_attention:
            f = math_attention
        return f(*args, **(kwargs or {}))


@dataclass
class Attention:
    """A call of any fused kernel. Its tensors are [B, H, T, D], by the names of our table."""

    inputs: dict[str, Any]
    results: dict[str, torch.Tensor]
    causality: str
    scale: float | None
    # What backward was given of forward's results. In ring attention they are of more keys.
    given: dict[str, torch.Tensor]

    def in_steps(self) -> dict[str, torch.Tensor]:
        q, k, v, mask, dy = (self.inputs[key] for key in ("q", "k", "v", "mask", "out.grad"))
        keys, values = _for_each_head(k, q), _for_each_head(v, q)
        scores = _scores(q, keys, mask, self.causality, self.scale)
        scores = scores.to(torch.promote_types(q.dtype, torch.float32))
        lse = self.given["lse"] if "lse" in self.given else scores.logsumexp(-1)
        weights = (scores - lse[..., None]).exp().masked_fill(scores == -inf, 0).to(q.dtype)
        if dy is None:  # Kernels differ in the lse of a query that has no key.
            return {"out": weights @ values, "lse": lse.masked_fill(lse == -inf, torch.nan)}
        ds = weights * (dy @ values.mT - (dy * self.given["out"]).sum(-1, keepdim=True))
        scaled = _scaled(ds, q, self.scale)
        dk, dv = (x.unflatten(1, (k.size(1), -1)).sum(2) for x in (scaled.mT @ q, weights.mT @ dy))
        return {"q.grad": scaled @ keys, "k.grad": dk, "v.grad": dv, "mask.grad": ds}


def _visible(call: Call, queries: int, keys: int) -> torch.Tensor:
    """[T, S], for a packed call."""
    args = call.args

    def locate(count: int, starts: torch.Tensor | None, from_end: bool) -> tuple[Any, Any]:
        """Each token's sequence, and its place in that."""
        starts = torch.tensor([0, count]) if starts is None else starts.long()
        sequence = torch.bucketize(torch.arange(count), starts[1:-1], right=True)
        return sequence, torch.arange(count) - starts[sequence + from_end]

    from_end = args.get("custom_mask_type") != 1
    of_q, row = locate(queries, args.get("cum_seq_q", args.get("cu_seqlens_q")), from_end)
    of_k, column = locate(keys, args.get("cum_seq_k", args.get("cu_seqlens_k")), from_end)
    is_causal = args.get("is_causal") or args.get("custom_mask_type")
    visible, ahead = of_q[:, None] == of_k, column - row[:, None]
    for most, sign in (
        (0 if is_causal else args.get("window_size_right"), 1),
        (args.get("window_size_left"), -1),
    ):
        visible &= sign * ahead <= (inf if most is None or most < 0 else most)
    return visible


def attention_of(call: Call) -> Attention:
    """Raises UnsupportedError for a form that is not known here."""
    args, is_packed, is_backward = call.args, call.name in PACKED, "backward" in call.name
    if args["dropout_p"]:
        raise call.refuse("it draws a dropout mask that it does not show")
    if unknown := [key for key in UNKNOWN if args.get(key) is not None]:
        raise call.refuse(f"it has {unknown[0]}")

    def by_head(x: torch.Tensor) -> torch.Tensor:
        return (x[None] if x.ndim == 3 else x).transpose(1, 2) if is_packed else x

    q, k, v = (by_head(args[key]) for key in ("query", "key", "value"))
    mask = next((args[key] for key in ("attn_mask", "attn_bias", "bias") if key in args), None)
    is_from_end = "flash" in call.name and "cpu" not in call.name
    causality = (
        "none" if is_packed or not args["is_causal"] else "causal" if is_from_end else "top-left"
    )
    if is_packed:
        visible = _visible(call, q.size(2), k.size(2))
        mask = visible if mask is None else mask.masked_fill(~visible, -inf)

    def kept(tensors: dict[str, Any]) -> dict[str, torch.Tensor]:
        found = {key: x for key, x in tensors.items() if x is not None and x.numel()}
        lse = found.pop("lse", None)
        found = {key: x if key == "mask.grad" else by_head(x) for key, x in found.items()}
        if lse is not None and args.get("cu_seqlens_q") is None:  # Some pad it, or add an axis.
            found["lse"] = (lse[None] if lse.ndim == 2 else lse).flatten(2)[..., : q.size(2)]
        return found

    names = ("q.grad", "k.grad", "v.grad", "mask.grad") if is_backward else ("out", "lse")
    dy = by_head(next(iter(args.values()))) if is_backward else None
    return Attention(
        {"q": q, "k": k, "v": v, "mask": mask, "out.grad": dy},
        kept(dict(zip(names, call.results, strict=False))),
        causality,
        args["scale"],
        kept({"out": args.get("out"), "lse": args.get("logsumexp")}),
    )
