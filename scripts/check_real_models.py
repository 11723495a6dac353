"""Runs `goldshard check` on GPT-2 and SmolLM2, and holds its loss to that of transformers.

Needs torch and transformers, and downloads both models (about 800 MB).

    python scripts/check_real_models.py build/bin/goldshard
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

LAYOUTS = {
    "openai-community/gpt2": ["--tp 4 --dp 2", "--tp 3 --sp --dp 2 --pp 2 --dtype bf16"],
    "HuggingFaceTB/SmolLM2-135M-Instruct": ["--tp 2", "--tp 3"],
}


def transformers_loss(folder: str, ids: torch.Tensor) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    with torch.no_grad():
        logits = model(ids).logits[:, :-1]
    return float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()))


def check(program: str, folder: str, tokens: Path, layout: str, expected: float) -> bool:
    command = [program, "check", "--model", folder, "--tokens", str(tokens), "--steps", "2"]
    run = subprocess.run([*command, *layout.split(), "--json"], stdout=subprocess.PIPE, check=False)
    result = json.loads(run.stdout)
    loss = result["loss"][0]
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(
        f"  {layout}: {result['differing']} of {result['elements']:,} values differ;"
        f" loss {loss:.7f} against {expected:.7f}; peak so far {peak:.1f} GiB",
        flush=True,
    )
    tolerance = 2**-6 if "bf16" in layout else 1e-5
    return bool(run.returncode == 0 and abs(loss - expected) <= tolerance * expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the goldshard program")
    program = parser.parse_args().program

    ids = torch.randint(49152, (2, 64), generator=torch.Generator().manual_seed(0))
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        tokens = Path(scratch) / "tokens.json"
        tokens.write_text(json.dumps(ids.tolist()))
        for name, layouts in LAYOUTS.items():
            print(name, flush=True)
            folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
            expected = transformers_loss(folder, ids)
            for layout in layouts:
                passed &= check(program, folder, tokens, layout, expected)
    sys.exit(0 if passed else "FAILED")


if __name__ == "__main__":
    main()
