"""Reductions whose neighbouring results read neighbouring elements.

Neighbouring threads take neighbouring vectors of results. If those are too few to fill the GPU, several threads share
the terms of each.
"""

from compiler.ir.index import ceil_div, minimum
from compiler.ir.scalar import below
from compiler.ir.shapes import estimate, volume
from compiler.ir.stages import Stage
from compiler.machine import MOST_SHARED_BYTES, Gpu
from compiler.schedule.analysis import dense_row_axis, row_axes
from compiler.schedule.cuda.blocks import THREADS, BlockBuilder
from compiler.schedule.cuda.chunks import Chunks, vector_width
from compiler.schedule.cuda.cooperation import Cooperation, objection, row_reductions
from compiler.schedule.cuda.teams import Team
from compiler.schedule.vectoriser import Point

_FEWEST_TEAMS = 4
"""In a block, so that neighbouring threads still read whole sectors of memory."""
_FEWEST_TERMS = 8
"""For one thread."""
_BLOCKS_A_MULTIPROCESSOR = 4
_STATE_BYTES = 64
"""What a thread's running results may take of its registers, unless they are of a single column."""


def column_reduction(stage: Stage, gpu: Gpu, builder: BlockBuilder) -> str | None:
    if reason := objection(stage):
        return reason
    if not (across := dense_row_axis(stage, _FEWEST_TERMS)):
        return "neighbouring results do not read neighbouring elements"
    rows = (*(axis for axis in row_axes(stage)[0] if axis is not across), across)
    state_bytes = sum(result.dtype.bytes for each in row_reductions(stage) for result in each.results)
    width = vector_width(across, stage.values)
    while width > 1 and width * state_bytes > _STATE_BYTES:
        width //= 2
    chunks = Chunks.aligned(rows, width)
    terms = max(estimate(volume(each.axes)) for each in row_reductions(stage))
    size, wanted = 1, gpu.multiprocessors * _BLOCKS_A_MULTIPROCESSOR * THREADS
    largest = THREADS // _FEWEST_TEAMS if THREADS * width * state_bytes <= MOST_SHARED_BYTES else 1
    while estimate(chunks.count) * size < wanted and size < largest and terms >= 2 * size * _FEWEST_TERMS:
        size *= 2

    block = builder.blocks(ceil_div(chunks.count, THREADS // size), THREADS)
    team = Team(builder, size, interleaved=True)
    number = block * team.count + team.number
    at = chunks.at(Point(builder), builder.define("chunk", minimum(number, chunks.count - 1)))
    Cooperation(stage, team, at, width=1).emit(below(number, chunks.count))
    return None
