"""What a Relax function may call besides ops: types, constants and annotations."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from api_schemas.mesh import Mesh
from compiler.errors import Location, UserError
from compiler.frontend.builder import MAX_RANK, FunctionBuilder
from compiler.frontend.tvmscript.evaluator import Builtins
from compiler.frontend.tvmscript.literals import LITERALS, Size
from compiler.frontend.tvmscript.values import (
    AnyType,
    Dotted,
    ShapeType,
    ShapeValue,
    TensorType,
    TupleType,
    Type,
    describe,
)
from compiler.ir.dtypes import DType
from compiler.ir.index import Index
from compiler.ir.placement import Placement
from compiler.ir.scalar import Buffer
from compiler.ir.shapes import Shape

RELAX = Builtins(LITERALS)

Sizes = tuple[Size | str, ...]


class Context(Protocol):
    """What the builtins need of the function that is being read."""

    builder: FunctionBuilder
    meshes: Sequence[Mesh]
    attributes: dict[str, object]

    @property
    def location(self) -> Location | None: ...

    def size(self, value: object) -> Index: ...


def as_type(value: object) -> Type:
    """A type may be written without a call, as in `x: R.Tensor`."""
    match value:
        case TensorType() | ShapeType() | TupleType() | AnyType():
            return value
        case Dotted("R.Tensor"):
            return TensorType(None, None)
        case Dotted("R.Shape"):
            return ShapeType(None)
        case Dotted("R.Tuple"):
            return TupleType(())
        case Dotted("R.Object" | "R.Any"):
            return AnyType()
    raise UserError(f"{describe(value)} is no type", 'write one like R.Tensor(("n", 16), "float32")')


def _sizes(context: Context, sizes: Sizes | None, ndim: int) -> tuple[Size | None, ...] | None:
    if sizes is None and ndim > MAX_RANK:
        raise UserError(f"a tensor has at most {MAX_RANK} dimensions, not {ndim}", "merge some with R.reshape")
    if sizes is None:
        return (None,) * ndim if ndim >= 0 else None
    if ndim not in (-1, len(sizes)):
        raise UserError(f"ndim is {ndim}, but the shape has {len(sizes)} sizes", "leave ndim out")
    return tuple(map(context.size, sizes))


@RELAX.define("R.Tensor")
def _tensor_type(
    context: Context, shape: Sizes | None = None, dtype: DType | None = None, vdevice: str | None = None, ndim: int = -1
) -> TensorType:
    if dtype is None and shape is not None and len(shape) == 1 and shape[0] in tuple(DType):
        return TensorType(_sizes(context, None, ndim), DType(str(shape[0])))
    return TensorType(_sizes(context, shape, ndim), dtype)


@RELAX.define("R.DTensor")
def _placed_tensor_type(context: Context, shape: Sizes, dtype: DType, device_mesh: str, placement: str) -> TensorType:
    placed = Placement.parse(f"{device_mesh}:{placement}", context.meshes, len(shape))
    return dataclasses.replace(_tensor_type(context, shape, dtype), placement=placed)


@RELAX.define("R.Shape")
def _shape_type(context: Context, values: Sizes | None = None, ndim: int = -1) -> ShapeType:
    return ShapeType(_sizes(context, values, ndim))


@RELAX.define("R.Tuple")
def _tuple_type(_: Context, *fields: object) -> TupleType:
    listed = fields[0] if len(fields) == 1 and isinstance(fields[0], tuple) else fields
    return TupleType(tuple(map(as_type, listed)))


@RELAX.define("R.Object", "R.Any")
def _any_type(_: Context) -> AnyType:
    return AnyType()


@RELAX.define("R.shape", "R.ShapeExpr")
def _shape(_: Context, values: Shape) -> ShapeValue:
    return ShapeValue(values)


@RELAX.define("R.shape_of")
def _shape_of(_: Context, expr: Buffer) -> ShapeValue:
    return ShapeValue(expr.shape)


@RELAX.define("R.tuple")
def _tuple(_: Context, *fields: object) -> tuple[object, ...]:
    return fields


@RELAX.define("R.prim_value", "R.str", "R.dtype")
def _plain_value(_: Context, value: Size | float | str) -> object:
    return value


@RELAX.define("R.const")
def _constant(context: Context, value: object, dtype: DType | None = None) -> Buffer:
    """Without a dtype, Python's numbers become float32, int32 or bool."""
    try:
        array = np.array(value) if isinstance(value, int | float | tuple) else None
    except (ValueError, OverflowError):
        array = None
    if array is None or array.dtype.kind not in "biuf":
        raise UserError(f"{describe(value)} is no constant", "write a number, or nested lists of equal lengths")
    dtype = dtype or {"b": DType.BOOL, "f": DType.FLOAT32}.get(array.dtype.kind, DType.INT32)
    if (
        dtype.is_integer
        and array.size
        and not dtype.lowest <= array.min().item() <= array.max().item() <= dtype.highest
    ):
        raise UserError(f"the constant does not fit in {dtype}", "choose a wider dtype")
    with np.errstate(over="ignore"):
        return context.builder.constant(array.astype(dtype.numpy), context.location)


@RELAX.define("R.dist.const")
def _placed_constant(context: Context, value: object, struct_info: TensorType) -> Buffer:
    return _constant(context, value, struct_info.dtype)


@RELAX.define("R.dist.annotate_sharding", "R.dist.redistribute")
def _annotate_sharding(context: Context, input: Buffer, device_mesh: str, placement: str) -> Buffer:
    placed = Placement.parse(f"{device_mesh}:{placement}", context.meshes, len(input.shape))
    return context.builder.annotate(input, placed, context.location)


@RELAX.define("R.func_attr")
def _function_attributes(context: Context, attrs: dict[str, object]) -> None:
    context.attributes.update(attrs)


@RELAX.define("R.output")
def _dataflow_outputs(_: Context, *values: object) -> None:
    """Every name of a dataflow block stays visible after it, so there is nothing to do."""
