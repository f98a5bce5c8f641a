"""A stage without reductions: neighbouring threads take neighbouring vectors of the output."""

from compiler.ir.stages import Stage
from compiler.machine import Gpu
from compiler.schedule.cuda.blocks import BlockBuilder
from compiler.schedule.cuda.chunks import Chunks, vector_width
from compiler.schedule.vectoriser import Point


def elementwise(stage: Stage, gpu: Gpu, builder: BlockBuilder) -> str | None:
    if stage.reductions:
        return "it has a reduction"
    width = vector_width(stage.axes[-1], stage.values, stage.outputs) if stage.axes else 1
    chunks = Chunks(stage.axes, width) if len(stage.axes) == 1 else Chunks.aligned(stage.axes, width)
    for number in builder.one_thread_each(chunks.count):
        chunks.at(Point(builder), number).store(stage)
    return None
