"""`check_sharding` on ops and values that real models use."""

import pytest
import torch
import torch.distributed as dist
from goldshard.torch import check_sharding


@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (1.001, "fail")])
def test_a_row_that_is_all_masked_leaves_the_tolerance_tight(factor, status):
    """Eager attention has such rows where a batch is padded on the left."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 2, 6, 8, generator=generator)  # [heads, tokens, features]
    mask = torch.full((6, 6), torch.finfo(torch.float32).min).triu()

    def attend(heads):
        return (q[heads] @ k[heads].mT + mask).softmax(-1) @ v[heads]

    report = check_sharding(
        lambda: {"out": attend([0, 1]), "q": q},
        lambda: {"out": factor * attend([dist.get_rank()]), "q": q},
    )
    assert report.status == status, report
