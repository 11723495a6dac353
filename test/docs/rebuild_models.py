"""The models and the update of docs/numerics.md. Tensors are flat lists, in row-major order."""

import contextlib
import math
from fnmatch import fnmatchcase
from functools import partial
from itertools import accumulate, pairwise, product

import rebuild_ops as ops
from rebuild_numbers import cos, dot, mean, norm, rounded, sin, sqrt, uniforms
from rebuild_ops import Element, each
from rebuild_positions import frequencies_and_scale, rotary_settings, slides


def rows(x, width):
    return [x[i : i + width] for i in range(0, len(x), width)]


def flat(parts):
    return [element for part in parts for element in part]


def cut(x, *widths):
    """The parts of a fused result, which lie end to end over and over."""
    groups, ends = rows(x, sum(widths)), pairwise(accumulate(widths, initial=0))
    return [flat(group[begin:end] for group in groups) for begin, end in ends]


class Step:
    """One training step. `results` has its tensors, under the names of docs/files.md."""

    def __init__(self, config, options, masters, batch):
        self.config, self.options, self.masters, self.batch = config, options, masters, batch
        self.kind, self.dtype, self.seq = config["model_type"], options["dtype"], len(batch[0].ids)
        self.ids, self.positions = flat(r.ids for r in batch), flat(r.positions for r in batch)
        self.gemma = self.kind in ("gemma2", "gemma3_text")
        self.weights = {name: self.elements(master) for name, master in masters.items()}
        self.tape, self.traced, self.results = [], {}, {}
        # Of each real token at each router: its experts and probabilities.
        self.routings, self.balancing = [], []

    def elements(self, values, dtype=None):
        return [Element(rounded(value, dtype or self.dtype)) for value in values]

    def run(self, op, *operands, dtype=None):
        running = op(*operands)
        y = self.elements(next(running), dtype)
        self.tape.append((running, y, dtype or self.dtype))
        return y

    def trace(self, name, x, y):
        self.traced |= {f"{name}.input": x, f"{name}.output": y}
        return y

    def tokens(self, x):
        return rows(x, len(x) // len(self.ids))

    def embedding(self, name, ids, padding=None):
        table = rows(self.weights[f"{name}.weight"], self.width)
        # Terms that go to a copy of a row never reach the table.
        looked_up = flat(self.elements(table[i]) if i == padding else table[i] for i in ids)
        y = self.run(ops.identity, looked_up)
        if self.gemma:
            y = self.run(ops.multiply, y, self.elements([math.sqrt(self.width)] * len(y)))
        self.traced[f"{name}.output"] = y
        return y

    def linear(self, name, x, transposed=False, tied_to=None):
        tokens = self.tokens(x)
        w = self.weights.get(f"{name}.weight") or self.weights[f"{tied_to}.weight"]
        inputs = len(tokens[0])
        w = list(each(*rows(w, len(w) // inputs))) if transposed else rows(w, inputs)
        bias = self.weights.get(f"{name}.bias") or self.elements([0] * len(w))
        return self.trace(name, x, flat(self.run(ops.linear, token, w, bias) for token in tokens))

    def norm(self, name, x):
        """Over as many features as the weight has: of one head, or of a whole token."""
        w, b = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        op = (ops.layer_norm, w, b, self.eps) if b else (ops.rms_norm, w, self.eps, self.gemma)
        return self.trace(name, x, flat(self.run(op[0], part, *op[1:]) for part in rows(x, len(w))))

    def heads_first(self, name):
        """Gives a norm's traced tensors the axes [batch, heads, seq, features]."""
        for key in f"{name}.input", f"{name}.output":
            tokens = [rows(token, self.size) for token in self.tokens(self.traced[key])]
            self.traced[key] = flat(flat(flat(each(*sample)) for sample in rows(tokens, self.seq)))

    def mask(self, name, count):
        rate, step = self.options["dropout"], self.options["steps"] - 1
        kept = [u0 >= rounded(rate) for u0, _ in uniforms(self.options["seed"], name, step, count)]
        if rate:
            self.results[f"{name}.dropout_mask"] = kept
        return kept

    def dropout(self, name, x):
        rate = self.options["dropout"]
        return self.run(ops.dropout, x, self.mask(name, len(x)), rate) if rate else x

    def attention(self, name, q, k, v, scale, window=None, cap=None):
        q, k, v = (rows(self.tokens(rows(x, self.size)), self.seq) for x in (q, k, v))
        heads, kv_heads, rate, y = len(q[0][0]), len(k[0][0]), self.options["dropout"], []
        masks = rows(self.mask(name, len(self.ids) * heads * self.seq), self.seq)
        for (b, row), i, h in product(enumerate(self.batch), range(self.seq), range(heads)):
            seen = row.seen_from(i, window)
            keys, values = ([x[b][j][h * kv_heads // heads] for j in seen] for x in (k, v))
            kept = [masks[(b * heads + h) * self.seq + i][j] for j in seen]
            y += self.run(ops.attention, q[b][i][h], keys, values, scale, cap, kept, rate)
        return y

    def rotary(self, x, sliding=False):
        rope, y = rotary_settings(self.config, sliding), []
        last_position = max(row.last_position for row in self.batch)
        frequencies, m = frequencies_and_scale(rope, self.size, last_position)
        for position, features in each(self.positions, self.tokens(x)):
            c, s = ([wave(position * f) * m for f in frequencies] for wave in (cos, sin))
            y += flat(self.run(ops.rotary, head, c, s) for head in rows(features, self.size))
        return y

    def llama_attention(self, name, n, sliding):
        get = self.config.get
        if self.kind == "phi3":
            heads = get("num_attention_heads"), *[get("num_key_value_heads")] * 2
            q, k, v = cut(self.linear(f"{name}.qkv_proj", n), *(h * self.size for h in heads))
        else:
            q, k, v = (self.linear(f"{name}.{part}_proj", n) for part in "qkv")
        if self.kind in ("qwen3", "qwen3_moe", "olmo2", "gemma3_text"):
            q, k = self.norm(f"{name}.q_norm", q), self.norm(f"{name}.k_norm", k)
        if self.kind == "gemma3_text":
            self.heads_first(f"{name}.q_norm")
            self.heads_first(f"{name}.k_norm")
        q, k = self.rotary(q, sliding), self.rotary(k, sliding)
        scale = 1 / math.sqrt(get("query_pre_attn_scalar") if self.gemma else self.size)
        window = get("sliding_window") if sliding else None
        cap = get("attn_logit_softcapping") if self.kind == "gemma2" else None
        return self.linear(f"{name}.o_proj", self.attention(name, q, k, v, scale, window, cap))

    def expert(self, name, number, x):
        def project(part, x):
            all_rows = rows(self.weights[f"{name}.experts.{part}_proj"], len(x))
            w = rows(all_rows, len(all_rows) // self.experts)[number]
            return self.run(ops.linear, x, w, self.elements([0] * len(w)))

        both = project("gate_up", self.run(ops.identity, x))
        gate, up = rows(both, len(both) // 2)
        return project("down", self.run(ops.multiply, self.run(ops.activation, gate, "silu"), up))

    def mixture(self, name, n):
        logits, indices, y = self.tokens(self.linear(f"{name}.gate", n)), [], []
        self.experts, is_mixtral = len(logits[0]), self.kind == "mixtral"
        count = self.config.get("num_experts_per_tok", 2)
        normalize = is_mixtral or self.config.get("norm_topk_prob")
        for x, z, is_real in each(self.tokens(n), logits, flat(row.mask for row in self.batch)):
            chosen, p = sorted(range(len(z)), key=lambda i: -z[i])[:count], []
            balancing = self.balancing if is_real else []
            w = self.run(ops.route, z, chosen, normalize, p, balancing, dtype="f32")
            w = w if is_mixtral else self.run(ops.identity, w)
            y += self.run(ops.weighted_sum, [self.expert(name, e, x) for e in chosen], w)
            indices += chosen
            if is_real:
                self.routings.append((chosen, p))
        self.results[f"{name}.gate.indices"] = indices
        return self.trace(f"{name}.experts", n, y)

    def balance(self, weight, loss_scale):
        chosen, p = each(*self.routings)
        counts = [flat(chosen).count(e) for e in range(self.experts)]
        factor = self.experts / len(p) ** 2
        self.results["loss"][0] += dot(counts, list(map(dot, each(*p)))) * factor * weight
        self.balancing += [rounded(n * (weight * loss_scale * factor)) for n in counts]

    def llama_mlp(self, name, n):
        get = self.config.get
        if f"{name}.gate.weight" in self.weights:
            return self.mixture(name, n)
        if self.kind == "phi3":
            gate, up = cut(self.linear(f"{name}.gate_up_proj", n), *[get("intermediate_size")] * 2)
        else:
            gate, up = (self.linear(f"{name}.{part}_proj", n) for part in ("gate", "up"))
        key, default = "hidden_act", "silu"
        if self.gemma:
            key, default = "hidden_activation", "gelu_pytorch_tanh"
        gate = self.run(ops.activation, gate, get(key, default))
        return self.linear(f"{name}.down_proj", self.run(ops.multiply, gate, up))

    def llama_block(self, layer, x, sliding):
        # The norms before and after attention, and those before and after the MLP.
        norms = "input", None, "post_attention", None
        if self.kind == "olmo2":
            norms = None, "post_attention", None, "post_feedforward"
        if self.gemma:
            norms = "input", "post_attention", "pre_feedforward", "post_feedforward"
        attention = partial(self.llama_attention, f"{layer}.self_attn", sliding=sliding)
        branches = {"attn": attention, "mlp": partial(self.llama_mlp, f"{layer}.mlp")}
        for (name, branch), (before, after) in each(branches.items(), rows(norms, 2)):
            y = branch(self.norm(f"{layer}.{before}_layernorm", x) if before else x)
            if after:
                y = self.norm(f"{layer}.{after}_layernorm", y)
            if self.kind == "phi3":
                y = self.dropout(f"{layer}.resid_{name}_dropout", y)
            x = self.run(ops.add, x, y)
        return x

    def llama(self):
        """And its relatives."""
        get = self.config.get
        self.width, self.size = get("hidden_size"), get("head_dim")
        self.eps = get("rms_norm_eps", 1e-5 if self.kind in ("phi3", "olmo2", "mixtral") else 1e-6)
        padding = get("pad_token_id", {"gemma2": 0, "gemma3_text": 0, "olmo2": 1}.get(self.kind))
        x = self.embedding("model.embed_tokens", self.ids, padding)
        for i in range(get("num_hidden_layers")):
            layer = f"model.layers.{i}"
            x = self.trace(layer, x, self.llama_block(layer, x, slides(self.config, i)))
        logits = self.linear("lm_head", self.norm("model.norm", x), tied_to="model.embed_tokens")
        cap = self.gemma and get("final_logit_softcapping")
        return self.run(ops.soft_cap, logits, cap) if cap else logits

    def gpt2(self):
        get = self.config.get
        self.width, self.eps = get("n_embd"), get("layer_norm_epsilon", 1e-5)
        self.size = self.width // get("n_head")
        x = self.embedding("transformer.wte", self.ids)
        places = self.embedding("transformer.wpe", self.positions)
        x = self.dropout("transformer.drop", self.run(ops.add, x, places))
        for i in range(get("n_layer")):
            layer, start = f"transformer.h.{i}", x
            scale = 1 / math.sqrt(self.size)
            scale /= i + 1 if get("scale_attn_by_inverse_layer_idx") else 1
            n = self.norm(f"{layer}.ln_1", x)
            qkv = self.linear(f"{layer}.attn.c_attn", n, transposed=True)
            a = self.attention(f"{layer}.attn.attn_dropout", *cut(qkv, *[self.width] * 3), scale)
            a = self.linear(f"{layer}.attn.c_proj", a, transposed=True)
            x = self.run(ops.add, x, self.dropout(f"{layer}.attn.resid_dropout", a))
            m = self.linear(f"{layer}.mlp.c_fc", self.norm(f"{layer}.ln_2", x), transposed=True)
            m = self.run(ops.activation, m, get("activation_function", "gelu_new"))
            m = self.linear(f"{layer}.mlp.c_proj", m, transposed=True)
            m = self.dropout(f"{layer}.mlp.dropout", m)
            x = self.trace(layer, start, self.run(ops.add, x, m))
        return self.linear("lm_head", self.norm("transformer.ln_f", x), tied_to="transformer.wte")

    def gpt_neox(self):
        get = self.config.get
        self.width, self.eps = get("hidden_size"), get("layer_norm_eps", 1e-5)
        self.size = self.width // get("num_attention_heads")
        parallel = get("use_parallel_residual", True)
        x = self.dropout("gpt_neox.emb_dropout", self.embedding("gpt_neox.embed_in", self.ids))
        for i in range(get("num_hidden_layers")):
            layer, start = f"gpt_neox.layers.{i}", x
            n = self.norm(f"{layer}.input_layernorm", x)
            q, k, v = cut(self.linear(f"{layer}.attention.query_key_value", n), *[self.size] * 3)
            q, k = self.rotary(q), self.rotary(k)
            a = self.attention(f"{layer}.attention", q, k, v, 1 / math.sqrt(self.size))
            a = self.linear(f"{layer}.attention.dense", a)
            a = self.dropout(f"{layer}.post_attention_dropout", a)
            x = x if parallel else self.run(ops.add, a, x)
            n = self.norm(f"{layer}.post_attention_layernorm", x)
            m = self.linear(f"{layer}.mlp.dense_h_to_4h", n)
            m = self.run(ops.activation, m, get("hidden_act", "gelu"))
            m = self.linear(f"{layer}.mlp.dense_4h_to_h", m)
            m = self.dropout(f"{layer}.post_mlp_dropout", m)
            m = self.run(ops.add, m, a) if parallel else m
            x = self.trace(layer, start, self.run(ops.add, m, x))
        n = self.norm("gpt_neox.final_layer_norm", x)
        return self.linear("lm_head", n, tied_to="gpt_neox.embed_in")

    def forward_and_backward(self, loss_scale):
        model = {"gpt2": self.gpt2, "gpt_neox": self.gpt_neox}.get(self.kind, self.llama)
        self.traced["logits"] = logits = model()
        targets = flat([*row.labels[1:], -100] for row in self.batch)
        pairs = [p for p in each(self.tokens(logits), targets) if p[1] != -100]
        dy = rounded(1 / len(pairs) * loss_scale)
        self.results["loss"] = [mean([ops.cross_entropy(x, label, dy) for x, label in pairs])]
        if self.options.get("router_loss"):
            self.balance(self.options["router_loss"], loss_scale)
        for running, y, dtype in reversed(self.tape):
            with contextlib.suppress(StopIteration):
                running.send([element.gradient(dtype) for element in y])
        self.results |= self.traced
        for tensors, dtype in (self.traced, self.dtype), (self.weights, "f32"):
            for name, x in tensors.items():
                self.results[f"{name}.grad"] = [xi.gradient(dtype) / loss_scale for xi in x]

    def update(self, moments, t):
        lr, eps, limit = (self.options[key] for key in ("lr", "eps", "clip"))
        beta1, beta2 = self.options["betas"]
        total = norm(flat(self.results[f"{name}.grad"] for name in self.masters))
        self.results["grad_norm"] = [total]
        clip = min(limit / (total + 1e-6), 1) if limit else 1
        rate, root = lr / (1 - power(beta1, t)), math.sqrt(1 - power(beta2, t))
        for name, master in self.masters.items():
            exempt = any(fnmatchcase(name, glob) for glob in self.options.get("no_decay", []))
            decay = 0 if exempt else self.options["weight_decay"]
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
