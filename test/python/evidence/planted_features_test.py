"""A mistake in each feature of gpt-oss and DeepSeek-V3, planted in transformers' own models."""

import pytest
import torch
import transformers_step
from trials import FIXTURES, compare, slow_unless, write_golden


def setting(path, **values):
    """Changes attributes of a module of the last block."""

    def plant(block):
        for name, value in values.items():
            setattr(block.get_submodule(path), name, value)

    return plant


def hiding(path, name, times=0, plus=0):
    """The module computes with a changed weight, which is dumped as it was."""

    def plant(block):
        module = block.get_submodule(path)
        forward, right = module.forward, getattr(module, name)

        def wrong(*args, **kwargs):
            kept, right.data = right.data, right.data * times + plus
            result = forward(*args, **kwargs)
            right.data = kept
            return result

        module.forward = wrong

    return plant


def halves(block):
    gate = block.mlp.experts._apply_gate
    block.mlp.experts._apply_gate = lambda x: gate(torch.stack(x.chunk(2, -1), -1).flatten(-2))


def unclamped_gradient(block):
    experts = block.mlp.experts

    def gate(both):
        gate, up = both[..., ::2], both[..., 1::2]
        gate = gate.clamp(max=experts.limit).detach() + (gate - gate.detach())
        glu = gate * torch.sigmoid(gate * experts.alpha)
        return (up.clamp(-experts.limit, experts.limit) + 1) * glu

    experts._apply_gate = gate


def doubled_sink_gradient(block):
    block.self_attn.sinks.register_hook(lambda gradient: 2 * gradient)


def biased_weights(block):
    def hook(router, _, result):
        logits, _, chosen = result
        weights = (logits.sigmoid() + router.e_score_correction_bias).gather(1, chosen)
        return logits, weights / weights.sum(1, keepdim=True) * router.routed_scaling_factor, chosen

    block.mlp.gate.register_forward_hook(hook)


def no_shared_expert(block):
    block.mlp.shared_experts.register_forward_hook(lambda _, __, result: 0 * result)


def pairs_by_halves(block):
    block.self_attn.config = type(block.self_attn.config).from_dict(
        block.self_attn.config.to_dict() | {"rope_interleave": False}, attn_implementation="eager"
    )


def unreduced_key_gradient(block):
    """The first of two tensor ranks has three heads, and does not add the others' terms."""
    expand = block.self_attn.expand_kv

    def wrong(latent, shared):
        keys, values = expand(latent, shared)
        others = torch.cat([keys[:, 3:, :, :-4], keys[:, 3:, :, -4:].detach()], -1)
        return torch.cat([keys[:, :3], others], 1), values

    block.self_attn.expand_kv = wrong


ATTENDED, MIXED, CHOICE = "self_attn.o_proj.input", "mlp.experts.output", "mlp.gate.indices"
# How each is planted, and the tensor of the last block that must fail first, with its cause.
MISTAKES = {
    "gpt_oss": {
        "no sinks": (hiding("self_attn", "sinks", plus=-1e4), ATTENDED, "attention-sink"),
        "sinks' gradient": (doubled_sink_gradient, "self_attn.sinks.grad", "scaled"),
        "no router bias": (hiding("mlp.router", "bias"), "mlp.router.output", "missing-bias"),
        "no expert bias": (hiding("mlp.experts", "down_proj_bias"), MIXED, "missing-bias"),
        "bias twice": (hiding("mlp.experts", "down_proj_bias", 2), MIXED, "bias-per-rank"),
        "no clamp": (setting("mlp.experts", limit=1e4), MIXED, "missing-cap"),
        "no alpha": (setting("mlp.experts", alpha=1), MIXED, "other-activation"),
        "halves": (halves, MIXED, "permuted"),
        "unclamped gradient": (unclamped_gradient, "mlp.experts.gate_up_proj.grad", "unknown"),
    },
    "deepseek_v3": {
        "no mscale": (setting("self_attn", scaling=7**-0.5), ATTENDED, "attention-scale"),
        "pairs": (pairs_by_halves, ATTENDED, "rotary-pairs"),
        "shared key": (
            unreduced_key_gradient,
            "self_attn.kv_a_proj_with_mqa.output.grad",
            "missing-reduce",
        ),
        "no correction": (hiding("mlp.gate", "e_score_correction_bias"), CHOICE, "routing"),
        "no groups": (setting("mlp.gate", topk_group=4), CHOICE, "routing"),
        "biased weights": (biased_weights, MIXED, "expert-weights"),
        "not normalized": (setting("mlp.gate", norm_topk_prob=False), MIXED, "expert-weights"),
        "no factor": (setting("mlp.gate", routed_scaling_factor=1), MIXED, "expert-weights"),
        "no shared expert": (no_shared_expert, "output", "unknown"),
    },
}


@pytest.mark.parametrize(
    ("name", "mistake", "dtype"),
    [
        slow_unless(dtype == "bf16", name, mistake, dtype)
        for name, mistakes in MISTAKES.items()
        for mistake in mistakes
        for dtype in ("f32", "bf16")
    ],
)
def test_a_planted_mistake_fails_in_its_place(name, mistake, dtype, monkeypatch, tmp_path):
    plant, tensor, cause = MISTAKES[name][mistake]
    model = FIXTURES / name
    job = {"model": model, "tokens": model / "tokens.safetensors", "dtype": dtype}
    golden = write_golden(tmp_path, **job)
    faulty = transformers_step.load_model(golden, golden.dtype, "eager")
    plant(faulty.model.layers[1])
    monkeypatch.setattr(transformers_step, "load_model", lambda *_: faulty)
    transformers_step.run(golden, tmp_path / "dump", "eager", [])
    if cause in ("missing-reduce", "bias-per-rank"):  # The dump stands for the first of two ranks.
        (tmp_path / "split").mkdir()
        golden = write_golden(tmp_path / "split", tp=2, **job)
    comparison = compare(golden, tmp_path / "dump", partial=golden.ranks > 1)
    assert comparison.status == "fail", comparison
    first = comparison.first
    assert (first["tensor"], first["cause"]) == (f"model.layers.1.{tensor}", cause), comparison
