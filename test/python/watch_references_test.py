"""`watch` on custom ops, autograd Functions, distributed tensors and compiled code."""

import pytest
import torch
from goldshard import InputError
from goldshard.torch import UnsupportedError, watch
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

FACTORS = {"forward": 1, "backward": 1}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def outside_aten(values):
    result = torch.zeros_like(values)
    result.numpy()[:] = values.detach().numpy()
    return result


def forward(x, gain):
    return outside_aten(x.sin() * gain * FACTORS["forward"])


def backward(ctx, dy):
    (x,) = ctx.saved_tensors
    return outside_aten(dy * x.cos() * ctx.gain * FACTORS["backward"]), None


def set_up(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.gain = inputs[1]


class Sine(torch.autograd.Function):
    backward = staticmethod(backward)

    @staticmethod
    def forward(ctx, x, gain):
        set_up(ctx, (x, gain), None)
        return forward(x, gain)


class SplitSine(torch.autograd.Function):
    forward, backward, setup_context = map(staticmethod, (forward, backward, set_up))


sine = torch.library.custom_op(
    "referenced::sine", forward, mutates_args=(), schema="(Tensor x, float gain) -> Tensor"
)
sine.register_autograd(backward, setup_context=set_up)


class Layer(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x, 3.0)


@pytest.mark.parametrize("wrong", [None, "forward", "backward"])
@pytest.mark.parametrize(
    ("key", "call", "name"),
    [
        (Sine, Sine.apply, "Sine"),
        (SplitSine, SplitSine.apply, "SplitSine"),
        (torch.ops.referenced.sine, sine, "referenced.sine"),
        (sine, sine, "referenced.sine"),
    ],
)
def test_a_reference_judges_forward_and_backward(key, call, name, wrong, monkeypatch):
    monkeypatch.setitem(FACTORS, wrong, 1.02)
    model, x = nn.Sequential(nn.Linear(16, 32), Layer(call)), torch.randn(8, 16)
    with watch(model) as report:
        model(x).backward(torch.randn(8, 32))
    assert report.status == "inconclusive"
    with watch(model, references={key: lambda x, gain: gain * x.sin()}) as report:
        model(x).backward(torch.randn(8, 32))
    assert not report.gaps, report
    found = [(x.op, x.module, x.cause, x.in_backward) for x in report.failures]
    assert found == ([(name, "1", "scaled", wrong == "backward")] if wrong else []), report
    assert not hasattr(Sine.forward, "__wrapped__")


class Product(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        return dy @ weight.T * FACTORS["backward"], x.T @ dy


@pytest.mark.parametrize("factor", [1, 1.02])
def test_a_reference_follows_autocast_and_checkpointing(factor, monkeypatch):
    monkeypatch.setitem(FACTORS, "backward", factor)
    layer, weight = nn.Linear(32, 32), torch.randn(32, 32, requires_grad=True)
    with watch(layer, references={Product: torch.mm}) as report:
        with torch.autocast("cpu"):
            y = checkpoint(
                lambda x: Product.apply(layer(x), weight), torch.randn(16, 32), use_reentrant=False
            )
        y.backward(torch.randn_like(y))
    assert report.status == ("pass" if factor == 1 else "fail"), report


def test_a_call_that_its_reference_cannot_judge_is_listed():
    x, other = torch.randn(2, 8, 8, requires_grad=True)
    plain = {Sine: lambda x, gain: gain * x.sin()}
    references = [
        lambda x, gain: x.nonsense(),
        lambda x, gain: other * 3,
        torch.no_grad()(plain[Sine]),
    ]
    for reference in references:
        with watch(nn.Module(), references={Sine: reference}) as report:
            Sine.apply(x, 3.0).sum().backward()
        assert report.status == "inconclusive" and "Sine" in report.gaps, report


def test_a_key_must_be_an_op_or_a_function():
    with (
        pytest.raises(InputError, match="keys of references"),
        watch(nn.Module(), references={"relu": torch.relu}),
    ):
        pass


@pytest.mark.parametrize("is_read", [False, True])
@pytest.mark.parametrize("make", [torch.empty_like, torch.zeros_like, torch.exp])
def test_a_kernel_outside_aten_is_noticed_whatever_it_writes_to(make, is_read):
    with watch(nn.Module()) as report:
        y = make(torch.ones(64) + 1)
        y.numpy()[5] = 0.123
        if is_read:
            y.sum()
    assert report.gaps == ["kernels outside ATen"]


def test_a_replaced_kernel_is_not_its_own_truth(python):
    python(
        """
        import torch
        from goldshard.torch import watch

        library = torch.library.Library("aten", "IMPL")
        library.impl("cosh", lambda x: x.exp(), "CPU")
        x = torch.randn(64)
        with watch(torch.nn.Module()) as report:
            x.cosh()
        assert report.gaps == ["aten.cosh"], report
        references = {torch.ops.aten.cosh: lambda x: (x.exp() + (-x).exp()) / 2}
        with watch(torch.nn.Module(), references=references) as report:
            x.cosh()
        assert report.first.op == "aten.cosh", report
        """
    )


@pytest.mark.filterwarnings("ignore")
def test_flex_attention_is_judged_and_a_full_graph_runs():
    q = torch.randn(1, 2, 16, 16)
    plain = flex_attention(q, q, q)
    with watch(nn.Module()) as report:
        assert torch.equal(flex_attention(q, q, q), plain)
    assert report.passed, report
    with watch(nn.Module()) as report:
        torch.compile(lambda x: x.sin(), fullgraph=True, backend="eager")(q)
    assert report.gaps == ["torch.compile"]


@pytest.mark.filterwarnings("ignore")
def test_what_no_dispatch_mode_can_run_says_so():
    with pytest.raises(UnsupportedError, match="under any dispatch mode"), watch(nn.Module()):
        causal_lower_right(4, 8)


def test_dtensor_and_fsdp(python, tmp_path):
    script = tmp_path / "ranks.py"
    script.write_text(f"""
import torch
import torch.distributed as dist
from goldshard.torch import assert_like, judge_like, watch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh


def main(rank):
    dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    x = distribute_tensor(torch.randn(8, 16), mesh, [Shard(0)]).requires_grad_()
    with watch(torch.nn.Module()) as report:
        x.sin() * x
    assert report.passed and report.judged == 2, report
    assert_like(lambda x: x * x.sigmoid(), torch.nn.functional.silu, x)
    assert judge_like(torch.sin, torch.tanh, x).status == "fail"
    assert_like(*[lambda x: x.softmax(0)] * 2, x)

    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))
    optimizer = torch.optim.AdamW(fully_shard(model, mesh=mesh).parameters())
    with watch(model) as report:
        for _ in range(2):
            model(torch.randn(8, 16)).square().sum().backward()
            optimizer.step()
    assert report.status == "inconclusive" and all("c10d" in op for op in report.gaps), report
    assert "other ranks" in str(report)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
""")
    python(
        f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')",
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
    )
