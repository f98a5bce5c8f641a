"""Conditions on sizes: the comparisons and the logic that give them, and the sizes that they choose between."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from compiler.errors import UserError
from compiler.ir.dtypes import DType
from compiler.ir.index import Index, Symbolic, maximum, minimum
from compiler.ir.scalar import Apply, Const, Expr, Nonnegative, at_most, below, const, same

_LONGEST_CONDITION = 8192

_ON_NUMBERS: dict[type[ast.AST], Callable[[Any, Any], bool]] = {
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}  # fmt: skip
_ON_SIZES: dict[type[ast.AST], Callable[[Any, Any], Expr]] = {
    ast.Lt: below,
    ast.LtE: at_most,
    ast.Gt: lambda left, right: below(right, left),
    ast.GtE: lambda left, right: at_most(right, left),
    ast.Eq: same,
    ast.NotEq: lambda left, right: ~same(left, right),
}
_ON_CONDITIONS: dict[type[ast.AST], Callable[..., Expr]] = {
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Not: operator.invert,
}


def condition(op: type[ast.AST], *operands: Any) -> Expr | bool | None:
    """The result of a comparison or of logic, as a bool if it is decided. None if the operator is neither."""
    if op in _ON_NUMBERS and all(isinstance(operand, int | float) for operand in operands):
        return _ON_NUMBERS[op](*operands)
    if op in _ON_SIZES and all(isinstance(operand, int | Symbolic) for operand in operands):
        result = _ON_SIZES[op](*operands)
    elif op in _ON_CONDITIONS and all(isinstance(operand, bool | Expr) for operand in operands):
        result = _ON_CONDITIONS[op](*(const(each, DType.BOOL) if isinstance(each, bool) else each for each in operands))
    else:
        return None
    if len(repr(result)) > _LONGEST_CONDITION:
        raise UserError("this condition is too complicated", "pass it as a parameter instead")
    return bool(result.bits) if isinstance(result, Const) else result


def chosen_size(holds: Expr, if_true: Index, if_false: Index) -> Index:
    """The choice as one size, in normal form. `holds` is made of comparisons between sizes."""
    return if_false + _indicator(holds) * (if_true - if_false)


def _indicator(holds: Expr) -> Index:
    """1 where the condition holds, and 0 elsewhere."""
    match holds:
        case Nonnegative(index=index):
            return minimum(maximum(index + 1, 0), 1)
        case Apply(primitive="not", operands=(operand,)):
            return 1 - _indicator(operand)
        case Apply(primitive="and" | "or" as connective, operands=(left, right)):
            return (minimum if connective == "and" else maximum)(_indicator(left), _indicator(right))
    raise UserError("a size can depend only on comparisons between sizes", "choose between tensors with R.where")
