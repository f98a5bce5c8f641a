"""The packed functions that a module may call. Each stands for an op or a step of ours; none is ever loaded."""

from collections.abc import Mapping, Sequence

from compiler.errors import UserError, suggestion
from compiler.frontend.tvmscript.arguments import read_arguments
from compiler.frontend.tvmscript.evaluator import Builtins
from compiler.frontend.tvmscript.relax_builtins import Context, as_type
from compiler.frontend.tvmscript.values import AnyType, TensorType, TupleType, Type
from compiler.ir.scalar import Buffer

PACKED_CALLS = Builtins()

_FUNCTIONS = Builtins()
"""Each takes the reader, the type that the call states for its result, and then the call's arguments."""


@PACKED_CALLS.define("R.call_packed", "R.call_pure_packed")
def _call_packed(context: Context, func: str, *args: object, **keywords: object) -> object:
    return _call(context, func, args, _stated_type(keywords, "ty_args", "sinfo_args"))


@PACKED_CALLS.define("R.call_dps_packed")
def _call_dps_packed(
    context: Context, func: str, args: tuple[object, ...], out_ty: object = None, **keywords: object
) -> object:
    return _call(context, func, args, _stated_type({"out_ty": out_ty, **keywords}, "out_ty", "out_sinfo"))


def _stated_type(keywords: Mapping[str, object], *spellings: str) -> Type:
    for keyword in keywords:
        if keyword not in spellings:
            raise UserError(f"unexpected keyword argument {keyword!r}", f"state the result's type with {spellings[0]}")
    stated = next((value for value in keywords.values() if value is not None), ())
    types = tuple(map(as_type, stated if isinstance(stated, tuple) else (stated,)))
    return TupleType(types) if len(types) > 1 else types[0] if types else AnyType()


def _call(context: Context, name: str, args: Sequence[object], stated: Type) -> object:
    if name not in _FUNCTIONS:
        hint = suggestion(name, _FUNCTIONS) or "an artifact calls no outside code: write it with ops, or as a prim_func"
        raise UserError(f"the packed function {name!r} is not supported", hint)
    function = _FUNCTIONS[name]
    result = function(context, stated, *read_arguments(name, function, args, {}, skipped=2).args)
    context.check_type(stated, result)
    return result


@_FUNCTIONS.define("tvm.contrib.thrust.sum_scan")
def _sum_scan(context: Context, stated: Type, data: Buffer, exclusive: bool = False) -> object:
    """Along the last axis."""
    dtype = stated.dtype if isinstance(stated, TensorType) else None
    return context.call_op("cumsum", (data,), {"axis": -1, "dtype": dtype, "exclusive": exclusive})


@_FUNCTIONS.define("cutlass.ft_preprocess_weight")
def _preprocess_weight(_: Context, stated: Type, weight: Buffer, architecture: int, is_int4: bool) -> Buffer:
    """Only CUTLASS's own kernels undo its reordering, and the module's decode is what we run."""
    return weight
