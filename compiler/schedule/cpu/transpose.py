"""A stage that reads across the direction in which it writes: squares are turned in registers, not gathered."""

from collections.abc import Sequence
from functools import cache

from compiler.ir.dtypes import DType
from compiler.ir.index import Axis, Index, Symbol, ceil_div, minimum
from compiler.ir.loops import Call, Place, Read, Routine, Shuffle
from compiler.ir.node import Node, find, walk
from compiler.ir.scalar import Buffer, Expr, Load
from compiler.ir.shapes import estimate, point, volume
from compiler.ir.stages import Stage
from compiler.machine import Machine
from compiler.schedule.builder import Builder
from compiler.schedule.cpu.analysis import is_dense, width_for, work
from compiler.schedule.cpu.loops import in_parallel, vectors
from compiler.schedule.lanes import Lanes
from compiler.schedule.vectoriser import Point


def transpose(stage: Stage, machine: Machine, builder: Builder) -> str | None:
    if stage.reductions:
        return "it has a reduction"
    width = width_for(stage, machine)
    long_enough = [axis for axis in stage.axes if estimate(axis.extent) >= width // 2]
    for source_axis in reversed(long_enough[:-1] if long_enough[-1:] == list(stage.axes[-1:]) else []):
        if turned := _turned_parts(stage, source_axis, width):
            _emit(stage, builder, source_axis, turned, width)
            return None
    return "it reads nothing across its output"


def _turned_parts(stage: Stage, source_axis: Axis, width: int) -> list[Expr]:
    """The largest subexpressions that are read densely along the source axis, and not along the output."""
    last = stage.axes[-1]

    def is_turned(node: Node) -> bool:
        loads = [load for load in find(node, Load) if last in load.free]
        return (
            isinstance(node, Expr)
            and bool(loads)
            and all(source_axis in load.free and is_dense(load, source_axis, width) for load in loads)
            and not any(is_dense(load, last, width) for load in loads)
        )

    if not any(map(is_turned, stage.loads)):
        return []
    return [
        node
        for node in walk(stage.values, lambda node: not is_turned(node))
        if isinstance(node, Expr) and is_turned(node)
    ]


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
                transpose_square(along_source, part, [last], start, last.extent - start, Place(square, 0), width)
            with builder.loop(height, "row") as row:
                rows = [builder.let(Read(Place(square, row * width, width))) for square in squares]
                axes = {source_axis: first + row, last: start + lanes.lane}
                at.inner(axes, lanes, dict(zip(turned, rows, strict=True))).store(stage)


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
    """Interleaving each row of the upper half with one of the lower half, log2(width) times over, is a transpose."""
    builder, source_stride, target_stride = Builder(), Symbol("source_stride"), Symbol("target_stride")
    source, target = (
        Buffer("source", (width * source_stride,), dtype),
        Buffer("target", (width * target_stride,), dtype),
    )
    half = width // 2
    low = tuple(lane // 2 + lane % 2 * width for lane in range(width))
    high = tuple(pick + half for pick in low)
    rows = [builder.let(Read(Place(source, row * source_stride, width))) for row in range(width)]
    for _ in range(half.bit_length()):
        rows = [
            builder.let(Shuffle(rows[row], rows[row + half], picks)) for row in range(half) for picks in (low, high)
        ]
    for number, row in enumerate(rows):
        builder.write(Place(target, number * target_stride, width), row)
    return Routine(f"transpose_{width}_{dtype}", (source, target), (source_stride, target_stride), builder.body)
