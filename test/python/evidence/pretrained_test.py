"""`check` and `generate` on pretrained models, against transformers and MLX."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D
from trials import pretrained

pytestmark = pytest.mark.slow

GPT2 = "openai-community/gpt2"
LAYOUTS = {
    GPT2: ["--tp 4 --dp 2", "--tp 3 --sp --dp 2 --pp 2 --dtype bf16"],
    "HuggingFaceTB/SmolLM2-135M-Instruct": ["--tp 2", "--tp 3"],
    "EleutherAI/pythia-70m": ["--tp 3 --dp 2"],
}
PROMPT, NEW_TOKENS, GROUP_SIZE = "Alan Turing theorized that computers would", 32, 64


def load(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)


def greedy_tokens(model, prompt, count):
    """An end-of-text token neither stops this nor is suppressed, as in goldshard."""
    tokens = list(prompt)
    for _ in range(count):
        logits = model(torch.tensor([tokens]), use_cache=False, logits_to_keep=1).logits
        tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


@pytest.fixture
def generate(program):
    def run(folder, prompt, *flags, count=NEW_TOKENS):
        job = ["--model", folder, "--prompt-ids", json.dumps(prompt), "--max-new-tokens", count]
        return program("generate", *job, *flags)

    return run


@pytest.mark.usual(model=list(LAYOUTS))
def test_a_sharded_run_is_identical_and_has_transformers_loss(model, program, generate, tmp_path):
    folder = pretrained(model)
    wide = load(folder, torch.float64)
    ids = torch.randint(min(49152, wide.config.vocab_size), (2, 64))
    loss = torch.nn.functional.cross_entropy(wide(ids).logits[:, :-1].mT, ids[:, 1:]).item()
    prompt = ids[0, :8].tolist()
    assert generate(folder, prompt, count=16)["tokens"] == greedy_tokens(wide, prompt, 16)
    del wide

    (tmp_path / "tokens.json").write_text(json.dumps(ids.tolist()))
    job = ["--model", folder, "--tokens", tmp_path / "tokens.json", "--steps", 2]
    for layout in LAYOUTS.get(model, ["--tp 2"]):
        result = program("check", *job, *layout.split())
        assert result["identical"], layout
        assert result["loss"][0] == pytest.approx(loss, rel=2**-6 if "bf16" in layout else 1e-5)


@pytest.mark.usual(model=[GPT2])
def test_every_tp_generates_transformers_tokens(model, generate):
    folder = pretrained(model, "*.txt")
    prompt = AutoTokenizer.from_pretrained(folder).encode(PROMPT)
    results = [generate(folder, prompt, "--tp", tp) for tp in (1, 2, 3, 4)]
    assert results == [results[0] | {"tokens": greedy_tokens(load(folder), prompt, NEW_TOKENS)}] * 4


def through_mlx(mx, weight, bits):
    """weight [out, in] with each element replaced by its code · scale + bias, summed in float64."""
    packed, scales, biases = mx.quantize(mx.array(weight.numpy()), GROUP_SIZE, bits)
    codes = mx.dequantize(packed, mx.ones_like(scales), mx.zeros_like(biases), GROUP_SIZE, bits)
    grouped = np.array(codes).astype(np.float64).reshape(*scales.shape, GROUP_SIZE)
    decoded = grouped * np.array(scales)[..., None] + np.array(biases)[..., None]
    return torch.from_numpy(decoded.astype(np.float32).reshape(weight.shape))


@pytest.mark.usual(model=[GPT2])
@pytest.mark.parametrize("bits", [4, 8])
def test_quantize_gives_the_digest_of_mlxs_weights(model, bits, generate, tmp_path):
    mx = pytest.importorskip("mlx.core", reason="needs mlx[cpu]")
    mx.set_default_device(mx.cpu)
    folder = pretrained(model, "*.txt")
    prompt, decoded = AutoTokenizer.from_pretrained(folder).encode(PROMPT), load(folder)
    for module in decoded.base_model.modules():
        if isinstance(module, Conv1D | torch.nn.Linear):
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            weight.copy_(through_mlx(mx, weight.contiguous(), bits))
    decoded.save_pretrained(tmp_path)
    expected = generate(tmp_path, prompt)
    for tp in (1, 2, 3, 4):
        assert generate(folder, prompt, "--tp", tp, "--quantize", bits) == expected
