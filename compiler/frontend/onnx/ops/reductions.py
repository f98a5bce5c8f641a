"""Reductions and scans. Their axes may come at run time."""

from collections.abc import Callable
from functools import partial
from math import prod

from compiler.errors import UserError
from compiler.frontend.onnx.node import Listed, Node
from compiler.frontend.onnx.ops.shapes import flags_of_axes, places_of_axes, without
from compiler.frontend.onnx.registry import converts
from compiler.ir.arithmetic import exp, is_finite
from compiler.ir.dtypes import DType
from compiler.ir.index import product
from compiler.ir.scalar import Expr, apply, cast, equal, index_value, select, widen
from compiler.ir.shapes import shape_text, unflatten
from compiler.ops import scans
from compiler.ops.elementwise import astype
from compiler.ops.layout import reshape_exactly
from compiler.ops.operands import dimension, dimensions
from compiler.ops.repetition import flip
from compiler.ops.statistics import reduce, wide_mean
from compiler.ops.tensor import Indices, Tensor, compute, pointwise

Dims = tuple[int, ...]


def _real(value: Expr) -> Expr:
    """Roots and logarithms of integers are taken in float64, and truncated."""
    return widen(value) if value.dtype.is_float else cast(value, DType.FLOAT64)


def _sum_of(term: Callable[[Expr], Expr], x: Tensor, dims: Dims, keepdims: bool) -> Tensor:
    return reduce("sum", pointwise(term, x), dims, keepdims)


def norm(order: float, x: Tensor, dims: Dims, keepdims: bool) -> Tensor:
    """The Lp norm, before any rounding to the type of `x`."""
    return pointwise(partial(root, order), _sum_of(partial(raised, order), x, dims, keepdims))


def raised(order: float, value: Expr) -> Expr:
    size = abs(_real(value))
    return size if order == 1 else size * size if order == 2 else apply("pow", size, order)


def root(order: float, total: Expr) -> Expr:
    if order <= 0:
        raise UserError(f"p is {order}", "it must be positive")
    return total if order == 1 else apply("sqrt", total) if order == 2 else apply("pow", total, 1 / order)


def _log_sum(x: Tensor, dims: Dims, keepdims: bool) -> Tensor:
    return pointwise(partial(apply, "log"), _sum_of(_real, x, dims, keepdims))


def _log_sum_exp(x: Tensor, dims: Dims, keepdims: bool) -> Tensor:
    """Shifted by the peak, so that nothing overflows. An infinite peak is the answer as it is."""
    x = pointwise(_real, x)
    shift = pointwise(lambda peak: select(is_finite(peak), peak, 0), reduce("max", x, dims, keepdims=True))
    rest = _log_sum(pointwise(lambda value, by: exp(value - by), x, shift), dims, keepdims)
    return pointwise(Expr.__add__, rest, reshape_exactly(shift, rest.shape))


_REDUCTIONS: dict[str, Callable[[Tensor, Dims, bool], Tensor]] = {
    "ReduceSum": partial(reduce, "sum"),
    "ReduceProd": partial(reduce, "prod"),
    "ReduceMax": partial(reduce, "max"),
    "ReduceMin": partial(reduce, "min"),
    "ReduceMean": wide_mean,
    "ReduceSumSquare": partial(_sum_of, lambda value: widen(value) * widen(value)),
    "ReduceL1": partial(_sum_of, abs),
    "ReduceL2": partial(norm, 2),
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
}


@converts(*_REDUCTIONS)
def _reduce(
    node: Node, x: Tensor, axes: Listed | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    reduction, rank = _REDUCTIONS[node.op_type], len(x.shape)
    axes = () if axes is None else axes
    if (known := node.integers(axes)) is not None:
        dims = dimensions(known if known or noop_with_empty_axes else None, rank)
        return astype(reduction(x, dims, bool(keepdims)), x.dtype)
    if (count := len(node.elements(axes))) > rank:
        raise UserError(f"cannot reduce {count} axes of {shape_text(x.shape)}")
    flags = flags_of_axes(node, axes, rank)
    result = reduction(_flagged_last(node, x, flags), (rank,), False)
    return astype(result if keepdims else reshape_exactly(result, without(node, x.shape, flags, count)), x.dtype)


def _flagged_last(node: Node, x: Tensor, flags: list[Expr]) -> Tensor:
    """Each flagged dimension has size 1, and one more at the end runs through them all."""
    pairs = [(flag, index_value(size)) for flag, size in zip(flags, x.shape, strict=True)]
    kept = tuple(node.size(select(flag, 1, size)) for flag, size in pairs)
    over = tuple(node.size(select(flag, size, 1)) for flag, size in pairs)

    def element(i: Indices) -> Expr:
        return x[tuple(index + step for index, step in zip(i[:-1], unflatten(i[-1], over), strict=True))]

    return compute((*kept, product(over)), element)


def along_axis(node: Node, x: Tensor, axis: Tensor, line_op: Callable[[Tensor, int], Tensor]) -> Tensor:
    """An op that keeps the shape, along an axis that may come at run time."""
    node.element(axis, "the axis")
    if known := node.integers(axis):
        return line_op(x, dimension(known[0], len(x.shape)))
    (place,) = places_of_axes(node, axis, len(x.shape))
    shape = [
        prod((select(is_part(dim), index_value(size), 1) for dim, size in enumerate(x.shape)), start=index_value(1))
        for is_part in (place.__gt__, partial(equal, place), place.__lt__)
    ]
    return reshape_exactly(line_op(reshape_exactly(x, tuple(map(node.size, shape))), 1), x.shape)


@converts("CumSum", "CumProd")
def _cumulate(node: Node, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    scan = partial(scans.cumsum if node.op_type == "CumSum" else scans.cumprod, exclusive=bool(exclusive))

    def backwards(lines: Tensor, dim: int) -> Tensor:
        return flip(scan(flip(lines, (dim,)), dim), (dim,))

    return along_axis(node, x, axis, backwards if reverse else scan)
