"""What follows a product. The sums go through shared memory, so that the rest of the stage is one small loop, with
neighbouring threads on neighbouring vectors of the output.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from compiler.ir.dtypes import DType
from compiler.ir.gpu import Await
from compiler.ir.index import Axis, Index, divide
from compiler.ir.loops import Place, Read
from compiler.ir.scalar import Expr, below
from compiler.ir.shapes import point, volume
from compiler.ir.stages import Stage
from compiler.schedule.cuda.blocks import BlockBuilder
from compiler.schedule.cuda.chunks import Chunks, vector_width
from compiler.schedule.cuda.fragments import Fragments
from compiler.schedule.vectoriser import Point

_PADDING = 8
"""It puts the pairs that four rows of threads write at once in different banks."""


@dataclass(frozen=True)
class Span:
    """The `number`-th run of `size` points of some axes. It may reach past their end."""

    axes: Sequence[Axis]
    size: int
    number: Index


class Epilogue:
    """It takes over the block's shared memory."""

    def __init__(self, builder: BlockBuilder, dtype: DType, rows: Span, columns: Span) -> None:
        self._builder, self._rows, self._columns, self._pitch = builder, rows, columns, columns.size + _PADDING
        builder.emit(Await(0))
        builder.barrier()
        builder.release_shared()
        self._sums = builder.shared("sums", rows.size * self._pitch, dtype)

    def results(self, at: Point, stage: Stage, fragments: Fragments) -> Iterator[tuple[Point, Index, Expr]]:
        """Each vector of the output, with its row in the tile and its sums."""
        builder, rows, columns = self._builder, self._rows, self._columns
        for row, column, pair in fragments.pairs(fragments.sums):
            builder.write(Place(self._sums, row * self._pitch + column, 2), pair)
        builder.barrier()
        last = columns.axes[-1]
        widest = vector_width(last, (), stage.outputs) if stage.axes[-1:] == (last,) else 1
        chunks = Chunks.aligned(columns.axes, widest)
        if len(columns.axes) > 1 and last.extent % chunks.width != 0:
            chunks = Chunks(chunks.axes)
        per_row = columns.size // chunks.width
        for unit in builder.dealt_out(rows.size * per_row, unroll=2):
            row, vector = divide(unit, per_row)
            which_row, chunk = rows.number * rows.size + row, columns.number * per_row + vector
            with builder.when(below(which_row, volume(rows.axes)) & below(chunk, chunks.count)):
                place = Place(self._sums, row * self._pitch + vector * chunks.width, chunks.width)
                yield chunks.at(at.inner(point(rows.axes, which_row)), chunk), row, builder.let(Read(place))
