"""The register tile of a matrix product, and the routine that computes one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from compiler.ir.contraction import Contraction, multiply_add
from compiler.ir.dtypes import DType
from compiler.ir.index import Index, Symbol, ceil_div, interval, minimum
from compiler.ir.loops import Call, Place, Prefetch, Read, Routine
from compiler.ir.scalar import Buffer, as_index, below, cast, const, same
from compiler.ir.shapes import volume
from compiler.machine import Machine
from compiler.schedule.builder import Builder

MULTIPLICATIONS_PER_OPERATION = 4
"""What a tile does in the time of one simple operation elsewhere."""

_STEPS_TOGETHER = 4
_WORTH_UNROLLING = 10
"""In accumulators. Smaller tiles are only those at the edges."""
_MAX_ROWS = 8
"""Each row of the left factor takes a general register for its address."""
_IN_FLIGHT = 8
"""The multiply-adds that a processor starts before the first is done."""
_UNALIGNED_LOAD = 1.5
"""In the time of a multiply-add."""


@dataclass(frozen=True)
class Tile:
    """`rows` by `vectors` accumulators of `width` lanes each."""

    rows: int
    vectors: int
    width: int
    dtype: DType
    primitive: str = "mul"

    @property
    def columns(self) -> int:
        return self.vectors * self.width

    def height_at(self, first: Index, rows: Index) -> Index:
        """Of the tile that starts at the `first` of so many rows."""
        return self.rows if rows % self.rows == 0 else minimum(self.rows, rows - first)

    def heights(self, rows: Index) -> Sequence[int]:
        """Those that the tiles over so many rows can have."""
        if isinstance(rows, int):
            return sorted({min(self.rows, rows), rows % self.rows or self.rows})
        return range(1, int(min(self.rows, interval(rows)[1])) + 1)

    @classmethod
    def of(cls, product: Contraction, machine: Machine) -> Tile:
        tile = cls.covering(volume(product.columns), product.right.dtype, machine)
        return replace(tile, primitive=product.primitive)

    @classmethod
    def covering(cls, columns: Index, dtype: DType, machine: Machine, widest: int | None = None) -> Tile:
        """The widest tile that the registers hold, or a narrower one if that wastes fewer lanes on padding."""
        width, widest = machine.lanes(dtype), widest or machine.vector_registers // 8

        def cost(vectors: int) -> float:
            # A narrower tile does fewer multiplications for each element of the left factor that it loads.
            padded = ceil_div(columns, vectors * width) * vectors if isinstance(columns, int) else 1
            assert isinstance(padded, int)
            return padded * (1 + 0.25 / vectors)

        vectors = min(range(widest, 0, -1), key=cost)
        # Besides the accumulators, registers hold one row of the right factor, and one element of the left.
        return cls(min(_MAX_ROWS, (machine.vector_registers - vectors - 2) // vectors), vectors, width, dtype)

    @classmethod
    def fitting(cls, rows: int, columns: int, dtype: DType, machine: Machine) -> Tile:
        """The fastest over a product of this size whose right factor is not aligned. Few rows get a wide one."""
        spare = machine.vector_registers - (1 if machine.fuses_multiply_add else 2)

        def cost(tile: Tile) -> float:
            def step(height: int) -> float:
                loads = height + tile.vectors * _UNALIGNED_LOAD
                return max(height * tile.vectors, loads, _IN_FLIGHT) + loads / 4

            whole, rest = divmod(rows, tile.rows)
            return -(-columns // tile.columns) * (whole * step(tile.rows) + (step(rest) if rest else 0))

        shapes = ((min(_MAX_ROWS, max(1, rows), spare // each - 1), each) for each in range(1, _IN_FLIGHT))
        return min((cls(*shape, machine.lanes(dtype), dtype) for shape in shapes), key=cost)


class TileSizes(NamedTuple):
    """What the routine of a tile is told at each call."""

    depth: Index
    row_stride: Index
    depth_stride: Index
    """Between the rows of the left factor, and along them."""
    sums_stride: Index
    resumes: Index = 0
    """Unless this is 0, the products are added to the sums that are there."""
    ahead: Index = 0
    ahead_stride: Index = 0
    """Step `k` prefetches `right[ahead + k * ahead_stride]`."""


_SYMBOLS = TileSizes(*map(Symbol, TileSizes._fields))
_STRIDES = _SYMBOLS.row_stride, _SYMBOLS.depth_stride, _SYMBOLS.sums_stride, _SYMBOLS.ahead_stride


def multiply_tile(tile: Tile, vectors: int, places: tuple[Place, ...], sizes: TileSizes) -> Call:
    """The places are those of the two factors and the sums. The rows of the right factor lie end to end, unless a
    fourth place lists where each starts.

    Strides of 0 or 1 become part of the routine's code, which then has less to count.
    """
    pairs = zip(_SYMBOLS, sizes, strict=True)
    known = TileSizes(*(size if symbol in _STRIDES and size in (0, 1) else symbol for symbol, size in pairs))
    return Call(_routine(tile, places[1].buffer.dtype, vectors, known, is_listed=len(places) > 3), places, tuple(sizes))


def multiply_rows(
    builder: Builder, tile: Tile, height: Index, heights: Iterable[int], places: tuple[Place, ...], sizes: TileSizes
) -> None:
    """The first `height` rows of a tile. Each of the `heights` that this can be has a routine of its own."""
    for rows in heights:
        with builder.when(same(height, rows)):
            builder.emit(multiply_tile(replace(tile, rows=rows), tile.vectors, places, sizes))


@cache
def _routine(tile: Tile, right_dtype: DType, vectors: int, sizes: TileSizes, is_listed: bool) -> Routine:
    """`sums[r, c] = sum(left[r, k] * right[k, c] for k in range(depth))`, for the first `vectors` of each row."""
    depth, row_stride, depth_stride, sums_stride, resumes, ahead, ahead_stride = sizes
    left = Buffer("left", (tile.rows * row_stride + depth * depth_stride,), tile.dtype)
    right = Buffer("right", (depth * tile.columns,), right_dtype)
    sums = Buffer("sums", (tile.rows * sums_stride,), tile.dtype)
    listed = Buffer("starts", (depth,), DType.INT32)
    builder = Builder()
    places = {
        (row, vector): Place(sums, row * sums_stride + vector * tile.width, tile.width)
        for row in range(tile.rows)
        for vector in range(vectors)
    }
    totals = {key: builder.variable(const(0, tile.dtype), tile.width) for key in places}

    def step(k: Index) -> None:
        if ahead_stride != 0:
            builder.emit(Prefetch(Place(right, ahead + k * ahead_stride)))
        first = as_index(builder.let(cast(Read(Place(listed, k)), DType.INT64))) if is_listed else k * tile.columns
        starts = [first + vector * tile.width for vector in range(vectors)]
        factors = [builder.let(cast(Read(Place(right, start, tile.width)), tile.dtype)) for start in starts]
        for row in range(tile.rows):
            element = builder.let(Read(Place(left, row * row_stride + k * depth_stride)))
            for vector, factor in enumerate(factors):
                total = totals[row, vector]
                builder.assign([total], [multiply_add(tile.primitive, element, factor, total)])

    together = _STEPS_TOGETHER if len(totals) >= _WORTH_UNROLLING else 1
    with builder.loop(depth // together, "k") as k:
        for each in range(together):
            step(k * together + each)
    with builder.loop(depth % together, "k") as k:
        step(depth // together * together + k)
    with builder.when(below(0, resumes)):
        for key, place in places.items():
            builder.assign([totals[key]], [Read(place) + totals[key]])
    for key, place in places.items():
        builder.write(place, totals[key])
    variant = "".join(str(size) if isinstance(size, int) else "x" for size in sizes) + "_listed" * is_listed
    return Routine(
        f"tile_{tile.rows}x{vectors}of{tile.vectors}_{right_dtype}_{tile.dtype}_{tile.primitive}_{variant}",
        (left, right, sums, listed) if is_listed else (left, right, sums),
        tuple(map(Symbol, TileSizes._fields)),
        builder.body,
    )
