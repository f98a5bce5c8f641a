"""What the CPU rules ask about a stage."""

from compiler.ir.dtypes import DType
from compiler.ir.index import Axis, Index, total
from compiler.ir.node import Node, find, substitute, walk
from compiler.ir.reductions import Reduction
from compiler.ir.scalar import Apply, Expr, Load, is_costly
from compiler.ir.shapes import estimate, stride, volume
from compiler.ir.stages import Stage
from compiler.machine import Machine

_COSTLY = 16


def width_for(stage: Stage, machine: Machine) -> int:
    has_doubles = any(node.dtype is DType.FLOAT64 for node in find(stage.values, Expr))
    return machine.lanes(DType.FLOAT64 if has_doubles else DType.FLOAT32)


def row_axes(stage: Stage) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    """The axes that some reduction depends on, and the others."""
    rows = tuple(axis for axis in stage.axes if any(axis in reduction.free for reduction in stage.reductions))
    return rows, tuple(axis for axis in stage.axes if axis not in rows)


def dense_row_axis(stage: Stage, width: int) -> Axis | None:
    """The innermost axis along which neighbouring results of the reductions read neighbouring elements."""
    return next((axis for axis in reversed(row_axes(stage)[0]) if reads_densely(stage.reductions, axis, width)), None)


def work(root: object) -> Index:
    """Roughly how many simple operations one evaluation takes."""
    return total(_own_work(node) for node in walk(root, lambda node: not isinstance(node, Reduction)))


def _own_work(node: Node) -> Index:
    if isinstance(node, Reduction):
        return volume(node.axes) * (work(node.elements) + 1)
    return _COSTLY if is_costly(node) else int(isinstance(node, Apply | Load))


def is_dense(load: Load, axis: Axis, width: int) -> bool:
    """Whether a vector along the axis reads elements that lie close together, and not all the same one."""
    if (step := stride(load.offset, axis)) is None:
        lane = Axis("lane", width)
        offset = substitute(load.offset, {axis: Axis("vector", axis.extent) * width + lane})
        steps = [substitute(offset, {lane: number}) - substitute(offset, {lane: 0}) for number in (1, width - 1)]
        return all(isinstance(each, int) and abs(each) < 2 * width for each in steps)
    return step in (-2, -1, 1, 2)


def reads_densely(root: object, axis: Axis, width: int) -> bool:
    """Whether the largest buffer that is read along the axis is read densely."""
    loads = [load for load in find(root, Load) if axis in load.free]
    return not loads or is_dense(max(loads, key=lambda load: estimate(load.buffer.bytes)), axis, width)
