"""TIR `prim_func`s."""

from api_schemas.options import CompileOptions
from compiler.errors import UserError
from compiler.frontend.builder import FunctionBuilder
from compiler.frontend.tvmscript.evaluator import Builtins, Evaluator
from compiler.frontend.tvmscript.values import FunctionValue
from compiler.ir.graph import Function

KERNEL_CALLS = Builtins()


def read_kernel_entry(
    outer: Evaluator, function: FunctionValue, builder: FunctionBuilder, options: CompileOptions
) -> Function | None:
    """A public `prim_func` as a function, or None if a fault was reported."""
    with outer.at(function.tree):
        raise UserError("@T.prim_func is not supported", "write the function in Relax")
    return None
