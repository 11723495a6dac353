"""Runs `goldshard check` on real models, and holds its loss and greedy tokens to transformers'.

Needs torch and transformers, and downloads GPT-2, SmolLM2 and Pythia (about 1 GB), or those named.

    python scripts/check_real_models.py build/bin/goldshard [EleutherAI/pythia-70m]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

LAYOUTS = {
    "openai-community/gpt2": ["--tp 4 --dp 2", "--tp 3 --sp --dp 2 --pp 2 --dtype bf16"],
    "HuggingFaceTB/SmolLM2-135M-Instruct": ["--tp 2", "--tp 3"],
    "EleutherAI/pythia-70m": ["--tp 3 --dp 2"],
}
PROMPT, NEW_TOKENS = 8, 16


def transformers_results(folder: str, ids: torch.Tensor) -> tuple[float, list[int]]:
    """The loss, and the greedy tokens after the first row's start. None of them ends the text."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64).requires_grad_(False)
    logits = model(ids).logits[:, :-1]
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
    text = ids[0, :PROMPT].tolist()
    for _ in range(NEW_TOKENS):
        logits = model(torch.tensor([text]), use_cache=False, logits_to_keep=1).logits
        text.append(int(logits.argmax()))
    return float(loss), text[PROMPT:]


def run(*command: str) -> Any:
    """The JSON that it prints, or None after an error, which goldshard reports itself."""
    done = subprocess.run([*command, "--json"], stdout=subprocess.PIPE, check=False)
    return json.loads(done.stdout) if done.returncode in (0, 1) else None


def check(program: str, folder: str, tokens: Path, layout: str, expected: float) -> bool:
    job = ["--model", folder, "--tokens", str(tokens), "--steps", "2"]
    result = run(program, "check", *job, *layout.split())
    if result is None:
        return False
    loss = float(result["loss"][0])
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(
        f"  {layout}: {result['differing']} of {result['elements']:,} values differ;"
        f" loss {loss:.7f} against {expected:.7f}; peak so far {peak:.1f} GiB",
        flush=True,
    )
    tolerance = 2**-6 if "bf16" in layout else 1e-5
    return bool(result["identical"] and abs(loss - expected) <= tolerance * expected)


def generate(program: str, folder: str, prompt: list[int], expected: list[int]) -> bool:
    job = ["--prompt-ids", json.dumps(prompt), "--max-new-tokens", str(NEW_TOKENS)]
    result = run(program, "generate", "--model", folder, *job)
    if result is None:
        return False
    same = bool(result["tokens"] == expected)
    verdict = "as in transformers" if same else f"but transformers has {expected}"
    print(f"  greedy: {result['tokens']}, {verdict}", flush=True)
    return same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the goldshard program")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(LAYOUTS))
    args = parser.parse_args()
    if unknown := [name for name in args.models if name not in LAYOUTS]:
        parser.error(f"no model {', '.join(unknown)}; there are {', '.join(LAYOUTS)}")

    ids = torch.randint(49152, (2, 64), generator=torch.Generator().manual_seed(0))
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        tokens = Path(scratch) / "tokens.json"
        tokens.write_text(json.dumps(ids.tolist()))
        for name in args.models or LAYOUTS:
            print(name, flush=True)
            folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
            loss, greedy = transformers_results(folder, ids)
            passed &= generate(args.program, folder, ids[0, :PROMPT].tolist(), greedy)
            for layout in LAYOUTS[name]:
                passed &= check(args.program, folder, tokens, layout, loss)
    sys.exit(0 if passed else "FAILED")


if __name__ == "__main__":
    main()
