"""A training step, rebuilt from docs/numerics.md alone, has the bits that the program writes.

Keep rebuild_*.py a reading of that page and not of the sources, so that a gap in the page shows.
"""

import argparse
import json
import re
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from rebuild_models import Step, rows
from rebuild_numbers import F32, normals, uniforms
from rebuild_positions import Row

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "test/fixtures"
parser = argparse.ArgumentParser()
parser.add_argument("--bin", type=Path, default=ROOT / "build/bin")
OPTIONS, REST = parser.parse_known_args()
BATCH, SEQ = 3, 6
SEED = 2**40 + 5  # Both words of the key count.
THETA = 1003.6  # Rounding it to f32 would change a frequency, which few values do.
# What makes a config of test/fixtures/models small enough, with a √hidden that is inexact.
TINY = {"vocab_size": 11, "hidden_size": 6, "intermediate_size": 5, "initializer_range": 0.3}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
IDS = [[3, 1, 4, 1, 5, 9], [2, 6, 5, 3, 5, 8], [9, 7, 9, 3, 2, 0]]


def load(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for name, entry in json.loads(data[8:start]).items():
        if name != "__metadata__":
            begin, end = entry["data_offsets"]
            raw = data[start + begin : start + end]
            if entry["dtype"] == "BF16":
                raw = b"".join(b"\0\0" + raw[i : i + 2] for i in range(0, len(raw), 2))
            code = {"F32": "f", "BF16": "f", "F16": "e", "I64": "q", "BOOL": "?"}[entry["dtype"]]
            values = [x for (x,) in struct.iter_unpack(f"<{code}", raw)]
            name = name.replace("embed_out.", "lm_head.")  # GPT-NeoX is saved under the old name.
            tensors[name] = list(map(F32, values)) if code in "fe" else values
    return tensors


def configure(model, changes):
    if model in ("llama", "gpt2"):
        return json.loads((FIXTURES / f"dumps/{model}.json").read_bytes()) | changes
    return json.loads((FIXTURES / f"models/{model}/config.json").read_bytes()) | TINY | changes


def golden(config, flags, tokens=None):
    """The manifest and the tensor files of a run."""
    with tempfile.TemporaryDirectory() as folder:
        path, batch, out = (Path(folder, name) for name in ("config.json", "batch.json", "golden"))
        path.write_text(json.dumps(config))
        batch.write_text(json.dumps(tokens))
        command = [OPTIONS.bin / "goldshard", "golden", "--model", path, "--out", out]
        command += ["--tokens", batch] if tokens else f"--batch {BATCH} --seq {SEQ}".split()
        subprocess.run([*command, *flags.split()], stdout=subprocess.DEVNULL, check=True)
        files = {file.stem: load(file) for file in out.rglob("*.safetensors")}
        return json.loads((out / "manifest.json").read_bytes()), files


class Rebuild(unittest.TestCase):
    def assert_same_bits(self, rebuilt, written, count):
        self.assertCountEqual(rebuilt, written)
        self.assertEqual(len(written), count)
        for name, values in written.items():
            for i, pair in enumerate(zip(rebuilt[name], values, strict=True)):
                self.assertEqual(*(float(x).hex() for x in pair), f"element {i} of {name}")

    def check_step(self, count, model, flags, tokens=None, **changes):
        config = configure(model, changes)
        manifest, files = golden(config, flags, tokens)
        options, masters, dense = manifest["options"], files["model"], files["dense"]
        tokens = tokens or {name: rows(dense[name], SEQ) for name in ("input_ids", "labels")}
        samples = range(len(tokens["input_ids"]))
        batch = [Row(**{name: x[i] for name, x in tokens.items()}) for i in samples]
        self.assertEqual(rows(dense["labels"], SEQ), [row.labels for row in batch])

        def rebuild(loss_scale):
            step = Step(config, options, masters, batch)
            step.forward_and_backward(loss_scale)
            step.update(files.get("optimizer", {}), manifest["optimizer_step"])
            return step.results

        # The manifest has the order of execution, so the first tensor to fail is the cause.
        names = [tensor["name"] for tensor in manifest["tensors"]]
        self.assertCountEqual(names, dense.keys() - {"attention_mask", "position_ids"})
        given = {"input_ids", "labels", *masters}
        written = {name: dense[name] for name in names if name not in given}
        self.assert_same_bits(rebuild(options["loss_scale"]), written, count)
        return rebuild, options

    def test_both_models_in_every_dtype(self):
        for model, count, masks in ("llama", 130, 1), ("gpt2", 108, 4):
            for dtype in "f32", "bf16", "f16":
                with self.subTest(model=model, dtype=dtype):
                    self.check_step(count, model, f"--dtype {dtype}")
                    self.check_step(count + masks, model, f"--dtype {dtype} --dropout .1 --steps 2")

    def test_rotary_frequencies_whose_exponent_and_base_are_no_f32s(self):
        llama3 = {"rope_type": "llama3", "low_freq_factor": 1.7, "high_freq_factor": 4.3}
        llama3 |= {"factor": 1.7, "original_max_position_embeddings": 50}
        for size, scaling in (6, None), (10, {"rope_type": "linear", "factor": 1.7}), (14, llama3):
            with self.subTest(head_dim=size):
                self.check_step(
                    130, "llama", "", head_dim=size, rope_theta=THETA, rope_scaling=scaling
                )

    def test_a_product_is_rounded_twice_only_where_the_page_says_so(self):
        # Few seeds show it. With this one, RMS norm's h·w and SiLU's ⟦dy·s⟧ both do.
        self.check_step(130, "llama", "--dtype f16 --seed 21")

    def test_a_tied_llama_with_padding_and_gelu_and_no_biases(self):
        changes = {"tie_word_embeddings": True, "attention_bias": False, "mlp_bias": False}
        self.check_step(98, "llama", "--clip 0", pad_token_id=2, hidden_act="gelu", **changes)

    def test_a_deeper_gpt2_with_relu_and_a_scale_by_layer_at_a_later_step(self):
        flags = f"--steps 7 --seed {SEED} --dropout .15 --lr .3 --betas .8,.95 --weight-decay .3"
        changes = {"activation_function": "relu", "scale_attn_by_inverse_layer_idx": True}
        self.check_step(270, "gpt2", flags, n_layer=3, n_embd=14, **changes)

    def test_dropout_keeps_an_element_that_equals_the_rounded_rate(self):
        u0 = min(u0 for u0, _ in uniforms(0, "transformer.drop", 0, BATCH * SEQ) if u0 > 0.1)
        self.check_step(112, "gpt2", f"--dropout {float(u0) + 1e-12}")

    def test_the_loss_scale_is_halved_until_nothing_overflows(self):
        flags = f"--dtype f16 --loss-scale {2**24} --steps 2 --dropout .1"
        rebuild, options = self.check_step(112, "gpt2", flags)
        self.assertRaises(OverflowError, rebuild, 2 * options["loss_scale"])

    def test_mistral_has_a_window_in_every_layer(self):
        self.check_step(102, "mistral", "--dtype bf16")

    def test_qwen2_has_windows_in_later_layers_and_here_no_decay_of_biases_and_norms(self):
        self.check_step(198, "qwen2", "--dtype f16 --no-decay *bias,*norm*", num_hidden_layers=2)

    def test_qwen3_has_norms_of_heads_and_here_layer_types(self):
        self.check_step(242, "qwen3", "--dtype bf16", num_hidden_layers=2)

    def test_olmo2_has_norms_over_all_heads_and_after_its_branches(self):
        self.check_step(118, "olmo2", "--dtype bf16", num_attention_heads=4, num_key_value_heads=2)

    def test_phi3_has_fused_layers_partial_rotary_and_dropout_after_its_branches(self):
        self.check_step(81, "phi3", "--dtype bf16 --dropout .1")

    def test_gemma2_has_caps_offsets_and_a_scaled_embedding(self):
        for dtype in "f32", "bf16":
            with self.subTest(dtype=dtype):
                self.check_step(206, "gemma2", f"--dtype {dtype}", num_hidden_layers=2)

    def test_gemma3_has_two_kinds_of_layer(self):
        changes = {"num_hidden_layers": 2, "sliding_window_pattern": 2}
        self.check_step(238, "gemma3_text", "--dtype f16", **changes)

    def test_gpt_neox_with_parallel_and_serial_branches(self):
        self.check_step(110, "gpt_neox", "--dtype bf16 --dropout .1", hidden_size=10)
        self.check_step(98, "gpt_neox-serial", "--dtype f16", hidden_size=8)

    def test_mixtral_with_padding_and_the_balancing_loss(self):
        tokens = {
            "input_ids": IDS,
            "attention_mask": [[0, 1, 1, 1, 1, 1], [1] * 6, [1] * 4 + [0] * 2],
        }
        for dtype in "f32", "bf16", "f16":
            with self.subTest(dtype=dtype):
                flags = f"--dtype {dtype} --router-loss 0.3 --loss-scale 64"
                self.check_step(99, "mixtral", flags, tokens, num_local_experts=5, rope_theta=1e6)

    def test_qwen3_moe_rounds_its_weights_and_may_normalize_them(self):
        changes = {"num_hidden_layers": 2, "mlp_only_layers": [], "moe_intermediate_size": 3}
        for normalize in False, True:
            with self.subTest(normalize=normalize):
                self.check_step(
                    207, "qwen3_moe", "--dtype bf16", norm_topk_prob=normalize, **changes
                )

    def test_yarn(self):
        yarn = {"rope_type": "yarn", "rope_theta": 50.3, "original_max_position_embeddings": 70}
        untruncated = {"truncate": False, "beta_fast": 7.3, "beta_slow": 0.6}
        for more in (
            {"factor": 3.3},
            {"factor": 1.7, "mscale": 0.7, "mscale_all_dim": 1.3} | untruncated,
            {"factor": None, "attention_factor": 1.1, "beta_slow": 0.001},
            {"factor": 0.7, "original_max_position_embeddings": 4},  # Here lo equals hi.
        ):
            with self.subTest(**more):
                self.check_step(102, "llama-yarn", "", head_dim=14, rope_parameters=yarn | more)

    def test_longrope_takes_the_long_factors_once_any_row_reaches_the_original_length(self):
        for last in 7, 8:
            with self.subTest(last=last):
                tokens = {"input_ids": IDS[:2]}
                tokens["position_ids"] = [[0, 1, 2, 3, 4, 5], list(range(last - 5, last + 1))]
                tokens["attention_mask"] = [[1] * 6, [1] * 5 + [0]]  # Padding counts too.
                self.check_step(74, "phi3-longrope", "", tokens, head_dim=6)

    def test_padding_before_within_and_after_the_text(self):
        mask = [[0, 0, 1, 1, 1, 1], [1, 0, 1, 1, 0, 0], [0, 1, 1, 0, 0, 0]]
        tokens = {"input_ids": IDS, "attention_mask": mask}
        self.check_step(103, "mistral", "--dtype bf16 --dropout .1", tokens)
        tokens["position_ids"] = [[1, 1, 0, 1, 2, 3], [0, 1, 1, 2, 1, 1], [1, 0, 1, 1, 1, 1]]
        self.check_step(108, "gpt2", "", tokens)

    def test_packed_documents_are_kept_apart_unless_there_is_a_mask(self):
        positions = [[0, 1, 2, 0, 1, 2], [0, 0, 1, 2, 3, 4], [3, 4, 900, 901, 901, 902]]
        tokens = {"input_ids": IDS, "position_ids": positions}
        self.check_step(102, "mistral", "", tokens)
        self.check_step(102, "mistral", "", tokens | {"attention_mask": [[1] * SEQ] * BATCH})

    def test_initial_weights(self):
        for model, count in ("llama", 19), ("gpt2", 16), ("gemma3_text", 15), ("gpt_neox", 16):
            config = configure(model, {})
            _, files = golden(config, f"--seed {SEED}")
            drawn = {}
            for name, weight in files["model"].items():
                gain = re.search(r"(norm|ln_\w)\.weight$", name)
                centre = 0 if model == "gemma3_text" else 1
                drawn[name] = [
                    centre + 0.1 * normal if gain else config["initializer_range"] * normal
                    for normal in normals(SEED, name, 0, len(weight))
                ]
            self.assert_same_bits(drawn, files["model"], count)


if __name__ == "__main__":
    unittest.main(argv=[sys.argv[0], *REST])
