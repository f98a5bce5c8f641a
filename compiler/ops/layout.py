"""Ops that rearrange elements. Fusion turns them into index arithmetic, so they seldom copy."""

from collections.abc import Iterable

from compiler.errors import UserError
from compiler.ir import shapes
from compiler.ir.index import Index, product
from compiler.ir.scalar import TRUE, same
from compiler.ir.shapes import Shape, shape_text
from compiler.ops.operands import dimensions
from compiler.ops.registry import op
from compiler.ops.tensor import Check, Indices, Tensor, compute, require, stretched


def identity(x: Tensor, checks: Iterable[Check] = ()) -> Tensor:
    """The same elements as a new value, which can be placed on its own."""
    return compute(x.shape, x.__getitem__, checks)


def reshape_exactly(x: Tensor, shape: Shape) -> Tensor:
    """`reshape`, where no size has a special meaning."""
    message = f"cannot reshape {shape_text(x.shape)} into {shape_text(shape)}"
    checks = require(same(x.size, product(shape)), message, "the number of elements must stay the same")
    return compute(shape, lambda i: x[_corresponding(i, shape, x.shape)], checks)


def _corresponding(indices: Indices, shape: Shape, other: Shape) -> Indices:
    """The same element's indices in another shape. Dimensions that the shapes share at either end stay apart."""
    if shape and other and shape[0] == other[0]:
        return (indices[0], *_corresponding(indices[1:], shape[1:], other[1:]))
    if shape and other and shape[-1] == other[-1]:
        return (*_corresponding(indices[:-1], shape[:-1], other[:-1]), indices[-1])
    return shapes.unflatten(shapes.flatten(indices, shape), other)


@op("reshape")
def reshape(x: Tensor, shape: Shape) -> Tensor:
    """A size of -1 takes what is left. A size of 0 keeps that dimension's, unless `x` is empty and no size is -1."""
    sizes: list[Index] = list(shape)
    if sizes.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in sizes):
        raise UserError(f"{shape_text(shape)} is no shape", "one size may be -1; the others must not be negative")
    if -1 in sizes or x.size != 0:
        sizes = [x.shape[dim] if size == 0 and dim < len(x.shape) else size for dim, size in enumerate(sizes)]
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.size // (-product(sizes) or 1)
    return reshape_exactly(x, tuple(sizes))


@op("flatten")
def flatten(x: Tensor) -> Tensor:
    return reshape_exactly(x, (x.size,))


@op("permute_dims")
def permute_dims(x: Tensor, axes: tuple[int, ...] | None = None) -> Tensor:
    rank = len(x.shape)
    order = dimensions(axes, rank) if axes is not None else tuple(reversed(range(rank)))
    if len(order) != rank:
        raise UserError(f"{list(order)} is no order of {rank} dimensions", "name each axis once")
    return compute([x.shape[dim] for dim in order], lambda i: x[tuple(i[order.index(dim)] for dim in range(rank))])


@op("expand_dims")
def expand_dims(x: Tensor, axis: tuple[int, ...]) -> Tensor:
    rank = len(x.shape) + len(axis)
    added = dimensions(axis, rank)
    kept = [dim for dim in range(rank) if dim not in added]
    shape = [1 if dim in added else x.shape[kept.index(dim)] for dim in range(rank)]
    return compute(shape, lambda i: x[tuple(i[dim] for dim in kept)])


@op("squeeze")
def squeeze(x: Tensor, axis: tuple[int, ...] | None = None) -> Tensor:
    rank = len(x.shape)
    if axis is None and not all(isinstance(size, int) for size in x.shape):
        raise UserError(f"which sizes of {shape_text(x.shape)} are 1 is not known", "name the axes to drop")
    dropped = [dim for dim in dimensions(axis, rank) if axis is not None or x.shape[dim] == 1]
    kept = [dim for dim in range(rank) if dim not in dropped]
    message = f"cannot drop the axes {dropped} of {shape_text(x.shape)}"
    checks = [check for dim in dropped for check in require(same(x.shape[dim], 1), message, "their sizes must be 1")]
    return compute(
        [x.shape[dim] for dim in kept],
        lambda i: x[tuple(i[kept.index(dim)] if dim in kept else 0 for dim in range(rank))],
        checks,
    )


@op("broadcast_to")
def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    message = f"cannot broadcast {shape_text(x.shape)} to {shape_text(shape)}"
    if len(x.shape) > len(shape):
        raise UserError(message, "the result needs at least as many dimensions")
    fits = TRUE
    for size, full in zip(reversed(x.shape), reversed(shape), strict=False):
        fits &= TRUE if size == 1 else same(size, full)
    checks = require(fits, message, "aligned from the right, sizes must be equal or 1")
    return compute(shape, lambda i: x[stretched(x.shape, i, shape)], checks)
