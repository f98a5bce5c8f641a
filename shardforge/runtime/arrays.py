"""Arrays as native code needs them."""

import importlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_CACHE_LINE = 64
_WORTH_ALIGNING = 4096


def numpy_dtype(name: str | None) -> np.dtype[Any]:
    if name == "bfloat16":
        # Importing it teaches NumPy the name. Most programs never pay for that.
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


def address(array: Array) -> int:
    return array.ctypes.data


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A large array starts on a cache line, so that no vector of it straddles two."""
    size = math.prod(shape) * dtype.itemsize
    if size < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -address(memory) % _CACHE_LINE)


def snapshot(array: Array) -> Array:
    copy = allocate(array.shape, array.dtype)
    copy[...] = array
    return copy


def dense(array: Array) -> Array:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else snapshot(array)
