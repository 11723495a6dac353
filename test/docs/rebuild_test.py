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

from rebuild_models import Step
from rebuild_numbers import F32, normals, uniforms

ROOT = Path(__file__).resolve().parents[2]
parser = argparse.ArgumentParser()
parser.add_argument("--bin", type=Path, default=ROOT / "build/bin")
OPTIONS, REST = parser.parse_known_args()
BATCH, SEQ = 3, 6
SEED = 2**40 + 5  # Both words of the key count.
THETA = 1003.6  # Rounding it to f32 would change a frequency, which few values do.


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
            tensors[name] = list(map(F32, values)) if code in "fe" else values
    return tensors


def golden(model, flags, changes):
    """The config, the manifest and the tensor files of a run."""
    config = json.loads((ROOT / f"test/fixtures/dumps/{model}.json").read_bytes()) | changes
    with tempfile.TemporaryDirectory() as folder:
        path, out = Path(folder, "config.json"), Path(folder, "golden")
        path.write_text(json.dumps(config))
        command = [OPTIONS.bin / "goldshard", "golden", "--model", path, "--out", out]
        flags = f"--batch {BATCH} --seq {SEQ} {flags}".split()
        subprocess.run([*command, *flags], stdout=subprocess.DEVNULL, check=True)
        files = {file.stem: load(file) for file in out.rglob("*.safetensors")}
        return config, json.loads((out / "manifest.json").read_bytes()), files


class Rebuild(unittest.TestCase):
    def assert_same_bits(self, rebuilt, written, count):
        self.assertCountEqual(rebuilt, written)
        self.assertEqual(len(written), count)
        for name, values in written.items():
            for i, pair in enumerate(zip(rebuilt[name], values, strict=True)):
                self.assertEqual(*(float(x).hex() for x in pair), f"element {i} of {name}")

    def check_step(self, count, model, flags, **changes):
        config, manifest, files = golden(model, flags, changes)
        options, masters, dense = manifest["options"], files["model"], files["dense"]

        def rebuild(loss_scale):
            step = Step(config, options, masters, dense["input_ids"], SEQ)
            step.forward_and_backward(dense["labels"], loss_scale)
            step.update(files.get("optimizer", {}), manifest["optimizer_step"])
            return step.results

        # The manifest has the order of execution, so the first tensor to fail is the cause.
        names = [tensor["name"] for tensor in manifest["tensors"]]
        self.assertCountEqual(names, dense)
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

    def test_initial_weights(self):
        for model, count in ("llama", 19), ("gpt2", 16):
            config, _, files = golden(model, f"--seed {SEED}", {})
            drawn = {}
            for name, weight in files["model"].items():
                gain = re.search(r"(norm|ln_\w)\.weight$", name)
                drawn[name] = [
                    1 + 0.1 * normal if gain else config["initializer_range"] * normal
                    for normal in normals(SEED, name, 0, len(weight))
                ]
            self.assert_same_bits(drawn, files["model"], count)


if __name__ == "__main__":
    unittest.main(argv=[sys.argv[0], *REST])
