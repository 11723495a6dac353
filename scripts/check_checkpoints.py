#!/usr/bin/env python3
"""Checks that transformers loads what `goldshard train --save` writes.

No key may be missing or left over, and the loaded model's loss must be that of our next step.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


def check(program: str, model: str, scratch: Path) -> bool:
    ids = torch.randint(7, (3, 12), generator=torch.Generator().manual_seed(0))
    (scratch / "ids.json").write_text(json.dumps(ids.tolist()))
    train = [program, "train", "--json", "--tokens", str(scratch / "ids.json")]
    saved = str(scratch / "run")
    layout = ["--tp", "2", "--dp", "2", "--pp", "2"]
    subprocess.check_output([*train, "--model", model, *layout, "--steps", "2", "--save", saved])
    resumed = subprocess.check_output([*train, "--resume", saved, "--steps", "3"])
    ours: float = json.loads(resumed)["loss"][0]

    loaded, problems = AutoModelForCausalLM.from_pretrained(saved, output_loading_info=True)
    theirs: float = loaded(ids, labels=ids).loss.item()
    passed = not any(problems.values()) and abs(ours - theirs) <= 2e-5
    print(f"{model}: {ours:.6f}, transformers {theirs:.6f}", "ok" if passed else problems)
    return passed


def main() -> int:
    fixtures = sorted(map(str, (Path(__file__).parent.parent / "test/fixtures/models").iterdir()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/bin/goldshard")
    parser.add_argument("models", nargs="*", default=["tiny-llama", "tiny-gpt2", *fixtures])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        verdicts = [check(args.program, model, Path(scratch)) for model in args.models]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
