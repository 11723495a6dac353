"""PyTorch's side of bench/compare.py. Each command prints one JSON object."""

import argparse
import copy
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    PreTrainedModel,
)

DTYPES = {"float64": torch.float64, "float32": torch.float32}


def median_seconds(work: Callable[[], object], warm_ups: int, runs: int) -> float:
    times = []
    for _ in range(warm_ups + runs):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_ups:])


def gpt2(layers: int, dtype: torch.dtype) -> GPT2LMHeadModel:
    config = GPT2Config(n_layer=layers, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)
    return GPT2LMHeadModel(config).to(dtype)


def step_seconds(model: PreTrainedModel, shape: tuple[int, int], runs: int = 3) -> float:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.randint(model.config.vocab_size, shape)

    def step() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return median_seconds(step, warm_ups=min(runs, 2), runs=runs)


def token_seconds(dtype: torch.dtype) -> float:
    model = gpt2(12, dtype).eval()
    with torch.inference_mode():
        output = model(torch.tensor([[1, 2, 3]]), use_cache=True)

        def decode() -> None:
            nonlocal output
            token = output.logits[:, -1:].argmax(-1)
            output = model(token, past_key_values=output.past_key_values, use_cache=True)

        return median_seconds(decode, warm_ups=1, runs=31)


def check_rank(rank: int, config_path: str, store: str) -> None:
    """Ten steps at tp 2 and dp 2, with every gradient compared with a dense model's."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    dense = LlamaForCausalLM(AutoConfig.from_pretrained(config_path))
    sharded = copy.deepcopy(dense)
    plan = {f"self_attn.{x}_proj": ColwiseParallel() for x in "qkv"}
    plan |= {f"mlp.{x}_proj": ColwiseParallel() for x in ("gate", "up")}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in sharded.model.layers:
        parallelize_module(layer, mesh["tp"], plan)
    optimizers = [torch.optim.AdamW(m.parameters(), foreach=False) for m in (dense, sharded)]
    ids = torch.randint(256, (8, 32))
    mine = ids.chunk(2)[rank // 2]
    for _ in range(10):
        (sharded(mine, labels=mine, use_cache=False).loss / 2).backward()
        if rank == 0:
            dense(ids, labels=ids, use_cache=False).loss.backward()
        for part, whole in zip(sharded.parameters(), dense.parameters(), strict=True):
            is_split = isinstance(part.grad, DTensor)
            local = part.grad.to_local() if is_split else part.grad
            dist.all_reduce(local, group=mesh["dp"].get_group())
            gradient = part.grad.full_tensor() if is_split else local
            if rank == 0:
                torch.testing.assert_close(gradient, whole.grad, rtol=1e-2, atol=1e-3)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", metavar="CONFIG", help="run the sharded check instead")
    config = parser.parse_args().check
    if config:
        with tempfile.TemporaryDirectory() as scratch:
            mp.start_processes(check_rank, (config, f"{scratch}/store"), 4, start_method="fork")
        print("{}")
        return
    seconds = {}
    long = AutoConfig.from_pretrained(Path(__file__).parents[1] / "long-llama.json")
    for name, dtype in DTYPES.items():
        seconds[f"gpt2_1x128/{name}"] = step_seconds(gpt2(12, dtype), (1, 128))
        seconds[f"four_layers_4x128/{name}"] = step_seconds(gpt2(4, dtype), (4, 128))
        llama = AutoModelForCausalLM.from_config(long, dtype=dtype, attn_implementation="sdpa")
        seconds[f"long/{name}"] = step_seconds(llama, (1, 4096), runs=1)
    seconds["token/float64"] = token_seconds(torch.float64)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
