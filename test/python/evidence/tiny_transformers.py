"""A tiny model of each type in transformers that has a parallel plan. It does not use goldshard."""

import inspect
import re
from contextlib import suppress
from importlib import import_module

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING
from transformers.distributed import DistributedConfig

RANKS = 2
PLANS = {"tp": {"tp_size": RANKS}, "ep": {"tp_size": RANKS, "ep_size": RANKS, "tp_plan": {}}}
VOCABULARY, HEADS, HEAD_SIZE, WIDTH = 128, 4, 16, 64
# The most that a setting may be, by the first pattern that fits its name.
LIMITS = {
    r".*(dropout|pdrop|jitter).*": 0.0,
    r".*vocab_size.*": VOCABULARY,
    r".*_(token|stream_.os)_(id|index)": 1,
    r".*(per_tok|per_token|moe_topk|moe_k|top_k|top_k_experts|topk_group)": 2,
    r"n_groups?|num_expert_group|.*_n_groups|o_groups": 2,
    r".*experts|zero_expert_num": 8,
    r"first_k_dense_replace|num_dense_layers|num_layers_per_stack": 1,
    r".*(key_value|key)_heads|index_num_heads": HEADS // 2,
    r"mamba_(n|num)_heads": 2 * HEADS,
    r".*heads|n_head": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD_SIZE // 2,
    r".*(head_dim|d_head|d_state|state_size|_rank|lowrank|per_layer_input)": HEAD_SIZE,
    r".*(intermediate|ffn_hidden|moe_hidden)_size.*|share_expert_dim|.*(ffn|mlp)_dim": 48,
    r"mamba_d_ssm": 2 * WIDTH,
    r".*(hidden_size|(embed|embedding|hidden|codebook|in|out|put)_dim)": WIDTH,
    r"adapter_input_size|(base|latent)_channels|n_embd|d_model": WIDTH,
    r"(mamba_)?chunk_size|sliding_window(_size)?|index_topk": 8,
    r"hc_sinkhorn_iters|index_kpool|num_filters|split_ngram_parts": 2,
    r"depth|num_blocks|(encoder|num)_layers": 2,
}
# For those that a config has, but leaves at None.
UNSET = {"head_dim": HEAD_SIZE, "num_key_value_heads": HEADS, "moe_intermediate_size": 48}
UNSET |= {"num_experts": 8, "n_routed_experts": 8, "n_shared_experts": 1}
UNSET |= {"num_experts_per_tok": 2, "top_k_experts": 2, "mlp_only_layers": [0]}
MIXED = {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}
# Layers that a plan names but the defaults lack, and sizes that depend on each other.
SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere2_moe": MIXED,
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "deepseek_ocr2_text": MIXED,
    "deepseek_v2": {"first_k_dense_replace": 1},
    "diffusion_gemma_text": {"global_head_dim": HEAD_SIZE},
    "dory": {
        "num_hidden_layers": 6,
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 2),
    },
    "dots1": {"first_k_dense_replace": 1},
    "dots3_note_text": {"per_layer_config": {}},
    "dots3_note_vision_encoder": MIXED,
    "embedding_gemma2_text": {"global_head_dim": HEAD_SIZE, "num_global_key_value_heads": 2},
    "emu3": {"vocabulary_map": {}},
    "flex_olmo": {"num_experts": 8},
    "gemma3n_text": {"num_hidden_layers": 7, "num_kv_shared_layers": 2, "intermediate_size": 48},
    "gemma4_text": {"global_head_dim": HEAD_SIZE, "enable_moe_block": True},
    "gemma4_unified_text": {"global_head_dim": HEAD_SIZE},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "hunyuan_v1_moe": {"num_experts": 8, "moe_topk": 2},
    "inkling2_loop_text": {
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
    },
    "inkling_text": MIXED,
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "llama4_vision_model": {"image_size": 56, "intermediate_size": 4 * WIDTH},
    "longcat_flash": {"head_dim": HEAD_SIZE // 2},
    "mellum": MIXED,
    "mistral4": {"first_k_dense_replace": 1},
    "muse_spark_text": MIXED,
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 48},
    "qwen4_exp_text": {
        "indexer_n_heads": HEADS,
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD_SIZE,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
    },
    "step3p5": {"sliding_window": 8},
}


