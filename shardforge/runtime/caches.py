"""KV caches, as Python holds them. The rows are where compiled code appends to them."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar, cast

from shardforge.runtime.transport import Transport


class Home(NamedTuple):
    """Functions can share a cache's rows if they agree in this."""

    ranks: int
    compiler: str
    gpus: Hashable = None


class Stores(ABC):
    """Each rank's part of one cache."""

    rows_elsewhere = 0

    def length(self) -> int:
        return max(self.rows_here(), self.rows_elsewhere)

    @abstractmethod
    def rows_here(self) -> int: ...

    @abstractmethod
    def reset(self) -> None: ...


_Stores = TypeVar("_Stores", bound=Stores)


class KVCache:
    """Rows that persist between calls: pass one for each `R.Object` parameter that the KV-cache builtins use.

    It takes the type of the first rows that it is given. A call that fails leaves it as it was. Calls that share a
    cache take turns.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stores: Stores | None = None
        self._home: Home | None = None

    def __len__(self) -> int:
        with self._lock:
            return self._stores.length() if self._stores else 0

    def reset(self) -> None:
        """Forget the rows and their type. The memory is kept for the next ones."""
        with self._lock:
            if self._stores:
                self._stores.rows_elsewhere = 0
                self._stores.reset()

    def __repr__(self) -> str:
        return f"<shardforge.KVCache of {len(self)} rows>"

    def _stores_at(self, name: str, home: Home, create: Callable[[], _Stores]) -> _Stores:
        if self._home != home:
            if self._home and self._stores and self._stores.length():
                filler = _difference(self._home, home)
                raise ValueError(f"{name} holds rows that were stored {filler}; reset it, or pass a new KVCache")
            self._stores, self._home = create(), home
        return cast(_Stores, self._stores)


def _difference(old: Home, new: Home) -> str:
    if old.ranks != new.ranks:
        return f"on {old.ranks} devices, not {new.ranks}"
    return "on other devices" if old.gpus != new.gpus else "by an artifact from another compiler"


Caches: TypeAlias = Mapping[str, Sequence[KVCache]]
"""The cache that each rank uses, by name."""


def share_lengths(caches: Caches, transport: Transport) -> None:
    """A process outside a cache's mesh stores no rows, but its `len` must count them. The caches must be lent."""
    stores = [cache._stores for (cache,) in caches.values() if cache._stores]
    by_process = transport.collect([[each.rows_here() for each in stores]])
    for each, lengths in zip(stores, zip(*by_process, strict=True), strict=True):
        each.rows_elsewhere = max(lengths)


@contextlib.contextmanager
def lent(caches: Caches, home: Home, create: Callable[[], _Stores]) -> Iterator[dict[str, list[_Stores]]]:
    """The stores of the cache that each rank uses, by name. No other thread touches the caches during the block."""
    with contextlib.ExitStack() as locks:
        # One order for all calls, so that none waits for another that waits for it.
        for cache in sorted({cache for each in caches.values() for cache in each}, key=id):
            locks.enter_context(cache._lock)
        yield {name: [cache._stores_at(name, home, create) for cache in each] for name, each in caches.items()}
