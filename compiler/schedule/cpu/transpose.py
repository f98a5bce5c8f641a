"""A stage that reads across the direction in which it writes: squares are turned in registers, not gathered."""

from collections.abc import Sequence
from functools import cache

from compiler.ir.dtypes import DType
from compiler.ir.index import Axis, Index, Symbol, ceil_div, minimum
from compiler.ir.loops import Call, Place, Prefetch, Read, Routine, Shuffle
from compiler.ir.scalar import TRUE, Buffer, Expr
from compiler.ir.shapes import point, position, volume
from compiler.ir.stages import Stage
from compiler.machine import Machine
from compiler.schedule.analysis import crossing, work
from compiler.schedule.builder import Builder
from compiler.schedule.cpu.loops import in_parallel, width_for
from compiler.schedule.lanes import Lanes
from compiler.schedule.loops import vectors
from compiler.schedule.vectoriser import Point

_AHEAD = 48
"""The elements by which the output is fetched early: a strip writes more rows at once than a processor follows."""


def transpose(stage: Stage, machine: Machine, builder: Builder) -> str | None:
    if stage.reductions:
        return "it has a reduction"
    width = width_for(stage, machine)
    if not (found := crossing(stage, width)):
        return "it reads nothing across its output"
    _emit(stage, builder, *found, width)
    return None


def _emit(stage: Stage, builder: Builder, source_axis: Axis, turned: Sequence[Expr], width: int) -> None:
    last = stage.axes[-1]
    outer = [axis for axis in stage.axes if axis not in (source_axis, last)]
    squares = [builder.allocate("turned", width * width, part.dtype) for part in turned]
    strips = ceil_div(source_axis.extent, width)
    for unit in in_parallel(builder, volume(outer) * strips, width * last.extent * work(stage.values)):
        at = Point(builder, point(outer, builder.define("row", unit // strips)))
        first = builder.define("strip", unit % strips) * width
        height = width if source_axis.extent % width == 0 else minimum(width, source_axis.extent - first)
        height = builder.define("height", height)
        source_lanes = Lanes.first(height, width)
        along_source = at.inner({source_axis: first + source_lanes.lane}, source_lanes)
        for start, lanes in vectors(builder, last.extent, width):
            for part, square in zip(turned, squares, strict=True):
                if lanes.mask is TRUE:
                    columns = [along_source.inner({last: start + each}).value(part) for each in range(width)]
                    _write_turned(builder, [builder.vector(each, width) for each in columns], Place(square, 0), width)
                else:
                    transpose_square(along_source, part, [last], start, last.extent - start, Place(square, 0), width)
            with builder.loop(height, "row") as row:
                rows = [builder.let(Read(Place(square, row * width, width))) for square in squares]
                axes = {source_axis: first + row, last: start + lanes.lane}
                at.inner(axes, lanes, dict(zip(turned, rows, strict=True))).store(stage)
                ahead = at.inner({source_axis: first + row, last: start}).index(position(stage.axes)) + _AHEAD
                for output in stage.outputs:
                    builder.emit(Prefetch(Place(output, ahead)))


def transpose_square(
    at: Point, value: Expr, axes: Sequence[Axis], first: Index, count: Index, target: Place, target_stride: int
) -> None:
    """Writes a square: for each of the point's lanes a row, with `value` at the positions of `axes` from `first` on.

    Only `count` positions need exist. The last of them fills the rest of each row.
    """
    builder, width = at.builder, at.lanes.width
    square = builder.allocate("square", width * width, value.dtype)
    with builder.loop(width, "column") as column:
        position = builder.define("position", first + minimum(column, count - 1))
        builder.write(Place(square, column * width, width), at.inner(point(axes, position)).value(value))
    builder.emit(Call(transpose_routine(width, value.dtype), (Place(square, 0), target), (width, target_stride)))


@cache
def transpose_routine(width: int, dtype: DType) -> Routine:
    builder, source_stride, target_stride = Builder(), Symbol("source_stride"), Symbol("target_stride")
    source, target = (
        Buffer("source", (width * source_stride,), dtype),
        Buffer("target", (width * target_stride,), dtype),
    )
    rows = [builder.let(Read(Place(source, row * source_stride, width))) for row in range(width)]
    _write_turned(builder, rows, Place(target, 0), target_stride)
    return Routine(f"transpose_{width}_{dtype}", (source, target), (source_stride, target_stride), builder.body)


def _write_turned(builder: Builder, rows: Sequence[Expr], target: Place, stride: Index) -> None:
    """Interleaving each row of the upper half with one of the lower half, log2(width) times over, is a transpose."""
    width = len(rows)
    half = width // 2
    low = tuple(lane // 2 + lane % 2 * width for lane in range(width))
    high = tuple(pick + half for pick in low)
    for _ in range(half.bit_length()):
        rows = [
            builder.let(Shuffle(rows[row], rows[row + half], picks)) for row in range(half) for picks in (low, high)
        ]
    for number, row in enumerate(rows):
        builder.write(Place(target.buffer, target.offset + number * stride, width), row)
