"""Nests, which run as they are written: threads share the independent axes, and all else is serial."""

from compiler.ir.nests import Nest
from compiler.ir.node import replace
from compiler.ir.shapes import point, volume
from compiler.machine import Machine
from compiler.schedule.builder import Builder
from compiler.schedule.cpu.loops import in_parallel
from compiler.schedule.nests import in_order


def loop_nest(nest: Nest, machine: Machine, builder: Builder) -> None:
    scratch = {each: builder.allocate("temporary", each.size, each.dtype) for each in nest.temporaries}
    written_by_each = nest.outputs[0].size // volume(nest.axes)
    for unit in in_parallel(builder, volume(nest.axes), written_by_each * machine.lanes()):
        in_order(replace(nest.body, scratch), point(nest.axes, builder.define("point", unit)), machine.lanes(), builder)
