"""Ops that repeat or mirror elements."""

from compiler.ir.index import Index
from compiler.ir.scalar import at_most
from compiler.ops.layout import flatten
from compiler.ops.operands import dimension
from compiler.ops.registry import op
from compiler.ops.tensor import Check, Tensor, compute, require, swapped


def _count(repeats: Index) -> tuple[Check, ...]:
    return require(at_most(0, repeats), f"cannot repeat {repeats} times", "the count must not be negative")


@op("repeat")
def repeat(data: Tensor, repeats: Index, axis: int | None = None) -> Tensor:
    """Each element several times in a row. Without an axis, the tensor is flattened first."""
    if axis is None:
        return repeat(flatten(data), repeats, 0)
    dim = dimension(axis, len(data.shape))
    shape = swapped(data.shape, dim, data.shape[dim] * repeats)
    return compute(shape, lambda i: data[swapped(i, dim, i[dim] // (repeats or 1))], _count(repeats))
