"""Ops that read a tensor's shape, or give it another."""

from collections.abc import Sequence
from functools import reduce

from compiler.errors import UserError
from compiler.frontend.onnx.axes import flags_of_axes, without
from compiler.frontend.onnx.broadcasting import common_shape, stretch, stretching
from compiler.frontend.onnx.folding import as_size, at_large_sizes
from compiler.frontend.onnx.node import Listed, Node
from compiler.frontend.onnx.registry import converts
from compiler.ir.dtypes import DType
from compiler.ir.index import Index, product
from compiler.ir.scalar import Expr, at_most, cast, checked, equal, index_value, same, select
from compiler.ir.shapes import Shape, shape_text
from compiler.ops import creation, layout, repetition
from compiler.ops.operands import dimension
from compiler.ops.tensor import Tensor, compute


def chosen(values: Sequence[Expr], index: Index) -> Expr:
    found = values[-1]
    for position, value in reversed(list(enumerate(values[:-1]))):
        found = select(at_most(index, position), value, found)
    return found


def vector(values: Sequence[Expr], dtype: DType) -> Tensor:
    return compute((len(values),), lambda i: chosen(values, i[0])) if values else creation.zeros((0,), dtype)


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
