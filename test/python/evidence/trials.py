"""Golden folders, dumps and kernels' results, as the tests of this folder make them."""

import multiprocessing.connection
import os
import re
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import goldshard
import pytest
import torch
import torch.distributed as dist
from golden_folder import Golden
from safetensors import safe_open
from safetensors.torch import save_file
from world import groups

FIXTURES = Path(__file__).parents[2] / "fixtures/models"

# What people dump, as patterns of names. The fewer tensors, the more is replayed unseen.
SUBSETS = {
    "everything": "",
    "outputs and gradients": r"^(?!.*\.(input|exp_avg|indices))",
    "no activations": r"\.(weight|bias|sinks|experts\.\w+_proj)|^(loss|grad_norm)$",
    "loss and weights": r"^loss$|\.updated$",
}


def slow_unless(is_quick, *values, **keywords):
    return pytest.param(*values, marks=[] if is_quick else [pytest.mark.slow], **keywords)


def keywords(flags):
    """Gives "--micro-batches 2 --sp" as {"micro_batches": "2", "sp": True}."""
    pairs = re.findall(r"--(\S+)(?: +(?!--)(\S+))?", flags)
    return {name.replace("-", "_"): value or True for name, value in pairs}


def write_tokens(path, kind, seed, rows, length, ids):
    """A batch that is "full", "packed", or padded on the "left", the "right" or "both" sides."""
    random = torch.Generator().manual_seed(seed)
    batch = {"input_ids": torch.randint(ids, (rows, length), generator=random)}
    index = torch.arange(length).expand(rows, length)
    first, last = torch.randint(length // 3, (2, rows, 1), generator=random)
    batch["labels"] = batch["input_ids"].clone()
    if kind == "packed":
        batch["position_ids"] = torch.where(index > first, index - first - 1, index)
    elif kind != "full":
        mask = (index >= first * (kind != "right")) & (index < length - last * (kind != "left"))
        batch["attention_mask"] = mask.long()
        batch["labels"][~mask] = -100
    save_file(batch, path)


def write_golden(folder, flags="", device="cpu", **options):
    """Writes folder/golden. Among the flags, --tokens takes KIND,SEED,ROWS,LENGTH,IDS."""
    drawn = keywords(flags)
    if "tokens" in drawn:
        kind, *numbers = drawn["tokens"].split(",")
        drawn["tokens"] = folder / "tokens.safetensors"
        write_tokens(drawn["tokens"], kind, *map(int, numbers))
    goldshard.golden(folder / "golden", threads=1, **drawn | options)
    return Golden(folder / "golden", device)


def copy_subset(dump, pattern, folder):
    """Copies the tensors whose names match, and returns `folder`."""
    folder.mkdir()
    for path in dump.iterdir():
        with safe_open(path, "pt") as file:
            names = filter(re.compile(pattern).search, file.keys())
            kept = {name: file.get_tensor(name) for name in names}
            save_file(kept, folder / path.name, file.metadata())
    return folder


def compare(golden, dump, **options):
    return goldshard.compare(golden.folder, dump, threads=1, **options)


def evaluate(kernel, inputs, device="cpu"):
    """The kernel's results, and its gradients if the inputs hold out.grad."""
    upstream = inputs.get("out.grad")
    leaves = {name: x.to(device, copy=True) for name, x in inputs.items() if name != "out.grad"}
    floats = {name: x for name, x in leaves.items() if x.is_floating_point()}
    for x in floats.values():
        x.requires_grad_(upstream is not None)
    out = kernel(*leaves.values())
    results = out if isinstance(out, dict) else {"out": out}
    if upstream is not None:
        results["out"].backward(upstream.to(device))
        results |= {f"{name}.grad": x.grad for name, x in floats.items()}
    return {name: x.detach().cpu() for name, x in results.items()}


def widened(inputs):
    return {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}


def pretrained(model, *patterns):
    """The folder of a model, which is downloaded if need be. Without it, the test is skipped."""
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return model
    try:
        return snapshot_download(model, allow_patterns=["*.json", "model.safetensors", *patterns])
    except OSError as error:
        pytest.skip(f"{model} cannot be downloaded: {type(error).__name__}")


class Ranks:
    """Four processes on gloo that serve one trial after another, so that imports are paid once."""

    SIZE = 4

    def __init__(self):
        self.processes = {}

    def start(self):
        # JAX, CUDA and OpenMP do not survive a fork of the process that runs the tests.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["goldshard.torch", "transformers.models.llama.modeling_llama"]
        )
        self.store = tempfile.TemporaryDirectory()
        for rank in range(self.SIZE):
            ours, theirs = context.Pipe()
            arguments = (rank, self.store.name, theirs)
            self.processes[ours] = context.Process(target=self.serve, args=arguments, daemon=True)
            self.processes[ours].start()
            theirs.close()

    def stop(self):
        while self.processes:
            _, process = self.processes.popitem()
            process.kill()
            process.join()
            self.store.cleanup()

    @classmethod
    def serve(cls, rank, store, pipe):
        import transformers

        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group(
            "gloo", f"file://{store}/store", timedelta(minutes=5), cls.SIZE, rank
        )
        while True:
            dump, golden, folder = pipe.recv()
            try:
                groups(golden.options["tp"], golden.replicas)
                if rank < golden.ranks:
                    dump(golden, rank, folder)
                pipe.send(None)
            except Exception:
                pipe.send(f"on rank {rank}: {traceback.format_exc()}")

    def run(self, dump, golden, folder):
        """Calls `dump(golden, rank, folder)` on each of the golden folder's ranks."""
        if not self.processes:
            self.start()
        try:
            waiting = set(self.processes)
            for pipe in waiting:
                pipe.send((dump, golden, folder))
            while waiting:
                for pipe in multiprocessing.connection.wait(waiting):
                    if error := pipe.recv():
                        raise RuntimeError(error)
                    waiting.remove(pipe)
        except BaseException:
            self.stop()  # The others may be waiting for the rank that failed.
            raise