class NoTinyModelError(Exception):
    pass


def first_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def cases():
    """Pairs of a model type and a plan, which may be that of its text model."""
    for name, kind in sorted(CONFIG_MAPPING.items()):
        owners = [kind]
        if any(
            re.search("text|decoder|thinker|vlm", part) for part in getattr(kind, "sub_configs", ())
        ):
            with suppress(Exception):  # Some have no defaults, or need other packages.
                owners.append(kind().get_text_config())
        for plan in PLANS:
            if any(getattr(x, f"base_model_{plan}_plan", None) for x in owners):
                yield name, plan


def _model_class(kind):
    """That with a head for tokens, if there is one."""
    with suppress(ModuleNotFoundError):
        module = import_module(kind.__module__.replace(".configuration_", ".modeling_"))
        for ending in "ForCausalLM", "ForMaskedLM", "ForConditionalGeneration", "Model", "":
            for name, x in vars(module).items():
                fits = name.endswith(ending) and "PreTrained" not in name
                if fits and getattr(x, "config_class", None) is kind:
                    return x
    return MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None) or MODEL_MAPPING.get(kind, None)


def _limited(name, value):
    if isinstance(value, list) and value:
        return [_limited(name, x) for x in value]
    if value is None or value == []:
        return UNSET.get(name, value)
    limit = next((x for pattern, x in LIMITS.items() if re.fullmatch(pattern, name)), value)
    return min(value, limit) if type(value) in (int, float) else value


def _settings(config):
    """Without those that it derives."""
    names = {*inspect.signature(type(config)).parameters, *config.attribute_map.values()}
    return {name: x for name, x in config.to_dict().items() if name in names}


