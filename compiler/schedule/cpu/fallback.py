"""The rule that accepts everything: threads over the rows, and each lane a row of its own."""

from collections.abc import Sequence

from compiler.ir.index import Axis, ceil_div, minimum
from compiler.ir.shapes import point, volume
from compiler.ir.stages import Stage
from compiler.machine import Machine
from compiler.schedule.analysis import row_axes, work
from compiler.schedule.builder import Builder
from compiler.schedule.cpu.loops import in_parallel, width_for
from compiler.schedule.loops import each_point, each_vector, vectors
from compiler.schedule.vectoriser import Point


def fallback(stage: Stage, machine: Machine, builder: Builder) -> str | None:
    width = width_for(stage, machine)
    across_lanes(stage, builder, row_axes(stage)[0], (width,), block=width)
    return None


def across_lanes(stage: Stage, builder: Builder, outer: Sequence[Axis], widths: Sequence[int], block: int) -> None:
    """Vectors run along the last of the `outer` axes, which threads share in pieces of `block`.

    What depends on those axes alone, reductions included, is computed ahead of the loops over the stage's other axes.
    """
    inner = [axis for axis in stage.axes if axis not in outer]
    if not outer:
        (at := Point(builder)).hoist(stage.values, inner)
        for each in each_vector(at, inner, widths[-1]):
            each.store(stage)
        return
    *rows, last = outer
    blocks = ceil_div(last.extent, block)
    for unit in in_parallel(
        builder, volume(rows) * blocks, minimum(block, last.extent) * (work(stage.values) + volume(inner))
    ):
        row = Point(builder, point(rows, builder.define("row", unit // blocks)))
        row.hoist(stage.values, [last, *inner])
        first = builder.define("block", unit % blocks) * block
        is_even = isinstance(last.extent, int) and last.extent % block == 0
        length = block if is_even else builder.define("length", minimum(block, last.extent - first))
        for start, lanes in vectors(builder, length, *widths):
            (at := row.inner({last: first + start + lanes.lane}, lanes)).hoist(stage.values, inner)
            for each in each_point(at, inner):
                each.store(stage)
