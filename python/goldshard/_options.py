"""Keywords as the words of the command line."""

from collections.abc import Mapping

import numpy as np

from goldshard._arrays import dtype_name, is_dtype


def _word(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    if isinstance(value, tuple | list | set | frozenset):
        return ",".join(map(_word, value))
    return dtype_name(value) if is_dtype(value) else str(value)


def words(options: Mapping[str, object]) -> dict[str, str]:
    """None stands for the default."""
    return {name: _word(value) for name, value in options.items() if value is not None}
