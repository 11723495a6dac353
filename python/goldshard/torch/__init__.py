"""Verdicts on PyTorch code: any module, a fused kernel, a sharded model, or a dump of a step."""

from goldshard.torch.calls import UnsupportedError
from goldshard.torch.dump import Dump, load_weights
from goldshard.torch.like import assert_like, judge_like
from goldshard.torch.report import Failure, Report
from goldshard.torch.sharding.check import check_sharding
from goldshard.torch.sharding.report import ShardingReport
from goldshard.torch.sweeping import Sweep, sweep
from goldshard.torch.watching import watch

__all__ = [
    "Dump",
    "Failure",
    "Report",
    "ShardingReport",
    "Sweep",
    "UnsupportedError",
    "assert_like",
    "check_sharding",
    "judge_like",
    "load_weights",
    "sweep",
    "watch",
]
