"""The rule that accepts everything: each thread takes a row, and runs its reductions in their written order."""

from compiler.ir.shapes import point, volume
from compiler.ir.stages import Stage
from compiler.machine import Gpu
from compiler.schedule.analysis import row_axes
from compiler.schedule.cuda.blocks import BlockBuilder
from compiler.schedule.loops import each_point
from compiler.schedule.vectoriser import Point


def fallback(stage: Stage, gpu: Gpu, builder: BlockBuilder) -> str | None:
    rows, inner = row_axes(stage)
    for row in builder.one_thread_each(volume(rows)):
        (at := Point(builder, point(rows, row))).hoist(stage.values, inner)
        for each in each_point(at, inner):
            each.store(stage)
    return None
