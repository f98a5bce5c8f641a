"""One native function of an artifact: its table of buffers, and what it needs for a given set of sizes."""

import contextlib
import ctypes
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from api_schemas.manifest import FunctionInfo, ValueInfo
from api_schemas.mesh import Mesh
from shardforge.runtime.arguments import solve_symbols
from shardforge.runtime.arrays import Array, address, allocate, numpy_dtype
from shardforge.runtime.native import Library
from shardforge.runtime.shards import Block, Ranks
from shardforge.runtime.sizes import evaluate, evaluate_shape

Shapes = tuple[tuple[str, tuple[int, ...]], ...]
"""The whole shape of each leaf of the arguments, by name."""
Shards = Mapping[str, Sequence[Array]]
"""Each rank's part of some buffers, by name."""

_MOST_BYTES = 2**62


@dataclass(frozen=True)
class Sizing:
    """All that follows from the shapes of the arguments. What depends on a missing one is left out."""

    symbols: Mapping[str, int]
    table: "ctypes.Array[ctypes.c_int64]"
    shapes: Mapping[str, tuple[int, ...]]
    blocks: Mapping[str, list[Block] | None]
    local_shapes: Mapping[str, list[tuple[int, ...]]]


class Entry:
    def __init__(self, name: str, info: FunctionInfo, mesh: Mesh | None, library: Library) -> None:
        self.name, self.info, self._library = name, info, library
        self.ranks = Ranks(mesh)
        native = info.native
        self.params = {leaf.name: leaf for param in info.params for leaf in param.leaves()}
        # The buffers that are no parameters get names that no parameter can have.
        self.constants = {f"<{value.name}>": value for value in native.constants}
        self.prepared = {f"<{each.name}>": ValueInfo(kind="tensor", **each.model_dump()) for each in native.prepared}
        self.results = {f"<{leaf.name}>": leaf for result in info.results for leaf in result.leaves()}
        self._values = self.params | self.constants | self.prepared | self.results
        self._slots = [name for name, value in self._values.items() if value.kind != "shape"]
        self.read_by_run = {self._slots[slot] for slot in native.read_by_run}
        self.sizing = functools.lru_cache(maxsize=256)(functools.partial(_sizing, info, self._values, self.ranks))

    def allocate(self, values: Mapping[str, ValueInfo], sizing: Sizing) -> dict[str, list[Array]]:
        """A negative size is left for the native checks to refuse, since they can say which op it comes from."""
        return {
            name: [allocate(shape, numpy_dtype(value.dtype)) for shape in sizing.local_shapes[name]]
            for name, value in values.items()
            if value.kind != "shape"
        }

    def prepare(self, sizing: Sizing, weights: Shards) -> Shards:
        """Do the work on weights and constants alone."""
        prepared = self.allocate(self.prepared, sizing)
        if self.info.native.prepare:
            self._call(self.info.native.prepare, sizing, {**weights, **prepared})
        return prepared

    def run(self, sizing: Sizing, inputs: Shards) -> Shards:
        results = self.allocate(self.results, sizing)
        self._call(self.info.native.run, sizing, {**inputs, **results})
        return results

    def _call(self, symbol: str, sizing: Sizing, buffers: Shards) -> None:
        pointers = [
            address(buffers[name][rank]) if name in buffers else 0
            for rank in range(len(self.ranks))
            for name in self._slots
        ]
        if message := self._library.call(symbol, sizing.table, pointers):
            sizes = ", ".join(f"{name} = {value}" for name, value in sizing.symbols.items())
            raise ValueError(f"{self.name}: {message}" + (f" (with {sizes})" if sizes else ""))


def _sizing(info: FunctionInfo, values: Mapping[str, ValueInfo], ranks: Ranks, given: Shapes) -> Sizing:
    symbols = solve_symbols(values, dict(given))
    shapes, blocks, local_shapes = {}, {}, {}
    for name, value in values.items():
        with contextlib.suppress(KeyError):
            local = [
                evaluate_shape(value.shard.shape if value.shard else value.shape, each)
                for each in ranks.symbols(symbols)
            ]
            blocks[name] = ranks.blocks(value, symbols)
            local_shapes[name] = [tuple(max(0, size) for size in shape) for shape in local]
            shapes[name] = evaluate_shape(value.shape, ranks.symbols(symbols)[0])
    with contextlib.suppress(KeyError):
        if max(evaluate(info.workspace_bytes, each) for each in ranks.symbols(symbols)) > _MOST_BYTES:
            raise MemoryError(f"the workspace cannot be allocated with {symbols}")
    table = (ctypes.c_int64 * len(info.native.symbols))(*(symbols.get(name, 0) for name in info.native.symbols))
    return Sizing(symbols, table, shapes, blocks, local_shapes)
