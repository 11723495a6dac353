#!/usr/bin/env python3
"""Checks `goldshard generate` on a real GPT-2 or Llama. Needs torch, transformers and mlx[cpu].

At every tp, the tokens must be transformers' greedy ones, with one digest. With --quantize, the
digest must be that of a plain run on weights that MLX quantized and this script decoded.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

GROUP_SIZE = 64


def load(folder: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def greedy_tokens(folder: str, prompt: list[int], count: int) -> list[int]:
    """An end-of-text token neither stops this nor is suppressed, as in goldshard."""
    model = load(folder)
    tokens = list(prompt)
    for _ in range(count):
        logits = model(torch.tensor([tokens]), use_cache=False, logits_to_keep=1).logits
        tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


def through_mlx(weight: Any, bits: int) -> Any:
    """weight [out, in] with each element replaced by its code · scale + bias, summed in float64."""
    packed, scales, biases = mx.quantize(mx.array(weight.numpy()), GROUP_SIZE, bits)
    codes = mx.dequantize(packed, mx.ones_like(scales), mx.zeros_like(biases), GROUP_SIZE, bits)
    grouped = np.array(codes).astype(np.float64).reshape(*scales.shape, GROUP_SIZE)
    decoded = grouped * np.array(scales)[..., None] + np.array(biases)[..., None]
    return torch.from_numpy(decoded.astype(np.float32).reshape(weight.shape))


def save_dequantized(folder: str, bits: int, destination: str) -> None:
    model = load(folder)
    for module in model.base_model.modules():
        if isinstance(module, Conv1D | torch.nn.Linear):
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            weight.copy_(through_mlx(weight.detach().contiguous(), bits))
    model.save_pretrained(destination)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/bin/goldshard")
    parser.add_argument("--model", default="openai-community/gpt2", help="a folder or a Hub name")
    parser.add_argument("--prompt", default="Alan Turing theorized that computers would")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--tp", type=int, nargs="+", default=[1, 2, 3, 4])
    parser.add_argument("--bits", type=int, nargs="*", default=[4, 8])
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    torch.set_grad_enabled(False)
    mx.set_default_device(mx.cpu)
    folder = args.model
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.encode(args.prompt)

    def generate(model: str, *options: object) -> Any:
        command = [args.program, "generate", "--json", "--model", model, *options]
        command += ["--prompt-ids", ",".join(map(str, prompt)), "--max-new-tokens", args.tokens]
        return json.loads(subprocess.check_output([str(word) for word in command]))

    def agrees(expected: Any, label: str, *options: object) -> bool:
        results = [generate(folder, "--tp", tp, *options) for tp in args.tp]
        for tp, result in zip(args.tp, results, strict=True):
            verdict = "ok" if result == expected else "DIFFERS"
            print(f"{label}, tp {tp}: {result['digest']} {verdict}", flush=True)
        print(f"  {args.prompt}{tokenizer.decode(expected['tokens'])!r}", flush=True)
        return all(result == expected for result in results)

    plain = generate(folder) | {"tokens": greedy_tokens(folder, prompt, args.tokens)}
    verdicts = [agrees(plain, "f32")]
    for bits in args.bits:
        with tempfile.TemporaryDirectory() as decoded:
            save_dequantized(folder, bits, decoded)
            verdicts.append(agrees(generate(decoded), f"{bits} bits", "--quantize", bits))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
