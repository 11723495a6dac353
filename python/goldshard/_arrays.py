"""Other libraries' arrays as ours, and back. None of those libraries is imported here first."""

import sys
from functools import cache
from typing import Any

import numpy as np

from goldshard._core import InputError, Tensor

OUR_NAMES = {
    "bool": "bool",
    "bfloat16": "bf16",
    "float8_e4m3fn": "f8e4m3",
    "float8_e5m2": "f8e5m2",
    "float8_e8m0fnu": "f8e8m0",
    "float4_e2m1fn_x2": "f4e2m1x2",
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
}
THEIR_NAMES = {ours: theirs for theirs, ours in OUR_NAMES.items()}


def _is_a(value: object, library: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))


def is_dtype(value: object) -> bool:
    return isinstance(value, np.dtype | type) or _is_a(value, "torch", "dtype")


@cache
def dtype_name(dtype: Any) -> str:
    is_torch = _is_a(dtype, "torch", "dtype")
    name = str(dtype).removeprefix("torch.") if is_torch else np.dtype(dtype).name
    if name not in OUR_NAMES:
        raise InputError(f"{name} is not a dtype of goldshard's; they are {', '.join(OUR_NAMES)}")
    return OUR_NAMES[name]


def to_tensor(array: Any, copy: bool = True) -> Tensor:
    """On the CPU. Without `copy` it may share the array's memory, which must then not change."""
    if _is_a(array, "torch", "Tensor"):
        if array.is_meta or array.is_nested or array.layout != sys.modules["torch"].strided:
            raise InputError(
                "a tensor must be dense and have values, not be sparse, nested or meta"
            )
        if array._is_zerotensor():  # It has no memory to read.
            array = sys.modules["torch"].zeros(array.shape, dtype=array.dtype)
        name = dtype_name(array.dtype)
        array = array.detach().resolve_neg()
        if name.startswith(("f8", "f4")):  # Not every version of DLPack has these.
            array = array.view(sys.modules["torch"].uint8)
        return Tensor(array.cpu(), name, copy)
    if hasattr(array, "__dlpack__") and not hasattr(array, "__array__"):
        is_here = array.__dlpack_device__()[0] == 1
        return Tensor(array.__dlpack__() if is_here else array.__dlpack__(dl_device=(1, 0)))
    array = np.asarray(array)
    name = dtype_name(array.dtype)
    # NumPy exports neither ml_dtypes' types, nor another byte order, nor fields of a record.
    array = np.require(array, array.dtype.newbyteorder("="), "A")
    return Tensor(array.view(f"u{array.itemsize}"), name, copy)


def to_torch(tensor: Tensor, copy: bool = True) -> Any:
    torch = sys.modules["torch"]
    dtype = getattr(torch, THEIR_NAMES[tensor.dtype])
    if 0 in tensor.shape:
        return torch.empty(tensor.shape, dtype=dtype, device="cpu")
    return torch.from_numpy(tensor.bytes(copy)).view(dtype).view(tensor.shape)


def to_numpy(tensor: Tensor) -> Any:
    # NumPy has no pairs.
    name = "uint8" if tensor.dtype == "f4e2m1x2" else THEIR_NAMES[tensor.dtype]
    if hasattr(np, name):
        return tensor.bytes(True).view(name).reshape(tensor.shape)
    try:
        import ml_dtypes
    except ImportError:
        raise InputError(f"NumPy has no {name} unless ml_dtypes is installed") from None
    return tensor.bytes(True).view(getattr(ml_dtypes, name)).reshape(tensor.shape)


def like(tensor: Tensor, example: Any) -> Any:
    """As an array of the example's library, on its device."""
    if _is_a(example, "torch", "Tensor"):
        return to_torch(tensor).to(example.device)
    if _is_a(example, "jax", "Array"):
        return sys.modules["jax"].device_put(to_numpy(tensor), next(iter(example.devices())))
    return to_numpy(tensor)
