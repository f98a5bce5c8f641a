"""Ops that read where their data says. A negative index counts from the end, and one out of range fails the call."""

from typing import Literal

from compiler.ir.arithmetic import clamp, floor_mod
from compiler.ir.dtypes import DType
from compiler.ir.index import Index
from compiler.ir.scalar import Expr, apply, as_index, at_most, cast, checked, index_value, select
from compiler.ops.layout import flatten
from compiler.ops.operands import dimension, float_dtype, index_dtype
from compiler.ops.registry import op
from compiler.ops.tensor import Indices, Tensor, compute, require


def _signed(index: Expr) -> Expr:
    """As int64. A uint64 that is too large for that stays too large for any axis."""
    if index.dtype is DType.UINT64:
        index = apply("min", index, DType.INT64.highest)
    return cast(index, DType.INT64)


def _located(index: Expr, size: Index) -> tuple[Expr, Expr]:
    """The index from the start of the axis, and whether it is inside."""
    place, limit = _signed(index), index_value(size)
    if index.dtype.is_signed:
        place = select(place < 0, place + limit, place)
    return place, cast(place, DType.UINT64) < cast(limit, DType.UINT64)


def position(index: Expr, size: Index) -> Index:
    """An element of a tensor of indices, as a checked index along an axis."""
    return as_index(checked(*_located(index, size), f"an index is out of range for an axis of size {size}"))


@op("take")
def take(
    x: Tensor, indices: Tensor, axis: int | None = None, mode: Literal["fast", "wrap", "clip", "nan"] = "fast"
) -> Tensor:
    """`mode` says what becomes of an index out of range: an error, wrapped around, clamped, or NaN."""
    index_dtype(indices)
    if axis is None:
        return take(x if len(x.shape) == 1 else flatten(x), indices, 0, mode)
    if mode == "nan":
        float_dtype(x)
    dim = dimension(axis, len(x.shape))
    size, stop = x.shape[dim], dim + len(indices.shape)

    def element(i: Indices) -> Expr:
        def at(place: Index) -> Expr:
            return x[(*i[:dim], place, *i[stop:])]

        index = indices[i[dim:stop]]
        match mode:
            case "wrap":
                wide = DType.INT64 if index.dtype.is_signed else DType.UINT64
                return at(as_index(floor_mod(cast(index, wide), cast(index_value(size), wide))))
            case "clip":
                return at(as_index(clamp(_signed(index), 0, index_value(size - 1))))
            case "nan":
                place, inside = _located(index, size)
                return select(inside, at(as_index(place)), float("nan"))
        return at(position(index, size))

    has_source = at_most(1, size) | at_most(indices.size, 0)
    checks = require(has_source, "cannot take from an empty axis") if mode in ("wrap", "clip") else ()
    return compute(x.shape[:dim] + indices.shape + x.shape[dim + 1 :], element, checks)
