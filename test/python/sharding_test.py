"""The verdict of `check_sharding`, its causes and its remarks, on two ranks of a small model."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from goldshard import _core
from goldshard.torch import check_sharding
from sharded_models import Crossing, everywhere, own
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def build(seed=0):
    torch.manual_seed(seed)
    layers = {"first": nn.Linear(6, 6), "up": nn.Linear(6, 8), "act": nn.Tanh()}
    model = nn.Sequential()
    for name, layer in (layers | {"down": nn.Linear(8, 6), "last": nn.Linear(6, 5)}).items():
        model.add_module(name, layer)
    return model, torch.randn(8, 6, generator=torch.Generator().manual_seed(7))


def gradients(model):
    return {name: x.grad for name, x in model.named_parameters()}


def dense(change=lambda model: None):
    model, x = build()
    change(model)
    model(x).square().mean().backward()
    return gradients(model)


def gathered(x, order=1):
    dist.all_gather(parts := [torch.empty_like(x) for _ in range(2)], x)
    return torch.cat(parts[::order], 1)


def split(model, bug=""):
    """Tensor parallelism over `up` and `down`."""
    up, down = model.up, model.down
    up.weight, up.bias = (nn.Parameter(own(x.detach()).clone()) for x in (up.weight, up.bias))
    if bug != "forgets backward":
        up.register_forward_pre_hook(lambda _, x: Crossing.apply(*x, torch.clone, everywhere))
    if bug == "gathers backwards":
        gather = partial(gathered, order=-1), partial(own, axis=1)
        model.act.register_forward_hook(lambda _, __, y: Crossing.apply(y, *gather))
        return
    down.weight = nn.Parameter(own(down.weight.detach(), 1).clone())
    forth = torch.clone if bug == "forgets forward" else everywhere
    back = everywhere if bug == "sums both ways" else torch.clone
    down.forward = lambda x: (
        Crossing.apply(functional.linear(x, down.weight, down.bias), forth, back)
        if bug == "bias first"
        else Crossing.apply(functional.linear(x, down.weight), forth, back) + down.bias
    )


def data_parallel(bug="", seed=0):
    model, x = build(seed)
    x = x.split([3, 5] if bug == "unequal" else 4)[dist.get_rank()]
    model(x).square().mean().backward()
    for name, gradient in gradients(model).items():
        if (bug, name) != ("skips one", "down.bias"):
            dist.all_reduce(gradient, dist.ReduceOp.SUM if bug == "sums" else dist.ReduceOp.AVG)
    return gradients(model)


def with_down(forward, is_split):
    def change(model):
        if is_split:
            split(model)
        model.act.forward = forward

    return partial(dense, change)


@pytest.mark.parametrize("sharded", [partial(dense, split), data_parallel])
def test_correct_code_passes_with_no_remark(sharded):
    report = check_sharding(dense, sharded)
    assert (report.status, report.first, report.notes, report.judged) == ("pass", None, [], 8)


@pytest.mark.parametrize(
    ("bug", "cause", "module", "in_backward"),
    [
        ("forgets forward", "missing-reduce", "down", False),
        ("forgets backward", "missing-reduce", "up", True),
        ("sums both ways", "double-counted", "down", True),
        ("bias first", "bias-per-rank", "down", False),
        ("gathers backwards", "permuted", "act", False),
    ],
)
def test_a_bug_of_tensor_parallelism_is_named(bug, cause, module, in_backward):
    report = check_sharding(dense, partial(dense, partial(split, bug=bug)))
    first = report.first
    assert not report
    assert (first.cause, first.module, first.in_backward) == (cause, module, in_backward), report
    assert first.line.split(":")[0] in ("sharding_test.py", "sharded_models.py")
    assert any("of f32 over ranks [0, 1]" in each for each in report.collectives)


@pytest.mark.parametrize(
    ("bug", "cause", "module"),
    [("forgets backward", "missing-reduce", "up"), ("sums both ways", "double-counted", "down")],
)
def test_so_it_is_beside_a_residual_connection(bug, cause, module):
    def run(is_split):
        model, x = build()
        if is_split:
            split(model, bug)
        # With the view, the runs add the gradient's two terms in different modules.
        model.forward = lambda x: (
            x + model.down(model.act(model.up(x.view_as(x) if is_split else x)))
        )
        model(model.first(x)).square().mean().backward()
        return gradients(model)

    first = check_sharding(partial(run, False), partial(run, True)).first
    assert (first.cause, first.module, first.in_backward) == (cause, module, True), first


@pytest.mark.parametrize(
    ("bug", "cause", "module"),
    [
        ("skips one", "missing-reduce", "down"),
        ("sums", "scaled", ""),
        ("unequal", "mean-of-means", ""),
    ],
)
def test_a_bug_of_data_parallelism_is_named(bug, cause, module):
    report = check_sharding(dense, partial(data_parallel, bug))
    assert (report.first.cause, report.first.module, report.first.in_backward) == (
        cause,
        module,
        True,
    ), report


def test_a_statistic_of_the_shard_is_named():
    def normed(x):
        return x * x.square().mean(-1, True).rsqrt()

    first = check_sharding(with_down(normed, False), with_down(normed, True)).first
    assert (first.cause, first.module, first.op) == ("local-statistic", "act", "aten.mean")


def test_one_wrong_replica_is_named():
    def change(model):
        model.first.bias.data += dist.get_rank() / 8

    first = check_sharding(dense, partial(dense, change)).first
    assert (first.cause, first.module) == ("replicas-differ", "first")


@pytest.mark.parametrize(("error", "status"), [(2**-50, "pass"), (2**-26, "fail")])
def test_the_tolerance_lies_between_f64_and_f32(error, status):
    """Though the model is in bf16, whose own rounding is a million times the larger error."""

    def run(factor):
        model, x = build()
        model.bfloat16()
        (factor * model(x.bfloat16())).square().mean().backward()
        return gradients(model)

    assert check_sharding(partial(run, 1), partial(run, 1 + error)).status == status


def whole():
    x = torch.randn(8, 6, generator=torch.Generator().manual_seed(0))
    x[2] = 0
    return x / 3


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        (lambda x, rank: own(x, 1), None),
        (lambda x, rank: x.split([3, 5])[rank], None),
        (lambda x, rank: own(functional.pad(x, (0, 0, 0, 4))), None),
        (lambda x, rank: x.flatten().split([19, 29])[rank], None),
        (lambda x, rank: x[rank::2], None),
        (lambda x, rank: x.view(2, 2, 2, 6)[:, rank].flatten(0, 1), None),
        (lambda x, rank: x.chunk(2)[1 - rank], "permuted"),
        (lambda x, rank: own(x).flip(0), "permuted"),
        (lambda x, rank: x.flip(0), "permuted"),
        (lambda x, rank: x[:4], "missing"),
        (lambda x, rank: None, "missing"),
        (lambda x, rank: x / 2, "scaled"),
        (lambda x, rank: x * 0, "zeroed"),
        (lambda x, rank: own(x, 1).flatten(), None),
        (lambda x, rank: x[4:] if rank else x, "replica-as-shard"),
        (lambda x, rank: x[:4] * 0 if rank else x, "zeroed"),
        (lambda x, rank: own(x).view(6, 4), "permuted"),
    ],
)
def test_results_must_be_slices_that_make_up_the_whole(shard, cause):
    report = check_sharding(lambda: {"x": whole()}, lambda: {"x": shard(whole(), dist.get_rank())})
    assert (report.status, report.first and report.first.cause) == (
        "fail" if cause else "pass",
        cause,
    ), report


@pytest.mark.parametrize(
    ("theirs", "status"),
    [
        (lambda: {"module.x": whole(), "n": whole().sum().item()}, "pass"),
        (lambda: {"stage.y": own(whole()), "n": whole().sum(), "unused": torch.zeros(3)}, "pass"),
        (lambda: {"x": whole(), "n": whole().sum(), "unused": torch.ones(3)}, "fail"),
        (lambda: {"x": whole(), "n": whole().sum().item() * (1 + 2**-24)}, "fail"),
        (lambda: {"x": whole(), "n": whole().sum() * dist.get_rank()}, "fail"),
        (lambda: {"x": whole(), "n": whole().sum(), "more": whole() + 1}, "inconclusive"),
    ],
)
def test_names_numbers_and_none(theirs, status):
    report = check_sharding(
        lambda: {"x": whole(), "n": whole().sum().item(), "unused": None}, theirs
    )
    assert report.status == status, report


def reduced(rank):
    dist.reduce(x := whole() / 2, 1)
    return {"x": x, "y": 2 * x, "n": x.sum()} if rank else {}


def piped(rank):
    (dist.recv if rank else dist.send)(x := whole(), 1 - rank)
    return {"x": x, "y": 2 * x, "n": x.sum()} if rank else {"x": None}


@pytest.mark.parametrize(
    ("theirs", "status"),
    [
        (lambda rank, x: x if rank else {}, "inconclusive"),
        (lambda rank, x: dict.fromkeys(x) if rank else x, "inconclusive"),
        (lambda rank, x: x if rank else x | {"y": None}, "inconclusive"),
        (lambda rank, x: x if rank else x | {"y": x["y"][:0]}, "pass"),
        (lambda rank, x: x if rank else x | {"n": None}, "pass"),
        (lambda rank, x: x | {"xy"[rank]: None}, "pass"),
        (lambda rank, x: reduced(rank), "pass"),
        (lambda rank, x: piped(rank), "pass"),
    ],
)
def test_a_replica_must_return_its_results_but_a_stage_or_an_owner_need_not(theirs, status):
    def results():
        return {"x": whole(), "y": 2 * whole(), "n": whole().sum()}

    report = check_sharding(results, lambda: theirs(dist.get_rank(), results()))
    assert report.status == status, report
    assert report.passed or "is a replica of rank" in str(report)


@pytest.mark.parametrize(
    "returned", [{}, {"x": torch.zeros(3)}, {"x": torch.tensor([1, torch.nan])}]
)
def test_nothing_to_compare_is_no_pass(returned):
    assert check_sharding(returned.copy, returned.copy).status == "inconclusive"


@pytest.mark.parametrize(
    "detour",
    [
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.stack([torch.as_tensor(y.item()) for y in x.flatten()]).view_as(x),
        lambda x: x.view(torch.uint8).clone().view(x.dtype),
        lambda x: x.bfloat16().half().float(),
        lambda x: x.cuda().to("cuda:0") + torch.zeros(1, device="cuda"),
        lambda x: x * torch.tensor(0.1) * 10,
        lambda x: torch.tensor(data=list(x.flatten())).view_as(x),
        lambda x: torch.FloatTensor([y.item() for y in x.flatten()]).view_as(x),
        copy.deepcopy,
    ],
)
def test_f64_survives(detour):
    report = check_sharding(lambda: {"x": whole()}, lambda: {"x": detour(whole())})
    assert report.passed, report


@pytest.mark.parametrize(
    "detour",
    [lambda x: torch.from_numpy(x.numpy().copy()), lambda x: pickle.loads(pickle.dumps(x))],
)
@pytest.mark.parametrize(("factor", "status"), [(1, "inconclusive"), (1.01, "fail")])
def test_where_f64_is_lost_only_a_gross_error_fails(detour, factor, status):
    report = check_sharding(lambda: {"x": whole()}, lambda: {"x": detour(whole()) * factor})
    assert report.status == status, report
    assert factor != 1 or f"sharding_test.py:{detour.__code__.co_firstlineno}" in str(report)


def test_a_product_of_two_dtypes_raises_as_it_would_anyway():
    with pytest.raises(RuntimeError, match="dtype"):
        check_sharding(dense, lambda: {"x": whole() @ whole().T.bfloat16()})


def test_an_overflow_that_f64_hides_fails():
    report = check_sharding(
        lambda: {"x": whole()}, lambda: {"x": (whole().half() * 2**20).float() / 2**20}
    )
    assert report.first.cause == "non-finite"


def test_other_weights_are_no_fault_unless_replicas_differ():
    report = check_sharding(dense, partial(data_parallel, seed=1))
    assert report.status == "inconclusive"
    assert "different weights" in str(report)
    assert check_sharding(dense, lambda: data_parallel(seed=dist.get_rank())).status == "fail"


@pytest.mark.parametrize(
    ("keeps_state", "seeds_apart"), [(True, False), (False, False), (True, True)]
)
def test_dropout_must_draw_equal_masks_for_equal_inputs(keeps_state, seeds_apart):
    def change(model):
        if seeds_apart and dist.is_initialized():
            torch.manual_seed(dist.get_rank())
        options = {"use_reentrant": False, "preserve_rng_state": keeps_state}
        model.act.forward = lambda x: checkpoint(
            lambda y: functional.dropout(y).tanh(), x, **options
        )

    first = check_sharding(partial(dense, change), partial(dense, change)).first
    if keeps_state and not seeds_apart:
        assert first is None
    else:
        assert (first.cause, first.module, first.in_backward) == (
            "replicas-differ",
            "act",
            not keeps_state,
        )


@pytest.mark.parametrize("shard", [own, lambda x: x[dist.get_rank() :: 2]])
def test_repeated_and_infinite_values_are_placed(shard):
    def results(cut=lambda x: x):
        masked = whole().masked_fill(whole() > 0.2, -torch.inf)
        return {"all": [cut(masked), cut(whole()[[0, 0, 1, 0] * 2]), cut(whole().argmax(1) % 2)]}

    report = check_sharding(results, partial(results, shard))
    assert (report.status, report.judged) == ("pass", 3), report


@pytest.mark.parametrize(
    ("names", "passes"),
    [(("01", "01"), True), (("01", "23"), True), (("10", "23"), False), (("23", "01"), False)],
)
def test_layers_may_be_numbered_anew_but_not_swapped(names, passes):
    def stage():
        rows = zip(names[dist.get_rank()], own(whole()[4:]), strict=True)
        return {f"layers.{i}.weight": x for i, x in rows}

    report = check_sharding(
        lambda: {f"layers.{i}.weight": x for i, x in enumerate(whole()[4:])}, stage
    )
    assert report.status == ("pass" if passes else "fail"), report


@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (1.001, "inconclusive")])
def test_much_noise_does_not_widen_a_pass(factor, status):
    """The sign of a true zero is any noise's to choose."""

    def run(factor):
        return {"x": factor * whole() + (whole() * 0.5 - whole() / 2).sign(), "y": whole()}

    assert check_sharding(partial(run, 1), partial(run, factor)).status == status


