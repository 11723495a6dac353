"""`check_sharding` on other projects' parallel code: as it is, and with a bug planted in it.

    pip install --no-deps accelerate==1.16.0 deepspeed==0.20.4 megatron-core==0.16.1 \\
        torchtitan==0.2.2 absl-py certifi charset-normalizer datasets dill docstring_parser \\
        einops hjson msgpack multiprocess pandas pillow protobuf psutil py-cpuinfo pyarrow \\
        python-dateutil requests six tensorboard torchdata typeguard tyro urllib3 xxhash

torchtitan 0.5 has only attention kernels for GPUs. The functions that run in the
processes of a check may patch anything, since that ends with them.
"""

import inspect
import pkgutil
import re
import textwrap
from dataclasses import dataclass, replace
from importlib import import_module, metadata
from unittest.mock import MagicMock
from zlib import crc32

import pytest
import torch
import torch.distributed as dist
import transformers
from goldshard.torch import check_sharding
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.functional import cross_entropy
from torch.testing._internal.distributed.fake_pg import FakeStore

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

VOCABULARY, SEQUENCES, LENGTH, MAX_NORM = 64, 8, 16, 0.1
ADAMW = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-4, "weight_decay": 0.1}


def batch():
    tokens = torch.randint(VOCABULARY, (SEQUENCES, LENGTH + 1), generator=torch.manual_seed(1))
    return tokens[:, :-1].clone(), tokens[:, 1:].clone()


def micro_batches(group, size):
    own = [x.chunk(group.size())[group.rank()] if group else x for x in batch()]
    return list(zip(*(x.split(size) for x in own), strict=True))


def randomized(model):
    torch.manual_seed(0)
    for x in model.parameters():
        torch.nn.init.normal_(x, mean=float(x.ndim == 1), std=0.2)
    return model


def loss_of(output, labels):
    return cross_entropy(getattr(output, "logits", output).flatten(0, 1).float(), labels.flatten())


def state(parameters, **others):
    parameters = dict(parameters)
    return {f"{name}.grad": x.grad for name, x in parameters.items()} | parameters | others


def plain_step(model):
    inputs, labels = batch()
    (loss := loss_of(model(inputs), labels)).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    torch.optim.AdamW(model.parameters(), **ADAMW).step()
    return state(model.named_parameters(), loss=loss, norm=norm)


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes)
    return randomized(transformers.LlamaForCausalLM(config))


def llama_dense(**_):
    return plain_step(llama())


def accelerate_step(precision="no", hook="no", **loading):
    import accelerate

    accelerator = accelerate.Accelerator(
        cpu=True,
        mixed_precision=precision,
        gradient_accumulation_steps=2,
        dataloader_config=accelerate.DataLoaderConfiguration(**loading),
        kwargs_handlers=[
            accelerate.DistributedDataParallelKwargs(
                comm_hook=accelerate.DDPCommunicationHookType(hook)
            )
        ],
    )
    model, size = (
        llama(),
        SEQUENCES // 2 // (1 if loading.get("split_batches") else accelerator.num_processes),
    )
    model, optimizer, loader = accelerator.prepare(
        model,
        torch.optim.AdamW(model.parameters(), **ADAMW),
        torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*batch()), size),
    )
    losses = []
    for inputs, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss := loss_of(model(inputs), labels))
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
        losses.append(accelerator.gather_for_metrics(loss.detach()[None]))
    return state(model.module.named_parameters(), loss=torch.cat(losses).mean(), norm=norm)


