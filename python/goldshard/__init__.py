"""Exact reference results, and verdicts on kernels with no tolerance to choose.

Arrays may be NumPy's, PyTorch's or JAX's. `goldshard.torch` judges whole models and formulas.
"""

from goldshard._core import Error, InputError
from goldshard._core import version as __version__
from goldshard._ops import TensorVerdict, Verdict, assert_correct, judge, op
from goldshard._program import Comparison, compare, golden

__all__ = [
    "Comparison",
    "Error",
    "InputError",
    "TensorVerdict",
    "Verdict",
    "__version__",
    "assert_correct",
    "compare",
    "golden",
    "judge",
    "op",
]
