"""Clean-up. Afterwards no index mentions an axis of extent 1, no two stages compute the same, every step is needed,
and the checks of sizes come first, in the call and in each arm of a branch.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from functools import partial

from compiler.ir.branches import Branch
from compiler.ir.index import Axis
from compiler.ir.node import Node, replace, rewrite
from compiler.ir.reductions import Reduced, Reduction
from compiler.ir.scalar import Buffer, Expr
from compiler.ir.stages import Program, Require, Stage, Step, copy


def simplify(program: Program) -> Program:
    return dataclasses.replace(program, steps=_simplified(program.steps, program.outputs))


def _simplified(block: Sequence[Step], outputs: Sequence[Buffer]) -> tuple[Step, ...]:
    checks: dict[Expr, Require] = {}
    steps: list[Step] = []
    computed: dict[object, tuple[Buffer, ...]] = {}
    equals: dict[Buffer, Buffer] = {}
    returned = set(outputs)
    for step in block:
        if isinstance(step, Require):
            checks.setdefault(step.condition, step)
            continue
        step = replace(step, equals)
        if isinstance(step, Branch):
            step = step.map_arms(partial(_simplified, outputs=step.outputs))
        elif isinstance(step, Stage):
            step = step.with_values(rewrite(step.values, _drop_trivial_axes))
            earlier = computed.setdefault((step.mesh, step.axes, step.values), step.outputs)
            if earlier != step.outputs:
                pairs = list(zip(earlier, step.outputs, strict=True))
                equals.update({output: first for first, output in pairs})
                steps += [copy(first, output, step.origins) for first, output in pairs if output in returned]
                continue
        steps.append(step)
    return (*checks.values(), *needed_steps(steps, outputs))


def needed_steps(steps: Sequence[Step], wanted: Iterable[Buffer]) -> tuple[Step, ...]:
    """The steps that have an effect or lead to a wanted buffer."""
    live, kept = set(wanted), []
    for step in reversed(steps):
        if step.has_effect or live.intersection(step.outputs):
            if isinstance(step, Branch):
                step = step.map_arms(partial(needed_steps, wanted=step.outputs))
            live.update(step.inputs)
            kept.append(step)
    return tuple(reversed(kept))


def _drop_trivial_axes(node: Node) -> Expr | int | None:
    match node:
        case Axis(extent=1):
            return 0
        case Reduced(Reduction(reducer=reducer, axes=axes, start=start, elements=elements), field):
            # The axes of extent 1 have become zeros here too.
            left = tuple(axis for axis in axes if isinstance(axis, Axis))
            if any(axis.extent == 0 for axis in left):
                return start[field]
            return (
                Reduction(reducer, left, start, elements).results[field]
                if left
                else reducer.combine(start, elements)[field]
            )
    return None
