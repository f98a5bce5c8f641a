"""A stage without reductions: vectors along the output, in blocks that threads share."""

from compiler.ir.stages import Stage
from compiler.machine import Machine
from compiler.schedule.builder import Builder
from compiler.schedule.cpu.fallback import across_lanes
from compiler.schedule.cpu.loops import width_for, widths_for

_BLOCK = 4096


def elementwise(stage: Stage, machine: Machine, builder: Builder) -> str | None:
    if stage.reductions:
        return "it has a reduction"
    across_lanes(stage, builder, stage.axes, widths_for(stage.values, width_for(stage, machine)), _BLOCK)
    return None
