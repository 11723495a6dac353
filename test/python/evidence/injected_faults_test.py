"""A search for faults that `check_sharding` misses or misplaces.

Each spoils the result of one random op, on one rank or on all. Where that op is, and whether the
fault reaches a result, is found without `check_sharding`.
"""

import json
import random
from contextlib import ExitStack
from functools import partial

import pytest
import sharded_models as models
import torch
import torch.distributed as dist
from goldshard.torch import check_sharding
from goldshard.torch.calls import is_idle, tensors_in
from goldshard.torch.modules import Whereabouts, is_in_backward
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

FAULTS = {
    "factor": lambda x, _: x.mul_(1.01),
    "noise": lambda x, noise: x.mul_(1 + noise / 100),
    "one element": lambda x, noise: x.add_((noise == noise.max()) * (x.abs() + 0.01) / 10),
    "half is zero": lambda x, noise: x.masked_fill_(noise >= noise.median(), 0),
    "halves swapped": lambda x, _: x.copy_(x.flatten().roll(x.numel() // 2).view(x.shape)),
}


class Spoiling(TorchDispatchMode):
    """Notes the place of each op that makes floats, and spoils the result of one."""

    def __init__(self, whereabouts, target, fault):
        super().__init__()
        self.whereabouts, self.target, self.fault, self.places = whereabouts, target, fault, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        if not is_fake and any(
            x.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for x in types
        ):
            return NotImplemented
        result = op(*args, **kwargs or {})
        x = next(iter(tensors_in(result)), None)
        if op.namespace != "aten" or is_idle(op) or is_fake or x is None or x.is_meta:
            return result
        if x.is_floating_point() and x.numel():
            if len(self.places) == self.target:
                noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(99))
                FAULTS[self.fault](x, noise)
            # `backward` makes the loss's own gradient just before it begins.
            in_backward = is_in_backward() or op is torch.ops.aten.ones_like.default
            self.places.append([self.whereabouts.now([]), in_backward, str(op)])
        return result


def spoiled(layout, folder, target=None, fault=None, ranks=()):
    model, step = models.LAYOUTS[layout]()
    target = target if dist.get_rank() in ranks else None
    with ExitStack() as cleanup:
        mode = Spoiling(Whereabouts(model, cleanup, lambda: True), target, fault)
        with mode:
            loss = step()
    results = models.results(model, loss)
    local = (x.to_local() if isinstance(x, DTensor) else x for x in results.values())
    values = [value for x in local if x is not None for value in x.flatten().tolist()]
    (folder / f"{dist.get_rank()}").write_text(json.dumps([mode.places, values]))
    return results


def run(layout, folder, *fault):
    sharded = partial(spoiled, layout, folder, *fault)
    report = check_sharding(partial(models.dense, layout), sharded, models.RANKS)
    places, values = zip(
        *(json.loads((folder / f"{i}").read_text()) for i in range(models.RANKS)), strict=True
    )
    return report, places, torch.tensor([x for own in values for x in own], dtype=torch.float64)


@pytest.fixture(scope="module")
def clean():
    return {}


@pytest.fixture(scope="module")
def tally():
    """Whether each fault was placed rightly. In a long search, 95% must be."""
    yield (placed := [])
    assert len(placed) < 100 or sum(placed) >= 0.95 * len(placed)


def draw(seed, _):
    rng = random.Random(seed)
    layout = list(models.LAYOUTS)[seed % len(models.LAYOUTS)]
    on_all = layout != "pipeline" and rng.random() < 0.3
    return (
        layout,
        rng.choice(list(FAULTS)),
        range(4) if on_all else [rng.randrange(4)],
        round(rng.random(), 4),
    )


@pytest.mark.search(draw, quick=7, full=200)
def test_an_injected_fault_is_found(seed, case, clean, tally, tmp_path, row):
    layout, fault, ranks, share = case
    if layout not in clean:
        clean[layout] = run(layout, tmp_path)
    report, places, right = clean[layout]
    assert report.passed, report
    target = int(share * len(places[ranks[0]]))
    module, in_backward, op = places[ranks[0]][target]
    report, _, values = run(layout, tmp_path, target, fault, ranks)
    change = (values - right).abs().max()
    if report.passed and change < 1e-9:
        pytest.skip("the fault reaches no result")
    assert not change < 1e-14, report
    assert report.status == "fail", report
    # Ranks with different experts come to different ops at the same count.
    spots = [places[rank][target][:2] for rank in ranks if target < len(places[rank])]
    tally.append([report.first.module, report.first.in_backward] in spots)
    if not tally[-1]:
        row(
            {
                "Misplaced": f"{seed} {case}",
                "Op": op,
                "Module": module,
                "Backward": in_backward,
                "Report": report.first,
            }
        )
