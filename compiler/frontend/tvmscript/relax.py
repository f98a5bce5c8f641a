"""Reads the body of a Relax function into the graph IR."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from api_schemas.mesh import Mesh
from compiler.errors import UserError
from compiler.frontend.builder import FunctionBuilder
from compiler.frontend.tvmscript.arguments import read_arguments
from compiler.frontend.tvmscript.evaluator import Evaluator
from compiler.frontend.tvmscript.matching import mismatch, paired_sizes, stated_placements
from compiler.frontend.tvmscript.relax_builtins import RELAX, as_type
from compiler.frontend.tvmscript.symbols import FunctionReader
from compiler.frontend.tvmscript.tir import KERNEL_CALLS
from compiler.frontend.tvmscript.topi import TOPI
from compiler.frontend.tvmscript.values import POISON, Dotted, Helper, ShapeValue, SymbolName, TensorType, is_poisoned
from compiler.ir.scalar import Buffer
from compiler.ops import OPS

_OVERLOADS: dict[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide", ast.FloorDiv: "floor_divide",
    ast.Mod: "mod", ast.Pow: "power", ast.MatMult: "matmul", ast.USub: "negative", ast.Lt: "less",
    ast.LtE: "less_equal", ast.Gt: "greater", ast.GtE: "greater_equal", ast.Eq: "equal", ast.NotEq: "not_equal",
    ast.BitAnd: "bitwise_and", ast.BitOr: "bitwise_or", ast.BitXor: "bitwise_xor", ast.Invert: "bitwise_not",
    ast.LShift: "left_shift", ast.RShift: "right_shift",
}  # fmt: skip


class RelaxReader(FunctionReader):
    builtins = RELAX | KERNEL_CALLS | TOPI

    def __init__(self, outer: Evaluator, meshes: Sequence[Mesh], builder: FunctionBuilder) -> None:
        super().__init__(outer.source, outer.report, outer.scope)
        self.meshes = meshes
        self.builder = builder
        self.attributes: dict[str, object] = {}

    def read_body(self, function: ast.FunctionDef, body: Sequence[ast.stmt]) -> object:
        """The value that the function returns."""
        if not body or not isinstance(last := body[-1], ast.Return) or last.value is None:
            self._read_block(body)
            with self.at(body[-1] if body else function):
                raise UserError(f"{function.name} must end by returning a value", "add a line like `return y`")
            return POISON
        self._read_block(body[:-1])
        result = self.evaluate(last.value)
        self._check_annotation(function.returns, result)
        return result

    def _read_block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            with self.at(statement):
                self._read_statement(statement)

    def _read_statement(self, statement: ast.stmt) -> None:
        match statement:
            case _ if names := self.declared_by(statement):
                self.scope.update({name: SymbolName(name) for name in names})
            case ast.Assign(targets=targets, value=expression):
                value = self.evaluate(expression)
                for target in targets:
                    self.assign(target, value)
            case ast.AnnAssign(target=target, annotation=annotation, value=ast.expr() as expression):
                value = self.evaluate(expression)
                self._check_annotation(annotation, value)
                self.assign(target, value)
            case ast.Expr(value=expression):
                self.evaluate(expression)
            case ast.With(items=[ast.withitem(ast.Call(func=opener, args=[]), None)], body=body) if self.evaluate(
                opener
            ) == Dotted("R.dataflow"):
                self._read_block(body)
            case ast.FunctionDef(name=name, decorator_list=[]):
                self.scope[name] = Helper(statement, self.scope)
            case ast.Pass():
                pass
            case _:
                for node in ast.walk(statement):
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                        self.scope[node.id] = POISON
                raise UserError(
                    f"this kind of statement ({type(statement).__name__}) is not supported here",
                    "a Relax function holds assignments and `with R.dataflow():` blocks, and ends with one `return`",
                )

    def _check_annotation(self, annotation: ast.expr | None, value: object) -> None:
        """The inferred type wins. All that an annotation adds is a placement."""
        if annotation is None or is_poisoned((stated := self.evaluate(annotation), value)):
            return
        with self.at(annotation):
            declared = as_type(stated)
            try:
                if any(size != actual for size, actual in paired_sizes(declared, value)):
                    raise mismatch(declared, value)
            except UserError as error:
                self.report.warn(UserError(error.message, "the inferred type is used", self.location))
            else:
                for buffer, placement in stated_placements(declared, value):
                    self.builder.place(buffer, placement)

    def assign(self, target: ast.expr, value: object) -> None:
        super().assign(target, value)
        if isinstance(target, ast.Name):
            self.builder.label(target.id, value)

    def member(self, owner: object, name: str) -> object:
        match owner, name:
            case Buffer() | TensorType(), "shape" if owner.shape is not None and None not in owner.shape:
                return ShapeValue(tuple(map(self.size, owner.shape)))
            case Buffer() | TensorType(), "dtype":
                return owner.dtype
            case Buffer(), "ndim":
                return len(owner.shape)
            case Buffer(), "ty" | "struct_info":
                return TensorType(owner.shape, owner.dtype)
            case Buffer(), "astype":
                return partial(self._call_method, name, owner)
        return super().member(owner, name)

    def operate(self, op: type[ast.AST], *operands: object) -> object:
        if op in _OVERLOADS and any(isinstance(operand, Buffer) for operand in operands):
            return self.call_op(_OVERLOADS[op], operands, {})
        return super().operate(op, *operands)

    def resolve(self, callee: object) -> Callable[[Sequence[object], Mapping[str, object]], object]:
        if isinstance(callee, Dotted) and callee.path.startswith("R.") and callee.path[2:] in OPS:
            return partial(self.call_op, callee.path[2:])
        return callee if isinstance(callee, partial) else super().resolve(callee)

    def callable_names(self) -> Iterable[str]:
        return [*self.builtins, *(f"R.{name}" for name in OPS)]

    def call_op(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        arguments = read_arguments(f"R.{name}", OPS[name], args, kwargs).arguments
        try:
            return self.builder.apply(name, OPS[name], arguments, self.location)
        except UserError as error:
            raise UserError(f"R.{name}: {error.message}", error.hint or f"check the arguments of R.{name}") from None

    def _call_method(self, name: str, owner: Buffer, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return self.call_op(name, (owner, *args), kwargs)
