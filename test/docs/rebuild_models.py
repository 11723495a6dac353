"""The models and the update of docs/numerics.md. Tensors are flat lists, in row-major order."""

import contextlib
import math
from decimal import Decimal

import rebuild_ops as ops
from rebuild_numbers import cos, mean, norm, rounded, sin, sqrt, uniforms
from rebuild_ops import Element, each


def rows(x, width):
    return [x[i : i + width] for i in range(0, len(x), width)]


def flat(parts):
    return [element for part in parts for element in part]


class Step:
    """One training step. `results` has its tensors, under the names of docs/golden-values.md."""

    def __init__(self, config, options, masters, ids, seq):
        self.config, self.options, self.masters = config, options, masters
        self.ids, self.seq, self.dtype = ids, seq, options["dtype"]
        self.weights = {name: self.elements(master) for name, master in masters.items()}
        self.tape, self.traced, self.results = [], {}, {}

    def elements(self, values):
        return [Element(rounded(value, self.dtype)) for value in values]

    def run(self, op, *operands):
        running = op(*operands)
        y = self.elements(next(running))
        self.tape.append((running, y))
        return y

    def trace(self, name, x, y):
        self.traced |= {f"{name}.input": x, f"{name}.output": y}
        return y

    def embedding(self, name, ids, padding=None):
        table = rows(self.weights[f"{name}.weight"], self.width)
        # Terms that go to a copy of a row never reach the table.
        looked_up = flat(self.elements(table[i]) if i == padding else table[i] for i in ids)
        self.traced[f"{name}.output"] = y = self.run(ops.identity, looked_up)
        return y

    def linear(self, name, x, transposed=False, tied_to=None):
        tokens = rows(x, len(x) // len(self.ids))
        w, inputs = self.weights[f"{tied_to or name}.weight"], len(tokens[0])
        w = list(each(*rows(w, len(w) // inputs))) if transposed else rows(w, inputs)
        bias = self.weights.get(f"{name}.bias") or self.elements([0] * len(w))
        return self.trace(name, x, flat(self.run(ops.linear, token, w, bias) for token in tokens))

    def norm(self, op, name, x, eps):
        own = [self.weights[n] for n in (f"{name}.weight", f"{name}.bias") if n in self.weights]
        return self.trace(name, x, flat(self.run(op, t, *own, eps) for t in rows(x, self.width)))

    def mask(self, name, count):
        rate, step = self.options["dropout"], self.options["steps"] - 1
        kept = [u0 >= rounded(rate) for u0, _ in uniforms(self.options["seed"], name, step, count)]
        if rate:
            self.results[f"{name}.dropout_mask"] = kept
        return kept

    def dropout(self, name, x):
        rate = self.options["dropout"]
        return self.run(ops.dropout, x, self.mask(name, len(x)), rate) if rate else x

    def attention(self, name, q, k, v, size, scale):
        q, k, v = (rows(rows(x, size), len(x) // size // len(self.ids)) for x in (q, k, v))
        heads, kv_heads, y = len(q[0]), len(k[0]), []
        masks = rows(self.mask(name, len(q) * heads * self.seq), self.seq)
        for token in range(len(q)):
            sample, position = divmod(token, self.seq)
            seen = range(token - position, token + 1)
            for h in range(heads):
                keys, values = ([x[j][h * kv_heads // heads] for j in seen] for x in (k, v))
                kept = masks[(sample * heads + h) * self.seq + position][: len(seen)]
                rate = self.options["dropout"]
                y += self.run(ops.attention, q[token][h], keys, values, scale, kept, rate)
        return y

    def frequency(self, i, size):
        power = Decimal(self.config.get("rope_theta", 10000)) ** Decimal(rounded(2 * i / size))
        f = 1 / rounded(float(power))
        scaling = self.config.get("rope_scaling")
        if not scaling:
            return f
        if scaling["rope_type"] == "linear":
            return f / scaling["factor"]
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        u = (scaling["original_max_position_embeddings"] / (2 * math.pi / f) - low) / (high - low)
        u = rounded(min(max(u, 0), 1))
        return (1 - u) * (f / scaling["factor"]) + u * f

    def rotary(self, x, size):
        frequencies, y = [self.frequency(i, size) for i in range(size // 2)], []
        for token, features in enumerate(rows(x, len(x) // len(self.ids))):
            c, s = ([wave(token % self.seq * f) for f in frequencies] for wave in (cos, sin))
            y += flat(self.run(ops.rotary, head, c, s) for head in rows(features, size))
        return y

    def llama(self):
        get = self.config.get
        self.width, size, eps = get("hidden_size"), get("head_dim"), get("rms_norm_eps", 1e-6)
        x = self.embedding("model.embed_tokens", self.ids, get("pad_token_id"))
        for i in range(get("num_hidden_layers")):
            layer, start = f"model.layers.{i}", x
            n = self.norm(ops.rms_norm, f"{layer}.input_layernorm", x, eps)
            q, k, v = (self.linear(f"{layer}.self_attn.{part}_proj", n) for part in "qkv")
            q, k = self.rotary(q, size), self.rotary(k, size)
            a = self.attention(f"{layer}.self_attn", q, k, v, size, 1 / math.sqrt(size))
            x = self.run(ops.add, x, self.linear(f"{layer}.self_attn.o_proj", a))
            n = self.norm(ops.rms_norm, f"{layer}.post_attention_layernorm", x, eps)
            gate, up = (self.linear(f"{layer}.mlp.{part}_proj", n) for part in ("gate", "up"))
            gate = self.run(ops.activation, gate, get("hidden_act", "silu"))
            down = self.linear(f"{layer}.mlp.down_proj", self.run(ops.multiply, gate, up))
            x = self.trace(layer, start, self.run(ops.add, x, down))
        tied_to = "model.embed_tokens" if get("tie_word_embeddings") else None
        return self.linear("lm_head", self.norm(ops.rms_norm, "model.norm", x, eps), False, tied_to)

    def gpt2(self):
        get = self.config.get
        self.width, eps = get("n_embd"), get("layer_norm_epsilon", 1e-5)
        size = self.width // get("n_head")
        x = self.embedding("transformer.wte", self.ids)
        places = self.embedding("transformer.wpe", [i % self.seq for i in range(len(self.ids))])
        x = self.dropout("transformer.drop", self.run(ops.add, x, places))
        for i in range(get("n_layer")):
            layer, start = f"transformer.h.{i}", x
            scale = 1 / math.sqrt(size) / (i + 1 if get("scale_attn_by_inverse_layer_idx") else 1)
            n = self.norm(ops.layer_norm, f"{layer}.ln_1", x, eps)
            thirds = rows(self.linear(f"{layer}.attn.c_attn", n, transposed=True), self.width)
            q, k, v = (flat(thirds[j::3]) for j in range(3))
            a = self.attention(f"{layer}.attn.attn_dropout", q, k, v, size, scale)
            a = self.linear(f"{layer}.attn.c_proj", a, transposed=True)
            x = self.run(ops.add, x, self.dropout(f"{layer}.attn.resid_dropout", a))
            n = self.norm(ops.layer_norm, f"{layer}.ln_2", x, eps)
            m = self.linear(f"{layer}.mlp.c_fc", n, transposed=True)
            m = self.run(ops.activation, m, get("activation_function", "gelu_new"))
            m = self.linear(f"{layer}.mlp.c_proj", m, transposed=True)
            m = self.dropout(f"{layer}.mlp.dropout", m)
            x = self.trace(layer, start, self.run(ops.add, x, m))
        n = self.norm(ops.layer_norm, "transformer.ln_f", x, eps)
        return self.linear("lm_head", n, tied_to="transformer.wte")

    def forward_and_backward(self, labels, loss_scale):
        self.traced["logits"] = logits = getattr(self, self.config["model_type"])()
        targets = flat([*row[1:], -100] for row in rows(labels, self.seq))
        pairs = [p for p in each(rows(logits, self.config["vocab_size"]), targets) if p[1] != -100]
        dy = rounded(1 / len(pairs) * loss_scale)
        self.results["loss"] = [mean([ops.cross_entropy(x, label, dy) for x, label in pairs])]
        for running, y in reversed(self.tape):
            with contextlib.suppress(StopIteration):
                running.send([element.gradient(self.dtype) for element in y])
        self.results |= self.traced
        for tensors, dtype in (self.traced, self.dtype), (self.weights, "f32"):
            for name, x in tensors.items():
                self.results[f"{name}.grad"] = [xi.gradient(dtype) / loss_scale for xi in x]

    def update(self, moments, t):
        lr, decay, eps, limit = (self.options[key] for key in ("lr", "weight_decay", "eps", "clip"))
        beta1, beta2 = self.options["betas"]
        total = norm(flat(self.results[f"{name}.grad"] for name in self.masters))
        self.results["grad_norm"] = [total]
        clip = min(limit / (total + 1e-6), 1) if limit else 1
        rate, root = lr / (1 - power(beta1, t)), math.sqrt(1 - power(beta2, t))
        for name, master in self.masters.items():
            names = [f"{name}.{suffix}" for suffix in ("exp_avg", "exp_avg_sq", "updated")]
            before, after = [moments.get(n, [rounded(0)] * len(master)) for n in names[:2]], []
            for m, v, w, gradient in each(*before, master, self.results[f"{name}.grad"]):
                g = gradient * clip
                m = m + (1 - beta1) * (g - m)
                v = v * beta2 + (1 - beta2) * g * g
                after.append((m, v, w * (1 - lr * decay) - rate * (m / (sqrt(v) / root + eps))))
            self.results.update(each(names, each(*after)))


def power(base, t):
    result = 1.0
    while t:
        result, base, t = result * base if t & 1 else result, base * base, t >> 1
    return result
