"""KV caches, as Python holds them. The rows are in native memory, where compiled code appends to them."""

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from shardforge.runtime.native import Library
from shardforge.runtime.transport import Transport


class _Stores:
    """A `shardforge_cache` for each rank. Any artifact of the same compiler lays one out in the same way."""

    def __init__(self, library: Library, ranks: int) -> None:
        self.compiler, self._native = library.compiler, library.native
        self._native.shardforge_cache_create.restype = ctypes.c_void_p
        self._native.shardforge_cache_length.restype = ctypes.c_int64
        self.addresses: list[int] = [self._native.shardforge_cache_create() for _ in range(ranks)]
        self.rows_elsewhere = 0
        for handle in self._handles():
            weakref.finalize(self, self._native.shardforge_cache_destroy, handle).atexit = False
        if not all(self.addresses):
            raise MemoryError

    def length(self) -> int:
        return max(self.rows_here(), self.rows_elsewhere)

    def rows_here(self) -> int:
        return int(max(map(self._native.shardforge_cache_length, self._handles())))

    def reset(self) -> None:
        self.rows_elsewhere = 0
        for handle in self._handles():
            self._native.shardforge_cache_reset(handle)

    def _handles(self) -> Iterator[ctypes.c_void_p]:
        return map(ctypes.c_void_p, self.addresses)


class KVCache:
    """Rows that persist between calls: pass one for each `R.Object` parameter that the KV-cache builtins use.

    It takes the type of the first rows that it is given. A call that fails leaves it as it was. Calls that share a
    cache take turns.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stores: _Stores | None = None

    def __len__(self) -> int:
        with self._lock:
            return self._stores.length() if self._stores else 0

    def reset(self) -> None:
        """Forget the rows and their type. The memory is kept for the next ones."""
        with self._lock:
            if self._stores:
                self._stores.reset()

    def __repr__(self) -> str:
        return f"<shardforge.KVCache of {len(self)} rows>"

    def _addresses(self, name: str, library: Library, ranks: int) -> list[int]:
        stores = self._stores
        if stores is None or (stores.compiler, len(stores.addresses)) != (library.compiler, ranks):
            if stores and stores.length():
                filler = f"on {len(stores.addresses)} devices, not {ranks}"
                filler = filler if len(stores.addresses) != ranks else "by an artifact from another compiler"
                raise ValueError(f"{name} holds rows that were stored {filler}; reset it, or pass a new KVCache")
            self._stores = stores = _Stores(library, ranks)
        return stores.addresses


Caches: TypeAlias = Mapping[str, Sequence[KVCache]]
"""The cache that each rank uses, by name."""


def share_lengths(caches: Caches, transport: Transport) -> None:
    """A process outside a cache's mesh stores no rows, but its `len` must count them. The caches must be lent."""
    stores = [cache._stores for (cache,) in caches.values() if cache._stores]
    by_process = transport.collect([[each.rows_here() for each in stores]])
    for each, lengths in zip(stores, zip(*by_process, strict=True), strict=True):
        each.rows_elsewhere = max(lengths)


@contextlib.contextmanager
def lent(caches: Caches, library: Library) -> Iterator[dict[str, list[int]]]:
    """The address of each rank's store, by name. No other thread touches the caches during the block."""
    with contextlib.ExitStack() as locks:
        # One order for all calls, so that none waits for another that waits for it.
        for cache in sorted({cache for each in caches.values() for cache in each}, key=id):
            locks.enter_context(cache._lock)
        yield {
            name: [cache._addresses(name, library, len(each))[rank] for rank, cache in enumerate(each)]
            for name, each in caches.items()
        }
