"""Compares values with the types that a module states for them."""

from collections.abc import Iterator

from compiler.errors import UserError
from compiler.frontend.tvmscript.values import AnyType, ShapeType, ShapeValue, TensorType, TupleType, Type, describe
from compiler.ir.index import Index
from compiler.ir.placement import Placement
from compiler.ir.scalar import Buffer


def paired_sizes(declared: Type, value: object) -> Iterator[tuple[Index, Index]]:
    """Each size that the type states, with the value's own. Raises if they differ in anything but sizes."""
    match declared, value:
        case AnyType(), _:
            return
        case TupleType(fields=fields), tuple(items) if len(fields) == len(items):
            for field, item in zip(fields, items, strict=True):
                yield from paired_sizes(field, item)
            return
        case (TensorType(shape=stated), Buffer(shape=sizes)) | (ShapeType(shape=stated), ShapeValue(sizes=sizes)):
            same_dtype = getattr(declared, "dtype", None) in (None, getattr(value, "dtype", None))
            if same_dtype and (stated is None or len(stated) == len(sizes)):
                yield from (
                    (size, actual) for size, actual in zip(stated or (), sizes, strict=False) if size is not None
                )
                return
    raise mismatch(declared, value)


def mismatch(declared: Type, value: object) -> UserError:
    return UserError(f"{describe(declared)} is stated for {describe(value)}", "correct the type, or the value")


def stated_placements(declared: Type, value: object) -> Iterator[tuple[Buffer, Placement]]:
    """The placements that `R.DTensor` types give to a value that matches them."""
    if isinstance(declared, TupleType) and isinstance(value, tuple):
        for field, item in zip(declared.fields, value, strict=True):
            yield from stated_placements(field, item)
    elif isinstance(declared, TensorType) and declared.placement and isinstance(value, Buffer):
        yield value, declared.placement
