"""Bugs in the examples' steps, each with the tensor and the cause that `compare` must give."""

from dataclasses import dataclass

import torch
from data_parallel_step import DataParallelStep
from expert_step import ExpertStep
from parallel_step import IGNORED
from parallel_step import ParallelStep as Step
from torch.nn.functional import linear, rms_norm
from world import along, pair, same

LLAMA, GPT2 = "--model tiny-llama --dtype bf16", "--model tiny-gpt2 --dtype bf16"


@dataclass
class Bug:
    flags: str  # For `goldshard golden`.
    tensor: str | None
    cause: str | None
    step: type


BUGS = {}


def dump(name, golden, rank, folder):
    step = BUGS[name].step
    if issubclass(step, DataParallelStep):
        step(golden, "ddp").run(folder, rank)
    else:
        step(golden, rank).run(folder)


def plant(name, flags, tensor, cause, **methods):
    """Adds a run in which `methods` replace those of ParallelStep, or of ExpertStep."""
    base = ExpertStep if "moe" in flags else Step
    assert all(hasattr(base, method) for method in methods)
    BUGS[name] = Bug(flags, tensor, cause, type("Faulty", (base,), methods))


def plant_in_ddp(name, flags, cause, spoil=lambda _: None):
    """Adds an ordinary DDP run, whose model is first passed to `spoil`."""

    class Faulty(DataParallelStep):
        def wrapped(self, model):
            ddp = super().wrapped(model)
            spoil(ddp)
            return ddp

    BUGS[name] = Bug(flags, "lm_head.weight.grad", cause, Faulty)


