"""Finds the patterns that fusion has cut short, because a value inside them is used elsewhere.

That does not show in any one stage: the product ends early, and the rest of the pattern is a stage of its own.
"""

from collections import defaultdict
from collections.abc import Iterator

from compiler.ir.branches import Branch, all_steps
from compiler.ir.contraction import Contraction
from compiler.ir.node import replace, substitute
from compiler.ir.scalar import Buffer, Var
from compiler.ir.shapes import point, position, volume
from compiler.ir.stages import Program, Stage, Step
from compiler.schedule.canonical import canonicalise
from compiler.schedule.cuda.cutlass.epilogues import Pattern
from compiler.schedule.cuda.cutlass.matching import USED_ELSEWHERE, match
from compiler.schedule.cuda.cutlass.operands import Declined
from compiler.schedule.cuda.cutlass.rule import cutlass


def cut_short(program: Program) -> dict[Step, tuple[tuple[str, str], ...]]:
    """The stages of those products, each with the rule that must pass it by, and why."""
    return dict.fromkeys(_cut_short(program), ((cutlass.__name__, USED_ELSEWHERE),))


def _cut_short(program: Program) -> Iterator[Stage]:
    steps, results = list(all_steps(program.setup + program.steps)), set(program.outputs)
    readers: defaultdict[Buffer, list[Step]] = defaultdict(list)
    for step in steps:
        if isinstance(step, Branch):
            results.update(step.outputs)
        else:
            for buffer in step.inputs:
                readers[buffer].append(step)
    for stage in steps:
        if not isinstance(stage, Stage) or not Contraction.of(stage):
            continue
        output = stage.outputs[0]
        if len(readers[output]) + (output in results) > 1 and (own := _pattern(stage)):
            wholes = (whole for reader in readers[output] for whole in _continuations(stage, reader))
            if any(_pattern(whole) not in (None, own) for whole in wholes):
                yield stage


def _continuations(stage: Stage, reader: Step) -> Iterator[Stage]:
    """The stage with each value of the reader fused into it, if the reader takes its result element by element."""
    if not isinstance(reader, Stage) or reader.reductions or volume(reader.axes) != volume(stage.axes):
        return
    loads = [load for load in reader.loads if load.buffer is stage.outputs[0]]
    if all(load.offset == position(reader.axes) for load in loads):
        so_far = Var(stage.values[0].dtype, "so_far")
        values = replace(reader.values, dict.fromkeys(loads, so_far))
        values = substitute(values, {**point(reader.axes, position(stage.axes)), so_far: stage.values[0]})
        yield from (
            Stage((), (each,), stage.axes, (value,)) for each, value in zip(reader.outputs, values, strict=True)
        )


def _pattern(stage: Stage) -> Pattern | None:
    canonical = canonicalise(stage).step
    assert isinstance(canonical, Stage)
    try:
        return match(canonical).pattern
    except Declined:
        return None
