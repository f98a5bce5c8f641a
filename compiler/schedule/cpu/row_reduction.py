"""Reductions along contiguous rows, and whatever is computed from them: softmax, the norms, sums, dot products.

A thread takes a row at a time and passes over it once for each reduction, and once for the output, while it stays in
the cache. A costly value that two passes need, such as softmax's exponentials, is computed by the first and kept.
"""

from collections.abc import Iterator, Sequence

from compiler.ir.arithmetic import decay
from compiler.ir.index import Axis, ceil_div, product
from compiler.ir.loops import Shuffle
from compiler.ir.node import Node, find, rewrite, substitute, walk
from compiler.ir.reductions import Reduced, Reducer, Reduction
from compiler.ir.scalar import TRUE, Apply, Buffer, Expr, Load, Lookup, is_costly
from compiler.ir.shapes import estimate, extents, point, position, volume
from compiler.ir.stages import Stage
from compiler.machine import Machine
from compiler.schedule.accumulator import Accumulator
from compiler.schedule.analysis import dense_row_axis, reads_densely, row_axes, work
from compiler.schedule.builder import Builder
from compiler.schedule.cpu.column_reduction import ACCUMULATORS
from compiler.schedule.cpu.loops import in_parallel, prefetch, width_for
from compiler.schedule.loops import each_vector
from compiler.schedule.vectoriser import Point

_LONGEST_KEPT_ROW = 1 << 20


def row_reduction(stage: Stage, machine: Machine, builder: Builder) -> str | None:
    if not stage.reductions:
        return "it has no reduction"
    rows, inner = row_axes(stage)
    width = width_for(stage, machine)
    across = dense_row_axis(stage, width)
    for reduction in stage.reductions:
        if not reduction.reducer.any_order:
            return "a reduction must run in its written order"
        if any(isinstance(axis, Axis) and axis not in rows for axis in reduction.free):
            return "one reduction runs inside another"
        # Where no axis is contiguous either rule has to gather, and this one keeps the row in the cache.
        if across and not reads_densely(reduction.elements, reduction.axes[-1], width):
            return "a reduction does not run along memory"
        if across and estimate(reduction.axes[-1].extent) < width // 2:
            return "the rows are too short to fill a vector"

    stage = stage.with_values(rewrite(stage.values, _as_decay))
    for row in in_parallel(builder, volume(rows), work(stage.values) + volume(inner)):
        _Row(stage, inner, Point(builder, point(rows, builder.define("row", row))), width).emit()
    return None


def _as_decay(node: Node) -> Expr | None:
    """The exponential of an element less the largest of its row."""
    match node:
        case Apply(primitive="exp", operands=(Apply(primitive="sub", operands=(element, Reduced(peak))) as shifted,)):
            own = [axis for axis in find(element, Axis) if axis in element.free - peak.free]
            is_peak = peak.reducer.name == "max" and extents(own) == extents(peak.axes)
            if is_peak and substitute(peak.elements, dict(zip(peak.axes, own, strict=True))) == (element,):
                return decay(shifted)
    return None