def sum_buckets(ddp):
    def hook(group, bucket):
        work = torch.distributed.all_reduce(bucket.buffer(), group=group, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    ddp.register_comm_hook(ddp.process_group, hook)


def bias_before_reduce(s, name, x):
    return s.leave(linear(x, s.matrix(name), s.weight(f"{name}.bias")))


def no_reduce_in_one_mlp(s, name, x):
    if name != "model.layers.1.mlp.down_proj":
        return Step.row_product(s, name, x)
    return linear(x, s.matrix(name), s.weight(f"{name}.bias"))


def no_reduce_in_backward(s, x, names):
    Step.enter(s, x, names)
    return x


def plain_cut_of_fused_weight(s, name, whole):
    if "c_attn" in name:
        return whole.chunk(s.tp.size, -1)[s.tp.index].clone()
    return Step.load(s, name, whole)


def swapped_shards(s, name, whole):
    return s.golden.shard(name, s.rank ^ 1 if "1.mlp.up_proj" in name else s.rank, whole)


def untransposed_square(s, name):
    return Step.matrix(s, name).T if name.endswith("attn.c_proj") else Step.matrix(s, name)


def norm_of_each_shard(s, name, x):
    shards = torch.nn.functional.rms_norm(x.unflatten(-1, (2, -1)), (x.shape[-1] // 2,), eps=1e-5)
    return shards.flatten(-2) * s.weight(f"{name}.weight")


def padded_sum(s, logits, targets):
    padding = (-s.largest_logit(logits).float()).exp()[..., 0] * 2
    total = s.sum_of_exponentials(logits.float() - s.largest_logit(logits).float())
    extra = ((total + padding) / total).log() * (targets != IGNORED)
    return Step.summed_loss(s, logits, targets) + extra.sum()


def own_count(s, targets, rows):
    return (targets[rows] != IGNORED).sum() * s.dp.size * s.golden.options["micro_batches"]


def mean_over_sequence(s, name, gradient):
    return Step.reduce_gradient(s, name, gradient) / (s.tp.size if "norm" in name else 1)


def dropped_tail(s, name, gradient):
    gradient = Step.reduce_gradient(s, name, gradient)
    if name == "model.layers.1.mlp.up_proj.weight":
        gradient.view(-1)[-24:] = 0
    return gradient


def unshared_kv(s, name, x):
    return s.dump.watch(f"{name}.output", s.column(name, x))


def interleaved(s, x):
    turned = Step.rotate(s, torch.cat([x[..., 0::2], x[..., 1::2]], -1))
    return torch.stack(turned.chunk(2, -1), -1).flatten(-2)


def own_random_mask(s, name, x):
    if not name.endswith("resid_dropout"):
        return Step.dropout(s, name, x)
    torch.manual_seed(s.rank)
    return torch.nn.functional.dropout(x, s.golden.options["dropout"])


def one_bad_element(s, name, x):
    y = Step.column(s, name, x).clone()
    if name == "model.layers.2.mlp.gate_proj" and s.rank == 1:
        y.data[3, 17, 5] += 0.125
    return y


def forgotten_step_count(s):
    optimizer = Step.optimizer(s)
    for state in optimizer.state.values():
        state["step"].zero_()
    return optimizer


def no_decay(s):
    optimizer = Step.optimizer(s)
    optimizer.param_groups[0]["weight_decay"] = 0
    return optimizer


# fmt: off
ATTENDED = "model.layers.0.self_attn.o_proj.input"
plant("none (a correct run)", f"{LLAMA} --tp 2 --dp 2", None, None)
plant("bias added before the reduce", f"{GPT2} --tp 2", "transformer.h.0.attn.c_proj.output",
      "bias-per-rank", row_product=bias_before_reduce)
plant("one MLP is not reduced", f"{LLAMA} --tp 2", "model.layers.1.mlp.down_proj.output",
      "missing-reduce", row_product=no_reduce_in_one_mlp)
plant("reduced twice", f"{LLAMA} --tp 2", "model.embed_tokens.output", "scaled",
      look_up=lambda s, ids: s.leave(Step.look_up(s, ids)))
plant("input gradient is not reduced", f"{LLAMA} --tp 2 --dp 2", "lm_head.input.grad",
      "missing-reduce", enter=no_reduce_in_backward)
plant("the reduce's backward reduces too", f"{GPT2} --tp 4",
      "transformer.h.2.mlp.c_proj.weight.grad", "scaled",
      leave=lambda s, x: pair(x, s.reduce, s.reduce))
plant("fused QKV cut into plain halves", f"{GPT2} --tp 2", "transformer.h.0.attn.c_attn.weight",
      "permuted", load=plain_cut_of_fused_weight)
plant("two shards swapped", f"{LLAMA} --tp 2", "model.layers.1.mlp.up_proj.weight", "permuted",
      load=swapped_shards)
plant("square weight not transposed", GPT2, "transformer.h.0.attn.c_proj.output", "permuted",
      matrix=untransposed_square)
plant("RMS norm over each shard", f"{LLAMA} --tp 2", "model.layers.0.input_layernorm.output",
      "local-statistic", normalize=norm_of_each_shard)
plant("softmax with the local maximum", f"{LLAMA} --tp 2", "loss", "local-statistic",
      largest_logit=lambda _, logits: logits.detach().amax(-1, keepdim=True))
plant("softmax with the local sum", f"{GPT2} --tp 2", "loss", "local-statistic",
      sum_of_exponentials=lambda _, shifted: shifted.exp().sum(-1))
plant("padding counted in the softmax", f"{LLAMA} --tp 3", "loss", "padded-vocabulary",
      summed_loss=padded_sum)
plant("mean of the ranks' means", f"{LLAMA} --tp 2 --dp 2", "loss", "mean-of-means",
      divisor=own_count)
plant("mean of the micro-batches' means", f"{GPT2} --micro-batches 3", "loss", "mean-of-means",
      divisor=own_count)
plant("gradients not reduced over dp", f"{LLAMA} --tp 2 --dp 2", "lm_head.weight.grad",
      "missing-reduce", reduce_gradient=lambda _s, _name, gradient: gradient)
plant("norm gradients not reduced under sp", f"{LLAMA} --tp 2 --sp", "model.norm.weight.grad",
      "missing-reduce", reduce_gradient=lambda _s, _name, gradient: gradient)
plant("norm gradients averaged under sp", f"{LLAMA} --tp 2 --sp", "model.norm.weight.grad",
      "scaled", reduce_gradient=mean_over_sequence)
plant("shared kv head's gradient not summed", f"{LLAMA} --tp 4",
      "model.layers.2.self_attn.v_proj.output.grad", "missing-reduce", kv_column=unshared_kv)
plant("tied weight misses the head's gradient", f"{GPT2} --tp 2", "transformer.wte.weight.grad",
      "missing-reduce", head_weight=lambda s: Step.head_weight(s).detach())
plant("last 24 elements of a bucket lost", f"{LLAMA} --tp 2 --dp 2",
      "model.layers.1.mlp.up_proj.weight.grad", "zeroed", reduce_gradient=dropped_tail)
plant("replicated gradients counted twice in the norm", f"{LLAMA} --tp 2", "grad_norm",
      "double-counted", owned_squares=lambda _s, _name, gradient: gradient.square().sum())
plant("dropout masks differ between replicas", f"{GPT2} --tp 2 --dropout 0.1",
      "transformer.h.0.ln_2.input", "replicas-differ", dropout=own_random_mask)
plant("kv heads taken in turn", LLAMA, ATTENDED, "kv-heads",
      kv_head_of_each_query=lambda s: torch.arange(s.heads) % s.kv_heads)
plant("rotary pairs interleaved", f"{LLAMA} --tp 2", ATTENDED, "rotary-pairs", rotate=interleaved)
plant("attention scale 10% too large", f"{LLAMA} --tp 2", ATTENDED, "unknown",
      scale=lambda s: 1.1 * Step.scale(s))
plant("one element off by 0.125", f"{LLAMA} --tp 2", "model.layers.2.mlp.gate_proj.output",
      "unknown", column=one_bad_element)
plant("an empty softmax row", f"{LLAMA} --tp 2", "logits.grad", "non-finite",
      sum_of_exponentials=lambda s, x: pair(Step.sum_of_exponentials(s, x), same, lambda g: g / g))
plant("Adam's step count lost on resume", f"{LLAMA} --tp 2 --steps 4",
      "model.embed_tokens.weight.updated", "step-count", optimizer=forgotten_step_count)
plant("no weight decay", f"{LLAMA} --tp 2", "model.embed_tokens.weight.updated",
      "weight-decay", optimizer=no_decay)
plant("a hard-coded epsilon", f"{LLAMA} --harsh", "model.layers.0.input_layernorm.output",
      "epsilon",
      normalize=lambda s, name, x: rms_norm(x, x.shape[-1:], s.weight(f"{name}.weight"), 1e-6))
EVEN = f"{LLAMA} --dp 2 --tokens full,0,6,32,250"
plant_in_ddp("DDP sums the gradients", EVEN, "scaled", sum_buckets)
plant_in_ddp("DDP never synchronizes", EVEN, "missing-reduce",
             lambda ddp: setattr(ddp, "require_backward_grad_sync", False))
plant_in_ddp("DDP over unequal token counts", f"{LLAMA} --dp 2", "mean-of-means")
MOE = "--model tiny-moe --dtype bf16 --dp 2 --cp 2 --ep 2"
MIXED = "model.layers.0.mlp.experts.output"
DOWN = "model.layers.2.mlp.experts.down_proj.grad"
plant("none (correct experts and context)", MOE, None, None)
plant("weights applied before the experts", MOE, MIXED, "expert-weights",
      mix=lambda s, name, x, experts, w: ExpertStep.mix(
          s, name, (x * w[..., None]).to(x.dtype), experts, torch.ones_like(w)))
plant("weights not normalized", MOE, MIXED, "expert-weights", choose=lambda _, p: p.topk(2))
plant("the second expert is the third best", MOE, "model.layers.0.mlp.gate.indices", "routing",
      choose=lambda _, p: tuple(each[..., ::2] for each in p.topk(3)))
plant("tokens left in the experts' order", MOE, MIXED, "permuted", put_back=lambda _, y, _order: y)
plant("tokens sorted again, not back", MOE, MIXED, "permuted",
      put_back=lambda _, y, order: y[order])
plant("experts' gradients summed over all ranks", MOE, DOWN, "wrong-group",
      reduce_gradient=Step.reduce_gradient)
plant("experts' gradients not reduced", MOE, DOWN, "missing-reduce",
      reduce_gradient=lambda s, name, g: g if ".experts." in name else s.dp.reduce(g))
plant("local positions", MOE, ATTENDED, "local-positions",
      rotary_positions=lambda s: torch.arange(len(s.positions)))
plant("a local causal mask", MOE, ATTENDED, "attention-mask",
      future=lambda s: torch.ones(len(s.positions), s.length, dtype=torch.bool).triu(1))
plant("dK and dV not returned to their owners", MOE, "model.layers.2.self_attn.v_proj.output.grad",
      "missing-reduce", to_owners=lambda s, gradient: gradient[:, :, s.positions])
plant("gradients not reduced over context ranks", MOE, "lm_head.weight.grad", "missing-reduce",
      reduce_gradient=lambda s, _name, gradient: along(2, 2).reduce(gradient))
# fmt: on
