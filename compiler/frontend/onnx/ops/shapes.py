"""Ops that read a tensor's shape, or give it another."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod

from compiler.errors import UserError
from compiler.frontend.onnx.broadcasting import common_shape, stretch, stretching
from compiler.frontend.onnx.folding import as_size, at_large_sizes
from compiler.frontend.onnx.node import Listed, Node
from compiler.frontend.onnx.registry import converts
from compiler.ir.dtypes import DType
from compiler.ir.index import Index, product
from compiler.ir.scalar import TRUE, Const, Expr, at_most, cast, checked, equal, index_value, same, select
from compiler.ir.shapes import Shape, shape_text
from compiler.ops import creation, layout, repetition
from compiler.ops.operands import dimension, dimensions
from compiler.ops.tensor import Tensor, compute


def chosen(values: Sequence[Expr], index: Index) -> Expr:
    found = values[-1]
    for position, value in reversed(list(enumerate(values[:-1]))):
        found = select(at_most(index, position), value, found)
    return found


def vector(values: Sequence[Expr], dtype: DType) -> Tensor:
    return compute((len(values),), lambda i: chosen(values, i[0])) if values else creation.zeros((0,), dtype)


def flags_of_axes(node: Node, axes: Listed, rank: int) -> list[Expr]:
    """For each dimension, whether one of the axes names it. They may come at run time, and are checked then."""
    named = places_of_axes(node, axes, rank)
    return [reduce(Expr.__or__, (equal(each, dim) for each in named), ~TRUE) for dim in range(rank)]


def places_of_axes(node: Node, axes: Listed, rank: int) -> list[Expr]:
    """The distinct dimensions that the axes name."""
    if (known := node.integers(axes)) is not None:
        return list(map(index_value, dimensions(known, rank)))
    given = [cast(each, DType.INT64) for each in node.elements(axes)]
    places = [select(axis < 0, axis + rank, axis) for axis in given]
    are_valid = TRUE
    for position, place in enumerate(places):
        are_valid &= reduce(
            Expr.__and__, (~equal(place, other) for other in places[:position]), (place >= 0) & (place < rank)
        )
    return [checked(place, are_valid, f"{node.location}: an axis is repeated or out of range") for place in places]


def by_dimension(node: Node, places: Sequence[Expr], values: Sequence[Expr], defaults: Sequence[Expr]) -> list[Expr]:
    """For each dimension, the value that is listed with it, or else its default."""
    found = list(defaults)
    for place, value in zip(places, values, strict=True):
        found = [select(node.fold(equal(place, dim)), value, other) for dim, other in enumerate(found)]
    return found


def without(node: Node, shape: Shape, dropped: Sequence[Expr], count: int) -> Shape:
    """The sizes that are left where `count` dimensions are flagged as dropped."""
    sizes = [index_value(1)] * (len(shape) - count)
    before = index_value(0)
    for size, is_dropped in zip(shape, dropped, strict=True):
        sizes = [select(~is_dropped & equal(before, at), index_value(size), each) for at, each in enumerate(sizes)]
        before += cast(~is_dropped, DType.INT64)
    return tuple(map(node.size, sizes))


def along_axis(
    node: Node, x: Tensor, axis: Listed, line_op: Callable[[Tensor, int], Tensor], trailing: int = 0
) -> Tensor:
    """An op along an axis that may come at run time. It may resize that, and the `trailing` axes besides."""
    if len(node.elements(axis)) != 1:
        raise UserError("the axis must be one number")
    (place,), leading = places_of_axes(node, axis, len(x.shape)), x.shape[: len(x.shape) - trailing]
    is_leading, message = node.fold(place < len(leading)) if trailing else TRUE, "the axis cannot be the last"
    if isinstance(place, Const):
        node.require(is_leading, message)
        return line_op(x, place.bits)
    place = checked(place, is_leading, f"{node.location}: {message}")
    around = (
        prod((select(is_part(dim), index_value(size), 1) for dim, size in enumerate(leading)), start=index_value(1))
        for is_part in (place.__gt__, partial(equal, place), place.__lt__)
    )
    lines = layout.reshape_exactly(x, (*map(node.size, around), *x.shape[len(leading) :]))
    result = line_op(lines, 1)
    if (new := result.shape[1]) != lines.shape[1]:
        sizes = by_dimension(node, [place], [index_value(new)], list(map(index_value, leading)))
        leading = tuple(map(node.size, sizes))
    return layout.reshape_exactly(result, leading + result.shape[3:])


@converts("Shape")
def _shape(node: Node, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    node.tracer.folder.learn_shape(x.shape)
    return vector([index_value(size) for size in x.shape[start:end]], DType.INT64)


@converts("Size")
def _size(node: Node, x: Tensor) -> Tensor:
    return creation.size(x)


@converts("Reshape")
def _reshape(node: Node, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    """Only a constant or a datum is taken for 0 or -1. An entry that is computed from sizes is itself a size."""
    entries = [_as_own_size(node, entry, x) for entry in node.elements(shape)]
    if not allowzero:
        entries[: len(x.shape)] = map(_or_copied, entries, x.shape)
    sizes = [as_size(entry) for entry in entries]
    if None in sizes:
        return layout.reshape_exactly(x, _measured_shape(node, x, entries))
    known = [size for size in sizes if size is not None]
    if known.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in known):
        raise UserError(f"{shape_text(known)} is no shape", "one size may be -1; the others must not be negative")
    if -1 in known:
        known[known.index(-1)] = x.size // (-product(known) or 1)
    return layout.reshape_exactly(x, tuple(known))


def _as_own_size(node: Node, entry: Expr, x: Tensor) -> Expr:
    """Exporters work a convolution's size out again, by a formula that differs only where the input is too small."""
    size = as_size(entry)
    if size is None or size in x.shape or isinstance(own := at_large_sizes(size), int) or own not in x.shape:
        return entry
    node.require(same(size, own), f"the size {size} must be the input's {own}", "pin the shapes, with --shape")
    return index_value(own)


