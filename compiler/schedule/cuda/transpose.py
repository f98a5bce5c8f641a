"""A stage that reads across the direction in which it writes: squares are turned in shared memory."""

from compiler.ir.gpu import WARP
from compiler.ir.index import ceil_div, divide
from compiler.ir.loops import Place, Read
from compiler.ir.scalar import below
from compiler.ir.shapes import point, unflatten, volume
from compiler.ir.stages import Stage
from compiler.machine import MOST_SHARED_BYTES, Gpu
from compiler.schedule.analysis import crossing
from compiler.schedule.cuda.blocks import THREADS, BlockBuilder
from compiler.schedule.vectoriser import Point

_SIDE = WARP


def transpose(stage: Stage, gpu: Gpu, builder: BlockBuilder) -> str | None:
    if stage.reductions:
        return "it has a reduction"
    if not (found := crossing(stage, _SIDE // 2)):
        return "it reads nothing across its output"
    (source_axis, turned), last = found, stage.axes[-1]
    # Rows that are an odd number of words long put the elements of a column in different banks.
    pitches = [_SIDE + max(1, 4 // part.dtype.bytes) for part in turned]
    if sum(_SIDE * pitch * part.dtype.bytes for part, pitch in zip(turned, pitches, strict=True)) > MOST_SHARED_BYTES:
        return "it reads too much across its output"
    squares = {
        part: (builder.shared("square", _SIDE * pitch, part.dtype), pitch)
        for part, pitch in zip(turned, pitches, strict=True)
    }

    outer = [axis for axis in stage.axes if axis not in (source_axis, last)]
    counts = volume(outer), ceil_div(source_axis.extent, _SIDE), ceil_div(last.extent, _SIDE)
    which = unflatten(builder.blocks(counts[0] * counts[1] * counts[2], THREADS), counts)
    row, down, across = (builder.define("square", each) for each in which)
    at = Point(builder, point(outer, row))
    for is_reading in (True, False):
        for unit in builder.dealt_out(_SIDE * _SIDE, unroll=_SIDE * _SIDE // THREADS):
            x, y = divide(unit, _SIDE)[:: 1 if is_reading else -1]
            axes = {source_axis: down * _SIDE + y, last: across * _SIDE + x}
            places = {part: Place(buffer, x * pitch + y) for part, (buffer, pitch) in squares.items()}
            with builder.when(below(axes[source_axis], source_axis.extent) & below(axes[last], last.extent)):
                if is_reading:
                    for place, value in zip(places.values(), at.inner(axes).values(turned), strict=True):
                        builder.write(place, value)
                else:
                    at.inner(axes, known={part: builder.let(Read(each)) for part, each in places.items()}).store(stage)
        if is_reading:
            builder.barrier()
    return None
