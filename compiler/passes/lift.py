"""Moves work on weights alone into the program's setup, which runs once.

A value is kept between calls only if it is no larger than what it was made from. A decode or a broadcast therefore
stays in the call, where it fuses into its consumer.
"""

import dataclasses

from compiler.ir.nests import Nest
from compiler.ir.node import free_variables, replace
from compiler.ir.scalar import Buffer
from compiler.ir.shapes import DEVICE, estimate
from compiler.ir.stages import Program, Require, Stage, Step, copy
from compiler.passes.simplify import needed_steps


def lift_weight_work(program: Program) -> Program:
    known_sizes = free_variables(tuple(program.weights)) | {DEVICE}
    # For each value that depends on weights alone: the nearest values, itself included, that are small enough to keep.
    sources = {weight: frozenset([weight]) for weight in program.weights}
    early: list[Step] = []
    late: list[Step] = []
    for step in program.steps:
        is_early = (
            isinstance(step, Stage | Nest | Require)
            and step.free <= known_sizes
            and all(map(sources.__contains__, step.inputs))
            and program.unlifted.isdisjoint(step.outputs)
        )
        if is_early:
            early.append(step)
            made_from = frozenset().union(*(sources[buffer] for buffer in step.inputs))
            if made_from and _bytes(frozenset(step.outputs)) <= _bytes(made_from):
                sources |= {output: frozenset([output]) for output in step.outputs}
                continue
            sources |= dict.fromkeys(step.outputs, made_from)
        late.append(step)

    # A result is new memory on each call, so one that the setup makes is copied out.
    produced = {output for step in late for output in step.outputs}
    kept = {
        each: Buffer(f"{each.name}.kept", each.shape, each.dtype) for each in program.outputs if each not in produced
    }
    origins = {output: step.origins for step in early for output in step.outputs}
    late = [*replace(tuple(late), kept), *(copy(source, result, origins[result]) for result, source in kept.items())]
    steps = needed_steps(late, program.outputs)

    # The setup has its own copy of any value that both parts compute.
    private = {each: Buffer(f"{each.name}.setup", each.shape, each.dtype) for each in origins if each in produced}
    setup = needed_steps(replace(tuple(early), kept | private), (buffer for step in steps for buffer in step.inputs))
    return dataclasses.replace(program, steps=steps, setup=setup if any(step.outputs for step in setup) else ())


def _bytes(buffers: frozenset[Buffer]) -> int:
    return sum(estimate(buffer.bytes) for buffer in buffers)
