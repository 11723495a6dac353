"""Each folder of test/fixtures/models, and each batch in it, against transformers."""

import json
from itertools import product

import pytest
import torch
import transformers_step
from safetensors.torch import load_file
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM
from trials import FIXTURES, compare, slow_unless, write_golden

NAMES = sorted(folder.name for folder in FIXTURES.iterdir())
BATCHES = [
    (name, batch)
    for name, batch in product(NAMES, ["tokens", "left", "right", "packed"])
    if (FIXTURES / name / f"{batch}.safetensors").exists()
]
TOLERANCE = 2e-5


def assert_transformers_loads(saved, batch, next_loss):
    model, problems = AutoModelForCausalLM.from_pretrained(
        saved, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(problems.values()), problems
    assert model(**batch, use_cache=False).loss.item() == pytest.approx(next_loss, abs=TOLERANCE)


@pytest.mark.parametrize(("name", "batch"), [slow_unless(x[1] == "tokens", *x) for x in BATCHES])
def test_six_steps_and_their_checkpoint(name, batch, program, tmp_path):
    model, saved = FIXTURES / name, tmp_path / "run"
    tokens = model / f"{batch}.safetensors"
    train = ["train", "--tokens", tokens, "--threads", 1]
    losses = program(*train, "--model", model, "--steps", 6, "--save", saved)["loss"]
    if batch == "tokens":
        expected = load_file(model / "expected.safetensors")["losses"]
    else:
        expected = load_file(model / "batches.safetensors")[f"{batch}.losses"]
    assert losses == pytest.approx(expected.tolist(), abs=TOLERANCE)
    [loss] = program(*train, "--resume", saved, "--steps", 7)["loss"]
    assert_transformers_loads(saved, load_file(tokens), loss)


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-gpt2", *NAMES])
def test_a_sharded_runs_checkpoint(name, program, tmp_path):
    ids, tokens, saved = torch.randint(7, (3, 12)), tmp_path / "ids.json", tmp_path / "run"
    tokens.write_text(json.dumps(ids.tolist()))
    model, train = FIXTURES / name if name in NAMES else name, ["train", "--tokens", tokens]
    program(
        *train, "--model", model, "--tp", 2, "--dp", 2, "--pp", 2, "--steps", 2, "--save", saved
    )
    [loss] = program(*train, "--resume", saved, "--steps", 3)["loss"]
    assert_transformers_loads(saved, {"input_ids": ids, "labels": ids}, loss)


def steps():
    for (name, batch), dtype in product(BATCHES, ["f32", "bf16"]):
        for attention in ("eager", "sdpa"):
            is_quick = (batch, dtype, attention) == ("tokens", "bf16", "eager")
            yield slow_unless(is_quick, name, batch, dtype, attention, "")
        if (FIXTURES / name / "balanced.safetensors").exists():
            yield slow_unless(batch == "tokens", name, batch, dtype, "sdpa", "--router-loss 0.5")
        if batch == "tokens":
            yield slow_unless(False, name, batch, dtype, "eager", "--no-decay *bias,*norm*,*ln_*")


@pytest.mark.parametrize(("name", "batch", "dtype", "attention", "flags"), list(steps()))
def test_transformers_own_step_passes(
    name, batch, dtype, attention, flags, device, correct, tmp_path
):
    model, tokens = FIXTURES / name, FIXTURES / name / f"{batch}.safetensors"
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING[type(AutoConfig.from_pretrained(model))]
    if attention == "sdpa" and not architecture._supports_sdpa:
        pytest.skip("transformers has no SDPA for this architecture")
    golden = write_golden(tmp_path, flags, device, model=model, tokens=tokens, dtype=dtype)
    transformers_step.run(golden, tmp_path / "dump", attention, [])
    correct("architectures", {"everything": compare(golden, tmp_path / "dump", require_all=True)})


def test_a_sink_that_takes_all_but_1e_21_of_a_row(correct, tmp_path):
    config = json.loads((FIXTURES / "gpt_oss/config.json").read_text())
    (model := tmp_path / "config.json").write_text(json.dumps(config | {"initializer_range": 0.1}))
    flags = "--tokens full,225,2,7,37 --harsh"
    golden = write_golden(tmp_path, flags, model=model, dtype="bf16", seed=225)
    transformers_step.run(golden, tmp_path / "dump", "eager", [])
    correct("architectures", {"everything": compare(golden, tmp_path / "dump")}, harsh=True)


def test_the_language_model_of_a_gemma3_checkpoint(correct, program, tmp_path):
    text = json.loads((FIXTURES / "gemma3_text/config.json").read_text())
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=text | {"final_logit_softcapping": None, "initializer_range": 0.25},
        vision_config=vision | {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14},
        initializer_range=0.25,
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder := tmp_path / "model")
    tokens = FIXTURES / "gemma3_text/tokens.safetensors"
    [loss] = program("train", "--model", folder, "--tokens", tokens, "--steps", 1)["loss"]
    assert model(**load_file(tokens)).loss.item() == pytest.approx(loss, abs=TOLERANCE)

    golden = write_golden(tmp_path, model=folder, tokens=tokens, dtype="bf16")
    transformers_step.run(golden, tmp_path / "dump", "eager", [])
    correct("architectures", {"everything": compare(golden, tmp_path / "dump", require_all=True)})
