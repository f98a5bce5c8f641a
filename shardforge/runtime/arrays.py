"""Arrays as native code needs them."""

import contextlib
import ctypes
import importlib
import math
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Tensor(Protocol):
    """An array in the host's memory, or in a GPU's."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def item(self) -> Any: ...


_CACHE_LINE = 64
_WORTH_ALIGNING = 4096
_WORTH_RECYCLING = range(1 << 17, 1 << 28)
_IDLE_BLOCKS = 8

_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer


def numpy_dtype(name: str | None) -> np.dtype[Any]:
    if name == "bfloat16":
        # Importing it teaches NumPy the name. Most programs never pay for that.
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


def address(array: Array) -> int:
    try:
        return ctypes.addressof(_first_byte(array))
    except (TypeError, ValueError):
        # Three times as slow, but it takes any array: read-only, empty, or of a dtype that no buffer can describe.
        return array.ctypes.data


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A large array starts on a cache line, so that no vector of it straddles two."""
    size = math.prod(shape) * dtype.itemsize
    if size < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -address(memory) % _CACHE_LINE)


class Recycler:
    """Allocates results. Fresh pages cost more than most kernels, so the memory of a large one is used again once
    nothing refers to it.
    """

    def __init__(self) -> None:
        self._idle: deque[Array] = deque(maxlen=_IDLE_BLOCKS)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size not in _WORTH_RECYCLING:
            return allocate(shape, dtype)
        block = self._take(size)
        # Every view of the result keeps this object alive, and only its end frees the block.
        lease = (ctypes.c_char * len(block)).from_buffer(block.data)
        weakref.finalize(lease, self._idle.append, block).atexit = False
        return np.ndarray(shape, dtype, lease)  # type: ignore[arg-type]

    def allocator(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], Array]:
        """For many arrays of one kind."""
        is_small = math.prod(shape) * dtype.itemsize < _WORTH_ALIGNING
        return partial(np.empty, shape, dtype) if is_small else partial(self.allocate, shape, dtype)

    def _take(self, size: int) -> Array:
        with contextlib.suppress(IndexError):
            for _ in range(len(self._idle)):
                if size <= len(block := self._idle.pop()) <= 2 * size:
                    return block
                self._idle.appendleft(block)
        return allocate((size,), np.dtype(np.uint8))


def snapshot(array: Array) -> Array:
    copy = allocate(array.shape, array.dtype)
    copy[...] = array
    return copy


def is_dense(array: Array) -> bool:
    return array.flags.c_contiguous and array.flags.aligned


def dense(array: Array) -> Array:
    return array if is_dense(array) else snapshot(array)
