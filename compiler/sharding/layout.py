"""Which indices of a split dimension each device holds."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeAlias

from api_schemas.mesh import Mesh
from compiler.ir.index import Index, ceil_div, maximum, minimum
from compiler.ir.shapes import DEVICE, Shape, flatten, unflatten
from compiler.ir.stages import Block


@dataclass(frozen=True)
class Split:
    """`units` equal parts, dealt out in runs over some axes of a mesh. The last devices may get fewer, or none.

    Eight heads over three devices are 3, 3 and 2 of them, whether the dimension counts heads or their columns.
    """

    mesh: Mesh
    mesh_axes: tuple[int, ...]
    units: Index

    def chunk(self, extent: Index) -> Index:
        """The length of a full shard."""
        return self._run * self._granule(extent)

    def start(self, extent: Index) -> Index:
        first = self._turn * self._run
        return (first if self._is_even else minimum(first, self.units)) * self._granule(extent)

    def length(self, extent: Index) -> Index:
        if self._is_even:
            return self.chunk(extent)
        return maximum(0, minimum(self._run, self.units - self._turn * self._run)) * self._granule(extent)

    def _granule(self, extent: Index) -> Index:
        return 0 if self.units == 0 else extent // self.units

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.shape[mesh_axis] for mesh_axis in self.mesh_axes)

    @property
    def _run(self) -> Index:
        return ceil_div(self.units, self.devices)

    @property
    def _is_even(self) -> bool:
        return self.units % self.devices == 0

    @property
    def _turn(self) -> Index:
        coordinates = unflatten(DEVICE, self.mesh.shape)
        return flatten(*zip(*((coordinates[axis], self.mesh.shape[axis]) for axis in self.mesh_axes), strict=True))


Layout: TypeAlias = tuple[Split | None, ...]
"""For each dimension of a tensor, how it is split, if it is."""


def whole(shape: Shape) -> Layout:
    return (None,) * len(shape)


def local_shape(shape: Shape, layout: Layout) -> Shape:
    return tuple(split.length(size) if split else size for size, split in zip(shape, layout, strict=True))


def block_of(shape: Shape, layout: Layout) -> Block:
    return Block(local_offset(shape, layout), tuple(split.devices if split else 1 for split in layout))


def local_offset(shape: Shape, layout: Layout) -> Shape:
    return tuple(split.start(size) if split else 0 for size, split in zip(shape, layout, strict=True))
