"""Reductions whose neighbouring results read neighbouring elements: each lane keeps a result of its own."""

from compiler.ir.shapes import estimate
from compiler.ir.stages import Stage
from compiler.machine import Machine
from compiler.schedule.analysis import dense_row_axis, row_axes
from compiler.schedule.builder import Builder
from compiler.schedule.cpu.fallback import across_lanes
from compiler.schedule.cpu.loops import width_for

ACCUMULATORS = 4
"""Vectors in flight, to cover the latency of an addition."""


def column_reduction(stage: Stage, machine: Machine, builder: Builder) -> str | None:
    rows, width = row_axes(stage)[0], width_for(stage, machine)
    if not rows:
        return "it has no reduction with several results"
    if not (across := dense_row_axis(stage, width)):
        return "neighbouring results do not read neighbouring elements"
    wide = ACCUMULATORS * width
    widths = (wide, width) if estimate(across.extent) >= wide else (width,)
    across_lanes(stage, builder, [*(axis for axis in rows if axis is not across), across], widths, block=wide)
    return None
