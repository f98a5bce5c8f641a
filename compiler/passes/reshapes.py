"""Has kernels read a weight where it lies, if all that the setup would do to it is give it another shape.

Kernels see every buffer as flat. So the schedules work with the new shape, and only the launches need to change.
"""

import dataclasses
from collections.abc import Mapping

from compiler.ir.branches import Branch, all_steps
from compiler.ir.nests import Nest
from compiler.ir.node import replace
from compiler.ir.scalar import Buffer, Load
from compiler.ir.shapes import position
from compiler.ir.stages import Program, Stage


def reshaped_weights(program: Program) -> dict[Buffer, Buffer]:
    """Needs a fused setup. Gives the weight that each such buffer would be a copy of."""
    others = (step for step in all_steps(program.setup + program.steps) if not isinstance(step, Stage | Nest | Branch))
    needs_shape = {buffer for step in others for buffer in step.inputs}
    found = {}
    for step in program.setup:
        match step:
            case Stage(outputs=(output,), values=(Load(buffer=weight) as load,)) if weight in program.weights:
                in_order = load.offset == position([axis for axis in step.axes if axis.extent != 1])
                if in_order and output.size == weight.size and output not in needs_shape:
                    found[output] = weight
    return found


def read_in_place(program: Program, weights: Mapping[Buffer, Buffer]) -> Program:
    """Needs the same program once it is scheduled."""
    if not weights:
        return program
    setup = replace(tuple(step for step in program.setup if weights.keys().isdisjoint(step.outputs)), weights)
    return dataclasses.replace(program, steps=replace(program.steps, weights), setup=setup)
