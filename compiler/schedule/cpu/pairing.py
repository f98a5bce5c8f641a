"""Has products of small integers take two terms at a time, where the target multiplies pairs of int16 and adds them.

Each factor becomes an int32 that holds two neighbours along the depth. The sums are int32, so they are exact and never
saturate. The left factor is put in pairs once, by a stage of its own; the right one by the product, a block at a time.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from compiler.ir.branches import Branch
from compiler.ir.contraction import Contraction
from compiler.ir.dtypes import DType
from compiler.ir.index import Axis, ceil_div, interval
from compiler.ir.node import find, replace, substitute
from compiler.ir.ranges import computed_in, holds, whole_ranges
from compiler.ir.reductions import monoid
from compiler.ir.scalar import Buffer, Checked, Expr, Load, apply, below, cast, select
from compiler.ir.shapes import axes_over, extents, point
from compiler.ir.stages import Program, Stage, Step
from compiler.passes.simplify import needed_steps


def pair_products(program: Program) -> Program:
    """Needs fused steps, whose weights are packed."""
    steps = tuple(_Pairing().rewritten(program.steps))
    return (
        program if steps == program.steps else dataclasses.replace(program, steps=needed_steps(steps, program.outputs))
    )


class _Pairing:
    """Of one list of steps."""

    def __init__(self) -> None:
        self._writers: dict[Buffer, Stage] = {}
        self._pairs: dict[tuple[Expr, int | None], Buffer] = {}

    def rewritten(self, steps: Sequence[Step]) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, Branch):
                yield step.map_arms(lambda arm: _Pairing().rewritten(arm))
            elif isinstance(step, Stage) and (product := Contraction.of(step)):
                yield from self._paired(step, product)
            else:
                if isinstance(step, Stage) and not step.reductions and not find(step.values, Checked):
                    self._writers |= dict.fromkeys(step.outputs, step)
                yield step

    def _paired(self, stage: Stage, product: Contraction) -> Iterator[Stage]:
        left = self._traced(product.left)
        if not _can_pair(product, left):
            yield stage
            return
        (depth,), (result,) = product.depth, product.reduction.results
        pair = Axis(f"{depth.name}.pair", ceil_div(depth.extent, 2))
        axes = (*(axis for axis in stage.axes if axis in left.free), pair)
        own_axes = axes_over(extents(axes), "i")
        value = substitute(_in_pairs(left, depth, pair), dict(zip(axes, own_axes, strict=True)))
        if (key := (value, stage.mesh)) not in self._pairs:
            self._pairs[key] = Buffer(f"{stage.outputs[0].name}.pairs", extents(axes), DType.INT32)
            writer = self._writers.get(product.left.buffer) if isinstance(product.left, Load) else None
            yield Stage(writer.origins if writer else stage.origins[:1], (self._pairs[key],), own_axes, (value,))
        total = monoid("sum", [pair], apply("dot2", self._pairs[key][axes], _in_pairs(product.right, depth, pair)))
        yield stage.with_values(replace(stage.values, {result: cast(total, result.dtype)}))

    def _traced(self, factor: Expr) -> Expr:
        """How an element that is read from memory was computed, if that is simple."""
        if not isinstance(factor, Load) or not (writer := self._writers.get(factor.buffer)):
            return factor
        return substitute(writer.values[writer.outputs.index(factor.buffer)], point(writer.axes, factor.offset))


def _can_pair(product: Contraction, left: Expr) -> bool:
    if len(product.depth) != 1 or product.depth[0] not in left.free or left.dtype not in (DType.INT32, DType.FLOAT32):
        return False
    largest = interval(product.depth[0].extent)[1]
    for factor in (left, product.right):
        numbers = whole_ranges(factor).get(factor)
        if numbers is None or not holds(DType.INT16, numbers) or find(factor, Checked):
            return False
        largest *= max(map(abs, numbers))
    # A sum of integers wraps as it did before. One of floats must not.
    return left.dtype is DType.INT32 or largest <= DType.INT32.highest


def _in_pairs(factor: Expr, depth: Axis, pair: Axis) -> Expr:
    even, odd = (substitute(computed_in(DType.INT32, factor), {depth: 2 * pair + half}) for half in (0, 1))
    return even & 0xFFFF | select(below(2 * pair + 1, depth.extent), odd, 0) << 16
