"""Builtins that only spell a number. They mean the same anywhere outside a kernel."""

from collections.abc import Callable

from compiler.errors import UserError
from compiler.frontend.tvmscript.evaluator import Builtins, Evaluator
from compiler.ir import index
from compiler.ir.dtypes import DType
from compiler.ir.index import Symbolic

LITERALS = Builtins()

Size = int | Symbolic


@LITERALS.define("float")
def read_float(_: Evaluator, value: float | str) -> float:
    try:
        return float(value)
    except ValueError:
        raise UserError(f"{value!r} is no number", 'the special ones are "inf", "-inf" and "nan"') from None


def _typed_number(dtype: DType) -> Callable[..., object]:
    def integer(_: Evaluator, value: Size) -> Size:
        return value

    def boolean(_: Evaluator, value: bool) -> bool:
        return value

    return read_float if dtype.is_float else integer if dtype.is_integer else boolean


LITERALS.update({f"T.{dtype}": _typed_number(dtype) for dtype in DType})


@LITERALS.define("T.IntImm")
def _int_imm(_: Evaluator, dtype: DType, value: int) -> int:
    return value


@LITERALS.define("T.FloatImm")
def _float_imm(evaluator: Evaluator, dtype: DType, value: float | str) -> float:
    return read_float(evaluator, value)


@LITERALS.define("T.min")
def _minimum(_: Evaluator, a: Size, b: Size) -> Size:
    return index.minimum(a, b)


@LITERALS.define("T.max")
def _maximum(_: Evaluator, a: Size, b: Size) -> Size:
    return index.maximum(a, b)


@LITERALS.define("T.ceildiv")
def _ceil_div(_: Evaluator, a: Size, b: Size) -> Size:
    if b == 0:
        raise UserError("division by zero", "check the divisor")
    return -(-a // b)
