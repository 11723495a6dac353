"""Other projects' kernels, each with the reference that its own project tests it against.

A case gives the kernel, the reference and the inputs, for a function that makes random tensors.
"""

from functools import partial
from importlib import import_module

import torch
from torch.nn import functional

CASES = {}
B, T, H, D = 1, 100, 2, 32  # The last chunk is ragged.
ROWS, WIDTH, CLASSES = 24, 200, 300


def case(project, name=None):
    return lambda make: CASES.setdefault(f"{project} {name or make.__name__}", make)


def find(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


def liger(name):
    return find(f"liger_kernel.transformers.functional.liger_{name}")


def of_transformers(model, name):
    return find(f"transformers.models.{model}.modeling_{model}.{name}")


def with_weight(module):
    return lambda x, weight: torch.func.functional_call(module, {"weight": weight}, x)


def labels(x):
    return (torch.arange(ROWS, device=x.device) * 37 % CLASSES).index_fill(
        0, x.new_tensor([3]).long(), -100
    )


@case("liger_kernel")
def llama_norm(new):
    norm = with_weight(of_transformers("llama", "LlamaRMSNorm")(WIDTH))
    return partial(liger("rms_norm"), eps=1e-6), norm, new(ROWS, WIDTH), new(WIDTH)


@case("liger_kernel")
def gemma_norm(new):
    kernel = partial(liger("rms_norm"), eps=1e-6, offset=1.0, casting_mode="gemma")
    return (
        kernel,
        with_weight(of_transformers("gemma", "GemmaRMSNorm")(WIDTH)),
        new(ROWS, WIDTH),
        new(WIDTH),
    )


@case("liger_kernel")
def layer_norm(new):
    def reference(x, weight, bias):
        return functional.layer_norm(x, [WIDTH], weight, bias, 1e-6)

    return (
        partial(liger("layer_norm"), eps=1e-6),
        reference,
        new(ROWS, WIDTH),
        new(WIDTH),
        new(WIDTH),
    )


@case("liger_kernel")
def group_norm(new):
    kernel = partial(liger("group_norm"), num_channels=12, num_groups=3, eps=1e-6)
    return (
        kernel,
        lambda x, w, b: functional.group_norm(x, 3, w, b, 1e-6),
        new(2, 12, 50),
        new(12),
        new(12),
    )


@case("liger_kernel")
def swiglu(new):
    return liger("swiglu"), lambda a, b: functional.silu(a) * b, new(ROWS, WIDTH), new(ROWS, WIDTH)


@case("liger_kernel")
def geglu(new):
    return (
        liger("geglu"),
        lambda a, b: functional.gelu(a, approximate="tanh") * b,
        new(ROWS, WIDTH),
        new(ROWS, WIDTH),
    )


@case("liger_kernel")
def relu_squared(new):
    return liger("relu_squared"), lambda x: x.relu().square(), new(ROWS, WIDTH)


@case("liger_kernel")
def softmax(new):
    return liger("softmax"), partial(torch.softmax, dim=-1), new(ROWS, WIDTH)


@case("liger_kernel")
def rope(new):
    angles = torch.arange(T).outer(10000 ** -torch.linspace(0, 1, D // 2)).repeat(1, 2)[None]
    q, k = (new(B, T, H, D, then=lambda x: x.transpose(1, 2)) for _ in range(2))
    return (
        liger("rope"),
        of_transformers("llama", "apply_rotary_pos_emb"),
        q,
        k,
        angles.cos().to(q),
        angles.sin().to(q),
    )


@case("liger_kernel")
def cross_entropy(new):
    x = new(ROWS, CLASSES)
    return (
        *(
            partial(f, label_smoothing=0.1)
            for f in (liger("cross_entropy"), functional.cross_entropy)
        ),
        x,
        labels(x),
    )


@case("liger_kernel")
def linear_cross_entropy(new):
    def reference(x, weight, target):
        return functional.cross_entropy(functional.linear(x, weight).float(), target)

    x, kernel = (
        new(ROWS, 64),
        partial(liger("fused_linear_cross_entropy"), accum_dtype=torch.float32),
    )
    return kernel, reference, x, new(CLASSES, 64, then=lambda w: w / 8), labels(x)


@case("liger_kernel")
def kl_div(new):
    own = new(ROWS, CLASSES, then=lambda x: x.log_softmax(-1))
    other = new(ROWS, CLASSES, then=lambda x: x.softmax(-1)).detach()
    return (
        *(partial(f, reduction="batchmean") for f in (liger("kl_div"), functional.kl_div)),
        own,
        other,
    )


@case("liger_kernel")
def total_variation(new):
    p, q = (new(ROWS, CLASSES, then=lambda x: x.softmax(-1)) for _ in range(2))
    return (
        partial(liger("tvd"), reduction="batchmean"),
        lambda p, q: (p - q).abs().sum() / 2 / len(p),
        p,
        q.detach(),
    )


@case("liger_kernel")
def sparsemax(new):
    def reference(x):
        ordered = x.float().sort(-1, descending=True).values
        is_kept = 1 + torch.arange(1, WIDTH + 1, device=x.device) * ordered > ordered.cumsum(-1)
        edge = ((ordered * is_kept).sum(-1, keepdim=True) - 1) / is_kept.sum(-1, keepdim=True)
        return (x - edge).clamp(min=0).to(x.dtype)

    return liger("sparsemax"), reference, new(ROWS, WIDTH)


def scan_inputs(new, names):
    unit = partial(functional.normalize, dim=-1)
    makers = {
        "x": lambda: new(B, T, H, D),
        "unit": lambda: new(B, T, H, D, then=unit),
        "gate": lambda: new(B, T, H, then=functional.logsigmoid),
        "gates": lambda: new(B, T, H, D, then=functional.logsigmoid),
        "beta": lambda: new(B, T, H, then=torch.sigmoid),
    }
    return [makers[name]() for name in names.split()]


def first(function, **options):
    def run(*inputs):
        result = function(*inputs, **options)
        return (result[0] if isinstance(result, tuple) else result).to(inputs[0].dtype)

    return run


def heads_first(function):
    return lambda *inputs: first(function)(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)


def swapping_last(function):
    return lambda *inputs: first(function)(*inputs[:-2], inputs[-1], inputs[-2])


def scan(op, form, reference, inputs, adapt=first, **options):
    @case("fla", f"{form}_{op}")
    def make(new):
        kernel = first(find(f"fla.ops.{op}.{form}_{op}"), **options)
        return kernel, adapt(find(f"fla.ops.{op}.naive.{reference}")), *scan_inputs(new, inputs)


for form in ("chunk", "fused_recurrent"):
    scan("gla", form, "naive_recurrent_gla", "x x x gates")
    scan("simple_gla", form, "naive_recurrent_simple_gla", "x x x gate")
    scan("linear_attn", form, "naive_recurrent_linear_attn", "x x x", normalize=False)
    scan("retention", form, "naive_retention", "x x x", heads_first)
    scan("delta_rule", form, "delta_rule_recurrence", "unit unit x beta", heads_first)
    scan("gsa", form, "naive_recurrent_gsa", "x x x x gates")
scan(
    "gated_delta_rule",
    "chunk",
    "naive_recurrent_gated_delta_rule",
    "unit unit x gate beta",
    swapping_last,
)
scan("kda", "chunk", "naive_recurrent_kda", "unit unit x gates beta")
scan("simple_gla", "parallel", "naive_recurrent_simple_gla", "x x x gate")
scan("retention", "parallel", "naive_retention", "x x x", heads_first)
scan("attn", "parallel", "naive_parallel_attn", "x x x")
scan("forgetting_attn", "parallel", "naive_forgetting_attn", "x x x gate")


@case("fla")
def fused_recurrent_hgrn(new):
    pair = (
        first(find(f"fla.ops.hgrn.{name}_hgrn"))
        for name in ("fused_recurrent", "naive.naive_recurrent")
    )
    return *pair, new(B, T, 64), new(B, T, 64, then=functional.logsigmoid)


def fla_norm(name, new):
    pair = (find(f"fla.modules.norm.layernorm.{name}{end}") for end in ("", "_ref"))
    return *pair, new(ROWS, WIDTH), new(WIDTH), new(WIDTH), new(ROWS, WIDTH)


for name in ("layer_norm", "rms_norm"):
    case("fla", name)(partial(fla_norm, name))


@case("fla")
def gated_norm(new):
    pair = (
        find(f"fla.modules.norm.layernorm_gated.{name}") for name in ("rmsnorm_fn", "rms_norm_ref")
    )
    return *pair, new(ROWS, WIDTH), new(WIDTH), None, new(ROWS, WIDTH)


@case("fla")
def l2_norm(new):
    return (
        find("fla.modules.norm.l2norm.l2norm"),
        partial(functional.normalize, dim=-1),
        new(ROWS, 64),
    )


@case("fla")
def rotary(new):
    x, angles = new(B, T, H, D), torch.arange(T).outer(10000 ** -torch.linspace(0, 1, D // 2))
    pair = (find(f"fla.modules.rotary.ops.rotary_embedding{end}") for end in ("", "_ref"))
    return *pair, x, angles.cos().to(x), angles.sin().to(x)


def conch(path, *shapes, **options):
    @case("conch", path.rpartition(".")[2])
    def make(new):
        pair = (partial(find(f"conch.{kind}.{path}"), **options) for kind in ("ops", "reference"))
        return *pair, *(new(*shape).detach() for shape in shapes)


conch("activation.silu_and_mul.silu_and_mul", (ROWS, WIDTH))
conch("activation.gelu_tanh_and_mul.gelu_tanh_and_mul", (ROWS, WIDTH))
conch("normalization.rms_norm.rms_norm", (ROWS, WIDTH), (WIDTH,), epsilon=1e-6)
conch(
    "normalization.rms_norm.fused_add_rms_norm",
    (ROWS, WIDTH),
    (ROWS, WIDTH),
    (WIDTH,),
    epsilon=1e-6,
)
conch("normalization.gemma_rms_norm.gemma_rms_norm", (ROWS, WIDTH), (WIDTH,), variance_epsilon=1e-6)


@case("transformers")
def chunked_delta_rule(new):
    pair = [
        first(
            of_transformers("qwen3_next", f"torch_{form}_gated_delta_rule"),
            initial_state=None,
            output_final_state=False,
        )
        for form in ("chunk", "recurrent")
    ]
    return *pair, *scan_inputs(new, "unit unit x gate beta")


def compiled_module(model, name, new):
    config = find("transformers.AutoConfig").for_model(
        model,
        hidden_size=64,
        intermediate_size=96,
        moe_intermediate_size=48,
        num_experts=8,
        num_local_experts=8,
        num_experts_per_tok=2,
    )
    x = new(2, ROWS, 64)
    module = of_transformers(model, name)(config).to(x)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return torch.compile(module), module, x


for model, name in {
    "llama": "LlamaMLP",
    "gemma": "GemmaMLP",
    "mixtral": "MixtralTopKRouter",
    "qwen3_moe": "Qwen3MoeSparseMoeBlock",
}.items():
    case("transformers", f"compiled {name}")(partial(compiled_module, model, name))
