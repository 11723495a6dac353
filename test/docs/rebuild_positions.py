"""What docs/numerics.md says of positions: rotary types, windows, padding and packing."""

import math
from decimal import Decimal
from itertools import accumulate, pairwise

from rebuild_numbers import rounded
from rebuild_ops import each


class Row:
    """One sample of a token file."""

    def __init__(self, input_ids, labels=None, attention_mask=None, position_ids=None):
        places = range(len(input_ids))
        mask, given = attention_mask or [1 for _ in places], position_ids or places
        end = max((i + 1 for i in places if mask[i]), default=0)  # Later padding is like text.
        self.ids, self.mask = input_ids, mask
        self.labels = labels or [token if real else -100 for token, real in each(input_ids, mask)]
        self.positions = [*given[:end], *places[end:]]
        self.last_position = max(given)
        self.visible = [mask[i] or i >= end for i in places]
        begins = [not attention_mask and b != a + 1 for a, b in pairwise(given)]
        self.documents = list(accumulate(begins, initial=0))

    def seen_from(self, i, window):
        keys = [j for j in range(i + 1) if not window or i - window < j]
        return [j for j in keys if self.visible[j] and self.documents[j] == self.documents[i]]


def slides(config, i):
    """Whether layer i is of the kind that has a window."""
    get = config.get
    if get("layer_types"):
        return config["layer_types"][i] == "sliding_attention"
    match config["model_type"]:
        case "qwen2" | "qwen3":
            return get("use_sliding_window") and i >= config["max_window_layers"]
        case "gemma2":
            return i % 2 == 0
        case "gemma3_text":
            return (i + 1) % config["sliding_window_pattern"] != 0
    return config["model_type"] in ("mistral", "mixtral", "phi3", "qwen3_moe")


def rotary_settings(config, sliding):
    """The settings of a layer, from any of transformers' spellings."""
    if config["model_type"] == "gemma3_text" and sliding:
        return {"rope_theta": config["rope_local_base_freq"]}
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    older = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
    older |= {"rope_type": "type"}
    return {new: rope[old] for new, old in older.items() if old in rope} | rope


def frequencies_and_scale(rope, size, last_position):
    get, theta = rope.get, rope.get("rope_theta", 10000)
    d = math.floor(size * get("partial_rotary_factor", 1))
    powers = [Decimal(theta) ** Decimal(rounded(2 * i / d)) for i in range(d // 2)]
    plain = [1 / rounded(float(power)) for power in powers]
    if get("rope_type", "default") == "default":
        return plain, 1
    length = get("original_max_position_embeddings")
    s = get("factor") or rope["max_position_embeddings"] / length

    def blend(weights):
        clamped = [rounded(min(max(u, 0), 1)) for u in weights]
        return [(1 - u) * (f / s) + u * f for u, f in each(clamped, plain)]

    def c(n):
        return d * math.log(length / (2 * math.pi * n)) / (2 * math.log(theta))

    def g(x):
        return 0.1 * x * math.log(s) + 1

    match rope["rope_type"]:
        case "linear":
            return [f / s for f in plain], 1
        case "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            return blend((length / (2 * math.pi / f) - low) / (high - low) for f in plain), 1
        case "yarn":
            lo, hi = c(get("beta_fast", 32)), c(get("beta_slow", 1))
            if get("truncate", True):
                lo, hi = math.floor(lo), math.ceil(hi)
            lo, hi = max(lo, 0), min(hi, d - 1)
            hi += 0.001 if lo == hi else 0
            scaled = blend(1 - (rounded(i) - lo) / (hi - lo) for i in range(d // 2))
            both = get("mscale") and get("mscale_all_dim")
            m = g(rope["mscale"]) / g(rope["mscale_all_dim"]) if both else g(1)
        case "longrope":
            factors = rope["long_factor" if last_position >= length else "short_factor"]
            scaled = [f / factor for f, factor in each(plain, factors)]
            m = math.sqrt(1 + math.log(s) / math.log(length))
    return scaled, get("attention_factor", m if s > 1 else 1)
