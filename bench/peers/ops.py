"""The ops in plain PyTorch, for any float dtype. The evidence suite judges these too."""

import torch
from torch import Tensor
from torch.nn import functional


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def attention(q: Tensor, k: Tensor, v: Tensor, **options: object) -> Tensor:
    by_head = (x.transpose(1, 2) for x in (q, k, v))
    out = functional.scaled_dot_product_attention(*by_head, enable_gqa=True, **options)
    return out.transpose(1, 2)


def rotary(x: Tensor, start: int = 0) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    frequencies = 1 / 10000 ** (torch.arange(0, x.shape[3], 2, dtype=dtype) / x.shape[3])
    positions = torch.arange(start, start + x.shape[1])[:, None, None]
    angles = (positions * frequencies.repeat(2)).to(x.device)
    low, high = x.chunk(2, -1)
    return x * angles.cos().to(x.dtype) + torch.cat([-high, low], -1) * angles.sin().to(x.dtype)


def grouped_matmul(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return torch.cat([x @ w for x, w in zip(a.tensor_split(offsets[:-1].tolist()), b, strict=True)])


def experts(x: Tensor, gate_up: Tensor, down: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    out = torch.zeros_like(x)
    for expert in range(len(down)):
        tokens, places = torch.where(indices == expert)
        gate, up = (x[tokens] @ gate_up[expert].T).chunk(2, -1)
        own = (functional.silu(gate) * up) @ down[expert].T
        out = out.index_add(0, tokens, own * weights[tokens, places, None])
    return out


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Widened on the CPU, whose kernel adds the rows of a 16-bit bias gradient in 16 bits."""
    up = wide if x.is_cpu else torch.as_tensor
    return functional.layer_norm(up(x), bias.shape, up(weight), up(bias)).to(x.dtype)


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0) -> Tensor:
    return functional.cross_entropy(
        wide(logits), labels, reduction="none", label_smoothing=smoothing
    )


def adamw(
    weight: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: int = 4
) -> dict[str, Tensor]:
    """With a learning rate of 0.1."""
    dtype = torch.promote_types(weight.dtype, torch.float32)
    master, gradient, m, v = (x.to(dtype, copy=True) for x in (weight, grad, exp_avg, exp_avg_sq))
    master.grad = gradient
    optimizer = torch.optim.AdamW([master], lr=0.1, fused=not master.is_cpu)
    count = torch.tensor(step - 1.0, device=master.device)
    optimizer.state[master] = {"step": count, "exp_avg": m, "exp_avg_sq": v}
    optimizer.step()
    return {"out": master.to(weight.dtype), "exp_avg": m, "exp_avg_sq": v}


def quantize(w: Tensor) -> dict[str, Tensor]:
    """To 4 bits, in groups of 64."""
    groups = wide(w).unflatten(1, (-1, 64))
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    step, from_low = ((high - low) / 15).clamp(min=1e-7), low.abs() > high.abs()
    edge, scales = low.where(from_low, high), step.where(from_low, -step)
    steps = (edge / scales).round()
    scales, biases = scales.where(steps == 0, edge / steps), edge.where(steps != 0, 0)
    codes = ((groups - biases) / scales).round().clamp(0, 15).to(torch.uint8).flatten(1)
    out = (codes[:, ::2] + 16 * codes[:, 1::2]).view(torch.uint32)
    return {"out": out, "scales": scales[..., 0].to(w.dtype), "biases": biases[..., 0].to(w.dtype)}


def quantized_matmul(x: Tensor, w: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
    pairs = w.view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], 2).view(*scales.shape, 64)
    decoded = codes * wide(scales)[..., None] + biases[..., None]
    return x @ decoded.flatten(1).to(x.dtype).T


def block_quantize(x: Tensor) -> Tensor:
    """To mxfp8 and back."""
    blocks = wide(x).unflatten(1, (-1, 32))
    scales = torch.exp2(blocks.abs().amax(2, keepdim=True).frexp().exponent - 9)
    codes = (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return (codes.to(blocks.dtype) * scales).flatten(1)


def scaled_matmul(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    """The result has the dtype of the scales."""
    scale = wide(scale_a) * scale_b
    return (a.to(scale.dtype) @ b.to(scale.dtype) * scale).to(scale_a.dtype)
