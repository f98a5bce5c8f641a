"""A function in `model.so`, and the caches that it keeps in native memory."""

import ctypes
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from api_schemas.manifest import FunctionInfo
from shardforge.runtime.arrays import Array, address, numpy_dtype
from shardforge.runtime.caches import Caches, Home, Stores, lent, share_lengths
from shardforge.runtime.entry import Entry, Phase, Readings, Shards, Sizing
from shardforge.runtime.memory import Memory
from shardforge.runtime.native import Library
from shardforge.runtime.shortcuts import Shortcut
from shardforge.runtime.transport import Transport


class _NativeStores(Stores):
    """A `shardforge_cache` for each rank. Any artifact of the same compiler lays one out in the same way."""

    def __init__(self, native: ctypes.CDLL, ranks: int) -> None:
        self._native = native
        native.shardforge_cache_create.restype = ctypes.c_void_p
        native.shardforge_cache_length.restype = ctypes.c_int64
        self.addresses: list[int] = [native.shardforge_cache_create() for _ in range(ranks)]
        for handle in self._handles():
            weakref.finalize(self, native.shardforge_cache_destroy, handle).atexit = False
        if not all(self.addresses):
            raise MemoryError

    def rows_here(self) -> int:
        return int(max(map(self._native.shardforge_cache_length, self._handles())))

    def reset(self) -> None:
        for handle in self._handles():
            self._native.shardforge_cache_reset(handle)

    def _handles(self) -> Iterator[ctypes.c_void_p]:
        return map(ctypes.c_void_p, self.addresses)


class NativeEntry(Entry):
    def __init__(self, library: Library, constants: Array, name: str, info: FunctionInfo) -> None:
        transport = library.transport
        local = transport.local_ranks(len(info.devices))
        super().__init__(name, info, transport, Memory(transport, local))
        self._library, self._constants = library, constants
        self._fixed = {self._constants_name: [address(constants)] * len(local)}
        self._table = [*self._slots, *self._caches.values()]
        self._home = Home(len(local), library.compiler)
        self._new_stores = functools.partial(_NativeStores, library.native, len(local))

    def shortcut(self, sizing: Sizing, bound: Shards, arguments: Sequence[str]) -> Shortcut | None:
        is_alone = self.ranks.count == 1 and type(self.transport) is Transport
        if not is_alone or self._caches or any(result.kind != "tensor" for result in self.info.results):
            return None
        library, symbol, slot = self._library, f"{self.info.native.prefix}_run", self._table.index

        def enter(pointers: Sequence[int]) -> None:
            if message := library.call(symbol, sizing.table, pointers):
                raise self._refusal(message, sizing)

        results = [
            (slot(name), self.memory.recycler.allocator(sizing.values[name].shape, numpy_dtype(result.dtype)))
            for name, result in self.results.items()
        ]
        pointers = self._pointers(bound, self._fixed)
        return Shortcut(pointers, [*map(slot, arguments)], results, enter, self.info.returns_tuple)

    def _call(self, phase: Phase, sizing: Sizing, buffers: Shards, caches: Caches, readings: Readings | None) -> None:
        if not caches:
            self._enter(phase, sizing, buffers, self._fixed, readings)
            return
        with lent(caches, self._home, self._new_stores) as stores:
            own = {name: [each.addresses[at] for at, each in enumerate(by_rank)] for name, by_rank in stores.items()}
            self._enter(phase, sizing, buffers, self._fixed | own, readings)
            if self.transport.processes > 1 and len(self.info.meshes) > 1:
                share_lengths(caches, self.transport)

    def _enter(
        self,
        phase: Phase,
        sizing: Sizing,
        buffers: Mapping[str, Sequence[Any]],
        others: Mapping[str, Sequence[int]],
        readings: Readings | None,
    ) -> None:
        pointers = self._pointers(buffers, others)
        timings = None if readings is None else (ctypes.c_double * len(readings.seconds))()
        self.transport.agree(f"{phase} {self.name} of {self._library.name}", sizing.symbols)
        if message := self._library.call(f"{self.info.native.prefix}_{phase}", sizing.table, pointers, timings):
            raise self._refusal(message, sizing)
        if readings and timings:
            readings.seconds[:] = timings

    def _pointers(self, buffers: Mapping[str, Sequence[Any]], others: Mapping[str, Sequence[int]]) -> list[int]:
        return [
            address(buffers[name][rank]) if name in buffers else others[name][rank] if name in others else 0
            for rank in range(len(self.ranks.local))
            for name in self._table
        ]
