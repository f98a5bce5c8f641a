"""Recognises a matrix product by its structure, however it was spelled: a matmul, a convolution, a loop nest."""

from __future__ import annotations

from dataclasses import dataclass

from compiler.ir.index import Axis
from compiler.ir.reductions import Reducer, Reduction
from compiler.ir.scalar import Apply, Expr, apply
from compiler.ir.stages import Stage


@dataclass(frozen=True)
class Contraction:
    """The sum over `depth` of `left[batch, rows, depth] * right[batch, depth, columns]`.

    Each group may hold any number of axes, but there is at least one column axis: the factors are named so that the
    innermost axis that only one of them has is a column.
    """

    reduction: Reduction
    left: Expr
    right: Expr
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]

    @property
    def depth(self) -> tuple[Axis, ...]:
        return self.reduction.axes

    @property
    def is_paired(self) -> bool:
        """Whether each element of a factor holds two integers."""
        (term,) = self.reduction.elements
        return isinstance(term, Apply) and term.primitive == "dot2"

    @classmethod
    def of(cls, stage: Stage) -> Contraction | None:
        """The stage's only reduction, if it is a sum of products whose factors differ in their axes."""
        match stage.reductions:
            case [Reduction(Reducer(name="sum"), elements=(Apply(_, "mul" | "dot2", (left, right)),)) as reduction]:
                axes = [axis for axis in stage.axes if axis.extent != 1]
                if not (exclusive := [axis for axis in axes if (axis in left.free) != (axis in right.free)]):
                    return None
                if exclusive[-1] in left.free:
                    left, right = right, left
                return cls(
                    reduction,
                    left,
                    right,
                    batch=tuple(axis for axis in axes if axis in left.free and axis in right.free),
                    rows=tuple(axis for axis in axes if axis not in right.free),
                    columns=tuple(axis for axis in exclusive if axis in right.free),
                )
        return None


def multiply_add(left: Expr, right: Expr, total: Expr, is_paired: bool) -> Expr:
    return total + apply("dot2", left, right) if is_paired else apply("fma", left, right, total)
