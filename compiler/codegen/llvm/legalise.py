"""Spells the primitives that have no instruction in terms of those that do."""

import math

from compiler.codegen.llvm import halves
from compiler.codegen.llvm.approximations import APPROXIMATIONS
from compiler.ir.dtypes import DType
from compiler.ir.scalar import Apply, Const, Expr, apply, cast, is_nan, select, widen
from compiler.machine import Machine

_F32 = DType.FLOAT32


def legalise(node: Apply, machine: Machine) -> Expr | None:
    """An equal expression that is a step nearer to instructions, or None if the node has its own."""
    name, x = node.primitive, node.operands[0]
    if name == "bitcast":
        return None
    if name == "cast":
        return _cast(x, node.dtype, machine)
    if x.dtype.is_half:
        return cast(apply(name, *map(widen, node.operands)), node.dtype)
    if x.dtype is _F32 and name in APPROXIMATIONS:
        return APPROXIMATIONS[name](x)
    match name, node.operands:
        case "pow", (_, Const(value=2)):
            return x * x
        case "pow", (_, Const(value=3)):
            return x * x * x
        case (("min" | "max"), (_, y)) if x.dtype.is_float:
            # This order of operands is the one that x86 does in one instruction, and it passes a NaN in `x` on.
            extreme = select(y < x if name == "min" else x < y, y, x)
            return extreme if isinstance(y, Const) and not math.isnan(y.value) else select(is_nan(y), y, extreme)
    return None


def _cast(x: Expr, target: DType, machine: Machine) -> Expr | None:
    source = x.dtype
    if target is DType.BOOL:
        return apply("ne", x, 0)
    if source.is_half:
        if target is not _F32:
            return cast(widen(x), target)
        if source is DType.BFLOAT16:
            return halves.widen_bfloat16(x)
        return None if machine.converts_float16 else halves.widen_float16(x)
    if target.is_half:
        if source is DType.FLOAT64:
            return cast(halves.narrow_to_odd(x), target)
        if source is not _F32:
            return cast(cast(x, DType.FLOAT64 if source.bits > 16 and target is DType.BFLOAT16 else _F32), target)
        if target is DType.BFLOAT16:
            return halves.narrow_to_bfloat16(x)
        return None if machine.converts_float16 else halves.narrow_to_float16(x)
    if source.is_float and target.is_integer and (target.bits < 32 or target is DType.UINT32):
        # Through a wider integer, so that a value out of range wraps, as it does in NumPy.
        return cast(cast(x, DType.INT32 if target.bits < 32 else DType.INT64), target)
    return None
