"""Cuts a long reduction with few results in two stages, so that the whole processor can work on the first."""

import dataclasses
from collections.abc import Iterator, Sequence

from compiler.ir.branches import Branch
from compiler.ir.contraction import Contraction
from compiler.ir.index import Axis, ceil_div, minimum, nonnegative
from compiler.ir.node import find, replace, substitute
from compiler.ir.reductions import Reduction
from compiler.ir.scalar import Buffer, Checked, below, select
from compiler.ir.shapes import extents, point, volume
from compiler.ir.softmax_sum import SoftmaxSum
from compiler.ir.stages import Program, Stage, Step

_PART = 1 << 14
"""The terms of one part. It is fixed, so that no result depends on the processor."""
_FEWEST_PARTS = 4


def split_reductions(program: Program, enough_results: int) -> Program:
    """Needs fused steps."""

    def split(steps: Sequence[Step]) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, Stage) and _is_worth_it(step, enough_results):
                yield from _in_two(step, step.reductions[0])
            else:
                yield step.map_arms(split) if isinstance(step, Branch) else step

    return dataclasses.replace(program, steps=tuple(split(program.steps)))


def _is_worth_it(stage: Stage, enough_results: int) -> bool:
    match stage.reductions:
        case [reduction] if reduction.reducer.any_order and not find(reduction, Checked):
            return (
                nonnegative(enough_results - 1 - volume(stage.axes))
                and not nonnegative(_FEWEST_PARTS * _PART - volume(reduction.axes))
                and not (Contraction.of(stage) or SoftmaxSum.of(stage))
            )
    return False


def _in_two(stage: Stage, reduction: Reduction) -> Iterator[Stage]:
    terms = volume(reduction.axes)
    part, term = Axis("part", ceil_div(terms, _PART)), Axis("term", minimum(terms, _PART))
    position = part * _PART + term
    pairs = zip(substitute(reduction.elements, point(reduction.axes, position)), reduction.start, strict=True)
    elements = tuple(select(below(position, terms), element, neutral) for element, neutral in pairs)
    first = Reduction(reduction.reducer, (term,), reduction.start, elements)

    axes = (part, *(axis for axis in stage.axes if axis in reduction.free))
    partials = tuple(
        Buffer(f"{stage.outputs[0].name}.parts{each.field}", extents(axes), each.dtype) for each in first.results
    )
    yield Stage(stage.origins, partials, axes, first.results)
    second = Reduction(reduction.reducer, (part,), reduction.start, tuple(each[axes] for each in partials))
    yield Stage(stage.origins[-1:], stage.outputs, stage.axes, replace(stage.values, {reduction: second}))
