#!/usr/bin/env python3
"""Holds goldshard to transformers on each folder of test/fixtures/models, and each batch in it.

Needs torch and transformers. Six steps of `train` must have the fixture's losses, and transformers
must load their checkpoint, with no key missing or left over, and get the loss of our next step.
transformers' own dump of a step must pass `compare`, in f32 and bf16 and with each attention.

    scripts/check_architectures.py build/bin/goldshard gemma2 qwen3
"""

import argparse
import importlib
import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, logging

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "test" / "fixtures" / "models"
BATCHES = ("tokens", "left", "right", "packed")
STEPS = 6
TOLERANCE = 2e-5

# Imported and not run as a program, which would load torch again for each check.
sys.path.append(str(ROOT / "examples" / "pytorch"))
example = importlib.import_module("transformers_step")


class CheckError(Exception):
    pass


@dataclass
class Case:
    program: str
    model: Path
    batch: str
    scratch: Path

    @property
    def tokens(self) -> Path:
        return self.model / f"{self.batch}.safetensors"

    def goldshard(self, *words: object) -> str:
        command = [self.program, *map(str, words), "--threads", "1"]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode:
            raise CheckError(
                f"status {run.returncode} from {shlex.join(command)}\n{run.stdout}{run.stderr}"
            )
        return run.stdout

    def train(self, *options: object) -> list[float]:
        result = json.loads(self.goldshard("train", "--json", "--tokens", self.tokens, *options))
        return [float(loss) for loss in result["loss"]]

    def expected_losses(self) -> torch.Tensor:
        if self.batch == "tokens":
            return load_file(self.model / "expected.safetensors")["losses"]
        return load_file(self.model / "batches.safetensors")[f"{self.batch}.losses"]

    def check_training(self) -> str:
        saved = self.scratch / "checkpoint"
        losses = self.train("--model", self.model, "--steps", STEPS, "--save", saved)
        expected = self.expected_losses()
        gap = float((expected.new_tensor(losses) - expected).abs().max())
        if not gap <= TOLERANCE:
            raise CheckError(f"the losses are {losses}, not {expected.tolist()}")

        model, problems = AutoModelForCausalLM.from_pretrained(
            saved, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        if any(problems.values()):
            raise CheckError(f"transformers loads the checkpoint with {problems}")
        theirs = model(**load_file(self.tokens), use_cache=False).loss.item()
        ours = self.train("--resume", saved, "--steps", STEPS + 1)[0]
        summary = f"the checkpoint's loss is {ours:.6f}, and {theirs:.6f} in transformers"
        if not abs(ours - theirs) <= TOLERANCE:
            raise CheckError(summary)
        return f"losses within {gap:.0e}; {summary}"

    def check_dump(self, dtype: str, attention: str, options: list[str]) -> str:
        golden = self.scratch / "-".join(["golden", dtype, *options])
        dump = self.scratch / f"dump-{attention}-{golden.name}"
        if not golden.exists():
            job = ["--model", self.model, "--tokens", self.tokens, "--dtype", dtype, *options]
            self.goldshard("golden", "--out", golden, *job)
        example.run(example.Golden(golden), dump, attention, [])
        compare = ["compare", golden, dump, "--require-all"]
        try:
            result = json.loads(self.goldshard(*compare, "--json"))
        except CheckError:
            self.goldshard(*compare)  # Fails again, with the report for people.
            raise
        top = max(result["tensors"], key=lambda tensor: float(tensor["ratio"]))
        return f"{result['compared']} tensors, at most {top['ratio']:.2f} in {top['tensor']}"

    def checks(self, options: list[str]) -> Iterator[tuple[str, Callable[[], str]]]:
        yield "train", self.check_training
        architecture = MODEL_FOR_CAUSAL_LM_MAPPING[type(AutoConfig.from_pretrained(self.model))]
        for dtype in ("f32", "bf16"):
            for attention in ("eager", "sdpa") if architecture._supports_sdpa else ("eager",):
                yield f"{dtype} {attention}", partial(self.check_dump, dtype, attention, options)
            if (self.model / "balanced.safetensors").exists():
                balanced = [*options, "--router-loss", "0.5"]
                yield f"{dtype} balanced", partial(self.check_dump, dtype, "sdpa", balanced)


def passes(label: str, check: Callable[[], str]) -> bool:
    try:
        print(f"ok   {label}: {check()}", flush=True)
    except Exception as error:  # Whatever goes wrong in one model, the others still get a verdict.
        print(f"FAIL {label}: {error if isinstance(error, CheckError) else repr(error)}".rstrip())
        return False
    return True


def main() -> int:
    names = sorted(folder.name for folder in FIXTURES.iterdir())
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("program", help="the goldshard program")
    parser.add_argument("names", nargs="*", metavar="NAME", help="the folders to check; else all")
    parser.add_argument("--keep", type=Path, help="a folder in which this run's files stay")
    parser.add_argument("--no-decay", metavar="GLOBS", help="passed on to `golden`")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in names]:
        parser.error(f"no fixture {', '.join(unknown)}; there are {', '.join(names)}")
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists already")
    options = ["--no-decay", args.no_decay] if args.no_decay else []
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    logging.set_verbosity_error()

    verdicts = []
    with tempfile.TemporaryDirectory() as temporary:
        for name in dict.fromkeys(args.names or names):
            for batch in BATCHES:
                scratch = (args.keep or Path(temporary)) / name / batch
                case = Case(args.program, FIXTURES / name, batch, scratch)
                if case.tokens.exists():
                    scratch.mkdir(parents=True)
                    for label, check in case.checks(options):
                        verdicts.append(passes(f"{name} {batch} {label}", check))
    print(f"{verdicts.count(False)} of {len(verdicts)} checks failed")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