class _Row:
    def __init__(self, stage: Stage, inner: tuple[Axis, ...], at: Point, width: int) -> None:
        self.stage, self.inner, self.at, self.width = stage, inner, at, width
        self.kept: dict[Expr, Buffer] = {}

    def emit(self) -> None:
        stage, at = self.stage, self.at
        for reduction in stage.reductions:
            at.known.update(zip(reduction.results, self._reduce(reduction), strict=True))
        at.hoist(stage.values, self.inner)
        for each in each_vector(at, self.inner, self.width):
            offset = each.index(position(self.inner))
            known = {value: at.builder.let(each.lanes.read(buffer, offset)) for value, buffer in self.kept.items()}
            each.inner({}, known=known).store(stage)

    def _reduce(self, reduction: Reduction) -> Sequence[Expr]:
        at, builder, reducer = self.at, self.at.builder, reduction.reducer
        at.hoist(reduction.elements, reduction.axes)
        to_keep = dict(self._worth_keeping(reduction))
        is_cheap = not any(map(is_costly, self._own_nodes(reduction.elements)))
        is_long = estimate(reduction.axes[-1].extent) >= 2 * ACCUMULATORS * self.width
        widths = (ACCUMULATORS * self.width, self.width) if is_long else (self.width,)
        *outer, last = extents(reduction.axes)
        steps = {width: product(outer) * ceil_div(last, width) for width in widths}
        steps |= {self.width: product(outer) * ACCUMULATORS} if len(widths) > 1 else {}
        states = {width: Accumulator(builder, reduction, reduction.start, width, steps[width]) for width in widths}
        for each in each_vector(at, reduction.axes, *widths):
            lanes = each.lanes
            states[lanes.width].add(each.values(reduction.elements), lanes.mask)
            for value, buffer in to_keep.items():
                builder.write(lanes.place(buffer, each.index(position(reduction.axes))), each.value(value), lanes.mask)
            if (not is_cheap or reduction in self.stage.reductions[1:][-1:]) and lanes.mask is TRUE:
                self._prefetch(each, reduction)
        narrow = states[self.width].result()
        if len(widths) > 1:
            narrow = reducer.combine(narrow, _fold(builder, reducer, states[widths[0]].result(), self.width))
        return _fold(builder, reducer, narrow, 1)

    def _prefetch(self, at: Point, reduction: Reduction) -> None:
        """A costly or a repeated pass leaves memory idle, and so fetches this row's output, and the next row."""
        first_lane = at.inner(dict(zip(at.axes, substitute(tuple(at.axes.values()), {at.lanes.lane: 0}), strict=True)))
        length = volume(reduction.axes)
        places = [
            (load.buffer, first_lane.index(load.offset) + length)
            for load in self._own_nodes(reduction.elements)
            if isinstance(load, Load) and not load.free.isdisjoint(self.at.axes) and not find(load, Lookup)
        ]
        if volume(self.inner) == length and self.stage.axes[-len(self.inner) :] == self.inner:
            start = first_lane.index(position(self.stage.axes[: -len(self.inner)]) * length + position(reduction.axes))
            places += ((output, start) for output in self.stage.outputs)
        for buffer, start in places:
            prefetch(at.builder, buffer, start, at.lanes.width)

    def _worth_keeping(self, reduction: Reduction) -> Iterator[tuple[Expr, Buffer]]:
        """The costly parts of the reduction's elements that the output needs too, each with memory for a row of it."""
        if extents(reduction.axes) != extents(self.inner) or estimate(volume(self.inner)) > _LONGEST_KEPT_ROW:
            return
        needed = set(self._own_nodes(self.stage.values))
        for node in self._own_nodes(reduction.elements):
            if isinstance(node, Expr) and is_costly(node):
                twin = substitute(node, dict(zip(reduction.axes, self.inner, strict=True)))
                if twin in needed and twin not in self.kept:
                    self.kept[twin] = self.at.builder.allocate("kept", volume(self.inner), twin.dtype)
                    yield node, self.kept[twin]

    def _own_nodes(self, values: tuple[Expr, ...]) -> list[Node]:
        """What a pass computes for each element."""
        known = self.at.known
        return [
            node
            for node in walk(values, lambda node: node not in known and not isinstance(node, Reduction))
            if node not in known
        ]


def _fold(builder: Builder, reducer: Reducer, state: Sequence[Expr], width: int) -> Sequence[Expr]:
    """Merge the halves of a vector of states until `width` lanes are left."""
    state = [builder.let(value) for value in state]
    while (half := state[0].lanes // 2) >= width:
        low, high = (
            [Shuffle(value, value, tuple(range(start, start + half))) for value in state] for start in (0, half)
        )
        state = [builder.let(value) for value in reducer.combine(low, high)]
    return state
