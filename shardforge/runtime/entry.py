"""One native function of an artifact: its table of buffers, and what it needs for a given set of sizes."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from api_schemas.manifest import FunctionInfo, ValueInfo
from shardforge.runtime.arguments import solve_symbols
from shardforge.runtime.arrays import Array, Recycler, address, numpy_dtype
from shardforge.runtime.caches import Caches, KVCache, lent, share_lengths
from shardforge.runtime.native import Library, Timings
from shardforge.runtime.shards import NOTHING, Distribution, Ranks

Shapes = tuple[tuple[str, tuple[int, ...]], ...]
"""The whole shape of each leaf of the arguments, by name."""
Measured = tuple[tuple[str, int], ...]
"""The symbols that depend on the arguments' elements."""
Shards = Mapping[str, Sequence[Array]]
"""Each rank's part of some buffers, by name."""


@dataclass(frozen=True)
class Sizing:
    """All that follows from the shapes of the arguments. What depends on a missing one is left out."""

    symbols: Mapping[str, int]
    table: ctypes.Array[ctypes.c_int64]
    values: Mapping[str, Distribution]


class Entry:
    """Buffers that are no parameters go by names that no parameter has."""

    def __init__(self, name: str, info: FunctionInfo, library: Library, constants: Array) -> None:
        # An internal function fails in the name of the one that it serves.
        self.name = name.rpartition(".")[0] if info.internal else name
        self.info, self.transport = info, library.transport
        self.ranks = Ranks(info, library.transport)
        self.memory = Recycler()
        self.params = {leaf.name: leaf for param in info.params for leaf in param.leaves()}
        # A graph's names may be any text, so no fixed prefix would do.
        own = "<" * (1 + max((name.count("<") for name in self.params), default=0))
        constants_name, prepared_name = f"{own}constants", f"{own}prepared"
        self.results = {f"{own}result {leaf.name}": leaf for result in info.results for leaf in result.leaves()}
        self.read_by_run = {*info.native.read_by_run, prepared_name}
        self._library = library
        self._constants = {constants_name: [constants] * len(self.ranks.local)}
        self._prepared = {
            prepared_name: ValueInfo(name="", kind="tensor", shape=[info.native.prepared_bytes], dtype="uint8")
        }
        passed = self.params | self.results
        self._slots = [*(name for name, value in passed.items() if value.has_buffer), constants_name, prepared_name]
        # The first name of each cache, by its place in the table. Those of the parameters come first.
        self._caches: dict[int | None, str] = {}
        for leaf_name, leaf in passed.items():
            if leaf.kind == "cache":
                self._caches.setdefault(leaf.cache, leaf_name)
        self._slots += self._caches.values()
        self.sizing = functools.lru_cache(256)(functools.partial(_sizing, info, passed | self._prepared, self.ranks))

    def _allocate(self, values: Mapping[str, ValueInfo], sizing: Sizing) -> dict[str, list[Array]]:
        def shard(name: str, rank: int) -> Array:
            shape = sizing.values[name].shapes[rank]
            return NOTHING if shape is None else self.memory.allocate(shape, numpy_dtype(values[name].dtype))

        return {name: [shard(name, rank) for rank in self.ranks.local] for name in values if values[name].has_buffer}

    def prepare(self, sizing: Sizing, weights: Shards) -> Shards:
        """Do the work on weights and constants alone."""
        prepared = self._allocate(self._prepared, sizing)
        if self.info.bind_kernels:
            self._call("prepare", sizing, {**weights, **self._constants, **prepared}, {})
        return prepared

    def run(
        self, sizing: Sizing, inputs: Shards, caches: Caches, timings: Timings | None
    ) -> Mapping[str, Sequence[Array | KVCache]]:
        results = self._allocate(self.results, sizing)
        buffers = {**inputs, **self._constants, **results}
        if not self._caches:
            self._call("run", sizing, buffers, {}, timings)
            return results
        caches = {name: caches.get(name) or [KVCache()] * len(self.ranks.local) for name in self._caches.values()}
        with lent(caches, self._library) as stores:
            self._call("run", sizing, buffers, stores, timings)
            if self.transport.processes > 1 and len(self.info.meshes) > 1:
                share_lengths(caches, self.transport)
        returned = {name: self._caches[each.cache] for name, each in self.results.items() if each.kind == "cache"}
        return {**results, **{name: caches[first] for name, first in returned.items()}}

    def _call(
        self,
        phase: str,
        sizing: Sizing,
        buffers: Shards,
        stores: Mapping[str, Sequence[int]],
        timings: Timings | None = None,
    ) -> None:
        pointers = [
            address(buffers[name][rank]) if name in buffers else stores[name][rank] if name in stores else 0
            for rank in range(len(self.ranks.local))
            for name in self._slots
        ]
        self.transport.agree(f"{phase} {self.name} of {self._library.name}", sizing.symbols)
        if message := self._library.call(f"{self.info.native.prefix}_{phase}", sizing.table, pointers, timings):
            sizes = ", ".join(f"{name} = {value}" for name, value in sizing.symbols.items())
            raise ValueError(f"{self.name}: {message}" + (f" (with {sizes})" if sizes else ""))


def _sizing(
    info: FunctionInfo, values: Mapping[str, ValueInfo], ranks: Ranks, given: Shapes, measured: Measured = ()
) -> Sizing:
    symbols = solve_symbols(values, dict(given)) | dict(measured)
    known = {}
    for name, value in values.items():
        with contextlib.suppress(KeyError):
            known[name] = ranks.distribution(value, symbols)
    table = (ctypes.c_int64 * len(info.native.symbols))(*(symbols.get(name, 0) for name in info.native.symbols))
    return Sizing(symbols, table, known)
