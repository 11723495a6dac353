"""A Llama with its own names and fused weights, against a golden folder."""

import re
from pathlib import Path

import goldshard
import pytest
import torch
from goldshard.torch import Dump, load_weights
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

ROOT = Path(__file__).parents[2]
NAMES = {
    "table": "model.embed_tokens",
    "layers.*": "model.layers.*",
    "layers.*.n1": "model.layers.*.input_layernorm",
    "layers.*.n2": "model.layers.*.post_attention_layernorm",
    "layers.*.qkv": [f"model.layers.*.self_attn.{x}_proj" for x in "qkv"],
    "layers.*.out": "model.layers.*.self_attn.o_proj",
    "layers.*.gate_up": ["model.layers.*.mlp.gate_proj", "model.layers.*.mlp.up_proj"],
    "layers.*.down": "model.layers.*.mlp.down_proj",
    "last": "model.norm",
}


def rotary(x):
    angles = torch.arange(x.shape[2]).outer(10000 ** -(torch.arange(4) / 4)).repeat(1, 2)
    return x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()


class Block(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.n1, self.n2 = nn.RMSNorm(64, 1e-5), nn.RMSNorm(64, eps)
        self.qkv, self.out = nn.Linear(64, 96), nn.Linear(64, 64)
        self.gate_up, self.down = nn.Linear(64, 256), nn.Linear(128, 64)

    def forward(self, x):
        q, k, v = self.qkv(self.n1(x)).unflatten(-1, (12, 8)).transpose(1, 2).split([8, 2, 2], 1)
        heads = functional.scaled_dot_product_attention(
            rotary(q), rotary(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.n2(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, eps=1e-5):
        super().__init__()
        self.table = nn.Embedding(256, 64)
        self.layers = nn.Sequential(*(Block(eps) for _ in range(3)))
        self.last, self.lm_head = nn.RMSNorm(64, 1e-5), nn.Linear(64, 256, bias=False)

    def forward(self, ids):
        return self.lm_head(self.last(self.layers(self.table(ids))))


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    folder = tmp_path_factory.mktemp("step") / "golden café"
    assert (
        goldshard.golden(
            folder, batch=2, seq=16, sp=False, betas=(0.9, 0.999), weight_decay=0.01, lr=1e-3
        )["ranks"]
        == 1
    )
    return folder


def step(golden, model, folder, kind=Dump):
    load_weights(golden, model, NAMES)
    batch = load_file(golden / "dense.safetensors")
    dump = kind(golden, model, names=NAMES)
    loss = functional.cross_entropy(model(batch["input_ids"])[:, :-1].mT, batch["labels"][:, 1:])
    loss.backward()
    dump.add("loss", loss)
    dump.add_gradients()
    dump.add("grad_norm", nn.utils.clip_grad_norm_(model.parameters(), 1.0))
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.step()
    dump.add_update(optimizer)
    dump.save(folder)
    return goldshard.compare(golden, folder)


def test_a_correct_model_passes_with_nearly_all_its_tensors(golden, tmp_path):
    comparison = step(golden, Llama(), tmp_path)
    assert comparison.passed, comparison
    assert set(comparison.json["missing"]) == {"input_ids", "labels", "logits", "logits.grad"}
    assert comparison.json["unknown"] == []


def test_a_wrong_model_is_named_as_the_golden_folder_names_it(golden, tmp_path):
    comparison = step(golden, Llama(eps=1e-6), tmp_path)
    assert not comparison
    assert comparison.first["tensor"] == "model.layers.0.post_attention_layernorm.output"
    assert "(epsilon)" in str(comparison)


def test_gradients_are_not_dumped_before_there_are_any(golden):
    with pytest.raises(ValueError, match="after backward"):
        Dump(golden, Llama(), names=NAMES).add_gradients()


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        ({"layers.*.n3": "model.layers.*.input_layernorm"}, "matches no module"),
        ({"layers.*.n1": "model.layers.*.input_norm"}, "has nothing called"),
        ({"last": "model.layers.*.input_layernorm"}, "more stars"),
    ],
)
def test_a_slip_in_the_names_is_refused(golden, slip, words):
    with pytest.raises(ValueError, match=words):
        Dump(golden, Llama(), names=NAMES | slip)


def test_the_programs_errors_are_pythons(tmp_path):
    with pytest.raises(goldshard.InputError, match="--tp"):
        goldshard.golden(tmp_path / "golden", tp=0)
    with pytest.raises(goldshard.InputError, match="not a golden folder"):
        goldshard.compare(tmp_path, tmp_path)


def test_the_readmes_python_runs():
    blocks = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(encoding="utf-8"), re.M | re.S
    )
    assert blocks
    for block in blocks:
        exec(block, {})