def _or_copied(entry: Expr, size: Index) -> Expr:
    if (known := as_size(entry)) is None:
        return select(equal(entry, 0), index_value(size), entry)
    return index_value(size) if known == 0 else entry


def _measured_shape(node: Node, x: Tensor, entries: Sequence[Expr]) -> Shape:
    rest = index_value(x.size) / -reduce(Expr.__mul__, entries)
    sizes = [node.fold(select(equal(entry, -1), rest, entry)) for entry in entries]
    # Checked as it is measured, since the caller would otherwise allocate a result of any size that the data names.
    count = reduce(Expr.__mul__, (cast(size, DType.FLOAT64) for size in sizes))
    fits = equal(count, cast(index_value(x.size), DType.FLOAT64))
    message = f"{node.location}: the target shape does not fit the elements of {shape_text(x.shape)}"
    return tuple(node.size(checked(size, fits, message) if as_size(size) is None else size) for size in sizes)


@converts("Flatten")
def _flatten(node: Node, x: Tensor, *, axis: int = 1) -> Tensor:
    dim = axis if axis == len(x.shape) else dimension(axis, len(x.shape))
    return layout.reshape_exactly(x, (product(x.shape[:dim]), product(x.shape[dim:])))


@converts("Squeeze")
def _squeeze(node: Node, x: Tensor, axes: Listed | None = None) -> Tensor:
    if axes is None or not node.elements(axes):
        symbolic = [size for size in x.shape if not isinstance(size, int)]
        for size in symbolic:
            message = f"the size {size} must not be 1, since with no axes given the result's rank would depend on it"
            node.require(at_most(size, 0) | at_most(2, size), message)
        return layout.reshape_exactly(x, tuple(size for size in x.shape if size != 1))
    if (known := node.integers(axes)) is None:
        count = len(node.elements(axes))
        if count > len(x.shape):
            raise UserError(f"cannot drop {count} axes of {shape_text(x.shape)}")
        return layout.reshape_exactly(x, without(node, x.shape, flags_of_axes(node, axes, len(x.shape)), count))
    result = layout.squeeze(x, known)
    if len(result.shape) + len(known) != len(x.shape):
        raise UserError(f"cannot drop the axes {list(known)} of {shape_text(x.shape)}", "their sizes must be 1")
    return result


@converts("Unsqueeze")
def _unsqueeze(node: Node, x: Tensor, axes: Listed) -> Tensor:
    if (known := node.integers(axes)) is not None:
        return layout.expand_dims(x, known)
    sizes, before = [], index_value(0)
    for is_added in flags_of_axes(node, axes, len(x.shape) + len(node.elements(axes))):
        size = index_value(1)
        for dim, old in enumerate(x.shape):
            size = select(~is_added & equal(before, dim), index_value(old), size)
        sizes.append(node.size(size))
        before += cast(~is_added, DType.INT64)
    return layout.reshape_exactly(x, tuple(sizes))


@converts("Transpose")
def _transpose(node: Node, x: Tensor, *, perm: tuple[int, ...] | None = None) -> Tensor:
    return layout.permute_dims(x, perm)


@converts("Expand")
def _expand(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    wanted = node.sizes(shape)
    full = common_shape(x.shape, wanted)
    return layout.identity(layout.broadcast_to(stretch(x, full), full), stretching(wanted, full)[1])


@converts("Tile")
def _tile(node: Node, x: Tensor, repeats: Tensor) -> Tensor:
    if len(counts := node.sizes(repeats)) != len(x.shape):
        raise UserError(
            f"there are {len(counts)} repeats for the shape {shape_text(x.shape)}", "give one for each axis"
        )
    return repetition.tile(x, counts)
