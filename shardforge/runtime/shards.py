"""Cuts whole arrays into the shards of each rank, and joins them again."""

from collections.abc import Sequence

from api_schemas.manifest import POSITION, ValueInfo
from api_schemas.mesh import Mesh
from shardforge.runtime.arrays import Array, Recycler, dense, snapshot
from shardforge.runtime.sizes import Symbols, evaluate_shape

Block = tuple[slice, ...]


class Ranks:
    """The devices of a mesh in the order of their ids, or the one device of a function that has no mesh."""

    def __init__(self, mesh: Mesh | None) -> None:
        devices = mesh.device_ids if mesh else (0,)
        self._positions = [devices.index(device) for device in sorted(devices)]

    def __len__(self) -> int:
        return len(self._positions)

    def symbols(self, symbols: Symbols) -> list[Symbols]:
        return [{**symbols, POSITION: position} for position in self._positions]

    def blocks(self, value: ValueInfo, symbols: Symbols) -> list[Block] | None:
        """The part of the whole that each rank holds, or None if each holds it all."""
        if value.shard is None:
            return None
        shard = value.shard
        bounds = [
            (evaluate_shape(shard.offset, each), evaluate_shape(shard.shape, each)) for each in self.symbols(symbols)
        ]
        return [tuple(slice(start, start + size) for start, size in zip(*pair, strict=True)) for pair in bounds]

    def split(self, array: Array, blocks: Sequence[Block] | None, copy: bool = False) -> list[Array]:
        """With `copy`, later changes to the array do not reach the shards."""
        take = snapshot if copy else dense
        return [take(array)] * len(self) if blocks is None else [take(array[block]) for block in blocks]

    def whole_shape(self, value: ValueInfo, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        """The shape of the tensor that has shards of these shapes, if they fit together at all."""
        if value.shard is None or any(len(shape) != len(value.shard.shape) for shape in shapes):
            return shapes[0]
        totals = map(sum, zip(*shapes, strict=True))
        return tuple(total * parts // len(self) for total, parts in zip(totals, value.shard.parts, strict=True))


def join(shards: Sequence[Array], blocks: Sequence[Block] | None, shape: tuple[int, ...], memory: Recycler) -> Array:
    if blocks is None:
        return shards[0]
    whole = memory.allocate(shape, shards[0].dtype)
    for block, shard in zip(blocks, shards, strict=True):
        whole[block] = shard
    return whole