def test_an_input_that_changes_in_flight_is_named():
    def sharded():
        work = dist.all_reduce(x := whole() / 2, async_op=True)
        x.mul_(2)
        work.wait()
        return {"x": x}

    assert check_sharding(lambda: {"x": whole()}, sharded).first.cause == "overwrite"


def test_another_modules_weight_is_named():
    def change(model):
        model.down.weight.data = model.up.weight.data.view(6, 8)

    first = check_sharding(dense, partial(dense, change)).first
    assert (first.cause, first.module) == ("permuted", "down")


def test_other_random_draws_are_no_fault():
    def change(model):
        seed = dist.is_initialized()
        model.act.forward = lambda x: (
            x * torch.rand(8, generator=torch.Generator().manual_seed(seed + 0))
        )

    report = check_sharding(partial(dense, change), partial(dense, change))
    assert report.status == "inconclusive"
    assert "other random numbers" in str(report)


def test_a_weak_test_gets_remarks():
    def loss():
        model, x = build()
        nn.init.zeros_(model.down.bias)
        return {"loss": model(x).sum()}

    report = check_sharding(loss, loss)
    assert report.passed
    for words, note in zip(("down.bias", "gradients too", "same data"), report.notes, strict=True):
        assert words in note


def test_fingerprints_are_found_to_30_bits():
    values = np.random.default_rng(0).standard_normal(20_000)
    index = _core.Fingerprints(np.concatenate([values, [0, np.nan, np.inf]]))
    for error, count in (2**-31, 20_000), (-(2**-31), 20_000), (2**-29, 0):
        entries, seen = index.find(np.append(values * (1 + error), [0, np.inf]), False)
        assert entries.tolist() == list(range(count))
        assert np.array_equal(seen, values[:count] * (1 + error))
    entries, seen = _core.Fingerprints(values[6:7] / values[5:6]).find(3 * values, True)
    assert (entries.tolist(), seen.tolist()) == ([0], [3 * values[5]])
