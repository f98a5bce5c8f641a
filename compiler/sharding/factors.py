"""Derives how an operation may be split, from the indices in its body.

A factor is a set of tensor dimensions and loop axes that are cut together: a matmul has one for its rows, one for
its columns and one for its depth. No op states a rule of its own; even reshape's follows from its arithmetic.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

from compiler.ir.graph import Operation
from compiler.ir.index import Axis, Index, common_factor, within
from compiler.ir.node import find, free_variables, substitute
from compiler.ir.reductions import Reduced
from compiler.ir.scalar import Buffer, Load
from compiler.ir.stages import Stage
from compiler.sharding.classes import Classes

Dim: TypeAlias = tuple[Buffer, int]

_ACROSS_DEVICES = ("sum", "prod", "min", "max")


@dataclass(frozen=True, eq=False)
class Factor:
    """It consists of `units` equal parts that must not be cut. Dimensions in no factor must be whole."""

    dims: tuple[Dim, ...]
    axes: tuple[tuple[Stage, Axis], ...]
    units: Index


def factors_of(operation: Operation) -> list[Factor]:
    """The factors along which the operation can run on shards. A reduced one leaves partial results to combine."""
    classes = Classes()
    links: list[tuple[Hashable, Index]] = []
    whole: list[Hashable] = []
    reduced: list[Hashable] = []
    for step in operation.body:
        if not isinstance(step, Stage):
            whole += [(buffer, dim) for buffer in step.inputs + step.outputs for dim in range(len(buffer.shape))]
            continue
        for output in step.outputs:
            for dim, axis in enumerate(step.axes):
                classes.join((output, dim), (step, axis))
                links.append(((step, axis), axis.extent))
        for reduction in step.reductions:
            (reduced if partial_reducer(step) else whole).extend((step, axis) for axis in reduction.axes)
        for load in step.loads:
            for dim in range(len(load.indices)):
                if link := next(_links(load, dim), None):
                    classes.join((load.buffer, dim), (step, link[0]))
                    links.append(((step, link[0]), link[1]))
                else:
                    whole.append((load.buffer, dim))

    factors = []
    for members in classes.groups():
        dims = tuple(member for member in members if isinstance(member[0], Buffer))
        axes = tuple(member for member in members if isinstance(member[0], Stage))
        is_kept = any(buffer in operation.results for buffer, _ in dims)
        # As in softmax, an axis that is both reduced and kept would need a collective for each pass over it.
        if any(member in members for member in whole + reduced * is_kept):
            continue
        # As in `x @ x`, one tensor or loop nest cannot be cut along two of its dimensions by one factor.
        if max(Counter(owner for owner, _ in members).values()) == 1:
            factors.append(Factor(dims, axes, reduce(common_factor, (units for key, units in links if key in members))))
    return factors


def partial_reducer(stage: Stage) -> str | None:
    """The monoid that combines the stage's results on several devices, if the stage is one such reduction."""
    match stage.values, stage.reductions:
        case (Reduced(),), (reduction,) if reduction.reducer.name in _ACROSS_DEVICES:
            return reduction.reducer.name
    return None


def _links(load: Load, dim: int) -> Iterator[tuple[Axis, Index]]:
    """The axes whose `t`-th of some number of equal parts reads only the `t`-th part of the dimension."""
    index, size = load.indices[dim], load.buffer.shape[dim]
    others = load.indices[:dim] + load.indices[dim + 1 :]
    for axis in find(index, Axis):
        if index is axis and size == axis.extent and axis not in free_variables(others):
            yield axis, size
        elif 0 not in (size, axis.extent) and (units := common_factor(size, axis.extent)) != 1:
            part, step = Axis("%part", units), axis.extent // units
            moved, moved_others = substitute((index, others), {axis: part * step + Axis("%inside", step)})
            inside = moved - part * (size // units)
            if part not in free_variables((inside, moved_others)) and within(inside, size // units):
                yield axis, units


def choose(operation: Operation, factors: Sequence[Factor], split_dim: Callable[[Buffer], int | None]) -> Factor | None:
    """The factor to split over one mesh axis: the one that most of the operation's values are split along already.

    A tie goes to the factor of the earliest value, counting results first.
    """
    values = operation.results + operation.operands
    votes = Counter(factor for value in values for factor in factors if (value, split_dim(value)) in factor.dims)
    return votes.most_common(1)[0][0] if votes else None
