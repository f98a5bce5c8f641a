"""Ops that compute each element from the corresponding elements of their operands."""

import operator
from collections.abc import Callable
from functools import partial

from compiler.errors import UserError
from compiler.ir import arithmetic
from compiler.ir.dtypes import DType
from compiler.ir.scalar import Expr, apply, cast, equal, is_nan, select
from compiler.ops.operands import bits_dtype, common_dtype, float_dtype, number_dtype
from compiler.ops.registry import op
from compiler.ops.tensor import Tensor, pointwise

DTypeRule = Callable[..., DType]


def unary(name: str, accepts: DTypeRule, element: Callable[[Expr], Expr]) -> None:
    @op(name)
    def body(x: Tensor) -> Tensor:
        accepts(x)
        return pointwise(element, x)


def binary(name: str, accepts: DTypeRule, element: Callable[[Expr, Expr], Expr]) -> None:
    @op(name)
    def body(x1: Tensor, x2: Tensor) -> Tensor:
        accepts(x1, x2)
        return pointwise(element, x1, x2)


def _truth(x: Expr) -> Expr:
    return cast(x, DType.BOOL)


def _rounding(primitive: str, x: Expr) -> Expr:
    return apply(primitive, x) if x.dtype.is_float else x


for _name in ("exp", "log", "sqrt", "erf", "sin", "cos", "tan", "asin", "acos", "atan"):
    unary(_name, float_dtype, partial(apply, _name))
for _name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"):
    unary(_name, float_dtype, partial(apply, _name))
for _name in ("floor", "ceil", "round", "trunc"):
    unary(_name, number_dtype, partial(_rounding, _name))

unary("abs", number_dtype, abs)
unary("negative", number_dtype, operator.neg)
unary("square", number_dtype, lambda x: x * x)
unary("sign", number_dtype, arithmetic.sign)
unary("rsqrt", float_dtype, arithmetic.rsqrt)
unary("sigmoid", float_dtype, arithmetic.sigmoid)
unary("isnan", float_dtype, is_nan)
unary("isinf", float_dtype, arithmetic.is_infinite)
unary("isfinite", float_dtype, arithmetic.is_finite)
unary("bitwise_not", bits_dtype, operator.invert)
unary("logical_not", common_dtype, lambda x: ~_truth(x))

binary("add", number_dtype, operator.add)
binary("subtract", number_dtype, operator.sub)
binary("multiply", number_dtype, operator.mul)
binary("divide", number_dtype, operator.truediv)
binary("floor_divide", number_dtype, arithmetic.floor_divide)
binary("mod", number_dtype, partial(apply, "rem"))
binary("floor_mod", number_dtype, arithmetic.floor_mod)
binary("power", float_dtype, partial(apply, "pow"))
binary("atan2", float_dtype, partial(apply, "atan2"))
binary("minimum", common_dtype, partial(apply, "min"))
binary("maximum", common_dtype, partial(apply, "max"))

binary("equal", common_dtype, equal)
binary("not_equal", common_dtype, partial(apply, "ne"))
binary("less", common_dtype, operator.lt)
binary("less_equal", common_dtype, operator.le)
binary("greater", common_dtype, operator.gt)
binary("greater_equal", common_dtype, operator.ge)

binary("logical_and", common_dtype, lambda x, y: _truth(x) & _truth(y))
binary("logical_or", common_dtype, lambda x, y: _truth(x) | _truth(y))
binary("logical_xor", common_dtype, lambda x, y: _truth(x) ^ _truth(y))
binary("bitwise_and", bits_dtype, operator.and_)
binary("bitwise_or", bits_dtype, operator.or_)
binary("bitwise_xor", bits_dtype, operator.xor)
binary("left_shift", bits_dtype, operator.lshift)
binary("right_shift", bits_dtype, operator.rshift)


@op("astype")
def astype(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else pointwise(lambda value: cast(value, dtype), x)


@op("where")
def where(condition: Tensor, x1: Tensor, x2: Tensor) -> Tensor:
    if condition.dtype is not DType.BOOL:
        raise UserError(f"the condition must be bool, not {condition.dtype}", "compare it with something first")
    common_dtype(x1, x2)
    return pointwise(select, condition, x1, x2)


@op("ewise_fma")
def ewise_fma(x1: Tensor, x2: Tensor, x3: Tensor) -> Tensor:
    number_dtype(x1, x2, x3)
    return pointwise(lambda a, b, c: a * b + c, x1, x2, x3)


@op("clip")
def clip(x: Tensor, min: float, max: float) -> Tensor:
    dtype = number_dtype(x)
    low, high = (sorted((dtype.lowest, bound, dtype.highest))[1] for bound in (min, max))
    return pointwise(lambda value: arithmetic.clamp(value, low, high), x)
