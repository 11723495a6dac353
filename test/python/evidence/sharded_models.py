"""A small transformer, and correct ways to shard it. Each layout returns a model and its step."""

import contextlib
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

RANKS, HEAD, EXPERTS = 4, 4, 4
SIZES = {"vocabulary": 40, "width": 16, "batch": 8, "tokens": 8, "layers": 2}


def everywhere(x, group=None):
    dist.all_reduce(x := x.detach().clone(), group=group)
    return x


def own(x, axis=0):
    return x.chunk(dist.get_world_size(), axis)[dist.get_rank()]


class Crossing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forth, back):
        ctx.back = back
        return forth(x)

    @staticmethod
    def backward(ctx, dy):
        return ctx.back(dy), None, None


def pass_on(x, steps):
    rank, size = dist.get_rank(), dist.get_world_size()
    got = torch.empty(x.shape)
    ops = [
        dist.P2POp(dist.isend, x.contiguous(), (rank + steps) % size),
        dist.P2POp(dist.irecv, got, (rank - steps) % size),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    return got


def ring_attention(q, k, v):
    rank, size, tokens = dist.get_rank(), dist.get_world_size(), torch.arange(q.size(2))
    both, top, total, out = torch.stack([k, v]), torch.tensor(-1e4), 0, 0
    for step in range(size):
        is_later = tokens + (rank - step) % size * len(tokens) > tokens[:, None] + rank * len(
            tokens
        )
        scores = (q @ both[0].mT * HEAD**-0.5).masked_fill(is_later, -torch.inf)
        new = top.maximum(scores.detach().amax(-1, True))
        weights, kept, top = (scores - new).exp(), (top - new).exp(), new
        total, out = total * kept + weights.sum(-1, True), out * kept + weights @ both[1]
        if step + 1 < size:
            both = Crossing.apply(both, partial(pass_on, steps=1), partial(pass_on, steps=-1))
    return out / total


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.attend = partial(functional.scaled_dot_product_attention, is_causal=True)

    def forward(self, x):
        q, k, v = (f(x).unflatten(2, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return self.o(self.attend(q, k, v).transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Mixture(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, EXPERTS, bias=False)
        self.experts = nn.ModuleDict({str(i): Gated(width) for i in range(EXPERTS)})

    def forward(self, x):
        rows = x.flatten(0, 1)
        weights, choices = self.router(rows).softmax(-1).topk(2)
        order, counts = (
            choices.flatten().argsort(stable=True),
            choices.flatten().bincount(minlength=EXPERTS),
        )
        outs = self.run(rows[order // 2], counts) * weights.flatten()[order, None]
        return torch.zeros_like(rows).index_add(0, order // 2, outs).view_as(x)

    def run(self, rows, counts):
        if len(self.experts) == EXPERTS:
            parts = rows.split(counts.tolist())
            return torch.cat([f(x) for f, x in zip(self.experts.values(), parts, strict=True)])
        dist.all_to_all_single(coming := torch.empty_like(counts), counts)
        rows = collectives.all_to_all_single_autograd(
            rows, coming.tolist(), counts.tolist(), dist.group.WORLD
        )
        rows = self.experts[str(dist.get_rank())](rows)
        return collectives.all_to_all_single_autograd(
            rows, counts.tolist(), coming.tolist(), dist.group.WORLD
        )


class Layer(nn.Module):
    def __init__(self, width, mlp):
        super().__init__()
        self.before, self.attention = nn.LayerNorm(width), Attention(width)
        self.between, self.mlp = nn.RMSNorm(width, 1e-5), mlp(width)

    def forward(self, x):
        x = x + self.attention(self.before(x))
        return x + self.mlp(self.between(x))


class Transformer(nn.Module):
    def __init__(self, mlp=Gated):
        super().__init__()
        torch.manual_seed(0)
        vocabulary, width = SIZES["vocabulary"], SIZES["width"]
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleDict({str(i): Layer(width, mlp) for i in range(SIZES["layers"])})
        self.last, self.output = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.recomputes = False
        for x in self.parameters():
            if x.ndim == 1:
                nn.init.uniform_(x, 0.2, 1)

    def forward(self, x):
        x = self.embedding(x) if self.embedding else x
        for layer in self.layers.values():
            x = checkpoint(layer, x, use_reentrant=False) if self.recomputes else layer(x)
        return self.output(self.last(x)) if self.output else x


def batch():
    shape = 2, SIZES["batch"], SIZES["tokens"]
    return torch.randint(SIZES["vocabulary"], shape, generator=torch.Generator().manual_seed(1))


def loss_of(logits, labels):
    return functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def learn(model, ids, labels, divisor=1):
    (loss := loss_of(model(ids), labels) / divisor).backward()
    return loss.detach()


def results(model, loss):
    named = dict(model.named_parameters())
    torch.optim.Adam(named.values()).step()
    return {"loss": loss, **named, **{f"{name}.grad": x.grad for name, x in named.items()}}


def dense(layout=""):
    model = Transformer(Mixture if layout == "experts" else Gated)
    return results(model, learn(model, *batch()))


def ddp():
    wrapped = nn.parallel.DistributedDataParallel(model := Transformer())

    def step():
        loss = 0
        for i, part in enumerate(own(batch(), 1).chunk(2, 1)):
            with contextlib.nullcontext() if i else wrapped.no_sync():
                loss += learn(wrapped, *part, 2)
        return everywhere(loss) / RANKS

    return model, step


def fsdp():
    model, mesh = Transformer(), init_device_mesh("cpu", (RANKS,))
    model.recomputes = True
    for module in *model.layers.values(), model:
        fully_shard(
            module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        )
    return model, lambda: everywhere(learn(model, *own(batch(), 1))) / RANKS


def dtensor():
    """Tensor and sequence parallelism under FSDP, on a mesh of 2 × 2."""
    model, mesh = Transformer(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    gather = parallel.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    plan = {
        "embedding": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1))
    }
    plan |= {"output": parallel.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())}
    for names, style in (
        ("attention mlp", gather),
        ("before between", parallel.SequenceParallel()),
        ("attention.[qkv] mlp.gate mlp.up", parallel.ColwiseParallel()),
        ("attention.o mlp.down", parallel.RowwiseParallel(output_layouts=Shard(1))),
    ):
        plan |= {f"layers.*.{name}": style for name in names.split()}
    parallel.parallelize_module(model, mesh["tp"], plan | {"last": parallel.SequenceParallel()})
    fully_shard(model, mesh=mesh["dp"])
    part = batch().chunk(2, 1)[mesh["dp"].get_local_rank()]
    return model, lambda: everywhere(learn(model, *part)) / RANKS


def tensor():
    """By hand, so the ranks return plain shards."""

    def row(layer, x):
        return (
            Crossing.apply(functional.linear(x, layer.weight), everywhere, torch.clone) + layer.bias
        )

    model = Transformer()
    for name, module in model.named_modules():
        name = name.rpartition(".")[2]
        if name in ("q", "k", "v", "gate", "up"):
            for key, x in list(module.named_parameters()):
                setattr(module, key, nn.Parameter(own(x.detach()).clone()))
        elif name in ("o", "down"):
            module.weight = nn.Parameter(own(module.weight.detach(), 1).clone())
            module.forward = partial(row, module)
        elif name in ("attention", "mlp"):
            module.register_forward_pre_hook(
                lambda _, x: Crossing.apply(*x, torch.clone, everywhere)
            )
    return model, lambda: learn(model, *batch())


def pipeline():
    """The embedding, each layer and the output are a stage each."""
    model, rank = Transformer(), dist.get_rank()
    model.embedding, model.output = (
        model.embedding if rank == 0 else None,
        model.output if rank == 3 else None,
    )
    model.last = model.last if rank == 3 else None
    model.layers = nn.ModuleDict({i: x for i, x in model.layers.items() if int(i) + 1 == rank})
    ids, labels = batch()
    hidden = torch.zeros(len(ids) // 2, ids.size(1), SIZES["width"], requires_grad=True)
    logits = torch.zeros(*hidden.shape[:2], SIZES["vocabulary"], requires_grad=True)
    ends = hidden if rank else ids.chunk(2)[0], logits if rank == 3 else hidden
    schedule = ScheduleGPipe(
        PipelineStage(model, rank, RANKS, torch.device("cpu"), *ends), 2, loss_of
    )

    def step():
        schedule.step(*[ids][rank:], target=labels, losses=(losses := []))
        return sum(losses).detach() / 2 if losses else None

    return model, step


def summing(model, part):
    def step():
        loss = learn(model, *part, RANKS)
        for name, x in model.named_parameters():
            if "experts" not in name:
                dist.all_reduce(x.grad)
        return everywhere(loss)

    return model, step


def ring():
    model = Transformer()
    for layer in model.layers.values():
        layer.attention.attend = ring_attention
    return summing(model, own(batch(), 2))


def experts():
    model, name = Transformer(Mixture), str(dist.get_rank())
    for layer in model.layers.values():
        layer.mlp.experts = nn.ModuleDict({name: layer.mlp.experts[name]})
    return summing(model, own(batch(), 1))


LAYOUTS = {each.__name__: each for each in (ddp, fsdp, dtensor, tensor, pipeline, ring, experts)}


def sharded(layout):
    model, step = LAYOUTS[layout]()
    return results(model, step())