def deepspeed_step(stage, bf16=False, **zero):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    model, ranks = llama(), dist.get_world_size()
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), **ADAMW),
        config={
            "train_batch_size": SEQUENCES,
            "gradient_accumulation_steps": 2,
            "gradient_clipping": MAX_NORM,
            "bf16": {"enabled": bf16},
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 5000} | zero,
        },
    )
    losses = []
    for inputs, labels in micro_batches(dist.group.WORLD, SEQUENCES // 2 // ranks):
        engine.backward(loss := loss_of(engine(inputs), labels))
        losses.append(loss.detach())
        if len(losses) == 2:
            gradients = {
                f"{name}.grad": deepspeed.utils.safe_get_full_grad(x).clone()
                for name, x in model.named_parameters()
            }
        engine.step()
    dist.all_reduce(loss := torch.stack(losses).mean(), dist.ReduceOp.AVG)
    norm = engine.get_global_grad_norm()
    with deepspeed.zero.GatheredParameters(model.parameters()):
        weights = {name: x.clone() for name, x in model.named_parameters()}
    clipped = {name: x * (MAX_NORM / (norm + 1e-6)) for name, x in gradients.items()}
    return weights | clipped | {"loss": loss, "norm": norm}


def titan_spec(name):
    """That of a debug model, made smaller, and with no tokenizer, data or log."""
    spec = import_module(f"torchtitan.models.{name}").get_train_spec()
    sizes = {
        "dim": 32,
        "n_layers": 2,
        "n_heads": 4,
        "vocab_size": VOCABULARY,
        "max_seq_len": LENGTH,
    }
    if name == "llama3":
        args = replace(spec.model_args["debugmodel"], **sizes, multiple_of=16)
    else:
        args = spec.model_args["debugmodel_moe"]
        experts = replace(
            args.moe_args, num_experts=4, top_k=2, use_grouped_mm=False, load_balance_coeff=None
        )
        args = replace(args, **sizes, n_kv_heads=2, head_dim=8, moe_inter_dim=16, moe_args=experts)
    return replace(
        spec,
        model_args={"debugmodel": args},
        build_tokenizer_fn=None,
        build_dataloader_fn=None,
        build_metrics_processor_fn=MagicMock(),
    )


def titan_model(name="llama3"):
    # Only a GPU's `histc` takes integers.
    torch.histc = lambda x, bins, **_: torch.bincount(x, minlength=bins)
    spec = titan_spec(name)
    return randomized(spec.model_cls(spec.model_args["debugmodel"]))


def titan_dense(name="llama3", **_):
    return plain_step(titan_model(name))


def titan_step(name="llama3", checkpointing="selective", **parallelism):
    from torchtitan import config, train
    from torchtitan.distributed import parallel_dims
    from torchtitan.protocols.train_spec import register_train_spec

    # It has no setting for the CPU.
    train.utils.device_module, train.utils.device_type = torch.cpu, "cpu"
    parallel_dims.device_type = "cpu"
    train.utils.get_peak_flops = lambda _: 0
    train.logger.disabled = True
    spec = titan_spec(name)
    memory = spec.build_metrics_processor_fn.return_value.device_memory_monitor
    memory.get_peak_stats.return_value = MagicMock(max_reserved_gib=0, max_reserved_pct=0)
    register_train_spec("small", spec)
    job = config.JobConfig()
    job.model.name, job.debug.seed, job.lr_scheduler.warmup_steps = "small", 0, 0
    job.activation_checkpoint.mode, job.activation_checkpoint.selective_ac_option = (
        checkpointing,
        "op",
    )
    job.parallelism = replace(job.parallelism, **parallelism)
    job.training = replace(
        job.training,
        seq_len=LENGTH,
        local_batch_size=2,
        global_batch_size=SEQUENCES,
        max_norm=MAX_NORM,
    )
    job.optimizer = replace(job.optimizer, lr=ADAMW["lr"], eps=ADAMW["eps"])
    trainer, weights = train.Trainer(job), titan_model(name).state_dict()
    parameters = {
        key.replace("._checkpoint_wrapped_module", ""): x
        for part in trainer.model_parts
        for key, x in part.named_parameters()
    }
    for key, x in parameters.items():
        whole = weights[key]
        x.detach().copy_(
            distribute_tensor(whole, x.device_mesh, x.placements, src_data_rank=None)
            if isinstance(x, DTensor)
            else whole
        )
    dims = trainer.parallel_dims
    group = dims.get_mesh("batch").get_group() if dims.dp_enabled else None
    trainer.train_step(({"input": x}, y) for x, y in micro_batches(group, 2))
    _, loss, _, norm = trainer.metrics_processor.log.call_args.args
    has_loss = not dims.pp_enabled or trainer.pp_has_last_stage
    return state(parameters, loss=loss if has_loss else None, norm=norm)


def megatron_model(tp=1, pp=1):
    """Its parameters come with their names in the whole model."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(tp, pp)
    tensor_parallel.random.initialize_rng_tracker(inference_rng_tracker=True)  # It needs no GPU.
    config = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        hidden_dropout=0,
        attention_dropout=0,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        pipeline_dtype=torch.float32,
    )
    model = GPTModel(
        config,
        gpt_layer_specs.get_gpt_layer_local_spec(),
        VOCABULARY,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=True,
        position_embedding_type="rope",
    )
    parameters, stage = {}, parallel_state.get_pipeline_model_parallel_rank()
    for name, x in model.named_parameters():
        name = name.replace("layers.0", f"layers.{stage}")
        name = name.replace("output_layer", "embedding.word_embeddings")
        torch.manual_seed(crc32(name.encode()))
        axis, count = (x.partition_dim, tp) if getattr(x, "tensor_model_parallel", 0) else (0, 1)
        whole = torch.randn([size * count if i == axis else size for i, size in enumerate(x.shape)])
        x.detach().copy_(whole.chunk(count, axis)[dist.get_rank() % count] / 5)
        parameters[name] = x
    return model, parameters


def megatron_dense(**_):
    """Its optimizers need a GPU, so only gradients are compared."""
    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    (model, parameters), (inputs, labels) = megatron_model(), batch()
    (loss := loss_of(model(inputs, None, None), labels)).backward()
    return {name: x.grad for name, x in parameters.items()} | {"loss": loss}


def megatron_step(**degrees):
    from megatron.core import distributed, parallel_state, pipeline_parallel

    def forward(batches, model):
        inputs, labels = next(batches)
        return model(inputs, None, None, labels=labels), lambda x: (x.mean(), x.detach().mean())

    model, parameters = megatron_model(**degrees)
    model.config.finalize_model_grads_func = distributed.finalize_model_grads
    group = parallel_state.get_data_parallel_group()
    own = micro_batches(group, 2)
    losses = pipeline_parallel.get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=iter(own),
        model=distributed.DistributedDataParallel(
            model.config, distributed.DistributedDataParallelConfig(), model
        ),
        num_microbatches=len(own),
        seq_length=LENGTH,
        micro_batch_size=2,
    )
    if losses:
        dist.all_reduce(loss := torch.stack(losses).mean(), dist.ReduceOp.AVG, group)
    return {name: x.main_grad for name, x in parameters.items()} | {
        "loss": loss if losses else None
    }


MOE = {"name": "qwen3", "checkpointing": "full"}
# For each: its ranks, and the options of its project's step.
RUNS = {
    "accelerate DDP": (2, {}),
    "accelerate DDP in bf16": (4, {"precision": "bf16", "hook": "bf16", "split_batches": True}),
    "accelerate dispatched batches": (2, {"dispatch_batches": True}),
    "deepspeed ZeRO 1": (2, {"stage": 1}),
    "deepspeed ZeRO 2": (4, {"stage": 2}),
    "deepspeed ZeRO 3": (2, {"stage": 3, "stage3_param_persistence_threshold": 0}),
    "deepspeed ZeRO 2 in bf16": (2, {"stage": 2, "bf16": True}),
    "deepspeed ZeRO 3 in bf16": (4, {"stage": 3, "bf16": True}),
    "megatron DDP": (2, {}),
    "megatron TP": (2, {"tp": 2}),
    "megatron TP and PP": (4, {"tp": 2, "pp": 2}),
    "torchtitan FSDP": (2, {}),
    "torchtitan HSDP": (4, {"data_parallel_replicate_degree": 2, "checkpointing": "full"}),
    "torchtitan TP": (2, {"tensor_parallel_degree": 2}),
    "torchtitan FSDP and TP": (4, {"tensor_parallel_degree": 2}),
    "torchtitan CP": (2, {"context_parallel_degree": 2}),
    "torchtitan EP": (2, MOE | {"expert_parallel_degree": 2}),
    "torchtitan TP of experts": (2, MOE | {"tensor_parallel_degree": 2}),
    "torchtitan EP and TP": (2, MOE | {"expert_parallel_degree": 2, "tensor_parallel_degree": 2}),
    "torchtitan PP": (2, {"pipeline_parallel_degree": 2}),
    "torchtitan DDP": (2, {"data_parallel_replicate_degree": 2}),
}
# For each: its distribution, its version, a module to import once, and its dense and sharded steps.
PROJECTS = {
    "accelerate": ("accelerate", "1.16.0", "accelerate", llama_dense, accelerate_step),
    "deepspeed": (
        "deepspeed",
        "0.20.4",
        "deepspeed.runtime.zero.muon.muon_optimizer",
        llama_dense,
        deepspeed_step,
    ),
    "megatron": (
        "megatron-core",
        "0.16.1",
        "megatron.core.models.gpt",
        megatron_dense,
        megatron_step,
    ),
    "torchtitan": ("torchtitan", "0.2.2", "torchtitan.train", titan_dense, titan_step),
}


def edit(name, old, new):
    """Changes some words in a function's source. Its file and its lines stay."""
    function = inspect.unwrap(pkgutil.resolve_name(name))
    if function.__name__ == "wrapped_fn":  # DeepSpeed's profiler hides what it wraps.
        function = inspect.unwrap(inspect.getclosurevars(function).nonlocals["func"])
    source, code = textwrap.dedent(inspect.getsource(function)), function.__code__
    assert old in source, f"{name} has changed"
    source = "\n" * (code.co_firstlineno - 1) + source.replace(old, new)
    made = compile(source, code.co_filename, "exec").co_consts
    function.__code__ = next(x for x in made if inspect.iscode(x))


@pytest.fixture
def check(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")

    def run(name, *edits):
        ranks, options = RUNS[name]
        package, version, module, dense, step = PROJECTS[name.split()[0]]
        pytest.importorskip(module.split(".")[0])
        if metadata.version(package) != version:  # Bugs are planted in its source.
            pytest.skip(f"this needs {package}=={version}")
        if package == "megatron-core":  # It asks for this on import, though PyTorch has dropped it.
            monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
        pytest.importorskip(module)

        def sharded():
            for each in edits:
                edit(*each)
            return step(**options)

        return check_sharding(lambda: dense(**options), sharded, ranks)

    return run


@dataclass
class Bug:
    """Where it truly is, and its cause. `misses` names what the report still gets wrong."""

    run: str
    module: str
    in_backward: bool
    cause: str
    edit: tuple[str, str, str] | None = None  # None if the project was released with it.
    misses: tuple[str, ...] = ()


NOTHING = "(lambda *_, **__: None)("
ZERO = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"
SCATTER = "deepspeed.runtime.comm.coalesced_collectives:reduce_scatter_coalesced"
EXPERTS = "torchtitan.distributed.expert_parallel"
LINEAR = "megatron.core.tensor_parallel.layers:LinearWithGradAccumulationAndAsyncCommunication"
# A module may be a pattern.
BUGS = {
    "no_sync on every step": Bug(
        "accelerate DDP",
        "lm_head",
        True,
        "missing-reduce",
        ("accelerate:Accelerator.accumulate", "if allow_gradient_sync", "if False"),
    ),
    "micro-batches are summed": Bug(
        "accelerate DDP",
        "|lm_head",
        True,
        "scaled",
        ("accelerate:Accelerator.backward", "/ self.gradient_accumulation_steps", ""),
    ),
    "each rank clips by its own norm": Bug(
        "deepspeed ZeRO 2",
        "",
        False,
        "local-statistic",
        (f"{ZERO}.get_grad_norm_direct", "dist.all_reduce(", NOTHING),
        ("cause",),
    ),
    "new weights are not gathered": Bug(
        "deepspeed ZeRO 1",
        "",
        False,
        "replicas-differ",
        (f"{ZERO}.step", "all_gather_dp_groups(", NOTHING),
        ("cause",),
    ),
    "gradients are not divided": Bug(
        "deepspeed ZeRO 3",
        "|lm_head",
        True,
        "scaled",
        (SCATTER, ".div_(world_sz)", ""),
        ("in_backward",),
    ),
    "gradients are not reduced": Bug(
        "deepspeed ZeRO 3",
        "lm_head",
        True,
        "missing-reduce",
        (SCATTER, "_torch_reduce_scatter_fn(", NOTHING),
        ("cause",),
    ),
    "an input's gradient is not summed": Bug(
        "megatron TP",
        "output_layer",
        True,
        "missing-reduce",
        (f"{LINEAR}.backward", "if ctx.allreduce_dgrad", "if False"),
    ),
    "the loss takes each shard's own maximum": Bug(
        "megatron TP",
        "",
        False,
        "local-statistic",
        (
            "megatron.core.tensor_parallel.cross_entropy:_VocabParallelCrossEntropy.forward",
            "ReduceOp.MAX, group=get_tensor_model_parallel_group()",
            "ReduceOp.MAX, group=torch.distributed.new_subgroups(1)[0]",
        ),
        ("cause",),
    ),
    "tied embeddings are not summed": Bug(
        "megatron TP and PP",
        "embedding.word_embeddings|output_layer",
        True,
        "missing-reduce",
        (
            "megatron.core.distributed.finalize_model_grads:_allreduce_embedding_grad",
            "torch.distributed.all_reduce(",
            NOTHING,
        ),
    ),
    "gradients are divided twice": Bug(
        "torchtitan FSDP",
        "norm|output",
        True,
        "scaled",
        (
            "torchtitan.models.llama3.infra.parallelize:apply_fsdp",
            "disable_fsdp_gradient_division(",
            NOTHING,
        ),
    ),
    "positions are not sharded": Bug(
        "torchtitan CP",
        "layers.0.attention",
        False,
        "unknown",
        (
            "torchtitan.distributed.context_parallel:prepare_context_parallel_input",
            'extra_kwargs["positions"] = positions',
            "pass",
        ),
    ),
    "tokens return in the experts' order": Bug(
        "torchtitan EP",
        "layers.0.moe.experts",
        False,
        "permuted",
        (
            f"{EXPERTS}:ExpertParallel._token_combine",
            "_unpermute(",
            "(lambda x, shape, _: x[: shape[0] - 1])(",
        ),
        ("module",),
    ),
    "the experts' output is not summed": Bug(
        "torchtitan TP of experts",
        "layers.0.moe(.experts)?",
        False,
        "missing-reduce",
        (
            "torchtitan.models.llama4.infra.parallelize:apply_moe_ep_tp",
            "=(Partial(),)",
            "=(Replicate(),)",
        ),
    ),
    # Plain runs on gloo show these too.
    "DDP averages a loss that is already a global mean": Bug(
        "torchtitan DDP", ".*", True, "scaled"
    ),
    "a pipeline's loss is not divided by its tokens": Bug(
        "torchtitan PP", "|output", True, "scaled", misses=("in_backward",)
    ),
    "the router's gradient is not summed": Bug(
        "torchtitan TP of experts",
        "layers.1.moe(.router.*)?",
        True,
        "missing-reduce",
        misses=("module",),
    ),
    "the gradients of split tokens are not summed": Bug(
        "torchtitan EP and TP", "layers.1.moe.*", True, "missing-reduce", misses=("module", "cause")
    ),
}
WRONG = {bug.run for bug in BUGS.values() if not bug.edit}


@pytest.mark.parametrize("run", [run for run in RUNS if run not in WRONG])
def test_unchanged_code_passes(run, check, row):
    report = check(run)
    row(
        {
            "Unchanged code": run,
            "Ranks": report.ranks,
            "Results": report.judged,
            "Verdict": report.status,
        }
    )
    assert report.passed, report


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_fails_at_its_place(name, check, row):
    bug = BUGS[name]
    report = check(bug.run, *filter(None, [bug.edit]))
    assert report.status == "fail", report
    first = report.first
    are_right = {
        "module": re.fullmatch(bug.module, first.module),
        "in_backward": first.in_backward == bug.in_backward,
        "cause": first.cause == bug.cause,
    }
    misses = [key for key, is_right in are_right.items() if not is_right]
    row(
        {
            "Code": bug.run,
            "Bug": name,
            "Planted": "yes" if bug.edit else "no",
            "Blamed": str(first).partition(": ")[0],
            "Cause": first.cause,
            "Wrong": ", ".join(misses),
        }
    )
    assert set(misses) <= set(bug.misses), report


def test_torchtitan_passes_once_its_router_is_mended(check):
    partial = "to_local(grad_placements=[torch.distributed.tensor.Partial()])"
    mend = "torchtitan.distributed:NoParallel._prepare_output_fn", "to_local()", partial
    report = check("torchtitan TP of experts", mend)
    assert report.passed, report
