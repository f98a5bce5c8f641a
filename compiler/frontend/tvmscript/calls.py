"""Bounds the inlining of calls between Relax functions, and finds the functions that exist only to be called."""

import ast
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from compiler.errors import UserError

MAX_CALL_DEPTH = 32
MAX_INLINED_NODES = 1_000_000
"""Calls that nest multiply, so a few lines could describe more ops than any memory holds."""

_FRAGMENT_ATTRIBUTES = {"Primitive", "Composite", "Codegen"}


class CallStack:
    """The functions that are being inlined. One serves a whole module."""

    def __init__(self) -> None:
        self._active: list[ast.FunctionDef] = []
        self._nodes_left = MAX_INLINED_NODES

    @property
    def prefix(self) -> str:
        """What sets the names of the innermost function apart from its callers'."""
        return "".join(f"{tree.name}." for tree in self._active)

    @contextmanager
    def entering(self, tree: ast.FunctionDef) -> Iterator[None]:
        if tree in self._active:
            cycle = " -> ".join(each.name for each in (*self._active[self._active.index(tree) :], tree))
            raise UserError(f"recursion is not supported: {cycle}", "calls are inlined, so write the repeats out")
        if len(self._active) >= MAX_CALL_DEPTH:
            raise UserError(f"calls nest more than {MAX_CALL_DEPTH} deep", "merge some of the functions")
        if self._nodes_left < 0:
            raise UserError("the module is too large once its calls are inlined", "compile it in parts")
        self._nodes_left -= sum(1 for _ in ast.walk(tree))
        self._active.append(tree)
        try:
            yield
        finally:
            self._active.pop()


def fragments(trees: Iterable[ast.FunctionDef]) -> set[str]:
    """The names of the functions that one of TVM's passes cut out of their callers. They are no entry points."""
    marked, mentioned = set(), set()
    for tree in trees:
        for statement in tree.body:
            match statement:
                case ast.Expr(ast.Call(func=ast.Attribute(attr="func_attr"), args=[ast.Dict(keys=keys)])):
                    if any(isinstance(key, ast.Constant) and key.value in _FRAGMENT_ATTRIBUTES for key in keys):
                        marked.add(tree.name)
        callees = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
        mentioned.update({getattr(each, "attr", None) or getattr(each, "id", None) for each in callees} - {tree.name})
    return marked & mentioned
