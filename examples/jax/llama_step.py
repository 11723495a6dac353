"""Forward and backward of a plain Llama in JAX, dumped for `goldshard compare`.

goldshard golden --out golden --dtype bf16
python llama_step.py golden dump
goldshard compare golden dump
"""

import argparse
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from safetensors.flax import load_file, save_file

Arrays = dict[str, Array]
DTYPES = {"f32": jnp.float32, "bf16": jnp.bfloat16, "f16": jnp.float16}


@dataclass
class Llama:
    """Adds a probe of zeros to each module's output. Its gradient is that of the output."""

    config: dict[str, Any]
    weights: Arrays
    probes: Arrays
    fused: bool
    seen: Arrays = field(default_factory=dict)

    def watch(self, name: str, x: Array) -> Array:
        self.seen[name] = x + self.probes[name]
        return self.seen[name]

    def linear(self, name: str, x: Array) -> Array:
        y = x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)
        return self.watch(f"{name}.output", y)

    def norm(self, name: str, x: Array) -> Array:
        wide = self.watch(f"{name}.input", x).astype(jnp.float32)
        scale = jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        y = (wide * scale).astype(x.dtype) * self.weights[f"{name}.weight"]
        return self.watch(f"{name}.output", y)

    def rotate(self, x: Array) -> Array:
        width = x.shape[-1]
        speeds = self.config.get("rope_parameters", self.config).get("rope_theta", 1e4) ** (
            -jnp.arange(0, width, 2) / width
        )
        angles = jnp.arange(x.shape[1])[:, None, None] * speeds
        cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
        low, high = jnp.split(x, 2, -1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        if self.fused:
            return jax.nn.dot_product_attention(q, k, v, is_causal=True)
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
        scores = jnp.einsum("bthd,bshd->bhts", q, k) * q.shape[-1] ** -0.5
        scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -jnp.inf)
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)

    def block(self, name: str, x: Array) -> Array:
        h = self.norm(f"{name}.input_layernorm", x)
        x = self.seen[f"{name}.input_layernorm.input"]
        q, k, v = (self.linear(f"{name}.self_attn.{each}_proj", h) for each in "qkv")
        heads = (*x.shape[:2], -1, q.shape[-1] // self.config["num_attention_heads"])
        y = self.attend(
            self.rotate(q.reshape(heads)), self.rotate(k.reshape(heads)), v.reshape(heads)
        )
        out = f"{name}.self_attn.o_proj"
        x = x + self.linear(out, self.watch(f"{out}.input", y.reshape(q.shape)))
        h = self.norm(f"{name}.post_attention_layernorm", x)
        x = self.seen[f"{name}.post_attention_layernorm.input"]
        gate, up = (self.linear(f"{name}.mlp.{each}_proj", h) for each in ("gate", "up"))
        down = f"{name}.mlp.down_proj"
        return x + self.linear(down, self.watch(f"{down}.input", jax.nn.silu(gate) * up))

    def loss(self, ids: Array, labels: Array) -> Array:
        table = self.weights["model.embed_tokens.weight"]
        x = self.watch("model.embed_tokens.output", table[ids])
        for layer in range(self.config["num_hidden_layers"]):
            x = self.block(f"model.layers.{layer}", x)
        head = self.weights.get("lm_head.weight", table)
        logits = self.watch("logits", self.norm("model.norm", x) @ head.T)
        logs = jax.nn.log_softmax(logits[:, :-1].astype(jnp.float32))
        targets = labels[:, 1:]
        chosen = jnp.take_along_axis(logs, jnp.maximum(targets, 0)[..., None], -1)[..., 0]
        return -jnp.mean(chosen, where=targets >= 0)


def run(golden: Path, folder: Path, fused: bool = False, jit: bool = False) -> None:
    options = json.loads((golden / "manifest.json").read_text())["options"]
    config = json.loads((golden / "model/config.json").read_text())
    dense = load_file(golden / "dense.safetensors")
    dtype, scale = DTYPES[options["dtype"]], options["loss_scale"]
    masters = load_file(golden / "model/model.safetensors")
    weights = {name: each.astype(dtype) for name, each in masters.items()}
    probes = {name: jnp.zeros(x.shape, dtype) for name, x in dense.items() if x.ndim == 3}

    def objective(weights: Arrays, probes: Arrays) -> tuple[Array, Arrays]:
        model = Llama(config, weights, probes, fused)
        loss = model.loss(dense["input_ids"], dense["labels"])
        return loss * scale, model.seen | {"loss": loss}

    step = jax.grad(objective, (0, 1), has_aux=True)
    (of_weights, of_probes), dump = (jax.jit(step) if jit else step)(weights, probes)
    gradients = of_weights | {name: x for name, x in of_probes.items() if name in dump}
    for name, gradient in gradients.items():
        dump[f"{name}.grad"] = gradient if scale == 1 else gradient.astype(jnp.float32) / scale
    folder.mkdir(parents=True, exist_ok=True)
    save_file(dump, folder / "rank0.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("golden", type=Path)
    parser.add_argument("dump", type=Path)
    parser.add_argument("--fused", action="store_true", help="use jax.nn.dot_product_attention")
    parser.add_argument("--jit", action="store_true", help="let XLA fuse the whole step")
    args = parser.parse_args()
    run(args.golden, args.dump, args.fused, args.jit)