def _narrow(kind):
    """The settings that differ from the defaults."""
    config = kind()
    usual = _settings(config)
    settings = {name: y for name, x in usual.items() if (y := _limited(name, x)) != x}
    if usual.get("num_key_value_heads", 0) == usual.get("num_attention_heads"):
        settings["num_key_value_heads"] = HEADS
    for name in kind.sub_configs:
        if part := getattr(config, name, None):
            settings[name] = _tiny_config(type(part))
    rope, model_class = usual.get("rope_parameters"), _model_class(kind)
    source = inspect.getsource(inspect.getmodule(model_class)) if model_class else ""
    if rope and "rope_type" in rope and "mrope_section" in source:
        size = settings.get("qk_rope_head_dim", HEAD_SIZE * rope.get("partial_rotary_factor", 1))
        side = int(size) * 3 // 16  # Of the angles, for each axis of an image.
        sections = [side, side, int(size) // 2 - 2 * side]
        settings["rope_parameters"] = rope | {"mrope_section": sections}
    return settings | SETTINGS.get(kind.model_type, {})


def _kinds_of_layer(config):
    kinds = set(getattr(config, "layer_types", None) or ())
    if config.base_model_tp_plan or config.base_model_ep_plan:
        with suppress(TypeError, AttributeError), torch.device("meta"):  # It is a mere part.
            modules = _model_class(type(config))(config).named_modules()
            kinds |= {(re.sub(r"\.\d+", "", name), type(x)) for name, x in modules}
    return kinds


def _tiny_config(kind):
    """With the fewest layers that have every kind among them."""
    settings = _narrow(kind)
    deep = kind(**settings)
    depth, kinds = getattr(deep, "num_hidden_layers", 0), _kinds_of_layer(deep)
    lists = {k: x for k, x in _settings(deep).items() if isinstance(x, list) and len(x) == depth}
    rows = [[x[i] for x in lists.values()] for i in range(depth)]
    firsts = [i for i, row in enumerate(rows) if rows.index(row) == i]
    for layers in [firsts] * (1 < len(firsts) < 6) + [range(n) for n in range(2, depth)]:
        chosen = {name: [x[i] for i in layers] for name, x in lists.items()}
        with suppress(Exception):
            config = kind(**settings | chosen | {"num_hidden_layers": len(layers)})
            if _kinds_of_layer(config) >= kinds:
                return config
    return deep


def _random_model(kind):
    if not (model_class := _model_class(kind)):
        raise ValueError("it is only a part of other models")
    config = _tiny_config(kind)
    with torch.device("meta"):
        if (size := model_class(config).num_parameters()) > 3e7:
            raise ValueError(f"it still has {size:,} parameters")
    model = model_class(config)
    for x in model.parameters():
        if x.ndim > 1:  # Some would be left as they were allocated.
            x.data.normal_(0, 0.1)
        elif x.numel() and x.min() == x.max():  # A zero bias would hide that every rank adds it.
            x.data += 0.1 * torch.randn_like(x)
    for name, x in model.named_buffers():
        if name.endswith("tid2eid"):  # Each token's experts.
            x.random_(8)
    return model


def save(name, folder):
    """Returns the class that loads it, once that has taken a dense step."""
    try:
        model = _random_model(CONFIG_MAPPING[name])
        model.save_pretrained(folder)
        if not all(x.isfinite().all() for x in step(type(model), folder).values()):
            raise ValueError("its dense results are not finite")
    except Exception as error:
        raise NoTinyModelError(first_line(error)) from error
    return type(model)


def _inputs(model):
    """Tokens, unless it needs something else."""
    config = model.config

    def normal(*shape):
        return torch.randn(shape, dtype=torch.float32).to(model.dtype)

    grid = {"grid_thw": torch.tensor([[1, 4, 4]])}
    match config.model_type:
        case "deepseek_ocr2_encoder":
            return {"inputs_embeds": normal(2, 12, WIDTH), "num_patches": 6}
        case "dots3_note_vision_encoder":
            return grid | {"pixel_values": normal(16, 3 * config.patch_size**2)}
        case "ernie4_5_vl_moe_vision":
            return grid | {"hidden_states": normal(16, 3 * config.patch_size**2)}
        case "muse_glimmer_vision":
            return grid | {"pixel_values": normal(16, 6 * config.patch_size**2)}
        case "gemma4_vision":
            places = torch.cartesian_prod(torch.arange(6), torch.arange(3))[None]
            pixels = normal(1, 18, 3 * config.patch_size**2)
            return {"pixel_values": pixels, "pixel_position_ids": places}
        case "llama4_vision_model":
            return {"pixel_values": normal(2, 3, config.image_size, config.image_size)}
        case "muse_glimmer_assistant":
            context = normal(2, 6, WIDTH * len(config.target_layer_ids))
            return {"noise_embeds": normal(2, 6, WIDTH), "context_hidden_states": context}
        case "qwen3_omni_moe_talker_text" | "qwen3_omni_moe_talker_code_predictor":
            return {"inputs_embeds": normal(2, 12, WIDTH)}
    inputs = {"input_ids": torch.randint(2, VOCABULARY // 2, (2, 12)), "use_cache": False}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"].flip(0)
    if config.model_type == "voxtral_realtime_text":
        inputs["t_cond"] = normal(2, 1, WIDTH)
    return inputs


def step(model_class, folder, plan=None, **options):
    """The output and all gradients, for a random gradient of the output."""
    if plan:
        options["distributed_config"] = DistributedConfig(**PLANS[plan])
    model = model_class.from_pretrained(folder, **options).train()
    torch.manual_seed(0)
    outputs = model(**_inputs(model))
    output = outputs["logits"] if "logits" in outputs else outputs[0]
    output.backward(torch.randn(output.shape, dtype=torch.float32).to(output.dtype))
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"output": output.detach(), **gradients}
