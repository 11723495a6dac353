#!/usr/bin/env python3
"""Holds `goldshard op mma` to dot products that were measured on GPUs.

    scripts/check_tensor_cores.py build/bin/goldshard FOLDER

FOLDER has a file GPU-OPERANDS-RESULT.safetensors for each set, such as a100-bf16-f32, with
a [cases, 1, K], b [cases, K, 1], c [cases, 1, 1] and the GPU's out [cases, 1, 1].
docs/low-precision.md says where the measurements come from.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path


def check(program: Path, path: Path) -> bool:
    gpu, _, result = path.stem.split("-")
    options = ["--hardware", gpu, "--out-dtype", result, "--json"]
    command = [str(program), "op", "mma", "--in", str(path), "--against", str(path), *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode not in (0, 1):
        print(f"{path.stem:16} {done.stderr.strip()}")
        return False
    out = json.loads(done.stdout)["compared"]["out"]
    print(f"{path.stem:16} {out['differing']} of {out['elements']} results differ")
    return done.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("program", type=Path)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    paths = sorted(args.folder.glob("*-*-*.safetensors"))
    if not paths:
        parser.error(f"{args.folder} has no GPU-OPERANDS-RESULT.safetensors")
    matched = sum(check(args.program, path) for path in paths)
    print(f"{matched} of {len(paths)} sets match in every bit")
    return 0 if matched == len(paths) else 1


if __name__ == "__main__":
    sys.exit(main())
