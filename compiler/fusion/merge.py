"""Turns a group into one stage."""

from compiler.fusion.groups import Group
from compiler.ir.axes import split_axes
from compiler.ir.node import Node, rewrite, substitute
from compiler.ir.scalar import Const, Expr, Load
from compiler.ir.stages import Stage


def merge(group: Group) -> Stage:
    """The root's axes are split until each reduction depends on whole axes, so that it is computed once a row."""
    producers = {output: stage for stage in group.inlined for output in stage.outputs}
    inlined: dict[Load, Expr] = {}

    def inline(node: Node) -> Expr | None:
        if not isinstance(node, Load) or node.buffer not in producers:
            return None
        if node not in inlined:
            stage = producers[node.buffer]
            value = stage.values[stage.outputs.index(node.buffer)]
            inlined[node] = rewrite(substitute(value, dict(zip(stage.axes, node.indices, strict=True))), inline)
        return inlined[node]

    root = group.root
    axes, finer = split_axes(root.axes, group.row)
    values = rewrite(root.values, inline)
    working = (*(stage for stage in reversed(group.inlined) if not _is_literal(stage)), root)
    origins = dict.fromkeys(origin for stage in working for origin in stage.origins)
    return Stage(tuple(origins), root.outputs, axes, values if axes == root.axes else substitute(values, finer))


def _is_literal(stage: Stage) -> bool:
    """Equal literals are one stage, so its origin would point far from most of the kernels that use it."""
    return stage.outputs[0].size == 1 and all(isinstance(value, Const) for value in stage.values)
