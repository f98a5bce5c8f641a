"""Turns a group into one stage."""

from compiler.fusion.groups import Group
from compiler.ir.axes import split_axes
from compiler.ir.node import Node, rewrite, substitute
from compiler.ir.scalar import Expr, Load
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
    origins = dict.fromkeys(origin for stage in (*reversed(group.inlined), root) for origin in stage.origins)
    return Stage(tuple(origins), root.outputs, axes, values if axes == root.axes else substitute(values, finer))
