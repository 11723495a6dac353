"""GPT-2 and Llama with Megatron's tensor and sequence parallelism, in plain PyTorch."""

import torch
from golden_folder import Golden
from goldshard.torch import Dump
from kernel_choice import attention_kernel
from torch import Tensor
from torch.nn import functional
from world import groups, pair, same


class ParallelModel:
    """One rank's forward pass. It covers the plain forms of both models: no rotary scaling."""

    def __init__(self, golden: Golden, rank: int, attention: str = "eager") -> None:
        self.golden, self.rank, self.attention = golden, rank, attention
        self.tp, self.dp = groups(golden.options["tp"], golden.replicas)
        self.sp = golden.options["sp"]
        config = golden.config
        self.gpt2 = config["model_type"] == "gpt2"
        self.table = "transformer.wte" if self.gpt2 else "model.embed_tokens"
        self.layers = config["n_layer" if self.gpt2 else "num_hidden_layers"]
        self.heads = config["n_head" if self.gpt2 else "num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads", self.heads)
        self.head_dim = (
            config.get("head_dim")
            or golden.tensors[f"{self.table}.weight"]["shape"][1] // self.heads
        )
        self.vocabulary = golden.indices("logits", rank, 2)
        self.positions = golden.indices(f"{self.table}.output", rank, 1)
        self.length = golden.tensors["input_ids"]["shape"][1]
        # The batch and the dropout masks.
        self.given = golden.load(f"rank{rank}.safetensors")
        self.rows = torch.arange(0)
        self.masters = {
            name: self.load(name, whole).requires_grad_()
            for name, whole in golden.load("model/model.safetensors").items()
        }
        self.dump = Dump(golden.folder, self.masters, golden.options["loss_scale"])

    def load(self, name: str, whole: Tensor) -> Tensor:
        return self.golden.shard(name, self.rank, whole)

    def weight(self, name: str) -> Tensor | None:
        return self.masters[name].to(self.golden.dtype) if name in self.masters else None

    def owned(self, name: str, axis: int) -> Tensor:
        """Which of this rank's indices no earlier tensor rank holds too."""
        mine = self.golden.indices(name, self.rank, axis)
        if self.tp.index == 0:
            return torch.ones_like(mine, dtype=torch.bool)
        return ~torch.isin(mine, self.golden.indices(name, self.rank - 1, axis))

    # Into and out of a tensor-parallel region.

    def gather(self, x: Tensor) -> Tensor:
        return self.tp.gather(x, 1, self.positions, self.length) if self.sp else same(x)

    def reduce(self, x: Tensor) -> Tensor:
        return self.tp.reduce(x).index_select(1, self.positions)

    def enter(self, x: Tensor, names: list[str]) -> Tensor:
        for name in names:
            self.dump.watch(f"{name}.input", x)
        return pair(x, self.gather, self.reduce)

    def leave(self, x: Tensor) -> Tensor:
        return pair(x, self.reduce, self.gather)

    # Layers.

    def matrix(self, name: str) -> Tensor:
        """As [out, in]."""
        weight: Tensor = self.weight(f"{name}.weight")
        return weight.T if self.gpt2 else weight

    def column(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self.matrix(name), self.weight(f"{name}.bias"))

    def columns(self, names: list[str], x: Tensor) -> list[Tensor]:
        x = self.enter(x, names)
        return [
            self.kv_column(name, x)
            if name.endswith(("k_proj", "v_proj"))
            else self.dump.watch(f"{name}.output", self.column(name, x))
            for name in names
        ]

    def kv_column(self, name: str, x: Tensor) -> Tensor:
        """Ranks that share a kv head add their gradients of it, and one passes the sum on."""
        output = f"{name}.output"
        y = torch.where(self.owned(output, 2), self.column(name, x), self.column(name, x.detach()))
        held = self.golden.indices(output, self.rank, 2)
        width = self.kv_heads * self.head_dim
        y = self.dump.watch(output, y)
        return pair(y, same, lambda dy: self.tp.gather(dy, 2, held, width)[..., held])

    def row_product(self, name: str, x: Tensor) -> Tensor:
        y = self.leave(functional.linear(x, self.matrix(name)))
        bias = self.weight(f"{name}.bias")
        return y if bias is None else y + bias

    def row(self, name: str, x: Tensor) -> Tensor:
        y = self.row_product(name, self.dump.watch(f"{name}.input", x))
        return self.dump.watch(f"{name}.output", y)

    def normalize(self, name: str, x: Tensor) -> Tensor:
        weight = self.weight(f"{name}.weight")
        if self.gpt2:
            eps = self.golden.config.get("layer_norm_epsilon", 1e-5)
            return functional.layer_norm(x, x.shape[-1:], weight, self.weight(f"{name}.bias"), eps)
        squares = x.float().pow(2).mean(-1, keepdim=True)
        usual = 1e-5 if self.golden.config["model_type"] == "mixtral" else 1e-6
        eps = self.golden.config.get("rms_norm_eps", usual)
        return weight * (x.float() * torch.rsqrt(squares + eps)).to(x.dtype)

    def norm(self, name: str, x: Tensor) -> Tensor:
        y = self.normalize(name, self.dump.watch(f"{name}.input", x))
        return self.dump.watch(f"{name}.output", y)

    def dropout(self, name: str, x: Tensor) -> Tensor:
        mask = self.given.get(f"{name}.dropout_mask")
        return x if mask is None else x * mask[self.rows] / (1 - self.golden.options["dropout"])

    def look_up(self, ids: Tensor) -> Tensor:
        local = ids - self.vocabulary[0]
        mine = (local >= 0) & (local < len(self.vocabulary))
        rows = functional.embedding(local * mine, self.weight(f"{self.table}.weight"))
        return self.leave(rows * mine[..., None])

    def embed(self, ids: Tensor) -> Tensor:
        x = self.dump.watch(f"{self.table}.output", self.look_up(ids))
        if not self.gpt2:
            return x
        positions = self.positions.expand(len(ids), -1)
        rows = functional.embedding(positions, self.weight("transformer.wpe.weight"))
        return self.dropout("transformer.drop", x + self.dump.watch("transformer.wpe.output", rows))

    # Attention, on [B, heads, T, D].

    def angles(self) -> Tensor:
        theta = self.golden.config.get("rope_theta", 10000.0)
        frequencies = 1 / theta ** (torch.arange(0, self.head_dim, 2) / self.head_dim)
        return torch.outer(torch.arange(self.length), frequencies).to(self.golden.device)

    def rotate(self, x: Tensor) -> Tensor:
        cos, sin = self.angles().cos().to(x.dtype), self.angles().sin().to(x.dtype)
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def kv_head_of_each_query(self) -> Tensor:
        queries = torch.arange(self.heads).tensor_split(self.tp.size)[self.tp.index]
        heads = queries // (self.heads // self.kv_heads)
        return heads - heads[0]

    def scale(self) -> float:
        return float(self.head_dim**-0.5)

    def attend(self, dropout: str, qkv: list[Tensor]) -> Tensor:
        q, k, v = (x.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for x in qkv)
        if not self.gpt2:
            q, k = self.rotate(q), self.rotate(k)
        k, v = (x[:, self.kv_head_of_each_query()] for x in (k, v))
        if self.attention != "eager" and self.golden.options["dropout"] == 0:
            with attention_kernel(self.attention):
                y = functional.scaled_dot_product_attention(
                    q, k, v, is_causal=True, scale=self.scale()
                )
        else:
            future = q.new_ones(self.length, self.length, dtype=torch.bool).triu(1)
            scores = (q @ k.transpose(2, 3) * self.scale()).masked_fill(future, -torch.inf)
            y = self.dropout(dropout, scores.softmax(-1)) @ v
        return y.transpose(1, 2).flatten(2)

    # The models.

    def gpt2_block(self, name: str, x: Tensor) -> Tensor:
        [qkv] = self.columns([f"{name}.attn.c_attn"], self.norm(f"{name}.ln_1", x))
        y = self.attend(f"{name}.attn.attn_dropout", list(qkv.chunk(3, -1)))
        x = x + self.dropout(f"{name}.attn.resid_dropout", self.row(f"{name}.attn.c_proj", y))
        [y] = self.columns([f"{name}.mlp.c_fc"], self.norm(f"{name}.ln_2", x))
        y = self.row(f"{name}.mlp.c_proj", functional.gelu(y, approximate="tanh"))
        return x + self.dropout(f"{name}.mlp.dropout", y)

    def mlp(self, name: str, x: Tensor) -> Tensor:
        gate, up = self.columns([f"{name}.gate_proj", f"{name}.up_proj"], x)
        return self.row(f"{name}.down_proj", functional.silu(gate) * up)

    def llama_block(self, name: str, x: Tensor) -> Tensor:
        attn = f"{name}.self_attn"
        y = self.norm(f"{name}.input_layernorm", x)
        y = self.attend(attn, self.columns([f"{attn}.{part}_proj" for part in "qkv"], y))
        x = x + self.row(f"{attn}.o_proj", y)
        return x + self.mlp(f"{name}.mlp", self.norm(f"{name}.post_attention_layernorm", x))

    def head_weight(self) -> Tensor:
        tied = "lm_head.weight" not in self.masters
        return self.weight(f"{self.table if tied else 'lm_head'}.weight")

    def logits(self, rows: Tensor) -> Tensor:
        """This rank's vocabulary, for some rows of its batch."""
        self.rows = rows
        x = self.embed(self.given["input_ids"][rows])
        block = self.gpt2_block if self.gpt2 else self.llama_block
        for layer in range(self.layers):
            name = f"transformer.h.{layer}" if self.gpt2 else f"model.layers.{layer}"
            x = self.dump.watch(f"{name}.output", block(name, self.dump.watch(f"{name}.input", x)))
        x = self.norm("transformer.ln_f" if self.gpt2 else "model.norm", x)
        y = functional.linear(self.enter(x, ["lm_head"]), self.head_weight())
        return self.dump.watch("logits", self.dump.watch("lm_head.output", y))
